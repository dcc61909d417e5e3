"""Groups of a kernel's inputs that share a word or a scale. `axes` are the input axes, read in row-major order."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._quant import sharding

Axes = tuple[int, ...]
Shape = tuple[int, ...]


def check_size(size: object) -> None:
    if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
        raise ValueError(f"`group_size` is {size!r}. Pass a positive int, such as 128.")


def coarse_shape(shape: Shape, axes: Axes, size: int) -> Shape:
    """The shape with one entry for each group. It keeps the kernel's axes, so the kernel's `PartitionSpec` fits it."""
    coarse = list(shape)
    if axes and shape[axes[-1]] % size == 0:
        coarse[axes[-1]] //= size
        return tuple(coarse)
    for axis in axes:
        coarse[axis] = -(-math.prod(shape[axis] for axis in axes) // size) if axis == axes[0] else 1
    return tuple(coarse)


def _split(w: jax.Array, axes: Axes, size: int) -> jax.Array:
    """Reshapes a kernel to (groups, size, *outputs)."""
    moved, inputs = jnp.moveaxis(w, axes, range(len(axes))), math.prod(w.shape[axis] for axis in axes)
    if inputs % size:
        raise ValueError(f"The kernel has {inputs} inputs, so `group_size` cannot be {size}. Choose a divisor.")
    return moved.reshape(inputs // size, size, *moved.shape[len(axes) :])


def _join(blocks: jax.Array, axes: Axes, shape: Shape) -> jax.Array:
    """The inverse of `_split`."""
    return jnp.moveaxis(blocks.reshape(*(shape[axis] for axis in axes), *blocks.shape[2:]), range(len(axes)), axes)


def reduce(function: Callable[..., jax.Array], w: jax.Array, axes: Axes, size: int) -> jax.Array:
    """Reduces each group with `function`, such as `jnp.mean`. The result has the `coarse_shape`."""
    shape = coarse_shape(w.shape, axes, size)
    return sharding.with_auto_axes(
        lambda w: _join(function(_split(w, axes, size), axis=1, keepdims=True), axes, shape),
        w,
        result=lambda like: sharding.divisible(like, shape),
    )


def repeat(coarse: jax.Array, axes: Axes, like: jax.Array) -> jax.Array:
    """Repeats each group's value for every weight of that group in the kernel `like`."""

    def repeated(like: jax.Array, coarse: jax.Array) -> jax.Array:
        return _join(jnp.repeat(_split(coarse, axes, 1), like.size // max(coarse.size, 1), 1), axes, like.shape)

    return sharding.with_auto_axes(repeated, like, coarse, result=lambda same: same)
