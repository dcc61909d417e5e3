"""Replays a graph as plain primitives: no nested calls, scans, platform branches, labels or shardings."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._model import graph

# Their results are among their operands' values, so they need no rounding.
EXACT = *graph.SLICES, "reshape", "transpose", "pad", "concatenate", "select_n", "max", "min", "reduce_window_max"


def _unroll(scan: graph.Equation, operands: Sequence[Any], run: Callable[..., list[Any]]) -> list[Any]:
    (body,), (constant, carried) = graph.bodies_of(scan), graph.loop_inputs(scan)
    carry, order, outputs = operands[constant : constant + carried], -1 if graph.params(scan)["reverse"] else 1, []
    for index in range(graph.params(scan)["length"])[::order]:
        slices = [lax.index_in_dim(x, index, keepdims=False) for x in operands[constant + carried :]]
        results = run(body, [*operands[:constant], *carry, *slices])
        carry = results[:carried]
        outputs.append([jnp.expand_dims(y, 0) for y in results[carried:]])
    return [*carry, *(lax.concatenate(ys, 0) for ys in zip(*outputs[::order], strict=True))]


def _is_bfloat16(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype == jnp.bfloat16


def widened(x: Any) -> Any:
    """Converts bfloat16 to float32, because neither C nor ONNX Runtime computes in it."""
    if not _is_bfloat16(x.dtype):
        return x
    return jax.ShapeDtypeStruct(x.shape, np.float32) if isinstance(x, jax.ShapeDtypeStruct) else x.astype(np.float32)


def round_to_bfloat16(x: jax.Array) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def inline(
    jaxpr: graph.Jaxpr,
    inputs: Sequence[Any],
    rewrites: Mapping[str, Any],
    rounding: Callable[[jax.Array], jax.Array] | None = None,
    perturb: Callable[..., Any] | None = None,
) -> list[Any]:
    """Evaluates `jaxpr` on `inputs`.

    Args:
        jaxpr: The graph.
        inputs: Its inputs.
        rewrites: Functions to call in place of primitives, by name.
        rounding: If given, each bfloat16 value is a float32 that has passed through it.
        perturb: Changes each result, before any rounding. It takes the primitive's name, the operands, the result,
            its original dtype, and a function that evaluates the primitive on other operands.
    """

    def run(jaxpr: graph.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        return graph.replay(jaxpr, inputs, rule, wanted=graph.outputs(jaxpr))

    def rule(equation: graph.Equation, operands: Sequence[Any]) -> list[Any]:
        name, params, bodies = graph.name(equation), graph.params(equation), graph.bodies_of(equation)
        # Constants may name a mesh.
        operands = [x if isinstance(x, jax.core.Tracer) else np.array(x) for x in operands]
        if rounding:
            operands = list(map(widened, operands))
            params = {key: np.dtype("float32") if _is_bfloat16(value) else value for key, value in params.items()}
        if name in rewrites:
            results = [rewrites[name](*operands, **params)]
        elif name in (*graph.IDENTITIES, "optimization_barrier", "stop_gradient"):
            return list(operands)
        elif name == "platform_index":
            return [0]  # Unread: the default branch is taken, which needs no population count.
        elif graph.is_platform_choice(equation):
            return run(bodies[-1], operands[1:])
        elif name == "scan":
            return _unroll(equation, operands, run)
        elif bodies and name not in ("cond", "while", "shard_map", "reduce"):
            return run(bodies[0], operands)
        else:
            unsharded = {key: None for key in ("sharding", "out_sharding") if key in params}
            evaluate = functools.partial(graph.bind_with, equation, params=params | unsharded)
            results = evaluate(operands)
            if perturb:
                dtypes = map(graph.dtype, graph.outputs(equation))
                results = [perturb(name, operands, y, d, evaluate) for y, d in zip(results, dtypes, strict=True)]
        if not rounding or name in (*EXACT, *graph.IDENTITIES):
            return results
        halves = (_is_bfloat16(graph.dtype(variable)) for variable in graph.outputs(equation))
        return [rounding(y) if half else y for y, half in zip(results, halves, strict=True)]

    return run(
        jaxpr,
        [
            rounding(x) if rounding and _is_bfloat16(graph.dtype(variable)) else x
            for x, variable in zip(inputs, graph.inputs(jaxpr), strict=True)
        ],
    )
