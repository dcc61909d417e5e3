"""Chooses how to write an ONNX file, names its inputs and outputs, and runs it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy.dataflow import lowering, nodes
from bamsprod_optax._deploy.inlining import widened
from bamsprod_optax._deploy.onnx import converted, direct
from bamsprod_optax._deploy.onnx.builder import Slots
from bamsprod_optax._deploy.tracing import Function, trace
from bamsprod_optax._model.calls import Call


def _slots(tree: Any, default: str, taken: Sequence[str] = ()) -> Slots:
    """Names each array after its keyword, dictionary keys or fields, or else by number."""
    found = [(path, x) for path, x in jax.tree.leaves_with_path(tree) if isinstance(x, jax.ShapeDtypeStruct)]
    names: list[str] = []
    for index, (path, _) in enumerate(found):
        name = "_".join(str(getattr(key, "key", getattr(key, "name", ""))) for key in path).strip("_/")
        if not name or name in (*taken, *names):
            name = f"{default}_{index}" if len(found) > 1 else default
        while name in (*taken, *names):
            name += "_"
        names.append(name)
    return {name: widened(x) for name, (_, x) in zip(names, found, strict=True)}


def is_ours(path: Path) -> bool:
    """Whether `export` wrote this file. The producer's name follows the IR version and its own tag and length."""
    return _saving.first_bytes(path)[4:].startswith(_saving.PRODUCER.encode())


def convert(function: Function, sample: Call, metadata: Mapping[str, str]) -> bytes:
    optional_import("onnxruntime", "onnx")
    jaxpr, free, result = trace(function, sample)
    inputs = _slots(free.arguments(), "input")
    outputs = _slots(result, "output", list(inputs))
    try:
        model = direct.write(lowering.lower(function, jaxpr, free, result), inputs, outputs)
    except nodes.Unsupported:
        model = converted.write(jaxpr, inputs, outputs)
        model.producer_name = f"{_saving.PRODUCER}, through {model.producer_name}"
    for key, text in metadata.items():
        model.metadata_props.add(key=key, value=text)
    return model.SerializeToString()


def run(data: bytes, inputs: Sequence[Any]) -> Any:
    onnxruntime = optional_import("onnxruntime", "onnx")
    try:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3  # It warns of constants that its own rewrites leave unread.
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        arrays = (widened(np.asarray(x)) for x in inputs)
        return session.run(None, {slot.name: x for slot, x in zip(session.get_inputs(), arrays, strict=True)})
    except Exception as error:  # Its errors share no base class.
        raise ValueError(f"ONNX Runtime cannot run this model ({error}). Export it as .stablehlo.") from error
