"""Compiles for GPUs that are not here, with XLA's own compiler. Nothing is run. CONTRIBUTING.md has the set-up."""

import functools
import mmap
import re
from collections.abc import Callable
from pathlib import Path

import jax
import jax_plugins.xla_cuda12 as plugin
from jax.experimental import topologies

GPUS = "H100", "T4"


def _description(name: str) -> str:
    """XLA's description of a device, which the plugin holds as text."""
    with Path(plugin.__path__[0], "xla_cuda_plugin.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    at = library.find(f'device_description_str: "{name}"'.encode())
    if at < 0:
        raise LookupError(f"The plugin does not describe {name}. Install that of a newer JAX.")
    return library[library.rfind(b"gpu_device_info {", 0, at) : library.find(b"\n", at)].decode()


@functools.cache
def mesh_of(gpu: str, count: int = 1) -> jax.sharding.Mesh:
    if gpu == "H100":
        description = _description("NVIDIA H100 80GB HBM3")
    else:  # XLA describes no T4, so this is a V100 with the T4's compute capability.
        description = re.sub(r"major: 7(\s+minor: 0)?", "major: 7 minor: 5", _description("Tesla V100-SXM2-16GB"))
    topology = topologies.get_topology_desc(gpu, "cuda", target_config=description, topology=f"1x1x{count}")
    return jax.sharding.Mesh(topology.devices, "batch")


def compiled_for(gpu: str, function: Callable, *arguments: object) -> jax.stages.Compiled:
    sharding = jax.NamedSharding(mesh_of(gpu), jax.P())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    return jax.jit(function).lower(*shapes).compile()
