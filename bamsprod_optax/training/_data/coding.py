"""Codes a table's raw values as a model's inputs: each number by its column's quantiles, each category by a sign."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax.training._data.examples import Names

BINS = 16
_RAMP_LEVELS = 64  # Rounding a ramp keeps the first layer's sums exact in any order.
_MISSING_MARKS = 4
_SAMPLED_ROWS = 100_000

Values = tuple[float, ...]


def bin_edges(values: np.ndarray) -> np.ndarray:
    """Returns the least value, up to 15 cuts that lie between distinct values, and the greatest value.

    The bins hold equal shares, except that a frequent value counts for one bin at most, and leaves the rest to others.
    """
    distinct, counts = np.unique(values, return_counts=True)
    below = np.arange(len(distinct) - 1)
    if len(distinct) > BINS:
        weights = counts.astype(float)
        for _ in range(100):
            weights = np.minimum(counts, weights.sum() / BINS)
        shares = np.cumsum(weights) / weights.sum()
        below = np.unique(np.searchsorted(shares[:-2], np.arange(1, BINS) / BINS - 1e-9))
    cuts = (distinct[below] / 2 + distinct[below + 1] / 2).astype(np.float32)
    cuts = np.where(cuts < distinct[below + 1], cuts, distinct[below])  # Neighbouring floats have none between them.
    return np.concatenate([distinct[:1], cuts, distinct[-1:]])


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
    had_missing: tuple[bool, ...]  # If any column had, each gets a sign for that. The others' signs never change.

    @classmethod
    def fit(cls, inputs: np.ndarray, categories: tuple[Names | None, ...] | None, form: str) -> "Coding":
        counts = tuple(len(names or ()) for names in categories or [None] * inputs.shape[1])
        edges, medians, had_missing = [], [], []
        for count, column in zip(counts, inputs[:: -(-len(inputs) // _SAMPLED_ROWS)].T, strict=True):
            present = np.float32(column)[~np.isnan(np.float32(column))]  # type: ignore[index]
            had_missing.append(len(present) < len(column))
            present = present if len(present) else np.zeros(1, np.float32)
            edges.append(() if count else tuple(bin_edges(present).tolist()))
            medians.append(-1.0 if count else float(np.quantile(present, 0.5, method="lower")))
        return cls(form, tuple(edges), tuple(medians), counts, tuple(had_missing))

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

    def __call__(self, rows: jax.Array) -> jax.Array:
        """From rows of numbers, categories' indices and NaN for missing values, to rows of coded inputs."""
        is_missing = jnp.isnan(rows)
        rows, parts, start = jnp.where(is_missing, np.float32([self.medians]), rows), [], 0
        for count, group in itertools.groupby(self.category_counts):
            stop = start + len(list(group))
            x, edges, start = rows[:, start:stop], self.edges[start:stop], stop
            if count:
                is_each = x[:, :, None] == np.arange(count, dtype=np.float32)[None, None]
                parts.append(self._repeated(is_each, max(BINS // count, 1)))
            else:
                parts.append(self._numbers(x, edges))
        if any(self.had_missing):
            parts.append(self._repeated(is_missing & np.array([self.had_missing]), _MISSING_MARKS))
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
