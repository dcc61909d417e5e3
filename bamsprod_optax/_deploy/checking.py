"""The one comparison of a model's outputs with those that it should give. docs/deployment.md states the rule."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# From the indices of some rows, to the outputs for those rows under one pattern of rounding errors after another.
Reruns = Callable[[np.ndarray], Iterator[Sequence[Any]]]

_RELATIVE_TOLERANCE = 1e-4
_RERUNS = 4, 4, 8, 16  # It stops after the first group that accounts for every row.
_MANY_OUTCOMES = 3


def as_table(output: Any, rows: int) -> np.ndarray:
    """One output as float64, with a row for each example."""
    values = np.asarray(output)
    values = np.stack([values.real, values.imag], -1) if np.iscomplexobj(values) else values
    return values.astype(np.float64).reshape(rows, values.size // rows)


def count_rows(outputs: Sequence[Any], examples: int) -> int:
    """The rows that can be judged apart. It is 1 unless the batch is the first axis of every output."""
    return examples if examples and all(np.shape(y)[:1] == (examples,) for y in outputs) else 1


def _tolerances(table: np.ndarray, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each value: the error that needs no explanation, and the most that rounding errors may explain."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.zeros_like(table), np.zeros_like(table)
    spacing, finite = max(4 * float(jnp.finfo(dtype).eps), 1e-6), np.where(np.isfinite(table), table, 0)
    size, relative = np.abs(finite), max(_RELATIVE_TOLERANCE, spacing)
    # An output that varies little about a large mean is judged by its variation.
    usual = np.clip(relative * np.ptp(finite, 0), spacing * size, relative * size)
    return usual, np.full_like(table, relative * size.max(initial=0))


def _agree(first: np.ndarray, second: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Equal infinities have no difference.
        return ((first == second) | (np.abs(first - second) <= tolerance)).all(-1)


def _count_outcomes(runs: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """For each row, how many distinct results the runs gave."""
    runs = np.nan_to_num(runs, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    return np.sum([~_agree(runs[:index], run, tolerance).any(0) for index, run in enumerate(runs)], 0)


def wrong_rows(
    expected: Sequence[Any],
    actual: Sequence[Any],
    examples: int,
    reruns: Reruns,
    *,
    dtypes: Sequence[Any] | None = None,
    least: Sequence[Any] | None = None,
) -> np.ndarray:
    """For each row, whether `actual` differs from `expected` by more than rounding can explain.

    `reruns` computes one of the two again. `dtypes` are those that the model computes its outputs in, if `expected` has
    others. `least` holds lower limits for the tolerances.
    """
    rows = count_rows(expected, examples)
    if [np.shape(y) for y in expected] != [np.shape(y) for y in actual]:
        return np.ones(rows, bool)

    def joined(outputs: Sequence[Any], rows: int) -> np.ndarray:
        return np.concatenate([as_table(y, rows) for y in outputs], 1)

    typed = zip(expected, dtypes or [y.dtype for y in expected], strict=True)
    limits = [_tolerances(as_table(y, rows), dtype) for y, dtype in typed]
    usual, most = (np.concatenate(each, 1) for each in zip(*limits, strict=True))
    if least is not None:
        usual = np.maximum(usual, joined(least, rows))
    first, second = joined(expected, rows), joined(actual, rows)
    wrong = ~_agree(first, second, usual)
    if not wrong.any():
        return wrong
    suspects = np.flatnonzero(wrong)
    first, second, usual, most = (table[suspects] for table in (first, second, usual, most))
    more, runs = reruns(suspects), list[np.ndarray]()
    for count in _RERUNS:
        runs += [joined(outputs, len(suspects)) for outputs in itertools.islice(more, count)]
        stack = np.stack(runs)
        with np.errstate(invalid="ignore"):
            spread = np.nan_to_num(np.ptp(stack, 0), posinf=0)
            tolerance = np.maximum(usual, np.minimum(2 * spread, most))
        # One tie gives two outcomes, and each side must have one of them. More ties give too many to list.
        is_tie = _agree(stack, first, tolerance).any(0) & _agree(stack, second, tolerance).any(0)
        unexplained = ~(_agree(first, second, tolerance) | is_tie)
        excused = unexplained & (_count_outcomes(stack, tolerance) >= _MANY_OUTCOMES)
        wrong[suspects] = unexplained & ~excused if excused.sum() <= rows / 2 else unexplained
        if not wrong.any():
            break
    return wrong


def select_rows(outputs: Any, rows: np.ndarray, examples: int) -> list[Any]:
    """The arrays of `outputs`, cut down to the `rows` that `wrong_rows` asked for."""
    arrays = jax.device_get(jax.tree.leaves(outputs))
    return arrays if count_rows(arrays, examples) == 1 else [y[rows] for y in arrays]
