"""Gradients in units of their layer's recent size."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bamsprod_optax._optim import batches, masks, stacks
from bamsprod_optax._optim.moments import bounded, moment_dtype
from bamsprod_optax._optim.stacks import Shape

MEMORY_POWER = 10  # The mean covers about the last tenth of the steps so far.


class NormalizeGradientsState(NamedTuple):
    """The state of `normalize_gradients`, with an entry per leaf in flattening order, or per layer of a stack."""

    log_size: jax.Array  # the running mean of the logarithm of the gradient's RMS
    nonzero_steps: jax.Array


@functools.partial(jax.jit, static_argnames="stack")  # Equal batches are traced once.
def _mean_squares(gradients: Sequence[jax.Array], stack: Shape) -> jax.Array:
    def measure(gradients: Sequence[jax.Array]) -> jax.Array:
        joined = jnp.stack(gradients)
        return stacks.mean(jnp.square(bounded(joined.astype(moment_dtype(joined)))), (len(gradients), *stack))

    return stacks.on_every_device(measure, gradients).ravel().astype(float)


@functools.partial(jax.jit, static_argnums=0)
def _scale(stack: Shape, gradient: jax.Array, start: jax.Array, factors: jax.Array) -> tuple[jax.Array]:
    gradient = bounded(jnp.asarray(gradient, moment_dtype(gradient)))
    return (stacks.entries([factors], start, stack, gradient)[0] * gradient,)


def normalize_gradients(
    *, binary: masks.Mask = None, stacked: stacks.Stacked = None
) -> optax.GradientTransformationExtraArgs:
    """Divides each layer's gradient by the geometric mean of its RMS over about the last tenth of the run.

    Gradients often shrink many times over in the first steps. A running maximum after this link does not see that, so
    it does not shorten all later steps. The memory keeps growing, so rare large gradients keep their weight.

    Args:
        binary: Which leaves are binary; see `binary_mask`. It only settles what an int for `stacked` covers.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

    Examples:
        >>> tx, gradient = normalize_gradients(), jnp.array([3e-6, -3e-6])
        >>> print(tx.update(gradient, tx.init(gradient))[0].round(3))
        [ 1. -1.]
    """

    def layers(tree: optax.Params) -> list[Shape]:
        return stacks.stack_shapes(tree, stacked, masks.binary_flags(tree, binary), real=True)

    def init(params: optax.Params) -> NormalizeGradientsState:
        size = max(stacks.offsets(layers(params))[-1], 1)
        return NormalizeGradientsState(jnp.zeros(size, float), jnp.zeros(size, float))

    def update(
        updates: optax.Updates, state: NormalizeGradientsState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, NormalizeGradientsState]:
        (gradients, structure), shapes = jax.tree.flatten(updates), layers(updates)
        if not gradients:
            return updates, state
        stacks.check_length(state.log_size, shapes, "log_size")
        groups = batches.group({index: (jax.typeof(leaf), shapes[index]) for index, leaf in enumerate(gradients)})
        found = [_mean_squares([gradients[index] for index in group], shapes[group[0]]) for group in groups]
        squares = jnp.concatenate(found)[np.argsort(stacks.places(groups, shapes))]
        steps = jnp.where(squares > 0, state.nonzero_steps + 1, state.nonzero_steps)
        change = MEMORY_POWER / (steps + MEMORY_POWER - 1) * (jnp.log(squares) / 2 - state.log_size)
        log_size = state.log_size + jnp.where(squares > 0, change, 0)
        scale = functools.partial(_scale, factors=jax.lax.optimization_barrier(jnp.exp(-log_size)))
        starts = list(np.array(stacks.offsets(shapes)[:-1], np.int32))
        scaled = batches.map_leaves(scale, [(shape,) for shape in shapes], gradients, starts)
        return jax.tree.unflatten(structure, [leaf for (leaf,) in scaled]), NormalizeGradientsState(log_size, steps)

    return optax.GradientTransformationExtraArgs(init, update)
