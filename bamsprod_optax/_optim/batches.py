"""Equal leaves, processed as one array. XLA's time to compile grows faster than the number of operations."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

BATCH_SIZE, BATCH_LEAVES = 2**20, 25  # The most weights and leaves. A longer concatenation compiles slowly.
MANY_LEAVES = 8  # Fewer are not worth the copies, where the work is elementwise.
LEAVES_PER_BRANCH = 200  # The time to compile a `cond` grows with the square of its operands.


def group(keys: Mapping[int, tuple]) -> list[list[int]]:
    """Groups the indices of leaves that have equal keys. Each key begins with its leaf's `jax.typeof`."""
    alike = collections.defaultdict(list)
    for index, key in keys.items():
        alike[key].append(index)
    found = []
    for key, indices in alike.items():
        size = min(max(BATCH_SIZE // max(key[0].size, 1), 1), BATCH_LEAVES)
        found += [indices[start : start + size] for start in range(0, len(indices), size)]
    return found


def _stack(leaves: Sequence[Any]) -> jax.Array:
    """`jnp.stack`. Constants stay one constant."""
    return jnp.asarray(np.stack(leaves)) if isinstance(leaves[0], np.generic) else jnp.stack(leaves)


def _unstack_by_one_loop(batch: jax.Array) -> list[jax.Array]:
    """`jnp.unstack`, for which XLA would compile a separate loop at each constant index."""
    indices = (lax.optimization_barrier(np.int32(index)) for index in range(len(batch)))
    return [lax.dynamic_index_in_dim(batch, index, keepdims=False, allow_negative_indices=False) for index in indices]


def map_leaves(function: Callable[..., tuple], options: Sequence[tuple], *columns: Sequence[Any]) -> list[tuple]:
    """Returns `function(*option, *arrays)` for each leaf, from one `vmap` wherever many leaves are equal.

    The function's first result is the update. XLA cancels its plain split against the next link's `stack`.
    """
    rows = list(zip(*columns, strict=True))
    results: dict[int, tuple] = {}
    for batch in group({index: (*map(jax.typeof, row), options[index]) for index, row in enumerate(rows)}):
        bound = functools.partial(function, *options[batch[0]])
        if len(batch) < MANY_LEAVES:
            results |= {index: bound(*rows[index]) for index in batch}
        else:
            update, *state = jax.vmap(bound)(*(_stack([column[index] for index in batch]) for column in columns))
            parts = zip(jnp.unstack(update), *map(_unstack_by_one_loop, state), strict=True)
            results |= zip(batch, parts, strict=True)
    return [results[index] for index in range(len(rows))]


def branches(leaves: int) -> list[slice]:
    """Splits the leaves into as many as one `cond` should take."""
    return [slice(start, min(start + LEAVES_PER_BRANCH, leaves)) for start in range(0, leaves, LEAVES_PER_BRANCH)]
