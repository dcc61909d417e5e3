"""Writes a frozen model in one of four formats, and runs the file before it keeps it."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._deploy import checking, files, loading, one_device, stablehlo, tracing
from bamsprod_optax._deploy.c import compiler, source
from bamsprod_optax._deploy.dataflow import lowering, nodes
from bamsprod_optax._deploy.frozen import FrozenModel, freeze
from bamsprod_optax._deploy.onnx import model as onnx
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network

Result = TypeVar("Result")
_FORMATS: dict[str, Any] = {".safetensors": files, ".stablehlo": stablehlo, ".onnx": onnx, ".c": source}


def _converted(convert: Callable[[tracing.Tracer], Result], frozen: FrozenModel, arrays: Arrays, call: Call) -> Result:
    def run(stored: Arrays, call: Call) -> Result:
        return convert(functools.cache(functools.partial(tracing.trace, frozen._program, stored, call)))

    return one_device.call(run, one_device.mesh_axes(arrays), frozen.arrays, call)


def _lower_for_c(trace: tracing.Tracer) -> nodes.Node:
    try:
        results = lowering.lower(trace)
        inputs = [node for node in nodes.in_order(results) if node.op == "input"]
        if (len(trace(1).call.arrays), len(inputs), len(results)) != (1, 1, 1):
            raise nodes.Unsupported("other than one array as its input and one, computed from that, as its output")
    except nodes.Unsupported as error:
        raise ValueError(f"The model has {error}. C export lacks that: use .onnx or .stablehlo.") from error
    return results[0]


def _export_c(path: Path, frozen: FrozenModel, arrays: Arrays, sample: Call, names: Sequence[str] | None) -> None:
    result, header = _converted(_lower_for_c, frozen, arrays, sample), path.with_suffix(".h")
    texts = source.files(result, path, names)
    with _saving.replacing(header) as scratch_header, _saving.replacing(path) as scratch:
        # The compiler looks for the header beside the source.
        for file, text in ((scratch, texts[0]), (scratch_header, texts[1]), (scratch.with_suffix(".h"), texts[1])):
            file.write_text(text, encoding="ascii")
        if command := compiler.find():
            actual = compiler.run(command, scratch, np.asarray(sample.arrays[0]), result.shape[1:])
            checking.check(frozen, arrays, sample, actual, path, in_jax=False)
        else:
            warnings.warn(f"{path} was not checked, because no C compiler was found. Set CC to one.", stacklevel=4)


def export(
    path: str | os.PathLike[str], open_model: Callable[[dict], tuple[Network, Arrays, Call | None]], kwargs: dict
) -> None:
    """`open_model` takes the model's keywords."""
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(f"{path} names no known format. End it with one of {', '.join(_FORMATS)}.")
    _saving.refuse_foreign(path, _FORMATS[suffix].is_ours)
    if suffix == ".c":
        source.prefix(path)
        _saving.refuse_foreign(path.with_suffix(".h"), source.is_ours)
    # With the other formats, every keyword is the model's.
    class_names = kwargs.pop("class_names", None) if suffix == ".c" else None
    network, arrays, sample = open_model(kwargs)
    if sample is None or not sample.examples:
        raise ValueError("`export` checks the file on sample inputs. Pass a batch of them after the path.")
    sample = jax.tree.map(jnp.asarray, sample)
    frozen = freeze(network, arrays, sample)
    if suffix == ".c":
        return _export_c(path, frozen, arrays, sample, class_names)
    with _saving.replacing(path) as scratch:
        actual: Any
        if suffix == ".safetensors":
            frozen.save(scratch)
            loaded = loading.load(scratch, network, arrays, sample, check_outputs=False)
            actual = loaded._program.compiled(loaded.arrays, sample)
        else:
            exporter = _FORMATS[suffix]
            scratch.write_bytes(_converted(exporter.convert, frozen, arrays, sample))
            actual = exporter.run(scratch.read_bytes(), sample.arrays)
        checking.check(frozen, arrays, sample, actual, path, in_jax=suffix != ".onnx")
