"""Places a run's arrays on every device, and checks that they fit."""

import ctypes
import itertools
import math
import os
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bamsprod_optax.training._data import memory

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -3, -4, -8


def mesh_of_all() -> Mesh:
    return Mesh(np.array(jax.devices()), "batch")


def mesh_of_this_process() -> Mesh:
    return Mesh(np.array([device for device in jax.devices() if device.process_index == jax.process_index()]), "batch")


def replicated(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def by_rows(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec("batch"))


def with_shardings(shapes: Any, mesh: Any, split: bool) -> Any:
    """Replicates each array, or with `split` shards each matrix along the longer axis that the devices divide."""

    def sharded(like: Any) -> jax.ShapeDtypeStruct:
        last_two = range(like.ndim)[-2:] if split and like.ndim > 1 else ()  # A stack's layers stay together.
        axes = [axis for axis in last_two if like.shape[axis] % mesh.size == 0]
        chosen = max(axes, key=lambda axis: like.shape[axis], default=None)
        spec = PartitionSpec(*("batch" if axis == chosen else None for axis in range(like.ndim) if axes))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(sharded, shapes)


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda like: like.sharding, shapes)


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """Every process passes the whole array. The copy lets a step reuse the result's memory."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(put(jax.random.key_data(array), sharding), impl=jax.random.key_impl(array))
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))


def place(tree: Any, mesh: Mesh, split: bool = False) -> Any:
    return jax.tree.map(put, tree, shardings_of(with_shardings(tree, mesh, split)))


def fetched(results: Iterable[jax.Array]) -> Iterator[np.ndarray]:
    """Copies each result to the host once the next is under way, so that the devices do not wait for the host."""
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield np.asarray(result)


def bytes_per_device(shapes: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def are_accelerators() -> bool:
    """Whether the devices have memories of their own."""
    return jax.local_devices()[0].platform != "cpu"


def free_memory() -> float:
    """The bytes that one accelerator has free."""
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)


def check_memory(per_device: float, what: str, advice: str) -> None:
    """Raises if a device lacks that many bytes. On a CPU the system would kill the process without a word."""
    if are_accelerators():
        needed, free = per_device, free_memory()
    else:  # They share one memory.
        needed, free = per_device * jax.local_device_count(), memory.free()
    if needed > free:
        raise MemoryError(f"{what} needs {needed / 1e9:,.1f} GB of memory, and {free / 1e9:,.1f} GB is free. {advice}")


def _tune_allocator(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
        ctypes.CDLL(None).malloc_trim(0)


def share_one_heap() -> None:
    """Lets `keep_freed_memory` reach XLA's threads, whose own heaps end at 64 MB. Call it before JAX starts them.

    It cannot be undone, and many cores would queue for the heap's lock.
    """
    if (os.cpu_count() or 1) <= 4:
        _tune_allocator({_M_ARENA_MAX: 1})


def keep_freed_memory() -> None:
    """XLA allocates its scratch space at every step. Above 32 MB glibc maps it afresh, and each page then faults."""
    _tune_allocator({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 2**26})


def return_freed_memory() -> None:
    """Undoes `keep_freed_memory`. The thresholds are those that glibc reaches by itself in a program like this."""
    _tune_allocator({_M_MMAP_MAX: 2**16, _M_TRIM_THRESHOLD: 2**26, _M_TOP_PAD: 2**17, _M_MMAP_THRESHOLD: 2**25})
