"""Codes a table's raw values as a model's inputs: each number by its column's bins, each category by a sign."""

import dataclasses
import itertools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bamsprod_optax.training._data import bins
from bamsprod_optax.training._data.bins import BINS
from bamsprod_optax.training._data.examples import Names, Split, training_and_validation_rows

_RAMP_LEVELS = 64  # Rounding a ramp keeps the first layer's sums exact in any order.
_MISSING_MARKS = 4
_HIDDEN_PER_ROW = 0.05
_SAMPLED_ROWS = 100_000

Values = tuple[float, ...]


def _short(values: Iterable[float]) -> Values:
    """The shortest decimals that give the same float32, since every exported file holds them as text."""
    return tuple(float(str(np.float32(value))) for value in values)


def _standardization(values: np.ndarray) -> Values:
    clipped = values.astype(float).clip(*bins.inner_range(values))
    return _short([clipped.min(), clipped.max(), clipped.mean(), 1 / clipped.std() if clipped.std() > 1e-30 else 0])


def _spread_over_bins(values: Values) -> np.ndarray:
    """Repeats values to fill `BINS` places, so that every column has an equal say under 1-bit weights."""
    return np.float32(values)[np.arange(BINS) * len(values) // BINS]  # type: ignore[index]


@dataclasses.dataclass(frozen=True)
class Coding:
    """The coding of one table. `form` says what a number becomes:

    steps: 16 signs, for whether it exceeds each cut.
    ramps: 16 values, each rising from -1 to 1 across one bin.
    rank: one value with a variance near 1, the scaled mean of the ramps. Flags are then 0 or 1, not signs.
    """

    form: str
    edges: tuple[Values, ...]  # of each column's bins; none for categories
    medians: Values  # stand in for missing values; -1 for categories
    category_counts: tuple[int, ...]
    had_missing: tuple[bool, ...]  # If any column had, each gets a sign for that. The others' signs never change,
    learns_missing: bool = False  # unless training hides some of their values.
    shortcut: tuple[Values, ...] = ()  # For each column: the limits, the mean and the scale that standardize it.

    @classmethod
    def fit(
        cls, data: Split, categories: tuple[Names | None, ...] | None, form: str, has_shortcut: bool = False
    ) -> "Coding":
        """Fits it to the rows that are trained on, so that the cuts know nothing of the validation labels."""
        counts = tuple(len(names or ()) for names in categories or [None] * data.inputs.shape[1])
        rows = training_and_validation_rows(len(data.labels))[0]
        edges, medians, had_missing, shortcut = [], list[float](), [], []
        for count, column in zip(counts, data.inputs.T, strict=True):
            present = rows[~np.isnan(column[rows])]
            had_missing.append(len(present) < len(rows))
            present = present[:_SAMPLED_ROWS]
            x = column[present].astype(np.float32) if len(present) and not count else np.zeros(1, np.float32)
            found = bins.quantile_edges(x) if form == "rank" else bins.supervised_edges(x, data.labels[present])
            edges.append(() if count else _short(found))
            medians += [-1.0] if count else _short([np.quantile(x, 0.5, method="lower")])
            shortcut += [_standardization(x)] * has_shortcut
        return cls(form, tuple(edges), tuple(medians), counts, tuple(had_missing), shortcut=tuple(shortcut))

    @property
    def width(self) -> int:
        """The number of coded inputs."""
        return jax.eval_shape(self, jax.ShapeDtypeStruct((1, len(self.edges)), np.float32)).shape[1]

    def _numbers(self, x: jax.Array, edges: tuple[Values, ...]) -> jax.Array:
        if self.form == "steps":
            cuts = np.stack([_spread_over_bins(each[1:-1] or each) for each in edges])
            return _signs(x[:, :, None] > cuts[None])
        low, high = (np.stack([_spread_over_bins(each[part]) for each in edges])[None] for part in np.s_[:-1, 1:])
        widths = high.astype(float) - low
        slopes = np.float32(_RAMP_LEVELS / np.where(widths > 1e-30, widths, np.inf))
        ramps = jnp.round((jnp.clip(x[:, :, None], low, high) - low) * slopes) * (2 / _RAMP_LEVELS) - 1
        return ramps if self.form == "ramps" else ramps.sum(2, keepdims=True) * (1.75 / BINS)

    def _repeated(self, flags: jax.Array, times: int) -> jax.Array:
        if self.form == "rank":  # Many inputs at -1 would offset a layer that no norm follows.
            return flags.astype(np.float32)
        return jnp.broadcast_to(_signs(flags)[..., None], (*flags.shape, times))

    def _filled(self, rows: ArrayLike) -> jax.Array:
        return jnp.where(jnp.isnan(rows), np.float32([self.medians]), rows)

    def standardized(self, rows: ArrayLike) -> jax.Array:
        """The linear shortcut's inputs: each number, clipped and standardized. A category gives 0."""
        low, high, mean, scale = np.array(self.shortcut, np.float32).T[:, None]
        return (jnp.clip(self._filled(rows), low, high) - mean) * scale

    def hide_some(self, key: jax.Array, rows: jax.Array) -> jax.Array:
        """Makes a few values missing in columns that had none, so that the model learns how little it then knows."""
        chances = np.where([self.had_missing], 0, _HIDDEN_PER_ROW / len(self.had_missing))
        return jnp.where(jax.random.uniform(key, rows.shape) < chances, np.nan, rows)

    def __call__(self, rows: jax.Array) -> jax.Array:
        """From rows of numbers, categories' indices and NaN for missing values, to rows of coded inputs."""
        is_missing, rows, parts, start = jnp.isnan(rows), self._filled(rows), [], 0
        for count, group in itertools.groupby(self.category_counts):
            stop = start + len(list(group))
            x, edges, start = rows[:, start:stop], self.edges[start:stop], stop
            if count:
                is_each = x[:, :, None] == np.arange(count, dtype=np.float32)[None, None]
                parts.append(self._repeated(is_each, max(BINS // count, 1)))
            else:
                parts.append(self._numbers(x, edges))
        if self.learns_missing or any(self.had_missing):
            flags = is_missing if self.learns_missing else is_missing & np.array([self.had_missing])
            parts.append(self._repeated(flags, _MISSING_MARKS))
        return jnp.concatenate([part.reshape(part.shape[0], np.prod(part.shape[1:])) for part in parts], 1)

    def sample(self, count: int) -> np.ndarray:
        """Synthetic rows that fall into every bin and category, with some values missing."""
        draws = np.random.RandomState(0).uniform(size=(2, count, len(self.edges)))
        columns = [
            np.floor(draw * size) if size else np.interp(draw, np.linspace(0, 1, len(edges)), edges)
            for draw, size, edges in zip(draws[0].T, self.category_counts, self.edges, strict=True)
        ]
        return np.where(draws[1] < 0.05, np.nan, np.stack(columns, 1)).astype(np.float32)

    def ranges(self) -> np.ndarray:
        """Each column's least and greatest value, and a typical spread. A column of categories has no limits."""
        found = [(x[0], x[-1], (x[-2] - x[1]) / 4 if x[3:] else 0) if x else (-np.inf, np.inf, 0) for x in self.edges]
        return np.array(found).T


def _signs(flags: jax.Array) -> jax.Array:
    return jnp.where(flags, np.float32(1), np.float32(-1))
