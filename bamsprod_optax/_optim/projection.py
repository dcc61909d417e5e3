"""The projection of latent weights onto an interval around 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.moments import clip

LARGEST_SIZE = 1 / 3  # of a binary layer, so that its bound lies well inside the straight-through window


class ProjectLatentWeightsState(NamedTuple):
    """The state of `project_latent_weights` with a `relative_bound`."""

    size: jax.Array  # of each binary layer at the first update, and 0 before it


def latent_size(weights: jax.Array) -> jax.Array:
    """A binary layer's unit of length: the RMS of its weights, or of LeCun's initializer if that is more."""
    rms = jnp.sqrt(layers.mean(jnp.square(weights)))
    return jnp.minimum(jnp.maximum(rms, layers.matrix_shape(weights.shape)[0] ** -0.5), LARGEST_SIZE)


def is_outside_window(weights: jax.Array, signal: jax.Array) -> jax.Array:
    """Marks weights outside [-1, 1] that have no gradient. `ste_sign` passes them none, so they would never flip."""
    return (jnp.abs(weights) > 1) & (signal == 0)


def project(update: jax.Array, weights: jax.Array, bound: ArrayLike) -> layers.Results:
    """Shortens a layer's update so that no weight passes the bound, and none that is beyond it moves outward."""
    bound = jnp.asarray(bound, weights.dtype)
    # Rounding can leave a weight one ulp inside the bound, never outside it.
    low, high = -bound - weights, bound - weights
    return [clip(update.astype(low.dtype), jnp.where(low > 0, 0, low), jnp.where(high < 0, 0, high))], ()


def return_and_project(update: jax.Array, weights: jax.Array, bound: ArrayLike) -> layers.Results:
    """`project`, after shrinking the weights outside the window by the layer's longest step, taken as a fraction."""
    update, size = update.astype(weights.dtype), jnp.abs(weights)
    longest = jnp.abs(layers.sample(update)).max().astype(update.dtype)  # A pass over all would cost a tenth of a step.
    inward = -jnp.sign(weights) * jnp.minimum(longest * size, size - 1 + longest)
    return project(jnp.where(is_outside_window(weights, update), inward, update), weights, bound)


def _measure_size(weights: jax.Array) -> layers.Results:
    return (), [latent_size(weights)]


def project_latent_weights(
    binary: masks.Mask = None,
    *,
    bound: float = 1.0,
    relative_bound: float | None = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Shortens updates so that binary leaves stay in [-bound, bound]. It must come last in a chain.

    A weight that starts outside, as a pretrained one may, is not clipped, but can only move inward. One beyond
    [-1, 1] that gets no update, while others in its layer do, is moved inward until `ste_sign` passes it a gradient.

    Args:
        binary: Which leaves are binary; see `binary_mask`.
        bound: The largest magnitude of a latent weight.
        relative_bound: Each layer also stays within this many times its RMS at the first update.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> tx = optax.chain(optax.sgd(1.0), project_latent_weights())
        >>> params = {"binary_kernel": jnp.array(0.5), "bias": jnp.array(0.5)}
        >>> updates, _ = tx.update({"binary_kernel": -2.0, "bias": -2.0}, tx.init(params), params)
        >>> jax.tree.map(float, optax.apply_updates(params, updates))
        {'bias': 2.5, 'binary_kernel': 1.0}
    """
    _checks.in_range("bound", bound, 0, open_low=True)
    if relative_bound is not None:
        _checks.in_range("relative_bound", relative_bound, 0, open_low=True)

    def init(params: optax.Params) -> optax.OptState:
        masks.check_binary_leaves(params, binary)
        size = layers.zeros(layers.of(params, binary, stacked)[1])
        return optax.EmptyState() if relative_bound is None else ProjectLatentWeightsState(size)

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, optax.OptState]:
        _checks.needs_params(params, "project_latent_weights")
        (steps, structure), weights = jax.tree.flatten(updates), jax.tree.leaves(params)
        flags, stacks = layers.of(params, binary, stacked)
        options, bounds = layers.only(flags), layers.zeros(stacks) + bound
        if relative_bound is not None:
            (size,) = state  # type: ignore[misc]
            size = layers.measure_if(~size.any(), size, _measure_size, stacks, [weights], (), options)
            state, bounds = ProjectLatentWeightsState(size), jnp.minimum(relative_bound * size, bound)
        (steps, _weights), _measured = layers.map_layers(
            return_and_project, stacks, [steps, weights], [bounds], (), options
        )
        return jax.tree.unflatten(structure, steps), state

    return optax.GradientTransformationExtraArgs(init, update)
