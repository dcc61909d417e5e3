"""Which examples each step trains on, and how they reach the devices."""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bamsprod_optax.training import _devices
from bamsprod_optax.training._data import memory

Gather = Callable[[np.ndarray], Any]  # from positions, (steps, batch size), to those batches on the devices


class Examples(Protocol):
    """A task's training data."""

    @property
    def examples(self) -> Any:
        """A pytree of arrays, in memory or mapped."""

    def positions(self, step: int, size: int) -> np.ndarray:
        """Where a step's examples are in `examples`. It depends on the step alone, so that a run resumes exactly."""

    def batch(self, examples: Any, positions: Any) -> Any:
        """The examples at `positions`, which may have several axes. It must work in NumPy and in JAX."""


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


def rows_of_step(count: int, step: int, batch_size: int, seed: int) -> np.ndarray:
    """Which of `count` examples a step trains on. Each epoch takes them all, in a new order."""
    epochs, places = np.divmod(step * batch_size + np.arange(batch_size), count)
    parts = [_shuffled(count, seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    return np.concatenate(parts)


def _sharding(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(None, "batch"))


def shapes_of(task: Examples, mesh: Mesh, steps: int, batch_size: int) -> Any:
    """The shapes and shardings of the batches of several steps."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((steps, batch_size, *x.shape[1:]), x.dtype, sharding=_sharding(mesh)),
        task.batch(task.examples, task.positions(0, 1)),
    )


def _from_host(task: Examples, mesh: Mesh, positions: np.ndarray) -> Any:
    """Reads only the examples of this process's devices."""
    indices = _sharding(mesh).addressable_devices_indices_map(positions.shape)
    parts = [jax.device_put(task.batch(task.examples, positions[own]), device) for device, own in indices.items()]

    def join(*parts: jax.Array) -> jax.Array:
        shape = *positions.shape, *parts[0].shape[2:]
        return jax.make_array_from_single_device_arrays(shape, _sharding(mesh), list(parts))

    return jax.tree.map(join, *parts)


def _device_dtype(array: np.ndarray) -> np.dtype:
    """Narrow values stay narrow. Wide ones are inputs, which every batch holds as float32."""
    return array.dtype.newbyteorder("=") if array.dtype.itemsize <= 4 else np.dtype(np.float32)


def _fits_on_devices(examples: Any, needed_by_steps: int) -> bool:
    """Whether the data takes at most half of what training leaves free, in every process."""
    arrays = jax.tree.leaves(examples)
    size = sum(math.prod(array.shape) * _device_dtype(array).itemsize for array in arrays)
    fits = size <= (_devices.free_memory() - needed_by_steps) / 2 and memory.fits(size)
    fits = fits and max(map(len, arrays)) < 2**31  # A device's indices are int32.
    return bool(multihost_utils.process_allgather(np.bool_(fits)).all())


def gatherer(task: Examples, mesh: Mesh, needed_by_steps: int) -> Gather:
    """Copies the data to every accelerator if it fits, so that only positions travel. A CPU needs no copy."""
    if not (_devices.are_accelerators() and _fits_on_devices(task.examples, needed_by_steps)):
        return functools.partial(_from_host, task, mesh)

    def replicate(array: np.ndarray) -> jax.Array:
        values = np.asarray(array[:], _device_dtype(array))
        return jax.make_array_from_callback(values.shape, _devices.replicated(mesh), values.__getitem__)

    examples, gather = jax.tree.map(replicate, task.examples), jax.jit(task.batch, out_shardings=_sharding(mesh))
    return lambda positions: gather(examples, _devices.put(positions.astype(np.int32), _sharding(mesh)))
