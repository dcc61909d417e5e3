"""The coding of tables and the normalisation of pictures and windows, against NumPy and hand calculations."""

import jax
import numpy as np
import pytest

from bamsprod_optax.training._data import units
from bamsprod_optax.training._data.coding import Coding, bin_edges
from tests.helpers import assert_close, assert_equal, normal


def coded(rows, form, categories=None, new=None):
    rows = np.float32(rows)
    return np.asarray(jax.jit(Coding.fit(rows, categories, form))(rows if new is None else np.float32(new)))


def test_cuts_lie_between_distinct_values_and_a_frequent_one_takes_one_bin():
    assert bin_edges(np.arange(32.0)).tolist() == [0, *np.arange(1.5, 30, 2), 31]
    assert bin_edges(np.float32([0] + [1] * 999)).tolist() == [0, 0.5, 1]
    assert bin_edges(np.float32([-999] * 900 + list(range(30)))).tolist() == [-999, -499.5, *np.arange(1.5, 28, 2), 29]
    low, cut, high = bin_edges(np.float32([2**24 - 1, 2**24]))
    assert low <= cut < high


def test_steps_are_the_same_in_any_units():
    x = normal(0, 160, 2)
    steps = coded(x, "steps")
    assert_equal(coded(np.exp(3 * x) * [1e-9, 1e9], "steps"), steps)
    ranks = x.argsort(0).argsort(0)
    assert_equal(steps.reshape(160, 2, 16)[..., 1:], np.where(ranks[..., None] >= 10 * np.arange(1, 16), 1, -1))


@pytest.mark.parametrize("form", ["ramps", "rank"])
def test_ramps_and_their_mean_follow_the_quantiles(form):
    x, new = normal(0, 1600, 1), np.float32([[-1e38], [-1], [0.3], [2], [1e38]])
    expected = np.interp(new, bin_edges(x[:, 0]), np.linspace(-1, 1, 17)) * (1.75 if form == "rank" else 1)
    assert_close(coded(x, form, new=new).mean(1, keepdims=True), expected, 2e-3)
    assert form == "ramps" or abs(coded(x, form).std() - 1) < 0.05


def test_categories_and_missing_values_by_hand():
    rows = [[0, 5, 7], [2, 5, np.nan], [np.nan, 5, 9]]
    expected = [
        [1, 0, 0, -1.75, -1.75, 0, 0, 0],
        [0, 0, 1, -1.75, -1.75, 0, 0, 1],
        [0, 0, 0, -1.75, 1.75, 1, 0, 0],
    ]
    assert coded(rows, "rank", (("a", "b", "c"), None, None)).tolist() == expected


def test_each_channel_is_normalised_in_its_own_units():
    windows = (normal(0, 200, 10, 4) * np.float32([1e-6, 1, 1e6, 0]) + np.float32([0, 1e4, -3e7, 7]))[..., None]
    found = units.measure(windows, by_channel=True)
    scaled = np.reshape(found(windows), (-1, 4))
    assert np.abs(scaled.mean(0)).max() < 1 / 15 and np.abs(np.log2(scaled.std(0)[:3])).max() <= 0.5
    assert np.abs(found(windows + np.float32([[0], [0], [0], [1000]]))).max() < 8


@pytest.mark.parametrize(
    ("values", "share"), [((-99999,), 1e-3), ((-9999, 9999), 0.05), ((-999,), 0.4), ((-3e38,), 0.01)]
)
def test_outliers_neither_drown_the_rest_nor_merge(values, share):
    x = normal(0, 100, 50, 1, 1)
    x.flat[: int(share * x.size)] = values
    found = units.measure(x, by_channel=False)
    assert found.spread == (1,) and abs(found.centre[0]) < 0.2
    assert (np.diff(found(np.float32([-3e38, -1000, -100, 0, 100, 1000]))) > 1).all()


def test_ordinary_data_raises_no_warning(capsys):
    x = normal(0, 3000)
    rows = np.stack([x, np.exp(2 * x), x > 2.5, np.round(x), np.maximum(x - 2, 0) * 1e4, np.where(x > 2, -999, x)], 1)
    for part in (rows[2500:], rows[2500:2501]):
        units.warn_of_other_units(part, Coding.fit(rows[:2500], None, "steps").ranges(), list("abcdef"), "the split")
    sparse = np.float32([*range(100), *[0] * 900])[:, None]  # A part of it may hold only its least values.
    units.warn_of_other_units(sparse[sparse[:, 0] < 3], Coding.fit(sparse, None, "steps").ranges(), ["a"], "the split")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("shape", [(50, 4, 4, 1), (800, 1)])
@pytest.mark.parametrize(("scale", "offset"), [(255, 0), (1 / 255, 0), (1, -2)])
def test_other_units_are_named(capsys, shape, scale, offset):
    inputs = np.random.RandomState(0).uniform(size=shape)
    trained = units.measure(inputs, by_channel=False) if shape[2:] else Coding.fit(inputs, None, "steps")
    units.warn_of_other_units(inputs * scale + offset, trained.ranges(), ["it"], "the test split")
    assert "the test split seems to be in other units" in capsys.readouterr().err
