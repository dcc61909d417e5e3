"""Hands a model to jax2onnx in the primitives that it converts."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._checks import optional_import
from bamsprod_optax._model import graph


def _pad(x: jax.Array, value: Any, padding_config: Any) -> jax.Array:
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


def _max_pool(x: jax.Array, window_dimensions: Any, window_strides: Any, padding: Any, **dilations: Any) -> jax.Array:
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


_REWRITES: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys([*graph.IDENTITIES, "optimization_barrier"], lambda *operands, **_: operands),
    "platform_index": lambda platforms: np.int32(0),  # Unread: `_simplify` takes the default branch.
    "pad": _pad,
    "reduce_window_max": _max_pool,
}


def _unroll(scan: graph.Equation, operands: Sequence[Any]) -> list[Any]:
    (body,), (constant, carried) = graph.bodies_of(scan), graph.loop_inputs(scan)
    carry, order, outputs = operands[constant : constant + carried], -1 if scan.params["reverse"] else 1, []
    for index in range(scan.params["length"])[::order]:
        slices = [lax.index_in_dim(x, index, keepdims=False) for x in operands[constant + carried :]]
        results = graph.replay(body, [*operands[:constant], *carry, *slices], _simplify)
        carry = results[:carried]
        outputs.append(results[carried:])
    return [
        *carry,
        *(lax.concatenate([jnp.expand_dims(y, 0) for y in ys], 0) for ys in zip(*outputs[::order], strict=True)),
    ]


def _simplify(equation: graph.Equation, operands: Sequence[Any]) -> list[Any]:
    """Leaves no nested calls: jax2onnx 0.17 fails on a `jit` or a `scan` under JAX 0.12."""
    name, bodies = equation.primitive.name, graph.bodies_of(equation)
    if name == "scan":
        return _unroll(equation, operands)
    if equation.params.get("branches_platforms"):  # The default needs no population count, which ONNX lacks.
        return graph.replay(bodies[-1], operands[1:], _simplify)
    if bodies and name not in ("cond", "while", "shard_map", "reduce"):
        return graph.replay(bodies[0], operands, _simplify)
    if name in _REWRITES:
        return jax.tree.leaves(_REWRITES[name](*operands, **equation.params))
    unsharded = {key: None for key in ("sharding", "out_sharding") if key in equation.params}
    return jax.tree.leaves(equation.primitive.bind(*operands, **equation.params | unsharded))


def _is_news(record: logging.LogRecord) -> bool:
    return "value type for shape" not in str(record.msg)


def convert(jaxpr: graph.Jaxpr, shapes: list[jax.ShapeDtypeStruct]) -> bytes:
    """It takes a graph, because the converter patches Flax's layers while it traces."""
    jax2onnx = optional_import("jax2onnx", "onnx")

    def model(*inputs: jax.Array) -> list[jax.Array]:
        return graph.replay(jaxpr, inputs, _simplify, wanted=jaxpr.outvars)

    # The converter leaves some inner values untyped, which ONNX allows, and then warns of each.
    logging.getLogger("onnx_ir.serde").addFilter(_is_news)
    try:
        return jax2onnx.to_onnx(model, shapes).SerializeToString()
    except Exception as error:  # The converter raises whatever its plugins do.
        raise ValueError(f"jax2onnx cannot convert this model ({error}). Export it as .stablehlo.") from error
    finally:
        logging.getLogger("onnx_ir.serde").removeFilter(_is_news)
