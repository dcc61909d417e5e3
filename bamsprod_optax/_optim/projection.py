"""The box [-1, 1] around latent weights."""

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.moments import clip, sharded_alike


def stranded(weights: jax.Array, signal: jax.Array) -> jax.Array:
    """Weights that start outside the box, where `ste_sign` passes no gradient, and so would never flip."""
    return (jnp.abs(weights) > 1) & (signal == 0)


def largest(x: jax.Array) -> jax.Array:
    return jax.lax.pmax(jnp.abs(x).max(initial=0), stacks.manual_axes(x))


@jax.jit  # Equal leaves are traced once.
def project(update: jax.Array, weights: jax.Array, box: jax.Array | None = None) -> jax.Array:
    update, weights = sharded_alike(update, weights)
    # Rounding can leave a weight one ulp inside the bound, never outside it.
    low, high = (-1 - weights, 1 - weights) if box is None else (-box - weights, box - weights)
    return clip(jnp.asarray(update, low.dtype), jnp.where(low > 0, 0, low), jnp.where(high < 0, 0, high))


@jax.jit
def recall(update: jax.Array, weights: jax.Array) -> jax.Array:
    update, weights = sharded_alike(jnp.asarray(update, jnp.result_type(weights)), weights)
    return jnp.where(stranded(weights, update), -jnp.sign(weights) * largest(update), update)


def projection(binary: masks.Mask, *, recalls: bool) -> optax.GradientTransformationExtraArgs:
    """`recall` costs a pass over the updates, so a rule that brings stranded weights back itself leaves it off."""

    def init(params: optax.Params) -> optax.EmptyState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        masks.check_latent_dtypes(params, flags)
        return optax.EmptyState()

    def shorten(update: jax.Array, weights: jax.Array, flag: bool) -> jax.Array:
        return project(recall(update, weights) if recalls else update, weights) if flag else update

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, optax.EmptyState]:
        _checks.needs_params(params, "project_latent_weights")
        return jax.tree.map(shorten, updates, params, masks.binary_mask(params, binary)), state

    return optax.GradientTransformationExtraArgs(init, update)


def project_latent_weights(binary: masks.Mask = None) -> optax.GradientTransformationExtraArgs:
    """Shortens updates so that binary leaves stay in [-1, 1]. It must come last in a chain.

    A weight that starts outside, as a pretrained one may, is not clipped, but can only move inward.
    If it gets no update while others in its leaf do, it moves inward by the longest of their steps.

    Args:
        binary: Which leaves are binary; see `binary_mask`.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), project_latent_weights())
        >>> params = {"binary_kernel": jnp.array(0.5), "bias": jnp.array(0.5)}
        >>> updates, _ = tx.update({"binary_kernel": -2.0, "bias": -2.0}, tx.init(params), params)
        >>> jax.tree.map(float, optax.apply_updates(params, updates))
        {'bias': 2.5, 'binary_kernel': 1.0}
    """
    return projection(binary, recalls=True)
