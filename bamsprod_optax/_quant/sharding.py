"""Reads and sets the shardings of arrays, on Auto and Explicit meshes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
Names = str | tuple[str, ...] | None  # the mesh axes that shard one axis of an array
Spec = tuple[Names, ...]  # a `PartitionSpec` with an entry for every axis


def explicit_sharding(x: object) -> NamedSharding | None:
    """The sharding in the type of `x`, if it splits any axis."""
    sharding = getattr(x, "sharding", None) if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x).sharding
    split = isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes and any(sharding.spec)
    return sharding if split else None


def placement(x: object) -> NamedSharding | None:
    """The sharding of an array on a mesh. Under a transform, only an explicit one is known."""
    if isinstance(x, jax.core.Tracer):
        return explicit_sharding(x)
    sharding = getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def divisible(sharding: NamedSharding, shape: Sequence[int]) -> NamedSharding:
    """`sharding`, replicated along each axis of `shape` that its devices do not divide."""

    def divides(names: Names, size: int) -> bool:
        return size % math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names)) == 0

    spec = [names if divides(names, size) else None for names, size in zip(sharding.spec, shape, strict=False)]
    return NamedSharding(sharding.mesh, PartitionSpec(*spec))


def place(x: Any, sharding: NamedSharding | None) -> Any:
    """Shards an array, a tracer or a `ShapeDtypeStruct`, as far as its shape allows."""
    if sharding is None:
        return x
    sharding = divisible(sharding, x.shape)
    if isinstance(x, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    return jax.sharding.reshard(x, sharding) if isinstance(x, jax.core.Tracer) else jax.device_put(x, sharding)


def replicated(sharding: NamedSharding | None) -> NamedSharding | None:
    return sharding and NamedSharding(sharding.mesh, PartitionSpec())


def with_auto_axes(function: Callable[..., Tree], *arguments: Any, result: Callable[..., Any]) -> Tree:
    """Calls `function` with any Explicit mesh axes made Auto, because they would refuse its reshapes and slices.

    `result(sharding)` gives the result's shardings from that of the first sharded argument.
    """
    sharding = next(filter(None, map(explicit_sharding, jax.tree.leaves(arguments))), None)
    if sharding is None:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(sharding.mesh.abstract_mesh):
        axes = sharding.mesh.explicit_axes
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=result(sharding))(*arguments)


def sharded_as(like: object, function: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    """Calls `function` with Auto axes, and gives its result any explicit sharding that `like` has."""
    wanted = explicit_sharding(like)
    return place(with_auto_axes(function, *arguments, result=lambda first: wanted or replicated(first)), wanted)
