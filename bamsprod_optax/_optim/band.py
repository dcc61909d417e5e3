"""The band that closes around the second moment. docs/algorithm.md has the equations."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._optim import stacks
from bamsprod_optax._optim.stacks import Shape

# Sums over a kernel cost several optimizer steps on a CPU, and their values drift slowly.
REFRESH_PERIOD = 32
OUTLIER_SHARE, OUTLIER_FACTOR = 8, 64
LARGEST_PEAK = 2.0**96  # Sums of larger ones can overflow.
BATCH_SIZE = 2**20  # Equal kernels are measured together, up to this many weights, and so compiled once.
LEAVES_PER_BRANCH = 200  # XLA's time to compile a `cond` grows with the square of its operands.


class Band(NamedTuple):
    """The `band` of a `ScaleByBAMSProdState`: one entry per leaf of the parameters, in flattening order.

    A `stacked` leaf has one for each of its layers, except in `binary`, which then counts those layers.
    Vectors, because `optax.tree.map_params` would give a tree of scalars the parameters' sharding.
    """

    binary: jax.Array
    level: jax.Array  # mean of `v_hat` without its outliers, the unit of the edges
    error: jax.Array  # relative quantization error
    closure: jax.Array  # accumulated error
    lower: jax.Array
    upper: jax.Array


def open_band(flags: Sequence[bool], shapes: Sequence[Shape]) -> Band:
    size = max(stacks.offsets(shapes)[-1], 1)
    # Separate buffers: one array cannot be donated twice.
    level, error, closure, lower = (jnp.zeros(size, float) for _ in range(4))
    return Band(stacks.layer_counts(flags, shapes), level, error, closure, lower, jnp.full(size, jnp.inf, float))


class _Batch(NamedTuple):
    """Layers of one shape, on the first axis."""

    weights: jax.Array
    peak: jax.Array

    def spread(self, values: jax.Array) -> jax.Array:
        return stacks.spread(values, self.peak.shape[:1], self.peak)


def _batches(
    weights: Sequence[jax.Array], peaks: Sequence[jax.Array], flags: Sequence[bool], shapes: Sequence[Shape]
) -> tuple[list[_Batch], np.ndarray]:
    """The layers that have a band, and the place of each in the band's vectors."""
    alike, starts = collections.defaultdict(list), stacks.offsets(shapes)
    for index, (w, peak, flag, shape) in enumerate(zip(weights, peaks, flags, shapes, strict=True)):
        if flag and peak.size and (peak.size > math.prod(shape) or stacks.manual_axes(peak)):
            alike[jax.typeof(w), jax.typeof(peak), shape].append(index)
    batches, places = [], list[int]()
    for (_, kind, shape), indices in alike.items():
        step, layer = max(BATCH_SIZE // kind.size, 1), kind.shape[len(shape) :]
        for part in (indices[start : start + step] for start in range(0, len(indices), step)):
            joined = (jnp.stack([leaves[index] for index in part]) for leaves in (weights, peaks))
            batches.append(_Batch(*(x.reshape(-1, *layer) for x in joined)))
            places += (place for index in part for place in range(starts[index], starts[index + 1]))
    return batches, np.array(places, int)


def _sums(terms: Sequence[jax.Array]) -> jax.Array:
    """A row per term, with each layer's sum. One pass and no temporaries, where `jnp.sum` takes one of each a term."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return jnp.stack(lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), range(1, terms[0].ndim)))


@jax.jit  # Equal batches are traced once.
def _counts_above(batch: _Batch, limits: jax.Array) -> jax.Array:
    counts = _sums([(batch.peak > batch.spread(limit)).astype(jnp.int32) for limit in limits])
    return lax.psum(counts, stacks.manual_axes(counts))


def _outlier_limits(batches: Sequence[_Batch]) -> list[jax.Array]:
    """Per layer, 64 times the least power of two that an eighth of its nonzero peaks, at most, exceed.

    Each of four passes finds two bits of the exponent. A sort would be slow, and would gather a sharded kernel.
    """
    *cuts, layers = np.cumsum([len(batch.peak) for batch in batches])

    def quarter(index: jax.Array, exponents: jax.Array) -> jax.Array:
        stride = 64 >> 2 * index
        trials = jnp.ldexp(1.0, exponents[None] - stride * np.array([[1], [2], [3]], np.int32))
        # A plain zero would let XLA hoist its comparison from the loop, and store it for every weight.
        limits = jnp.split(jnp.concatenate([jnp.minimum(trials[:1], 0), trials]), cuts, 1)
        nonzero, *counts = jnp.concatenate(list(map(_counts_above, batches, limits)), 1)
        allowed = jnp.clip(nonzero // OUTLIER_SHARE, 1, nonzero - 1)
        return exponents - sum(jnp.where(count <= allowed, stride, 0) for count in counts)

    exponents = lax.fori_loop(np.int32(0), np.int32(4), quarter, jnp.full(layers, 129, jnp.int32))
    return jnp.split(jnp.minimum(OUTLIER_FACTOR * jnp.ldexp(1.0, exponents), LARGEST_PEAK), cuts)


@jax.jit
def _means(batch: _Batch, limit: jax.Array) -> jax.Array:
    peak = jnp.where(batch.peak <= batch.spread(limit), batch.peak, 0)
    size, root = jnp.abs(batch.weights).astype(peak.dtype), jnp.sqrt(peak)
    # The zeros give each term the same type, where a `shard_map` splits only one of the two arrays.
    sums = _sums([peak + 0 * size, size + 0 * root, root + 0 * size, root * size, root * size * size])
    return lax.pmean(sums.astype(float) / math.prod(peak.shape[1:]), stacks.manual_axes(sums))


def _measure(
    weights: Sequence[jax.Array], peaks: Sequence[jax.Array], flags: Sequence[bool], shapes: Sequence[Shape]
) -> jax.Array:
    """Two rows: each layer's mean peak, and its relative quantization error."""
    batches, places = _batches(weights, peaks, flags, shapes)
    found = jnp.zeros((2, stacks.offsets(shapes)[-1]), float)
    if not batches:
        return found
    level, alpha, root, first, second = jnp.concatenate(list(map(_means, batches, _outlier_limits(batches))), 1)
    variance = (second - 2 * alpha * first) / root + alpha**2
    error = jnp.sqrt(jnp.maximum(variance, 0)) / alpha
    return found.at[:, places].set(jnp.stack([level, jnp.where((root > 0) & (alpha > 0), error, 0)]))


@functools.partial(jax.jit, static_argnums=(3, 4))  # Outside `jit`, a bare `cond` is compiled at every call.
def _measure_if(
    due: jax.Array,
    weights: Sequence[jax.Array],
    peaks: Sequence[jax.Array],
    flags: Sequence[bool],
    shapes: Sequence[Shape],
) -> jax.Array:
    def measure() -> jax.Array:
        return stacks.on_every_device(lambda weights, peaks: _measure(weights, peaks, flags, shapes), weights, peaks)

    return lax.cond(due, measure, lambda: jnp.zeros((2, stacks.offsets(shapes)[-1]), float))


def advance(
    band: Band,
    weights: Sequence[jax.Array],
    peaks: Sequence[jax.Array],
    flags: Sequence[bool],
    shapes: Sequence[Shape],
    *,
    count: jax.Array,
    correction: jax.Array,
    learning_rate: jax.Array,
    band_rate: jax.Array,
    min_learning_rate: jax.Array,
) -> Band:
    """The band for this step. `count` steps came before, and `peak / correction` is `v_hat`."""
    stacks.check_length(band.level, shapes, "band")
    due = count % REFRESH_PERIOD == 0
    parts = (slice(start, start + LEAVES_PER_BRANCH) for start in range(0, len(flags), LEAVES_PER_BRANCH))
    found = [_measure_if(due, *(tuple(each[part]) for each in (weights, peaks, flags, shapes))) for part in parts]
    level, error = jnp.concatenate(found, 1)
    level, error = jnp.where(due, level / correction, band.level), jnp.where(due, error, band.error)
    closure = band.closure + band_rate * learning_rate * error
    tightness = closure**2
    # Without a ceiling the steps can become summable, and weights stop short of the optimum.
    ceiling = jnp.maximum(learning_rate / min_learning_rate, 1) ** 2
    floor = jnp.minimum(tightness, ceiling)
    upper = jnp.where((tightness > 0) & (level > 0), level * (floor + 1 / tightness), jnp.inf)
    return Band(band.binary, level, error, closure, level * floor, upper)
