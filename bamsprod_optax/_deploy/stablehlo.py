"""Writes and runs `jax.export`'s files."""

import contextlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export

from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy import one_device
from bamsprod_optax._deploy.inlining import inline
from bamsprod_optax._deploy.tracing import Function, trace
from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call


def is_ours(path: Path) -> bool:
    """Whether `export` wrote this file, by the name of the function in it."""
    optional_import("flatbuffers", "export")
    with contextlib.suppress(Exception):  # Bytes of another kind fail in any way.
        return jax.export.deserialize(bytearray(path.read_bytes())).fun_name == "bamsprod_optax_model"
    return False


def convert(function: Function, sample: Call, metadata: Mapping[str, str]) -> bytes:
    """Returns a file that takes the arguments that hold arrays. Flags and settings are built in."""
    optional_import("flatbuffers", "export")
    jaxpr, free, result = trace(function, sample)
    args, kwargs = free.arguments()
    args = tuple(value for value in args if Call.of([value], {}).arrays)
    kwargs = {name: value for name, value in kwargs.items() if Call.of((), {name: value}).arrays}
    # JAX cannot run a file that has both explicit shardings and a free batch size.
    explicit = bool(jax.sharding.get_abstract_mesh().explicit_axes)

    @jax.jit
    def bamsprod_optax_model(*args: Any, **kwargs: Any) -> Any:
        inputs = jax.tree.leaves((args, kwargs))
        outputs = inline(jaxpr, inputs, {}) if explicit else graph.replay(jaxpr, inputs)
        return jax.tree.unflatten(jax.tree.structure(result), outputs)

    with jax.set_mesh(one_device.mesh({})) if explicit else contextlib.nullcontext():
        exported = jax.export.export(bamsprod_optax_model, platforms=("cpu", "cuda", "tpu"))(*args, **kwargs)
    if exported.nr_devices > 1:
        raise ValueError(
            f"The model holds a mesh of {exported.nr_devices} devices, so its file would need as many. Let it take "
            "the mesh from `jax.set_mesh`, by naming only `PartitionSpec`s, or export it as .safetensors."
        )
    data = io.BytesIO(exported.serialize())
    if metadata:  # `jax.export` has no place for it, but ignores what follows its own data.
        with zipfile.ZipFile(data, "a") as archive:
            for key, text in metadata.items():
                archive.writestr(zipfile.ZipInfo(key), text)
    return data.getvalue()


def run(data: bytes, inputs: Sequence[Any]) -> Any:
    exported = jax.export.deserialize(bytearray(data))
    args, kwargs = jax.tree.unflatten(exported.in_tree, jax.device_get(inputs))
    with jax.set_mesh(one_device.mesh({})):
        return jax.device_get(exported.call(*args, **kwargs))
