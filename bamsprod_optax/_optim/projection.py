"""The projection of latent weights onto a box around 0."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.moments import clip, sharded_alike


def is_stranded(weights: jax.Array, signal: jax.Array) -> jax.Array:
    """Marks weights outside [-1, 1] that have no gradient. `ste_sign` passes them none, so they would never flip."""
    return (jnp.abs(weights) > 1) & (signal == 0)


def largest_magnitude(x: jax.Array) -> jax.Array:
    """The largest magnitude in the whole leaf, even inside `shard_map`."""
    return stacks.max_over_shards(jnp.abs(x).max(initial=0))


@jax.jit  # Equal leaves are traced once.
def project(update: jax.Array, weights: jax.Array, bound: ArrayLike) -> jax.Array:
    """Shortens an update so that no weight leaves the box, and none that is outside it moves outward."""
    update, weights = sharded_alike(update, weights)
    bound = jnp.asarray(bound, weights.dtype)
    # Rounding can leave a weight one ulp inside the bound, never outside it.
    low, high = -bound - weights, bound - weights
    return clip(jnp.asarray(update, low.dtype), jnp.where(low > 0, 0, low), jnp.where(high < 0, 0, high))


@jax.jit
def return_stranded(update: jax.Array, weights: jax.Array) -> jax.Array:
    """Shrinks stranded weights by the leaf's longest step, taken as a share, until they are just inside [-1, 1]."""
    update, weights = sharded_alike(jnp.asarray(update, jnp.result_type(weights)), weights)
    longest, size = largest_magnitude(update), jnp.abs(weights)
    inward = -jnp.sign(weights) * jnp.minimum(longest * size, size - 1 + longest)
    return jnp.where(is_stranded(weights, update), inward, update)


def projection(binary: masks.Mask, bound: float, *, returns_stranded: bool) -> optax.GradientTransformationExtraArgs:
    """The link. `return_stranded` costs a pass over the updates, so a chain whose band does that job leaves it out."""

    def init(params: optax.Params) -> optax.EmptyState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        masks.check_latent_dtypes(params, flags)
        return optax.EmptyState()

    def shorten(update: jax.Array, weights: jax.Array, is_binary: bool) -> jax.Array:
        if not is_binary:
            return update
        return project(return_stranded(update, weights) if returns_stranded else update, weights, bound)

    def update(
        updates: optax.Updates, state: optax.EmptyState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, optax.EmptyState]:
        _checks.needs_params(params, "project_latent_weights")
        return jax.tree.map(shorten, updates, params, masks.binary_mask(params, binary)), state

    return optax.GradientTransformationExtraArgs(init, update)


def project_latent_weights(binary: masks.Mask = None, *, bound: float = 1.0) -> optax.GradientTransformationExtraArgs:
    """Shortens updates so that binary leaves stay in [-bound, bound]. It must come last in a chain.

    A weight that starts outside, as a pretrained one may, is not clipped, but can only move inward. One beyond
    [-1, 1] that gets no update, while others in its leaf do, is moved inward until `ste_sign` passes it a gradient.

    Args:
        binary: Which leaves are binary; see `binary_mask`.
        bound: The largest magnitude of a latent weight.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), project_latent_weights())
        >>> params = {"binary_kernel": jnp.array(0.5), "bias": jnp.array(0.5)}
        >>> updates, _ = tx.update({"binary_kernel": -2.0, "bias": -2.0}, tx.init(params), params)
        >>> jax.tree.map(float, optax.apply_updates(params, updates))
        {'bias': 2.5, 'binary_kernel': 1.0}
    """
    _checks.in_range("bound", bound, 0, open_low=True)
    return projection(binary, bound, returns_stranded=True)
