"""What the band measures in each binary layer: its mean second moment, and its quantization error."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._optim import batches, stacks
from bamsprod_optax._optim.moments import moment_dtype
from bamsprod_optax._optim.stacks import Shape

OUTLIER_SHARE, OUTLIER_FACTOR = 8, 64
LARGEST_PEAK = 2.0**96  # Sums of larger ones can overflow.


class _Batch(NamedTuple):
    """Layers of one shape, on the first axis."""

    weights: jax.Array
    peak: jax.Array  # the running maximum of the second moment

    def spread(self, values: jax.Array) -> jax.Array:
        return stacks.spread(values, self.peak.shape[:1], self.peak)


def _batches(
    weights: Sequence[jax.Array], peaks: Sequence[jax.Array], flags: Sequence[bool], shapes: Sequence[Shape]
) -> tuple[list[_Batch], np.ndarray]:
    """The layers that have a band, and the place of each in the band's vectors."""
    keys = {
        index: (jax.typeof(peak), jax.typeof(weights[index]), shapes[index])
        for index, peak in enumerate(peaks)
        if flags[index] and peak.size and (peak.size > math.prod(shapes[index]) or stacks.manual_axes(peak))
    }

    def join(leaves: Sequence[jax.Array], group: list[int]) -> jax.Array:
        joined = jnp.stack([leaves[index] for index in group])
        return joined.reshape(-1, *joined.shape[1 + len(shapes[group[0]]) :]).astype(moment_dtype(joined))

    groups = batches.group(keys)
    return [_Batch(join(weights, group), join(peaks, group)) for group in groups], stacks.places(groups, shapes)


def _sums(terms: Sequence[jax.Array]) -> jax.Array:
    """A row per term, with each layer's sum. One pass and no temporaries, where `jnp.sum` takes one of each a term."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return jnp.stack(lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), range(1, terms[0].ndim)))


@jax.jit  # Equal batches are traced once.
def _counts_above(batch: _Batch, limits: jax.Array) -> jax.Array:
    counts = _sums([(batch.peak > batch.spread(limit)).astype(jnp.int32) for limit in limits])
    return lax.psum(counts, stacks.manual_axes(counts))


def _outlier_limits(joined: Sequence[_Batch]) -> list[jax.Array]:
    """Per layer, 64 times the least power of two that an eighth of its nonzero peaks, at most, exceed.

    Each of four passes finds two bits of the exponent. A sort would be slow, and would gather a sharded kernel.
    """
    *cuts, layers = np.cumsum([len(batch.peak) for batch in joined])

    def narrow(index: jax.Array, exponents: jax.Array) -> jax.Array:
        stride = 64 >> 2 * index
        trials = jnp.ldexp(1.0, exponents[None] - stride * np.array([[1], [2], [3]], np.int32))
        # A plain zero would let XLA hoist its comparison from the loop, and store it for every weight.
        limits = jnp.split(jnp.concatenate([jnp.minimum(trials[:1], 0), trials]), cuts, 1)
        nonzero, *counts = jnp.concatenate(list(map(_counts_above, joined, limits)), 1)
        allowed = jnp.clip(nonzero // OUTLIER_SHARE, 1, nonzero - 1)
        return exponents - sum(jnp.where(count <= allowed, stride, 0) for count in counts)

    exponents = lax.fori_loop(np.int32(0), np.int32(4), narrow, jnp.full(layers, 129, jnp.int32))
    return jnp.split(jnp.minimum(OUTLIER_FACTOR * jnp.ldexp(1.0, exponents), LARGEST_PEAK), cuts)


@jax.jit
def _means(batch: _Batch, limit: jax.Array) -> jax.Array:
    """Five means of each layer, from which `_measure` gets its results. Peaks above `limit` count as 0."""
    peak = jnp.where(batch.peak <= batch.spread(limit), batch.peak, 0)
    size, root = jnp.abs(batch.weights).astype(peak.dtype), jnp.sqrt(peak)
    # The zeros give each term the same type, where a `shard_map` splits only one of the two arrays.
    sums = _sums([peak + 0 * size, size + 0 * root, root + 0 * size, root * size, root * size * size])
    return lax.pmean(sums.astype(float) / math.prod(peak.shape[1:]), stacks.manual_axes(sums))


def _measure(
    weights: Sequence[jax.Array], peaks: Sequence[jax.Array], flags: Sequence[bool], shapes: Sequence[Shape]
) -> jax.Array:
    """Two rows: each layer's mean peak, and its relative quantization error."""
    joined, places = _batches(weights, peaks, flags, shapes)
    found = jnp.zeros((2, stacks.offsets(shapes)[-1]), float)
    if not joined:
        return found
    level, alpha, root, first, second = jnp.concatenate(list(map(_means, joined, _outlier_limits(joined))), 1)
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


def measure_if(
    due: jax.Array,
    weights: Sequence[jax.Array],
    peaks: Sequence[jax.Array],
    flags: Sequence[bool],
    shapes: Sequence[Shape],
) -> jax.Array:
    """Returns a row of mean peaks and a row of quantization errors, with a column per layer. Zeros unless `due`."""
    columns = weights, peaks, flags, shapes
    parts = [_measure_if(due, *(tuple(each[part]) for each in columns)) for part in batches.branches(len(flags))]
    return jnp.concatenate(parts, 1)
