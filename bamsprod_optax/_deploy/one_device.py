"""Runs a model that was written for a mesh on one device, as its files must."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from bamsprod_optax._quant import sharding

Result = TypeVar("Result")


def mesh_axes(tree: Any) -> dict[str, str]:
    """The name and type of each axis of the current mesh, or else of the arrays' own."""
    meshes = [jax.sharding.get_abstract_mesh(), *(s.mesh for s in map(sharding.placement, jax.tree.leaves(tree)) if s)]
    found = next((each for each in meshes if not each.empty), meshes[0])
    return {name: kind.name for name, kind in zip(found.axis_names, found.axis_types or (), strict=True)}


def mesh(axes: Mapping[str, str]) -> Mesh:
    """A mesh with these axes, of JAX's default device alone."""
    chosen = jax.default_device.value
    devices = np.array([chosen if isinstance(chosen, jax.Device) else jax.local_devices()[0]]).reshape([1] * len(axes))
    return Mesh(devices, tuple(axes), axis_types=tuple(AxisType[kind] for kind in axes.values()))


def call(function: Callable[..., Result], axes: Mapping[str, str], *arguments: Any) -> Result:
    """Calls `function` with no mesh if the model allows it, or else under a one-device mesh with these `axes`.

    A model that holds a mesh of its own may refuse both, and then runs under the current one.
    """
    on_host = jax.tree.map(
        lambda x: x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x), arguments
    )
    for small in (mesh({}), mesh(axes)) if axes else ():
        with contextlib.suppress(ValueError, RuntimeError, TypeError), jax.set_mesh(small):
            return function(*on_host)
    return function(*on_host)
