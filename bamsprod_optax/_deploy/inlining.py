"""Replays a graph as plain primitives: no nested calls, scans, platform branches, labels or shardings."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._model import graph


def _unroll(scan: graph.Equation, operands: Sequence[Any], run: Callable[..., list[Any]]) -> list[Any]:
    (body,), (constant, carried) = graph.bodies_of(scan), graph.loop_inputs(scan)
    carry, order, outputs = operands[constant : constant + carried], -1 if scan.params["reverse"] else 1, []
    for index in range(scan.params["length"])[::order]:
        slices = [lax.index_in_dim(x, index, keepdims=False) for x in operands[constant + carried :]]
        results = run(body, [*operands[:constant], *carry, *slices])
        carry = results[:carried]
        outputs.append([jnp.expand_dims(y, 0) for y in results[carried:]])
    return [*carry, *(lax.concatenate(ys, 0) for ys in zip(*outputs[::order], strict=True))]


def inline(jaxpr: graph.Jaxpr, inputs: Sequence[Any], rewrites: Mapping[str, Any]) -> list[Any]:
    """`rewrites` gives a function to call in place of a primitive, by its name."""

    def run(jaxpr: graph.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
        return graph.replay(jaxpr, inputs, rule, wanted=jaxpr.outvars)

    def rule(equation: graph.Equation, operands: Sequence[Any]) -> list[Any]:
        name, params, bodies = equation.primitive.name, equation.params, graph.bodies_of(equation)
        operands = [
            x if isinstance(x, jax.core.Tracer) else np.array(x) for x in operands
        ]  # Constants may name a mesh.
        if name in (*graph.IDENTITIES, "optimization_barrier"):
            return operands
        if name == "platform_index":
            return [0]  # Unread: the default branch is taken, which needs no population count.
        if params.get("branches_platforms"):
            return run(bodies[-1], operands[1:])
        if name == "scan":
            return _unroll(equation, operands, run)
        if bodies and name not in ("cond", "while", "shard_map", "reduce"):
            return run(bodies[0], operands)
        if name in rewrites:
            return [rewrites[name](*operands, **params)]
        unsharded = {key: None for key in ("sharding", "out_sharding") if key in params}
        return jax.tree.leaves(equation.primitive.bind(*operands, **params | unsharded))

    return run(jaxpr, inputs)
