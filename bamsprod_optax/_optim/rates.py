"""A learning rate for each layer, from that layer alone. docs/auto.md has the rules."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks, projection

FULL_RATE_WIDTH = 64  # A wider binary layer gets a lower rate.
LARGEST_MATRIX_RATE = 0.1
SMALLEST_RELATIVE_RATE = 0.04  # of a full-precision layer, over the RMS of its weights


class ScaleByLayerRatesState(NamedTuple):
    """The state of `scale_by_layer_rates`."""

    rate: jax.Array  # of each layer; 0 until its first update


def width_factor(weights: jax.Array) -> float:
    """The blocks' updates are correlated, so their spectral norms add. This keeps the sum the same at any width."""
    return min(FULL_RATE_WIDTH / min(layers.matrix_shape(weights.shape)), 1) ** 0.5


def _active_fraction(update: jax.Array) -> jax.Array:
    """The fraction of the entries that have a gradient. Weight decay moves the others too, but by far less."""
    return layers.mean(64 * jnp.square(update) > layers.mean(jnp.square(update)))


def _matrix_rate(weights: jax.Array, update: jax.Array, kernel_rate: jax.Array, vector_rate: jax.Array) -> jax.Array:
    """The rate of a full-precision kernel or embedding."""
    rows, columns = layers.matrix_shape(weights.shape)
    std = jnp.sqrt(jnp.maximum(layers.mean(jnp.square(weights)) - layers.mean(weights) ** 2, 0))
    # Initializers set the variance to about 1 / inputs: the rows of a kernel, or the columns of an embedding.
    inputs = jnp.clip(std**-2, min(rows, columns), rows)
    rate = kernel_rate / inputs / _active_fraction(update)
    # A stack of biases or of norms' scales is a matrix too. Its weights start equal, so it is held to a vector's rate.
    return jnp.minimum(rate, jnp.clip(std, vector_rate, LARGEST_MATRIX_RATE))


def _measure_rate(
    is_binary: bool, weights: jax.Array, update: jax.Array, binary: jax.Array, kernel: jax.Array, vector: jax.Array
) -> layers.Results:
    if is_binary:
        return (), [binary * width_factor(weights) * projection.latent_size(weights)]
    weights, is_vector = weights.astype(float), layers.matrix_shape(weights.shape)[0] == 1
    rate = vector if is_vector else _matrix_rate(weights, update.astype(float), kernel, vector)
    least = SMALLEST_RELATIVE_RATE * jnp.sqrt(layers.mean(jnp.square(weights)))
    return (), [jnp.where(rate > 0, jnp.maximum(rate, least), 0)]  # A matrix whose update is 0 is measured again.


def _scale(
    is_clipped: bool, update: jax.Array, weights: jax.Array, rate: jax.Array, bound: jax.Array
) -> layers.Results:
    update = rate.astype(update.dtype) * update
    if not is_clipped:
        return [update], ()
    return projection.return_and_project(update, weights, jnp.minimum(bound * rate / width_factor(weights), 1))


def scale_by_layer_rates(
    *,
    binary_rate: float = 0.18,
    kernel_rate: float = 2.0,
    vector_rate: float = 0.04,
    box: float | None = 2.0,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each layer's update by a learning rate of its own.

    A layer's rate is set once, at its first update, from its shape, its weights and which of them that update moves.
    So weights may be loaded after `init`, and no name or other leaf plays a part.

    Args:
        binary_rate: The rate of a binary layer, over the RMS of its weights.
        kernel_rate: The rate of a full-precision kernel or an embedding, times its number of inputs.
        vector_rate: The rate of biases and other vectors.
        box: Binary layers are then projected as by `project_latent_weights(relative_bound=box)`, so this must come
            last. With `None` it only multiplies.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> params, tx = {"binary_kernel": jnp.full((64, 64), 0.25), "bias": jnp.zeros(64)}, scale_by_layer_rates()
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> [f"{rate:.3f}" for rate in state.rate]
        ['0.040', '0.045']
    """
    base = {"binary_rate": binary_rate, "kernel_rate": kernel_rate, "vector_rate": vector_rate}
    for name, value in (base | ({} if box is None else {"box": box})).items():
        _checks.in_range(name, value, 0, open_low=True)

    def init(params: optax.Params) -> ScaleByLayerRatesState:
        masks.check_binary_leaves(params, binary)
        return ScaleByLayerRatesState(layers.zeros(layers.of(params, binary, stacked)[1]))

    def update(
        updates: optax.Updates, state: ScaleByLayerRatesState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByLayerRatesState]:
        _checks.needs_params(params, "scale_by_layer_rates")
        (steps, structure), weights = jax.tree.flatten(updates), jax.tree.leaves(params)
        flags, stacks = layers.of(params, binary, stacked)
        # An update that enters a `cond` must be stored whole, and a binary layer's rate does not depend on it.
        arrays = [weights, [leaf if flag else step for leaf, step, flag in zip(weights, steps, flags, strict=True)]]
        shared, missing = [jnp.asarray(rate, float) for rate in base.values()], state.rate == 0
        found = layers.measure_if(missing.any(), state.rate, _measure_rate, stacks, arrays, shared, list(zip(flags)))
        rates, options = jnp.where(missing, found, state.rate), [(flag and box is not None,) for flag in flags]
        bound = 0.0 if box is None else box / binary_rate
        (steps, _weights), _measured = layers.map_layers(_scale, stacks, [steps, weights], [rates], [bound], options)
        return jax.tree.unflatten(structure, steps), ScaleByLayerRatesState(rates)

    return optax.GradientTransformationExtraArgs(init, update)
