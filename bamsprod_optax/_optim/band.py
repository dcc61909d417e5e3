"""The band that closes around the second moment. docs/algorithm.md has the equations."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# Sums over a kernel cost several optimizer steps on a CPU, and their values drift slowly.
REFRESH_PERIOD = 32


class Band(NamedTuple):
    """The `band` of a `ScaleByBAMSProdState`: one entry per leaf of the parameters, in flattening order.

    Vectors, because `optax.tree.map_params` would give a tree of scalars the parameters' sharding.
    """

    binary: jax.Array
    level: jax.Array  # mean of `v_hat`, the unit of the edges
    error: jax.Array  # relative quantization error
    closure: jax.Array  # accumulated error
    lower: jax.Array
    upper: jax.Array


def open_band(flags: Sequence[bool]) -> Band:
    # Separate buffers: one array cannot be donated twice.
    level, error, closure, lower = (jnp.zeros(len(flags), float) for _ in range(4))
    return Band(jnp.array(flags, bool), level, error, closure, lower, jnp.full(len(flags), jnp.inf, float))


@jax.jit  # Equal leaves are traced once.
def _sums(weights: jax.Array, peak: jax.Array) -> jax.Array:
    size, root = jnp.abs(weights).astype(peak.dtype), jnp.sqrt(peak)
    terms = (peak, size, root, root * size, root * size * size)
    zeros = (jnp.zeros((), peak.dtype),) * len(terms)
    # One pass and no temporaries, where five `jnp.sum`s would take five.
    sums = lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), range(peak.ndim))
    return jnp.stack(sums).astype(float) / peak.size


def _measure(
    weights: Sequence[jax.Array], peaks: Sequence[jax.Array], flags: Sequence[bool]
) -> tuple[jax.Array, jax.Array]:
    """Per leaf, the mean of `peak` and the relative quantization error."""
    means = [
        _sums(w, peak) if flag and peak.size > 1 else jnp.zeros(5, float)
        for w, peak, flag in zip(weights, peaks, flags, strict=True)
    ]
    level, alpha, root, first, second = jnp.stack(means, axis=1)
    variance = (second - 2 * alpha * first) / root + alpha**2
    error = jnp.sqrt(jnp.maximum(variance, 0)) / alpha
    return level, jnp.where((root > 0) & (alpha > 0), error, 0)


def advance(
    band: Band,
    weights: Sequence[jax.Array],
    peaks: Sequence[jax.Array],
    flags: Sequence[bool],
    *,
    count: jax.Array,
    correction: jax.Array,
    learning_rate: jax.Array,
    band_rate: jax.Array,
    min_learning_rate: jax.Array,
) -> Band:
    """The band for this step. `count` steps came before, and `peak / correction` is `v_hat`."""

    def refresh() -> tuple[jax.Array, jax.Array]:
        level, error = _measure(weights, peaks, flags)
        return level / correction, error

    level, error = lax.cond(count % REFRESH_PERIOD == 0, refresh, lambda: (band.level, band.error))
    closure = band.closure + band_rate * learning_rate * error
    tightness = closure**2
    # Without a ceiling the steps can become summable, and weights stop short of the optimum.
    ceiling = jnp.maximum(learning_rate / min_learning_rate, 1) ** 2
    floor = jnp.minimum(tightness, ceiling)
    upper = jnp.where((tightness > 0) & (level > 0), level * (floor + 1 / tightness), jnp.inf)
    return Band(band.binary, level, error, closure, level * floor, upper)
