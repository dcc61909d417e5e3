"""The default model for tables: a column's edges, few rows, and missing values."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import linear_model

from bamsprod_optax import training
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training._data.examples import CellTypes, Split
from bamsprod_optax.training._data.load import load_data
from bamsprod_optax.training._tasks.supervised import synthetic
from bamsprod_optax.training._tasks.supervised.description import describe
from tests.helpers import assert_close, assert_equal, interrupted_after, normal, run, run_tiny, write_table

A, B = np.random.RandomState(0).uniform(size=(2, 2000)).round(4)
TRAIN = "train", "--data", "table.csv", "--label", "y", "--out", "run"


@pytest.fixture(autouse=True)
def fewer_synthetic_rows(monkeypatch):
    monkeypatch.setattr(synthetic, "ROWS", 5000)


def predicted(capsys, **columns):
    write_table("new.csv", **columns)
    capsys.readouterr()
    returned = training.run("predict", "run", "new.csv")["predictions"]
    printed = capsys.readouterr()
    rows = [line.split("\t") for line in printed.out.splitlines()]
    assert returned == [(*row[:-1], float(row[-1])) for row in rows]
    return np.array(rows)[:, 1:], printed.err


def test_an_alarm_in_the_last_hundredth_and_a_column_that_goes_missing(capsys):
    write_table("table.csv", heat=100 * A, b=B, y=np.select([A > 0.99, A > 0.5], ["alarm", "warm"], "cold"))
    run(*TRAIN, "--steps", 300)
    found, warnings = predicted(capsys, heat=[10, 97, 98.5, 99.5], b=[0.5] * 4)
    assert found[:, 0].tolist() == ["cold", "warm", "warm", "alarm"] and not warnings
    assert found[:, 1].astype(float).min() > 0.9
    found, warnings = predicted(capsys, heat=[10, "", ""], b=[0.5, 0.2, 0.8])
    assert found[1:, 1].astype(float).max() < 0.75  # Cold and warm are equally likely.
    assert "column 'heat' is missing in 2 of 3 rows, first in row 2" in warnings


@pytest.mark.slow
def test_a_regression_follows_a_long_tail_beside_a_code(capsys):
    area = np.exp(4 + normal(1, 2000))
    write_table("table.csv", area=np.where(B < 0.1, -999, area), a=A, y=np.where(B < 0.1, 500, 3.5 * area))
    run(*TRAIN, "--steps", 300)
    found = predicted(capsys, area=[-999, 50, 400, 900], a=[0.5] * 4)[0].astype(float)
    assert_close(found[:, 0], np.array([500, 175, 1400, 3150]), atol=0, rtol=0.06)


@pytest.mark.slow
def test_few_noisy_rows_are_fitted_as_well_as_by_ridge_regression(capsys):
    x = normal(0, 300, 8)
    y = x[:, :4].sum(1) + normal(1, 300)
    np.savez("few.npz", x=x[:100], y=y[:100], x_test=x[100:], y_test=y[100:])
    run("train", "--data", "few.npz", "--steps", 300)
    ours = float(re.search(r"Test: .* R² (.*)", capsys.readouterr().out)[1])
    assert ours > linear_model.Ridge().fit(x[:100], y[:100]).score(x[100:], y[100:]) - 0.02


@pytest.mark.slow
def test_an_interrupted_run_ends_as_a_whole_one_and_is_a_start_for_other_classes(capsys):
    write_table("table.csv", id=range(200), a=A[:200], b=B[:200], y=["unsure"] * 10 + list(A[:200] > B[:200])[10:])
    train = *TRAIN, "--ignore-label", "unsure"
    run_tiny(*train, "--out", "whole")
    with interrupted_after(10):
        run_tiny(*train)
    run_tiny(*train)
    run_tiny("evaluate", "run")
    assert "The run's test split: 38 examples" in capsys.readouterr().out
    assert Path("run/metrics.jsonl").read_text() == Path("whole/metrics.jsonl").read_text()
    write_table("table.csv", id=range(200), a=A[:200], b=B[:200], y=(3 * A[:200]).astype(int))
    run_tiny(*TRAIN[:-1], "tuned", "--init", "run", "--steps", 150)
    assert float(re.findall(r"Test accuracy: (.*)%", capsys.readouterr().out)[-1]) > 85


def extended(x, y, categories=None):
    np.savez("table.npz", x=x, y=y, x_test=x, y_test=y)
    data, settings = load_data("table.npz"), Settings("table", "", "", 0, 1, 1, "", None, 0)
    data = data._replace(details=data.details._replace(cell_types=categories and CellTypes(categories, ())))
    return synthetic.extend(Split(np.float32(x), data.train.labels), describe(settings, data), 0)


@pytest.mark.slow
def test_synthetic_rows_mix_real_cells_and_follow_the_rule():
    real = np.float32([A, B]).T
    rows, targets = extended(real, A > 0.3)
    assert_equal((rows[:2000], targets[:2000]), (real, np.eye(2)[(A > 0.3).astype(int)]))
    assert np.isin(rows[:, 0], real[:, 0]).all() and len(np.unique(rows, axis=0)) > 3000
    assert np.mean(targets.argmax(1) == (rows[:, 0] > 0.3)) > 0.995
    assert_close(targets.sum(1), np.ones(7000))


@pytest.mark.parametrize("task", ["two classes", "three classes", "regression"])
def test_a_sharp_rule_at_a_columns_end_survives_noise_elsewhere(task):
    x, noise = np.random.RandomState(1).uniform(size=(2000, 6)), normal(2, 2000)
    usual, special = (
        (x[:, 1] + noise / 4, 3) if task == "regression" else (x[:, 1] + noise / 2 > 0.6, 1 + ("three" in task))
    )
    rows, targets = (part[2000:] for part in extended(x, np.where(x[:, 0] > 0.985, special, usual)))
    beyond = targets[rows[:, 0] > 0.985]
    assert len(beyond) > 40 and (beyond.min() > 2.2 if task == "regression" else beyond[:, -1].min() > 0.7)


def test_thirty_rows_teach_an_interaction():
    x = np.stack([np.arange(30) % 3, np.random.RandomState(0).randint(2, size=30)], 1)
    rows, targets = extended(x, (x[:, 0] == 0) ^ (x[:, 1] == 0), (("p", "q", "r"), ("u", "v")))
    assert_equal(targets.argmax(1), (rows[:, 0] == 0) ^ (rows[:, 1] == 0))


@pytest.mark.parametrize("labels", [[1] + [0] * 8, [0, 2, 5] * 3, np.arange(9) + 0.5])
def test_nine_rows_with_empty_constant_and_many_valued_columns(labels):
    x = np.stack([np.arange(9), np.full(9, np.nan), np.ones(9), 40 * np.arange(9), [0, 1, np.nan] * 3], 1)
    rows, targets = extended(x, labels, (None, None, None, tuple(map(str, range(400))), ("a", "b")))
    means = targets @ np.arange(targets.shape[1]) if targets.ndim > 1 else targets
    assert len(rows) == 5009 and means.mean() == pytest.approx(np.mean(labels), abs=0.15)
