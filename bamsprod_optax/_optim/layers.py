"""Maps a rule over a model's layers. Only this module knows about stacks, sharding and the batching of equal leaves.

A leaf holds one layer, or several if `scan` or `vmap` stacked them. What a state keeps for each layer is a vector, in
flattening order, because `optax.tree.map_params` would give a tree of scalars the parameters' sharding.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._optim import masks
from bamsprod_optax._quant import sharding

Stacked = int | Callable[[Any], Any] | Any
Shape = tuple[int, ...]
Results = tuple[Sequence[jax.Array], Sequence[jax.Array]]  # of a rule: its new arrays, and what it measured

SAMPLES = 512  # entries of a layer, from which a sum over it is estimated
# XLA's time to compile grows faster than the number of operations, so equal leaves are processed as one array.
_BATCH_SIZE, _BATCH_LEAVES = 2**20, 25  # The most weights and leaves. A longer concatenation compiles slowly.
_LEAVES_PER_BRANCH = 200  # The time to compile a `cond` grows with the square of its operands.


def of(params: Any, binary: masks.Mask, stacked: Stacked, only_binary: bool = False) -> tuple[list[bool], list[Shape]]:
    """For each leaf, whether it is binary, and the leading axes that count its layers."""
    flags = masks.binary_flags(params, binary)
    if stacked is None or not flags:
        return flags, [()] * len(flags)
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
    # An int may well be meant for the binary kernels alone. Another leaf is then a stack only if it is as deep as one.
    stacks = [shape[:depth] for shape, depth in zip(shapes, depths, strict=True)]
    of_binary = {stack for stack, flag in zip(stacks, flags, strict=True) if flag}
    return flags, [
        stack if flag or (not only_binary and (stack in of_binary or not isinstance(stacked, int))) else ()
        for stack, flag in zip(stacks, flags, strict=True)
    ]


def only(flags: Sequence[bool]) -> list[tuple | None]:
    """The `options` with which `map_layers` takes just the marked leaves."""
    return [() if flag else None for flag in flags]


def zeros(stacks: Sequence[Shape], each: int = 1) -> jax.Array:
    """So many zeros for each layer. The result is never empty, which Orbax could not save."""
    return jnp.zeros(max(sum(map(math.prod, stacks)), 1) * each, float)


def check_length(vector: jax.Array, stacks: Sequence[Shape]) -> None:
    """Raises if a state's vector was made for another number of layers."""
    if stacks and len(vector) != (need := sum(map(math.prod, stacks))):
        raise ValueError(
            f"The state has {len(vector)} layers, but these parameters and this `stacked=` have {need}. Pass the "
            "`stacked=` that made the state, and do not split a stack's layers with `shard_map`. To change it, use "
            "`migrate_state(state, tx.init(params))`."
        )


def places(stacks: Sequence[Shape]) -> list[np.ndarray]:
    """For each leaf, where its layers stand in a vector with an entry per layer."""
    ends = np.cumsum([math.prod(stack) for stack in stacks], dtype=np.int32)
    return [np.arange(end - math.prod(x), end, dtype=np.int32).reshape(x) for x, end in zip(stacks, ends, strict=True)]


