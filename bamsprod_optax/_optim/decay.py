"""Decoupled weight decay."""

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks


def add_weight_decay(weight_decay: float, mask: masks.Mask) -> optax.GradientTransformationExtraArgs:
    """`optax.add_decayed_weights`, with a state that its arguments never change, and masks as `binary=` takes them."""
    _checks.in_range("weight_decay", weight_decay, 0)

    def decayed(params: optax.Params | None) -> optax.Params:
        return masks.resolve(params, True if mask is None else mask, "mask")

    def init(params: optax.Params) -> optax.EmptyState:
        decayed(params)  # Refuse a bad mask now, not at the first step.
        return optax.EmptyState()

    def decay(step: jax.Array, weights: jax.Array, decays: bool, is_logarithm: bool) -> jax.Array:
        # To shrink a learned scale by a fraction, subtract that fraction from its logarithm.
        return step + jnp.asarray(weight_decay, step.dtype) * (1 if is_logarithm else weights) if decays else step

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, optax.EmptyState]:
        if not isinstance(weight_decay, jax.Array) and weight_decay == 0:
            return updates, state
        _checks.needs_params(params, "weight_decay")
        return jax.tree.map(decay, updates, params, decayed(params), masks.learned_scales(params)), state

    return optax.GradientTransformationExtraArgs(init, update)
