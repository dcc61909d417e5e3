"""Finds binary layers whose input is the sign of a value that cannot be negative, as after a ReLU.

Each value of the traced model is described by the signs that it may have, so the finding holds for every input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network, owner
from bamsprod_optax._quant.quantizers import SIGN_INPUT

_NEVER_NEGATIVE = "abs", "exp", "exp2", "logistic", "square", "sqrt", "rsqrt"
# Their results have the signs of their first operand.
_KEEP_SIGN = {*graph.IDENTITIES, *graph.SLICES, "reshape", "transpose", "rev", "gather", "split", "unstack", "tile"}
_KEEP_SIGN |= {"convert_element_type", "stop_gradient", "tanh", "log1p", "round", "floor", "ceil"}
_KEEP_SIGN |= {f"reduce{kind}_{name}" for kind in ("", "_window") for name in ("sum", "max", "min")}
# Their results have the signs of any operand.
_JOIN_SIGNS = "add", "add_any", "min", "concatenate", "stack", "pad"


class _Signs(NamedTuple):
    """Whether a value may be negative, and whether it may be positive."""

    negative: bool = True
    positive: bool = True


def _signs_of(value: Any) -> _Signs:
    if isinstance(value, _Signs):
        return value
    is_abstract = isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)
    if is_abstract or not jnp.issubdtype(jnp.result_type(value), np.number):
        return _Signs()
    return _Signs(bool(np.any(np.asarray(value) < 0)), bool(np.any(np.asarray(value) > 0)))


def _join(options: Sequence[_Signs]) -> _Signs:
    return _Signs(any(x.negative for x in options), any(x.positive for x in options))


def _result(name: str, params: dict[str, Any], operands: list[_Signs]) -> _Signs:
    if name in _NEVER_NEGATIVE or (name == "integer_pow" and params["y"] % 2 == 0):
        return _Signs(negative=False)
    if name in _KEEP_SIGN:
        return operands[0]
    if name in _JOIN_SIGNS:
        return _join(operands)
    if name == "select_n":
        return _join(operands[1:])
    if name in ("max", "clamp"):
        return _Signs(all(x.negative for x in operands[:2]), _join(operands).positive)
    if name == "sub":
        return _join([operands[0], _Signs(*operands[1][::-1])])
    if name in ("mul", "div"):
        return _Signs(negative=_join(operands).negative)
    return _Signs()


def find(network: Network, arrays: Arrays, sample: Call) -> list[str]:
    """Returns those layers' paths. Weights count as unknown, except an input quantizer's, such as a threshold of 0."""
    trace, found, after_constant_sign = network.trace(arrays, sample), [], False
    kernels = {
        id(step.equation): owner(min(step.operands[0].sources, default=""))
        for step in graph.every_step(trace.steps)
        if step.label == graph.KERNEL
    }

    def rule(equation: graph.Equation, values: Sequence[Any]) -> list[Any]:
        nonlocal after_constant_sign
        name, params, operands = graph.name(equation), graph.params(equation), list(map(_signs_of, values))
        if id(equation) in kernels:  # A layer labels its kernel just after it has quantized its input.
            found.extend([kernels[id(equation)]] * after_constant_sign)
            after_constant_sign = False
        elif name == "name" and params["name"] == SIGN_INPUT:
            after_constant_sign |= not operands[0].negative
        if not (bodies := graph.bodies_of(equation)):
            return [_result(name, params, operands)] * len(graph.outputs(equation))
        operands = operands[len(operands) - len(graph.inputs(bodies[0])) :]
        runs = [graph.replay(body, operands, rule) for body in bodies]
        if name in ("scan", "while"):  # Later rounds start from the last one's results.
            constant, carried = graph.loop_inputs(equation)
            for _ in range(2):
                operands[constant : constant + carried] = runs[-1][:carried]
                runs = [graph.replay(bodies[0], operands, rule)]
        return [_join(list(map(_signs_of, options))) for options in zip(*runs, strict=True)]

    is_known = ("input_quantizer/" in (origin.copy_of or "") for origin in trace.origins)
    inputs = [value if known else _Signs() for value, known in zip(trace.inputs, is_known, strict=True)]
    graph.replay(trace.jaxpr, inputs, rule)
    return list(dict.fromkeys(found))
