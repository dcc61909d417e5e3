"""Keeps half-precision parameters moving when their steps are too small for their dtype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bamsprod_optax._optim.moments import sharded_alike

_GOLDEN = np.uint32(2654435769)  # 2**32 over the golden ratio, whose multiples spread evenly


def _dither(update: jax.Array, weights: jax.Array, count: jax.Array) -> jax.Array:
    """Rounds an update to whole units in the weight's last place, up or down, so that its mean over steps is right."""
    dtype = jnp.result_type(weights)
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize >= 4:
        return update
    step, weights = sharded_alike(jnp.asarray(update, jnp.float32), weights)
    neighbour = jnp.nextafter(weights, jnp.where(step < 0, -jnp.inf, jnp.inf).astype(dtype))
    unit = jnp.abs(neighbour.astype(jnp.float32) - weights.astype(jnp.float32))
    offset = (count.astype(jnp.uint32) * _GOLDEN >> 16).astype(jnp.float32) / 2**16
    rounded = jnp.sign(step) * jnp.floor(jnp.abs(step) / unit + offset) * unit
    # A longer step loses little to rounding, and the unit of a weight at 0 underflows.
    return jnp.where(jnp.abs(step) < 64 * unit, rounded, step).astype(dtype)


def with_dithering(tx: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer whose state holds one `count`, and adds no state. Float32 leaves are not touched."""

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = tx.update(updates, state, params, **extra)
        nodes = jax.tree.leaves(state, is_leaf=_has_count)
        count = next(node.count for node in nodes if _has_count(node))
        return jax.tree.map(lambda u, w: _dither(u, w, count), updates, params), state

    return optax.GradientTransformationExtraArgs(tx.init, update)


def _has_count(node: object) -> bool:
    return "count" in getattr(node, "_fields", ())
