"""A guard against one huge gradient, which a second moment would never forget."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bamsprod_optax._optim import batches, stacks
from bamsprod_optax._optim.moments import bounded, moment_dtype

SMALLEST_LIMIT = 100.0  # of a squared gradient, over the second moment


def _maxima(first: tuple[jax.Array, ...], second: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    return tuple(map(lax.max, first, second))


@jax.jit  # Equal batches are traced once.
def _largest_of_batch(gradients: Sequence[jax.Array], second_moments: Sequence[jax.Array]) -> jax.Array:
    """Two rows: each leaf's largest gradient, and its largest second moment."""
    dtype = moment_dtype(second_moments[0])
    gradient, moment = (jnp.stack(leaves).astype(dtype) for leaves in (gradients, second_moments))
    # The zeros give both terms the same type, where a `shard_map` splits only one of the two arrays.
    terms = jnp.abs(gradient) + jnp.zeros_like(moment), moment + jnp.zeros_like(gradient)
    # One pass for both, where `jnp.max` takes a pass and a temporary for each.
    largest = jnp.stack(lax.reduce(terms, (jnp.zeros((), dtype),) * 2, _maxima, range(1, moment.ndim)))
    return stacks.max_over_shards(lax.stop_gradient(largest)).astype(float)


def _largest(gradients: Sequence[jax.Array], second_moments: Sequence[jax.Array]) -> jax.Array:
    pairs = enumerate(zip(second_moments, gradients, strict=True))
    groups = batches.group({index: (jax.typeof(moment), jax.typeof(gradient)) for index, (moment, gradient) in pairs})
    parts = [_largest_of_batch([gradients[i] for i in batch], [second_moments[i] for i in batch]) for batch in groups]
    return jnp.concatenate(parts, 1)[:, np.argsort(np.concatenate(groups))]


def spike_factors(
    gradients: Sequence[jax.Array],
    second_moments: Sequence[jax.Array],
    correction: ArrayLike,
    b2: ArrayLike,
    is_second_step: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Returns each leaf's factor for its new gradient, and for its earlier ones. Both are 1 unless there is a spike.

    A spike is a gradient that would more than double the leaf's largest `second_moment / correction`, and is over 10
    times its root. It is scaled down so that it only doubles `second_moment`, or to 10 times that root if that is more.
    The first gradient has none before it, so the second judges it.
    """
    if not gradients:
        return jnp.ones(0), jnp.ones(0)
    new, old = stacks.on_every_device(_largest, gradients, second_moments)
    new, old = bounded(new), jnp.sqrt(old / correction)
    limit, target = (jnp.sqrt(jnp.maximum(share / (1 - b2), SMALLEST_LIMIT)) for share in (1, correction))
    comparable = (new > 0) & (old > 0)
    factors = (
        jnp.where(comparable & (new > limit * old), target * old / new, 1),
        jnp.where(comparable & is_second_step & (old > limit * new), target * new / old, 1),
    )
    return lax.optimization_barrier(factors)  # Otherwise XLA repeats this arithmetic in every leaf's loops.
