"""For a model that `direct` cannot write: hands it to jax2onnx, in the primitives that it converts."""

import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy.inlining import inline
from bamsprod_optax._deploy.onnx.builder import Slots
from bamsprod_optax._kernels.operations import Padding
from bamsprod_optax._model import graph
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


def _rewrites() -> dict[str, Any]:
    signs: list[jax.Array] = []

    def label(x: jax.Array, name: str) -> jax.Array:
        signs.extend([x] * (name == graph.SIGNS))
        return x

    def dot(x: jax.Array, kernel: jax.Array, dimension_numbers: Any, **options: Any) -> jax.Array:
        (summed, kernel_summed), (stacked, _) = dimension_numbers
        if stacked or not any(x is each for each in signs):
            # ONNX has no precision setting, and jax2onnx refuses the algorithm that bfloat16 attention names.
            options |= dict(precision=None, out_sharding=None)
            return lax.dot_general_p.bind(x, kernel, dimension_numbers=dimension_numbers, **options)
        count, inputs = len(summed), math.prod(x.shape[axis] for axis in summed)
        x, kernel = jnp.moveaxis(x, summed, range(-count, 0)), jnp.moveaxis(kernel, kernel_summed, range(count))
        rows, matrix = x.reshape(math.prod(x.shape[:-count]), inputs), kernel.reshape(inputs, -1)
        pair = (rows >= 0).astype(np.uint8), matrix.astype(np.int8)
        ones = lax.dot_general(*pair, (((1,), (0,)), ((), ())), preferred_element_type=np.int32)
        # Bits cannot hold NaN, so it goes around them.
        sums = 2 * ones.astype(np.float32) - matrix.astype(np.float32).sum(0)[None] + 0 * rows.sum(1, keepdims=True)
        return sums.reshape(*x.shape[:-count], *kernel.shape[count:]).astype(options["preferred_element_type"])

    return {"pad": _pad, "reduce_window_max": _max_pool, "name": label, "dot_general": dot}


def _use_integer_products(model: Any) -> None:
    """Turns each `Gemm` on bytes, which jax2onnx writes and ONNX forbids, into `MatMulInteger`."""
    for node in model.graph:
        if node.op_type == "Gemm" and [x.dtype and x.dtype.name for x in node.inputs[:2]] == ["UINT8", "INT8"]:
            node.op_type, node.outputs[0].dtype = "MatMulInteger", type(node.inputs[0].dtype).INT32
            node.resize_inputs(2)
            node.attributes.clear()


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return "value type for shape" not in str(record.msg)


def _rounded(x: jax.Array) -> jax.Array:
    return x.astype(jnp.bfloat16).astype(np.float32)


def write(jaxpr: graph.Jaxpr, inputs: Slots, outputs: Slots) -> Any:
    """Converts a traced model. The model itself cannot be passed, because jax2onnx patches Flax while it traces."""
    jax2onnx = optional_import("jax2onnx", "onnx")

    def model(*inputs: jax.Array) -> list[jax.Array]:
        # jax2onnx 0.17 fails on a `jit` or a `scan` under JAX 0.12.
        return inline(jaxpr, inputs, _rewrites(), _rounded)

    # The converter leaves some inner values untyped, which ONNX allows, and then warns of each.
    logging.getLogger("onnx_ir.serde").addFilter(_is_worth_logging)
    try:
        names = dict(input_names=list(inputs), output_names=list(outputs))
        converted = jax2onnx.to_onnx(model, list(inputs.values()), return_mode="ir", **names)
        _use_integer_products(converted)
        return optional_import("onnx_ir", "onnx").to_proto(converted)
    except Exception as error:  # The converter raises whatever its plugins do.
        raise ValueError(f"jax2onnx cannot convert this model ({error}). Export it as .stablehlo.") from error
    finally:
        logging.getLogger("onnx_ir.serde").removeFilter(_is_worth_logging)
