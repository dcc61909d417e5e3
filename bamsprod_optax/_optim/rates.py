"""A learning rate and a box for each layer, from that layer alone. docs/auto.md has the rules."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from bamsprod_optax import _checks
from bamsprod_optax._optim import batches, masks, projection, stacks
from bamsprod_optax._optim.stacks import Shape

LARGEST_BINARY_SIZE = 1 / 3
LARGEST_MATRIX_RATE, LARGEST_SPARSE_RATE = 0.1, 0.15  # The second is times the root of the share that moves.
SMALLEST_RELATIVE_RATE = 0.02  # of a real matrix, over the standard deviation of its weights


class _BaseRates(NamedTuple):
    binary: float
    kernel: float
    vector: float


class ScaleByLayerRatesState(NamedTuple):
    """The state of `scale_by_layer_rates`."""

    rate: jax.Array  # per leaf in flattening order, or per layer of a stack; 0 until its first update


def _binary_sizes(weights: jax.Array, rows: int) -> jax.Array:
    rms = jnp.sqrt(stacks.mean(jnp.square(weights), weights.shape[:1]))
    return jnp.minimum(jnp.maximum(rms, rows**-0.5), LARGEST_BINARY_SIZE)


def _matrix_rates(weights: jax.Array, updates: jax.Array, base: _BaseRates) -> jax.Array:
    """The rates of real kernels or embeddings. A layer whose update is 0 gets 0, and so is measured again."""
    (_, rows, columns), mean = weights.shape, functools.partial(stacks.mean, stack=weights.shape[:1])
    std = jnp.sqrt(jnp.maximum(mean(jnp.square(weights)) - mean(weights) ** 2, 0))
    # Initializers set the variance to about 1 / inputs: the rows of a kernel, or the columns of an embedding.
    inputs = jnp.clip(std**-2, min(rows, columns), rows)
    # An adaptive first step has one length wherever there is a gradient, so this is the share of those entries.
    square = mean(jnp.square(updates))
    active = mean(jnp.abs(updates)) ** 2 / square
    rate = jnp.maximum(base.kernel / inputs, SMALLEST_RELATIVE_RATE * std) / active
    # An adaptive step already lengthens for a row that is seldom used.
    rate = jnp.minimum(rate, LARGEST_SPARSE_RATE * jnp.sqrt(active))
    # A stack of biases or of norms' scales is a matrix too. Its weights start equal, so it is held to a vector's rate.
    return jnp.where(square > 0, jnp.minimum(rate, jnp.clip(std, base.vector, LARGEST_MATRIX_RATE)), 0)


def _batch_rates(
    weights: Sequence[jax.Array], updates: Sequence[jax.Array], base: _BaseRates, is_binary: bool, stack: Shape
) -> jax.Array:
    """The rate of each layer in a batch of equal leaves."""
    layers = len(weights) * int(np.prod(stack))
    rows, columns = stacks.as_matrix(weights[0].shape[len(stack) :])

    def joined(leaves: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack(leaves).reshape(layers, rows, columns).astype(float)

    if is_binary:
        return base.binary * _binary_sizes(joined(weights), max(rows, 1))
    if rows > 1 and columns:
        return _matrix_rates(joined(weights), joined(updates), base)
    return jnp.full(layers, base.vector, float)


@functools.partial(jax.jit, static_argnums=(4, 5))  # Outside `jit`, a bare `cond` is compiled at every call.
def _measure_missing(
    rates: jax.Array,
    base: _BaseRates,
    weights: Sequence[jax.Array],
    updates: Sequence[jax.Array | None],
    flags: Sequence[bool],
    shapes: Sequence[Shape],
) -> jax.Array:
    def measure(weights: Sequence[jax.Array], updates: Sequence[jax.Array]) -> jax.Array:
        keys = {i: (jax.typeof(weights[i]), flags[i], shapes[i]) for i in range(len(weights))}
        groups = batches.group(keys)
        found = [
            _batch_rates([weights[i] for i in batch], [updates[i] for i in batch], base, *keys[batch[0]][1:])
            for batch in groups
        ]
        return jnp.concatenate(found)[np.argsort(stacks.places(groups, shapes))]

    def fill() -> jax.Array:
        return jnp.where(rates == 0, stacks.on_every_device(measure, weights, updates), rates)

    return lax.cond((rates == 0).any(), fill, lambda: rates)


@functools.partial(jax.jit, static_argnums=(0, 1))  # Equal leaves are traced once.
def _scale(
    is_binary: bool,
    stack: Shape,
    update: jax.Array,
    weights: jax.Array,
    start: jax.Array,
    rates: jax.Array,
    box: float | None,
) -> tuple[jax.Array]:
    (rate,) = stacks.entries([rates], start, stack, update)
    update = rate * update
    if box is None or not is_binary:
        return (update,)
    if not stacks.is_matrix(weights.shape[len(stack) :]):  # `orthogonalize` does it for a matrix, at less cost.
        update = projection.return_stranded(update, weights)
    # The box stays within the window in which `ste_sign` passes a gradient.
    return (projection.project(update, weights, jnp.minimum(rate * jnp.asarray(box, rate.dtype), 1)),)


def scale_by_layer_rates(
    *,
    binary_rate: float = 0.125,
    kernel_rate: float = 2.0,
    vector_rate: float = 0.02,
    box: float | None = 3.0,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each layer's update by a learning rate of its own.

    A layer's rate is set once, at its first update, from its shape, its weights and which of them that update moves.
    So weights may be loaded after `init`, and no name or other leaf plays a part.

    Args:
        binary_rate: The rate of a binary layer, over the RMS of its weights.
        kernel_rate: The rate of a real kernel or an embedding, times its number of inputs.
        vector_rate: The rate of biases and other vectors.
        box: Binary layers are then projected to within this many times their first RMS, and at most [-1, 1], so
            this link must come last. With `None` it only multiplies, and `project_latent_weights` can follow.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> params, tx = {"binary_kernel": jnp.full((64, 64), 0.25), "bias": jnp.zeros(64)}, scale_by_layer_rates()
        >>> _, state = tx.update(params, tx.init(params), params)
        >>> [f"{rate:.3f}" for rate in state.rate]
        ['0.020', '0.031']
    """
    base = _BaseRates(binary_rate, kernel_rate, vector_rate)
    for name, value in base._asdict().items():
        _checks.in_range(f"{name}_rate", value, 0, open_low=True)
    if box is not None:
        _checks.in_range("box", box, 0, open_low=True)
    box_in_rates = None if box is None else box / binary_rate

    def layers(params: optax.Params | None) -> tuple[list[bool], list[Shape]]:
        flags = masks.binary_flags(params, binary)
        return flags, stacks.stack_shapes(params, stacked, flags, real=True)

    def init(params: optax.Params) -> ScaleByLayerRatesState:
        flags, shapes = layers(params)
        masks.warn_if_none(flags)
        masks.check_latent_dtypes(params, flags)
        return ScaleByLayerRatesState(jnp.zeros(max(stacks.offsets(shapes)[-1], 1), float))

    def update(
        updates: optax.Updates, state: ScaleByLayerRatesState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByLayerRatesState]:
        _checks.needs_params(params, "scale_by_layer_rates")
        flags, shapes = layers(params)
        if not flags:
            return updates, state
        stacks.check_length(state.rate, shapes, "rate")
        (steps, structure), weights, starts = jax.tree.flatten(updates), jax.tree.leaves(params), stacks.offsets(shapes)
        real_steps = [None if flag else step for step, flag in zip(steps, flags, strict=True)]
        parts = [
            _measure_missing(
                state.rate[starts[part.start] : starts[part.stop]],
                base,
                *(tuple(each[part]) for each in (weights, real_steps, flags, shapes)),
            )
            for part in batches.branches(len(flags))
        ]
        rates = jnp.concatenate(parts)
        scale, options = functools.partial(_scale, rates=rates, box=box_in_rates), list(zip(flags, shapes, strict=True))
        scaled = [
            step
            for (step,) in batches.map_leaves(scale, options, steps, weights, list(np.array(starts[:-1], np.int32)))
        ]
        return jax.tree.unflatten(structure, scaled), ScaleByLayerRatesState(rates)

    return optax.GradientTransformationExtraArgs(init, update)
