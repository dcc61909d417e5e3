"""A learning rate and a box for each layer, from its shape and its first weights. docs/auto.md has the rules."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, projection, stacks
from bamsprod_optax._optim.muon import as_matrix, is_matrix
from bamsprod_optax._optim.stacks import Shape

BOX, BINARY_RATE = 3, 1 / 8  # times the layer's size
KERNEL_RATE, LARGEST_KERNEL_RATE = 2.0, 0.03  # the first over the number of inputs
EMBEDDING_RATE, LARGEST_EMBEDDING_RATE = 1.0, 0.3  # the first times the layer's size
VECTOR_RATE = 0.02


class ScaleByLayerRatesState(NamedTuple):
    """The state of `scale_by_layer_rates`."""

    rate: jax.Array  # one entry per leaf in flattening order, or per layer of a stack


@functools.partial(jax.jit, static_argnums=(1, 2))  # Equal leaves are compiled once.
def _rate(w: jax.Array, kind: str, stack: Shape) -> jax.Array:
    shape = w.shape[len(stack) :]
    inputs, outputs = (max(size, 1) for size in as_matrix(shape))
    rms = jnp.sqrt(stacks.mean(jnp.square(w.astype(float)), stack))
    rate: jax.Array | float
    if kind == "binary":  # The box stays within the window in which `ste_sign` passes a gradient.
        rate = BINARY_RATE * jnp.minimum(jnp.maximum(rms, inputs**-0.5), 1 / BOX)
    elif not is_matrix(shape):
        rate = VECTOR_RATE
    elif kind == "embedding":
        rate = jnp.minimum(EMBEDDING_RATE * jnp.maximum(rms, outputs**-0.5), LARGEST_EMBEDDING_RATE)
    else:
        rate = min(KERNEL_RATE / inputs, LARGEST_KERNEL_RATE)
    return jnp.broadcast_to(jnp.asarray(rate, float), stack).ravel()


@functools.partial(jax.jit, static_argnums=(4, 5))
def _scale(update: jax.Array, w: jax.Array, rates: jax.Array, start: jax.Array, flag: bool, stack: Shape) -> jax.Array:
    (rate,) = stacks.entries([rates], start, stack, update)
    if not flag:
        return rate * update
    # An orthogonalized update reaches even the weights that have no gradient.
    update = rate * update if is_matrix(w.shape[len(stack) :]) else projection.recall(rate * update, w)
    return projection.project(update, w, jnp.minimum(rate * (BOX / BINARY_RATE), 1))


def scale_by_layer_rates(
    *, binary: masks.Mask = None, stacked: stacks.Stacked = None
) -> optax.GradientTransformationExtraArgs:
    """Multiplies each layer's update by a rate of its own, and keeps binary layers in a box. It must come last.

    `init` sets both from the layer's shape and weights. The box is three times their RMS, and at most [-1, 1].
    A weight that starts outside it can only move inward.

    Args:
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_muon`.

    Examples:
        >>> params = {"binary_kernel": jnp.full((64, 64), 0.25), "bias": jnp.zeros(64)}
        >>> [f"{rate:.3f}" for rate in scale_by_layer_rates().init(params).rate]
        ['0.020', '0.031']
    """

    def layers(params: optax.Params | None) -> tuple[list[bool], list[Shape]]:
        flags = masks.binary_flags(params, binary)
        return flags, stacks.stack_shapes(params, stacked, flags, real=True)

    def init(params: optax.Params) -> ScaleByLayerRatesState:
        (flags, shapes), weights = layers(params), jax.tree.leaves(params)
        masks.warn_if_none(flags)
        masks.check_latent_dtypes(params, flags)
        tables = _untied_embeddings(params)
        kinds = [
            "binary" if flag else "embedding" if table else "real" for flag, table in zip(flags, tables, strict=True)
        ]

        def measure(weights: list[jax.Array]) -> jax.Array:
            return jnp.concatenate(list(map(_rate, weights, kinds, shapes)) or [jnp.zeros(1, float)])

        return ScaleByLayerRatesState(stacks.on_every_device(measure, weights))

    def update(
        updates: optax.Updates, state: ScaleByLayerRatesState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByLayerRatesState]:
        _checks.needs_params(params, "scale_by_layer_rates")
        flags, shapes = layers(params)
        stacks.check_length(state.rate, shapes, "rate")
        places = iter(zip(stacks.offsets(shapes), flags, shapes, strict=False))
        return jax.tree.map(lambda u, w: _scale(u, w, state.rate, *next(places)), updates, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def _untied_embeddings(params: optax.Params) -> list[bool]:
    """Leaves named `embedding`, if a head as large as one of them shows that it does not also make the logits."""
    named = [name.rpartition("/")[2] == "embedding" for name in masks.leaf_names(params)]
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    heads = {shape[-1] for shape, table in zip(shapes, named, strict=True) if len(shape) == 2 and not table}
    largest = max((shape for shape, table in zip(shapes, named, strict=True) if table), key=math.prod, default=())
    return [table and len(largest) == 2 and largest[0] in heads for table in named]
