"""Hands a model to jax2onnx in the primitives that it converts."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy.inlining import inline
from bamsprod_optax._kernels.exact import Padding
from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call
from bamsprod_optax._quant.packed import Shape


def _pad(x: jax.Array, value: ArrayLike, padding_config: Sequence[Sequence[int]]) -> jax.Array:
    """`lax.pad` as concatenations: jax2onnx 0.17 cannot pad an array whose batch size is free."""
    for axis, (before, after, between) in enumerate(padding_config):
        if between or min(before, after) < 0:
            raise NotImplementedError("padding between elements, or by a negative amount")
        low, high = (
            [lax.broadcast(value, (*x.shape[:axis], size, *x.shape[axis + 1 :]))] if size else []
            for size in (before, after)
        )
        x = lax.concatenate([*low, x, *high], axis)
    return x


def _max_pool(
    x: jax.Array, window_dimensions: Shape, window_strides: Shape, padding: Padding, **dilations: Shape
) -> jax.Array:
    """Maxima of slices: ONNX Runtime refuses the pooling over four axes that jax2onnx would write."""
    if max(dilations["base_dilation"]) > 1:
        raise NotImplementedError("pooling with base dilation")
    x = _pad(x, np.array(-np.inf, x.dtype), [(*pad, 0) for pad in padding])
    for axis, window in enumerate(zip(window_dimensions, window_strides, dilations["window_dilation"], strict=True)):
        size, stride, gap = window
        if size > 1 or stride > 1:
            span = x.shape[axis] - (size - 1) * gap
            taps = [lax.slice_in_dim(x, tap * gap, tap * gap + span, stride, axis) for tap in range(size)]
            x = functools.reduce(lax.max, taps)
    return x


_REWRITES = {"pad": _pad, "reduce_window_max": _max_pool}


def _is_news(record: logging.LogRecord) -> bool:
    return "value type for shape" not in str(record.msg)


def convert(jaxpr: graph.Jaxpr, free: Call, result: Any) -> bytes:
    """It takes a graph, because the converter patches Flax's layers while it traces."""
    jax2onnx = optional_import("jax2onnx", "onnx")

    def model(*inputs: jax.Array) -> list[jax.Array]:
        return inline(jaxpr, inputs, _REWRITES)  # jax2onnx 0.17 fails on a `jit` or a `scan` under JAX 0.12.

    # The converter leaves some inner values untyped, which ONNX allows, and then warns of each.
    logging.getLogger("onnx_ir.serde").addFilter(_is_news)
    try:
        return jax2onnx.to_onnx(model, free.arrays).SerializeToString()
    except Exception as error:  # The converter raises whatever its plugins do.
        raise ValueError(f"jax2onnx cannot convert this model ({error}). Export it as .stablehlo.") from error
    finally:
        logging.getLogger("onnx_ir.serde").removeFilter(_is_news)


def run(data: bytes, inputs: Sequence[Any]) -> Any:
    onnxruntime = optional_import("onnxruntime", "onnx")
    try:
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        return session.run(
            None, {slot.name: np.asarray(x) for slot, x in zip(session.get_inputs(), inputs, strict=True)}
        )
    except Exception as error:  # Its errors share no base class.
        raise ValueError(f"ONNX Runtime cannot run this model ({error}). Export it as .stablehlo.") from error
