"""Writes a frozen model in one of three formats, and runs the file before it keeps it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy import files, loading, one_device, onnx
from bamsprod_optax._deploy.frozen import FrozenModel, freeze
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network


def _with_free_batch(program: Program, arrays: Arrays, sample: Call) -> tuple[Callable[..., Any], Call, Any]:
    """The model as a function of the call's arrays, their shapes, and its graph."""

    def model(*inputs: jax.Array) -> Any:
        return program.run(arrays, sample.with_arrays(inputs))

    free = sample.with_batch(*jax.export.symbolic_shape("batch"))
    try:
        return model, free, jax.make_jaxpr(model)(*free.arrays)
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        raise ValueError(
            "The model does not run with a free batch size. The batch must be the first axis of the inputs, "
            f"and the model must read it as `x.shape[0]`, not `len(x)`. JAX says: {error}"
        ) from error


def _stablehlo(program: Program, arrays: Arrays, sample: Call) -> bytes:
    optional_import("flatbuffers", "export")
    model, free, _ = _with_free_batch(program, arrays, sample)
    args, kwargs = free.arguments()
    # The file takes the arguments that hold arrays. Flags and settings are built in.
    args = tuple(value for value in args if Call.of([value], {}).arrays)
    kwargs = {name: value for name, value in kwargs.items() if Call.of((), {name: value}).arrays}

    @jax.jit
    def function(*args: Any, **kwargs: Any) -> Any:
        return model(*jax.tree.leaves((args, kwargs)))

    exported = jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(*args, **kwargs)
    if exported.nr_devices > 1:
        raise ValueError(
            f"The model holds a mesh of {exported.nr_devices} devices, so its file would need as many. Let it take "
            "the mesh from `jax.set_mesh`, by naming only `PartitionSpec`s, or export it as .safetensors."
        )
    return bytes(exported.serialize())


def _write_stablehlo(frozen: FrozenModel, path: Path, sample: Call, arrays: Arrays) -> Any:
    write = functools.partial(_stablehlo, frozen._program)
    path.write_bytes(one_device.call(write, one_device.mesh_axes(arrays), frozen.arrays, sample))
    exported = jax.export.deserialize(bytearray(path.read_bytes()))

    def run(inputs: list[Any]) -> Any:
        args, kwargs = jax.tree.unflatten(exported.in_tree, inputs)
        return jax.device_get(exported.call(*args, **kwargs))

    return one_device.call(run, one_device.mesh_axes(arrays), sample.arrays)


def _write_onnx(frozen: FrozenModel, path: Path, sample: Call, arrays: Arrays) -> Any:
    onnxruntime = optional_import("onnxruntime", "onnx")
    trace = functools.partial(_with_free_batch, frozen._program)
    _, free, jaxpr = one_device.call(trace, one_device.mesh_axes(arrays), frozen.arrays, sample)
    path.write_bytes(onnx.convert(jaxpr, free.arrays))
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        slots = zip(session.get_inputs(), sample.arrays, strict=True)
        return session.run(None, {slot.name: np.asarray(x) for slot, x in slots})
    except Exception as error:  # Its errors share no base class.
        raise ValueError(f"ONNX Runtime cannot run this model ({error}). Export it as .stablehlo.") from error


def _write_safetensors(frozen: FrozenModel, path: Path, sample: Call, arrays: Arrays) -> Any:
    frozen.save(path)
    loaded = loading.load(path, frozen._program.network, arrays, sample, check_outputs=False)
    return loaded._program.compiled(loaded.arrays, sample)


_WRITERS = {".safetensors": _write_safetensors, ".stablehlo": _write_stablehlo, ".onnx": _write_onnx}


def _check(expected: Any, actual: Any, path: Path) -> None:
    for trained, exported in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        real = jnp.issubdtype(trained.dtype, jnp.floating)
        tolerance = max(1e-4, 4 * float(jnp.finfo(trained.dtype).eps)) if real else 0
        trained, exported = np.asarray(trained, np.float64), np.asarray(exported, np.float64)
        largest = np.abs(trained[np.isfinite(trained)]).max(initial=0)
        agree = trained.shape == exported.shape and np.isclose(exported, trained, 0, tolerance * largest)
        if not np.all(agree):
            raise ValueError(
                f"{path} was not written: {1 - np.mean(agree):.1%} of its outputs differ from the trained model's. "
                "Look for NaN in the sample, and for code whose result depends on the number of devices. "
                "Rounding just before a sign can also do it, rarely: then another sample will pass."
            )


def export(path: str | os.PathLike[str], network: Network, arrays: Arrays, sample: Call | None) -> None:
    path = Path(path)
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"{path} names no known format. End it with one of {', '.join(_WRITERS)}.")
    if sample is None or not sample.examples:
        raise ValueError("`export` checks the file on sample inputs. Pass a batch of them after the path.")
    sample = jax.tree.map(jnp.asarray, sample)
    frozen = freeze(network, arrays, sample)
    with files.replacing(path) as scratch:
        actual = _WRITERS[path.suffix.lower()](frozen, scratch, sample, arrays)
        _check(jax.jit(lambda arrays, sample: network.apply(arrays, sample)[0])(arrays, sample), actual, path)
