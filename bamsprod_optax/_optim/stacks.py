"""The layers in a leaf, which has several if `scan` or `vmap` stacked them, and vectors with an entry per layer."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._optim import masks
from bamsprod_optax._quant import sharding

Stacked = int | Callable[[Any], Any] | Any
Shape = tuple[int, ...]
Tree = TypeVar("Tree")


def as_matrix(shape: Shape) -> tuple[int, int]:
    """A layer's rows and columns. As in Flax, the last axis holds the outputs, and all others the inputs."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def is_matrix(shape: Shape) -> bool:
    return min(as_matrix(shape)) > 1


def stack_shapes(params: Any, stacked: Stacked, flags: Sequence[bool], real: bool = False) -> list[Shape]:
    """For each leaf, the leading axes that count layers. A real leaf has none, unless `real`."""
    if stacked is None or not flags:
        return [()] * len(flags)
    depths = jax.tree.leaves(masks.resolve(params, stacked, "stacked", int))
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(params)]
    ranks = [len(shape) - depth for shape, depth, flag in zip(shapes, depths, flags, strict=True) if flag]
    # One number for a model that also has unstacked kernels would take their rows for layers.
    least = 2 if isinstance(stacked, int) and max(ranks, default=0) >= 2 else 1
    for name, shape, depth, flag in zip(masks.leaf_names(params), shapes, depths, flags, strict=True):
        if flag and depth and not 0 < depth <= len(shape) - least:
            raise ValueError(
                f"`stacked` is {depth} for {name!r}, whose shape {shape} is no such stack of kernels. "
                "Name the stacked parts alone, as in `stacked={'blocks': 1}`."
            )
    # An int may well be meant for the binary kernels alone. A real leaf is then a stack only if it is as deep as one.
    leading = {shape[:depth] for shape, depth, flag in zip(shapes, depths, flags, strict=True) if flag}
    return [
        shape[:depth] if flag or (real and (shape[:depth] in leading or not isinstance(stacked, int))) else ()
        for shape, depth, flag in zip(shapes, depths, flags, strict=True)
    ]


def offsets(stacks: Sequence[Shape]) -> list[int]:
    """Where each leaf starts in a vector with an entry per layer, and then that vector's length."""
    return np.cumsum([0, *map(math.prod, stacks)]).tolist()


def places(groups: Sequence[Sequence[int]], stacks: Sequence[Shape]) -> np.ndarray:
    """Where each layer of these groups of leaves stands in a vector with an entry per layer."""
    starts = offsets(stacks)
    return np.array([place for group in groups for i in group for place in range(starts[i], starts[i + 1])], int)


def layer_counts(flags: Sequence[bool], shapes: Sequence[Shape] = ()) -> jax.Array:
    """Counts the binary layers in each leaf. The result is never empty, which Orbax could not save."""
    if any(shape for flag, shape in zip(flags, shapes, strict=False) if flag):
        return jnp.array([flag * math.prod(shape) for flag, shape in zip(flags, shapes, strict=True)], jnp.int32)
    return jnp.asarray(np.array(flags or [False], bool))


def check_length(vector: jax.Array, stacks: Sequence[Shape], field: str) -> None:
    """Raises if the state's `field` was made for another number of layers."""
    if stacks and len(vector) != (need := offsets(stacks)[-1]):
        raise ValueError(
            f"The state has {len(vector)} layers, but these parameters and this `stacked=` have {need}. Pass the "
            "`stacked=` that made the state, and do not split a stack's layers with `shard_map`. To change it, use "
            f"`optax.tree.set(state, {field}=optax.tree.get(tx.init(params), {field!r}))`."
        )


def entries(vectors: Sequence[jax.Array], start: jax.Array, stack: Shape, like: jax.Array) -> list[jax.Array]:
    """A leaf's part of each vector, ready to broadcast against it."""
    # With a constant start, XLA would compile a separate loop for each of many equal leaves.
    start, size = lax.optimization_barrier(start), math.prod(stack)
    parts = (lax.dynamic_slice_in_dim(vector, start, size, allow_negative_indices=False) for vector in vectors)
    return [spread(part, stack, like) for part in parts]


def names(name: str, stack: Shape) -> list[str]:
    """The name of each layer in a leaf, such as `blocks[2]`."""
    return [f"{name}[{','.join(map(str, index))}]" if index else name for index in np.ndindex(stack)]


def spread(values: jax.Array, stack: Shape, like: jax.Array) -> jax.Array:
    """A value per layer, ready to broadcast against the stack."""
    return values.reshape(stack + (1,) * (like.ndim - len(stack))).astype(like.dtype)


def manual_axes(x: jax.Array) -> tuple[str, ...]:
    """The mesh axes over which an enclosing `shard_map` splits `x`."""
    kind = jax.typeof(x)
    return tuple(sorted(kind.mat.varying if hasattr(kind, "mat") else kind.vma))


def max_over_shards(x: jax.Array) -> jax.Array:
    """The elementwise maximum over the devices among which an enclosing `shard_map` splits `x`, if any."""
    return lax.pmax(x, axes) if (axes := manual_axes(x)) else x  # jax 0.7.2 refuses an empty tuple of axes.


def mean(x: jax.Array, stack: Shape) -> jax.Array:
    """The mean of each whole layer, even inside `shard_map`."""
    total = x.astype(jnp.promote_types(x.dtype if x.dtype.kind == "f" else jnp.float32, jnp.float32))
    axes = tuple(range(len(stack), x.ndim))
    return lax.pmean(total.sum(axes) / max(math.prod(x.shape[len(stack) :]), 1), manual_axes(x))


def on_every_device(function: Callable[..., Tree], *arguments: Any) -> Tree:
    """`function(*arguments)`, replicated, however an Explicit mesh splits each argument."""
    return sharding.with_auto_axes(function, *arguments, result=sharding.replicated)
