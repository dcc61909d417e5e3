"""Tables, regression and sensor windows, from the data to an exported model."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import datasets, metrics

from bamsprod_optax._runs.folder import read_log
from bamsprod_optax.training import _loop
from bamsprod_optax.training._data.load import load_data
from bamsprod_optax.training._tasks.supervised import exported, trained
from bamsprod_optax.training._tasks.supervised.model import outputs_of
from tests.deploy.exported import predict
from tests.helpers import assert_close, normal, run, run_tiny, tiny_recipe, write_table

needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def accuracy(capsys):
    return float(re.search(r"Test accuracy: (.*)%", capsys.readouterr().out)[1])


@pytest.mark.slow
@needs_gcc
def test_a_regression_on_raw_values_in_every_format(capsys):
    size, gaps = normal(0, 2, 500)
    metal = np.array(["iron", "tin", "gold"])[np.arange(500) % 3]
    price = 5000 + 100 * np.where(gaps > 1, 3, size) + 300 * (metal == "gold")
    write_table("parts.csv", metal=metal, size=np.where(gaps > 1, "", (1e-4 * np.exp(size)).astype(str)), price=price)
    run("train", "--data", "parts.csv", "--label", "price", "--steps", 200, "--out", "run")
    assert float(re.search(r"Test: RMSE (.*),", capsys.readouterr().out)[1]) < 35
    Path("new.csv").write_text("size,metal\n1e-4,gold\n,tin\n2.7183e-4,iron\n")
    rows = np.float32([[0, 1e-4], [2, np.nan], [1, 2.7183e-4]])
    for file in ("parts.c", "parts.safetensors"):
        run("export", "run", file)
    capsys.readouterr()
    run("predict", "parts.safetensors", "new.csv")
    values = np.loadtxt(capsys.readouterr().out.splitlines(), usecols=[1], ndmin=2)
    assert_close(values, np.array([[5300], [5300], [5100]]), 50)
    assert_close(predict(Path("parts.c"), rows, 1), values, 0.06)
    assert exported.read_description(Path("parts.safetensors")).cell_types.categories[0] == ("gold", "iron", "tin")
    runtime = pytest.importorskip("onnxruntime")
    run("export", "run", "parts.onnx")
    assert_close(runtime.InferenceSession("parts.onnx").run(None, {"input": rows})[0], values, 0.06)


def test_the_best_model_is_kept_and_scored_as_scikit_learn_scores_it(capsys, monkeypatch):
    monkeypatch.setattr(_loop, "REPORTS", 10)
    np.savez("noise.npz", x=normal(0, 100, 4), y=50 + 10 * normal(1, 100))  # Training can only overfit it.
    run_tiny("train", "--data", "noise.npz", "--recipe", "small", "--steps", 100, "--out", "run")
    best = min(read_log(Path("run")), key=lambda record: record["validation_loss"])
    printed, data = capsys.readouterr().out, load_data("noise.npz")
    assert best["step"] < 100 and f"model of step {best['step']}" in printed
    with tiny_recipe():
        model = trained.load(Path("run")).model
    (x, y), held = data.test, np.random.RandomState(0).permutation(80)[:8]
    rmse = metrics.root_mean_squared_error(data.train.labels[held], outputs_of(model, data.train.inputs[held]))
    assert rmse == pytest.approx(best["validation_rmse"], rel=1e-4)
    run_tiny("evaluate", "run")
    assert (
        capsys.readouterr().out.splitlines()[-2:] == printed.splitlines()[-2:] and Path("run/predictions.png").exists()
    )
    for line, values in zip(
        printed.splitlines()[-2:], (0 * y + data.train.labels.mean(), outputs_of(model, x)), strict=True
    ):
        expected = metrics.root_mean_squared_error(y, values), metrics.r2_score(y, values)
        assert tuple(map(float, re.search(r"RMSE (.*), R² (.*)", line).groups())) == pytest.approx(expected, abs=1e-3)


def test_under_small_a_tables_first_layer_is_binary_and_its_names_identify_the_run(capsys):
    dose, noise = np.array([0, 1, 100, 1000, -999])[np.arange(200) % 5], normal(0, 200)
    verdict = np.where(dose == 1000, '"too\tmuch\nof it"', "safe")
    write_table("doses.csv", dose=dose, noise=noise, y=verdict)
    train = "train", "--data", "doses.csv", "--label", "y", "--recipe", "small", "--steps", 60, "--out", "run"
    run_tiny(*train)
    printed = capsys.readouterr().out
    assert re.search(r"layers/1 +512 +0 +512 +0 ", printed) and "Test accuracy: 100.00%" in printed
    Path("new.csv").write_text("noise,dose\n0,1000\n")
    run_tiny("predict", "run", "new.csv")
    assert capsys.readouterr().out.split("\t")[:2] == ["new.csv:2", r"too\tmuch\nof it"]
    for columns, message in (
        (dict(noise=dose, dose=noise, y=verdict), "with the columns"),
        (dict(dose=dose, noise=noise, y=np.where(dose == 1000, "worse", "safe")), "with the classes"),
    ):
        write_table("doses.csv", **columns)
        with pytest.raises(SystemExit, match=message):
            run_tiny(*train)


@pytest.mark.slow
@needs_gcc
def test_windows_train_by_channel_and_export_to_c(capsys):
    y, noise = np.arange(400) % 2, normal(0, 3, 400, 24)
    wave = np.sin(np.arange(24) * (0.5 + y[:, None]) + 6 * noise[0, :, :1])  # Only its frequency tells the class.
    x = np.stack([1e5 + 300 * noise[1], 0.01 * wave, np.where(noise[2] > 2, -9999, noise[2])], -1).astype(np.float32)
    np.savez("windows.npz", x=x, y=y)
    run("train", "--data", "windows.npz", "--steps", 80, "--out", "run")
    assert accuracy(capsys) > 95 and json.loads(Path("run/settings.json").read_text())["recipe"] == "conv1d"
    run("export", "run", "windows.c")
    assert np.mean(predict(Path("windows.c"), x, 2).argmax(1) == y) > 0.95


@pytest.mark.slow
def test_grey_pictures_that_could_be_windows_train_well(capsys):
    np.savez("digits.npz", x=datasets.load_digits().images, y=datasets.load_digits().target)
    run("train", "--data", "digits.npz", "--steps", 150)
    assert accuracy(capsys) > 94


def test_windows_that_look_transposed_are_refused():
    np.savez("windows.npz", x=normal(0, 20, 3, 50), y=np.arange(20) % 2)
    with pytest.raises(SystemExit, match=r"channels-first.*transpose\(0, 2, 1\)"):
        run("train", "--data", "windows.npz")
