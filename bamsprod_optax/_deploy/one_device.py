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
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return {name: kind.name for name, kind in zip(mesh.axis_names, mesh.axis_types or (), strict=True)}


def _mesh(axes: Mapping[str, str]) -> Mesh:
    devices = np.array(jax.local_devices()[:1]).reshape([1] * len(axes))
    return Mesh(devices, tuple(axes), axis_types=tuple(AxisType[kind] for kind in axes.values()))


def call(function: Callable[..., Result], axes: Mapping[str, str], *arguments: Any) -> Result:
    """Under a mesh of one device with these `axes`, so that the model's sharding constraints still make sense.

    A model that holds a mesh of its own refuses any other, so it runs on that one.
    """
    on_host = jax.device_get(arguments)
    if axes:
        with contextlib.suppress(ValueError), jax.set_mesh(_mesh(axes)):
            return function(*on_host)
    return function(*on_host)