def names(name: str, stack: Shape) -> list[str]:
    """The name of each layer in a leaf, such as `blocks[2]`."""
    return [f"{name}[{','.join(map(str, index))}]" if index else name for index in np.ndindex(stack)]


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A layer's inputs and outputs.

    As in Flax, the last axis holds outputs. So does any other axis after the longest, as in `(features, heads, size)`.
    """
    split = min(len(shape) - int(np.argmax(shape[::-1])), len(shape) - 1) if shape else 0
    return math.prod(shape[:split]), math.prod(shape[split:])


def _manual_axes(x: jax.Array) -> tuple[str, ...]:
    """The mesh axes over which an enclosing `shard_map` splits `x`."""
    kind = jax.typeof(x)
    return tuple(sorted(kind.mat.varying if hasattr(kind, "mat") else kind.vma))


def over_shards(collective: Callable, x: jax.Array) -> jax.Array:
    """A collective such as `lax.pmax`, over the devices among which an enclosing `shard_map` splits `x`, if any."""
    return collective(x, axes) if (axes := _manual_axes(x)) else x  # jax 0.7.2 refuses an empty tuple of axes.


def size(x: jax.Array) -> int:
    """The entries in a whole layer, even inside `shard_map`."""
    return x.size * math.prod(map(lax.axis_size, _manual_axes(x)))


def mean(x: jax.Array) -> jax.Array:
    """The mean of a whole layer, even inside `shard_map`."""
    return over_shards(lax.pmean, x.astype(float).sum() / max(x.size, 1))


def sample(x: jax.Array) -> jax.Array:
    """`SAMPLES` entries of a layer, evenly spread and always the same. Inside `shard_map`, each shard gives a part."""
    if x.size > SAMPLES:
        flat = (np.arange(SAMPLES) * (5**0.5 - 1) / 2 % 1 * x.size).astype(int)
        entries = x.at[np.unravel_index(flat, x.shape)].get(mode="promise_in_bounds").astype(float)
    else:  # Most leaves are small vectors, and repeating one spares a TPU a slow gather.
        entries = jnp.resize(x, (SAMPLES,)).astype(float)
    if not (axes := _manual_axes(x)):
        return entries
    owners = np.arange(SAMPLES) * lax.axis_size(axes) // SAMPLES
    return lax.psum(jnp.where(owners == lax.axis_index(axes), entries, 0), axes)


def _batches(keys: dict[int, tuple], batch_from: int) -> list[list[int]]:
    """Groups the indices of leaves that have equal keys. Each key begins with its leaf's `jax.typeof`."""
    alike, batches = collections.defaultdict(list), list[list[int]]()
    for index, key in keys.items():
        alike[key].append(index)
    for key, indices in alike.items():
        most = int(np.clip(_BATCH_SIZE // key[0].size, 1, _BATCH_LEAVES)) if len(indices) >= batch_from else 1
        batches += [indices[start : start + most] for start in range(0, len(indices), most)]
    return batches


def _unstack_by_one_loop(batch: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, for which XLA would compile a separate loop at each constant index."""
    indices = (lax.optimization_barrier(np.int32(index)) for index in range(len(batch)))
    return [lax.dynamic_index_in_dim(batch, index, keepdims=False, allow_negative_indices=False) for index in indices]


@functools.partial(jax.jit, static_argnums=(0, 1))  # Equal batches are traced once.
def _map_batch(rule: Callable, options: tuple, arrays: list, places: jax.Array, vectors: tuple, shared: tuple) -> Any:
    def apply(arrays: list, places: jax.Array, vectors: tuple, shared: tuple) -> Any:
        # Without the barriers, XLA would compile a separate loop for each batch, and index the vectors in that loop.
        places = lax.optimization_barrier(places if (is_batch := len(places) > 1) else places[0])
        entries = lax.optimization_barrier([vector.at[places].get(mode="promise_in_bounds") for vector in vectors])
        mapped = lambda *own: rule(*options, *own, *shared)  # noqa: E731
        for _ in places.shape:
            mapped = jax.vmap(mapped)
        # A leaf that is alone keeps its shape, or XLA would not update it in place.
        results, measured = mapped(*(jnp.stack(leaves) if is_batch else leaves[0] for leaves in arrays), *entries)
        measured = [x.reshape(-1, *x.shape[places.ndim :]) for x in measured]
        if not is_batch:
            return [[leaf] for leaf in results], measured
        # The first result is the update. XLA cancels its plain split against the next transformation's `stack`.
        return [*map(jnp.unstack, results[:1]), *map(_unstack_by_one_loop, results[1:])], measured

    return sharding.with_auto_axes(apply, arrays, places, vectors, shared, result=lambda x: (x, sharding.replicated(x)))


def map_layers(
    rule: Callable[..., Results],
    stacks: Sequence[Shape],
    arrays: Sequence[Sequence[jax.Array]],
    vectors: Sequence[jax.Array] = (),
    shared: Sequence[Any] = (),
    options: Sequence[tuple | None] | None = None,
    batch_from: int = 8,
) -> tuple[list[list[jax.Array]], list[jax.Array]]:
    """Calls `rule(*options, *arrays, *vectors, *shared)` with each layer's part of the first three.

    Args:
        rule: Returns new values for any leading `arrays`, and any numbers that it measured. It must be a function of
            a module, since `jit` knows it by its identity.
        stacks: From `of`.
        arrays: Lists of leaves, such as the updates and the weights.
        vectors: Each has an entry per layer.
        shared: The same for every layer.
        options: Each leaf's static arguments, or `None` to leave it as it is.
        batch_from: The fewest equal leaves for which one call is worth the copies.

    Returns:
        `arrays`, updated, and a vector for each measurement. It holds 0 for a layer that was left out, and there is no
        vector if all were.
    """
    for vector in vectors:
        check_length(vector, stacks)
    results, own_places, options = [list(leaves) for leaves in arrays], places(stacks), options or [()] * len(stacks)
    keys, order, parts = {}, [], []
    for index, (option, stack, *leaves) in enumerate(zip(options, stacks, *arrays, strict=True)):
        if option is not None and np.size(leaves[0]):
            keys[index] = (*map(jax.typeof, leaves), option, stack)
    shared = lax.optimization_barrier(tuple(shared))  # Otherwise XLA repeats their arithmetic in every layer's loops.
    for batch in _batches(keys, batch_from):
        order.append(np.stack([own_places[index] for index in batch]))
        leaves = [[each[index] for index in batch] for each in arrays]
        leaves, measured = _map_batch(rule, options[batch[0]], leaves, order[-1], tuple(vectors), shared)
        parts.append(measured)
        for result, new in zip(results, leaves, strict=False):
            for index, leaf in zip(batch, new, strict=True):
                result[index] = leaf
    sources = np.full(sum(map(np.size, own_places)), -1)  # The last entry of each concatenation is a 0.
    sources[np.concatenate([np.zeros(0, int), *order], None)] = np.arange(sum(map(np.size, order)))
    return results, [
        jnp.concatenate([*part, jnp.zeros_like(part[0][:1])])[sources] for part in zip(*parts, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))  # Outside `jit`, a bare `cond` is compiled at every call.
def _measure_if(rule: Callable, stacks: tuple, options: tuple, arrays: list, shared: tuple, due: Any, old: Any) -> Any:
    def measure() -> jax.Array:
        measured = map_layers(rule, stacks, arrays, (), shared, options)[1]
        return jnp.stack(measured, -1).reshape(old.shape).astype(old.dtype) if measured else old

    return lax.cond(due, measure, lambda: old)


def measure_if(
    due: jax.Array,
    old: jax.Array,
    rule: Callable[..., Results],
    stacks: Sequence[Shape],
    arrays: Sequence[Sequence[jax.Array]],
    shared: Sequence[Any],
    options: Sequence[tuple | None],
) -> jax.Array:
    """What `map_layers` measures, with a row per layer. Unless that is `due`, it returns `old` and does no work."""
    check_length(old, stacks)
    parts, start = [], 0
    for first in range(0, len(stacks), _LEAVES_PER_BRANCH):
        some = slice(first, first + _LEAVES_PER_BRANCH)
        own, leaves = old[start : (start := start + sum(map(math.prod, stacks[some])))], [x[some] for x in arrays]
        parts.append(_measure_if(rule, tuple(stacks[some]), tuple(options[some]), leaves, tuple(shared), due, own))
    return jnp.concatenate([*parts, old[start:]])
