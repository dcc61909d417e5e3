"""What the band measures in a binary layer: its mean second moment, and its quantization error."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._optim import layers
from bamsprod_optax._optim.moments import moment_dtype

OUTLIER_FRACTION, OUTLIER_FACTOR = 8, 64
LARGEST_PEAK = 2.0**96  # Sums of larger ones can overflow.


def _sums(terms: Sequence[jax.Array]) -> jax.Array:
    """Each term's sum over the layer. One pass and no temporaries, where `jnp.sum` takes one of each a term."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    sums = lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), range(terms[0].ndim))
    return layers.over_shards(lax.psum, jnp.stack(sums))


def _outlier_limit(peak: jax.Array) -> jax.Array:
    """64 times the least power of two that an eighth of the nonzero peaks, at most, exceed.

    Each of four passes finds two bits of the exponent. A sort would be slow, and would gather a sharded kernel.
    """

    def narrow(index: jax.Array, exponent: jax.Array) -> jax.Array:
        stride = 64 >> 2 * index
        trials = jnp.ldexp(1.0, exponent - stride * np.array([1, 2, 3], np.int32)).astype(peak.dtype)
        # A plain zero would let XLA hoist its comparison from the loop, and store it for every weight.
        nonzero, *counts = _sums([(peak > limit).astype(jnp.int32) for limit in (jnp.minimum(trials[0], 0), *trials)])
        allowed = jnp.clip(nonzero // OUTLIER_FRACTION, 1, nonzero - 1)
        return exponent - sum(jnp.where(count <= allowed, stride, 0) for count in counts)

    exponent = lax.fori_loop(np.int32(0), np.int32(4), narrow, np.int32(129))
    return jnp.minimum(OUTLIER_FACTOR * jnp.ldexp(1.0, exponent), LARGEST_PEAK).astype(peak.dtype)


def measure(weights: jax.Array, peak: jax.Array, correction: jax.Array) -> layers.Results:
    """A layer's mean of `peak / correction` without its outliers, and its relative quantization error."""
    if layers.size(peak) == 1:
        return (), [jnp.zeros((), float)] * 2
    peak = peak.astype(moment_dtype(peak))
    peak = jnp.where(peak <= _outlier_limit(peak), peak, 0)
    size, root = jnp.abs(weights).astype(peak.dtype), jnp.sqrt(peak)
    # The zeros give each term the same type, where a `shard_map` splits only one of the two arrays.
    terms = [peak + 0 * size, size + 0 * root, root + 0 * size, root * size, root * size * size]
    level, alpha, root, first, second = _sums(terms).astype(float) / layers.size(terms[0])
    error = jnp.sqrt(jnp.maximum((second - 2 * alpha * first) / root + alpha**2, 0)) / alpha
    return (), [level / correction, jnp.where((root > 0) & (alpha > 0), error, 0)]
