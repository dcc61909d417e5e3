"""The coding of tables and the normalisation of pictures and windows, against NumPy and hand calculations."""

from unittest import mock

import jax
import numpy as np
import pytest

from bamsprod_optax.training._data import bins, coding, units
from bamsprod_optax.training._data.bins import quantile_edges
from bamsprod_optax.training._data.examples import Split, training_and_validation_rows
from tests.helpers import assert_close, assert_equal, normal


def fitted(rows, form, categories=None, **options):
    """A coding of all the rows, under labels that suggest no cut."""
    rows = np.float32(rows)
    with mock.patch.object(coding, "training_and_validation_rows", lambda count: [np.arange(count)]):
        return coding.Coding.fit(Split(rows, np.zeros(len(rows), np.int32)), categories, form, **options)


def coded(rows, form, categories=None, new=None):
    return np.asarray(jax.jit(fitted(rows, form, categories))(np.float32(rows if new is None else new)))


def test_cuts_lie_between_distinct_values_and_a_frequent_one_takes_one_bin():
    assert quantile_edges(np.arange(32.0)).tolist() == [0, *np.arange(1.5, 30, 2), 31]
    assert quantile_edges(np.float32([0] + [1] * 999)).tolist() == [0, 0.5, 1]
    assert quantile_edges(np.float32([-999] * 900 + list(range(30)))).tolist() == [
        -999,
        -499.5,
        *np.arange(1.5, 28, 2),
        29,
    ]
    low, cut, high = quantile_edges(np.float32([2**24 - 1, 2**24]))
    assert low <= cut < high


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize("last_low", [2, 1234, 9996])
def test_a_cut_lies_where_the_label_changes(last_low, unit, dtype):
    x = np.arange(10_000)
    edges = bins.supervised_edges(np.float32(x * unit), (x > last_low).astype(dtype))
    assert len(edges) == 17 and np.abs(edges / unit - last_low - 0.5).min() < 0.01


def test_no_cut_knows_a_validation_label():
    x, y = np.arange(100, dtype=np.float32)[:, None], np.zeros(100, np.int32)
    plain = coding.Coding.fit(Split(x, y), None, "steps")
    y[training_and_validation_rows(100)[1]] = 1
    assert coding.Coding.fit(Split(x, y), None, "steps") == plain


@pytest.mark.parametrize("codes", [(), (-20,), (-999,), (-999, -998, -99), (-9999, 9999), (1e30,)])
def test_the_shortcut_standardizes_a_column_without_its_codes(codes):
    x = np.float32([*np.exp(np.linspace(0, 4, 200)), *codes * 20])[:, None]
    clipped = x.clip(1, np.exp(4))
    assert_close(fitted(x, "ramps", has_shortcut=True).standardized(x), (clipped - clipped.mean()) / clipped.std())


def test_steps_are_the_same_in_any_units():
    x = normal(0, 160, 2)
    steps = coded(x, "steps")
    assert_equal(coded(np.exp(3 * x) * [1e-9, 1e9], "steps"), steps)
    ranks = x.argsort(0).argsort(0)
    assert_equal(steps.reshape(160, 2, 16)[..., 1:], np.where(ranks[..., None] >= 10 * np.arange(1, 16), 1, -1))


@pytest.mark.parametrize("form", ["ramps", "rank"])
def test_ramps_and_their_mean_follow_the_quantiles(form):
    x, new = normal(0, 1600, 1), np.float32([[-1e38], [-1], [0.3], [2], [1e38]])
    expected = np.interp(new, quantile_edges(x[:, 0]), np.linspace(-1, 1, 17)) * (1.75 if form == "rank" else 1)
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
    ("values", "fraction"), [((-99999,), 1e-3), ((-9999, 9999), 0.05), ((-999,), 0.4), ((-3e38,), 0.01)]
)
def test_outliers_neither_drown_the_rest_nor_merge(values, fraction):
    x = normal(0, 100, 50, 1, 1)
    x.flat[: int(fraction * x.size)] = values
    found = units.measure(x, by_channel=False)
    assert found.spread == (1,) and abs(found.centre[0]) < 0.2
    assert (np.diff(found(np.float32([-3e38, -1000, -100, 0, 100, 1000]))) > 1).all()


def test_ordinary_data_raises_no_warning(capsys):
    x = normal(0, 3000)
    rows = np.stack([x, np.exp(2 * x), x > 2.5, np.round(x), np.maximum(x - 2, 0) * 1e4, np.where(x > 2, -999, x)], 1)
    for part in (rows[2500:], rows[2500:2501]):
        units.warn_of_other_units(part, fitted(rows[:2500], "steps").ranges(), list("abcdef"), "the split")
    sparse = np.float32([*range(100), *[0] * 900])[:, None]  # A part of it may hold only its least values.
    units.warn_of_other_units(sparse[sparse[:, 0] < 3], fitted(sparse, "steps").ranges(), ["a"], "the split")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("shape", [(50, 4, 4, 1), (800, 1)])
@pytest.mark.parametrize(("scale", "offset"), [(255, 0), (1 / 255, 0), (1, -2)])
def test_other_units_are_named(capsys, shape, scale, offset):
    inputs = np.random.RandomState(0).uniform(size=shape)
    trained = units.measure(inputs, by_channel=False) if shape[2:] else fitted(inputs, "steps")
    units.warn_of_other_units(inputs * scale + offset, trained.ranges(), ["it"], "the test split")
    assert "the test split seems to be in other units" in capsys.readouterr().err
