"""From a model's traced graph to nodes. What does not depend on the input is computed here."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bamsprod_optax._deploy.dataflow import batch, nan, nodes, products, thresholds
from bamsprod_optax._deploy.dataflow.nodes import Node, Unsupported, elementwise
from bamsprod_optax._deploy.inlining import inline, round_to_bfloat16, widened
from bamsprod_optax._deploy.tracing import Function, trace
from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call

_REARRANGEMENTS = *graph.SLICES, "transpose", "rev", "gather", "split", "unstack", "tile"
_LABELS = {graph.SIGNS: "sign", graph.ZEROS_AND_ONES: "bit"}
_COMBINES = {"sum": "add", "max": "max", "min": "min"}
_COMPOSED: dict[str, Callable[..., Node]] = {
    "add_any": lambda x, y: elementwise("add", x, y),
    "clamp": lambda low, x, high: elementwise("min", elementwise("max", x, low), high),
    "erfc": lambda x: elementwise("sub", 1, elementwise("erf", x)),
    "rsqrt": lambda x: elementwise("div", 1, elementwise("sqrt", x)),
    "sign": lambda x: elementwise("sub", *(elementwise("real", elementwise(op, x, 0)) for op in ("gt", "lt"))),
    "square": lambda x: elementwise("mul", x, x),
}


def _inlined(jaxpr: graph.Jaxpr, call: Call) -> graph.Jaxpr:
    """The graph as plain float32 primitives, with only the labels of 1-bit inputs."""
    rewrites = {"name": lambda x, name: checkpoint_name(x, name) if name in _LABELS else x}
    inputs = list(map(widened, call.arrays))
    return graph.trace(lambda inputs: inline(jaxpr, inputs, rewrites, round_to_bfloat16), inputs)[0]


def _view_at(x: Node, indices: np.ndarray) -> Node | None:
    """The view of `x` that has its elements at `indices`, if they are evenly spaced."""
    if not indices.size or indices.min() < 0:
        return None if indices.size else nodes.constant(np.zeros(indices.shape))
    start = np.unravel_index(indices.flat[0], x.shape)
    ranges, order, shape = {axis: range(first, first + 1) for axis, first in enumerate(map(int, start))}, [], []
    expected = np.full(indices.shape, indices.flat[0])
    for axis, size in enumerate(indices.shape):
        second = indices.take(min(1, size - 1), axis).flat[0]
        steps = np.subtract(np.unravel_index(second, x.shape), start).tolist()
        shape.append(size if any(steps) else 1)
        for source in np.flatnonzero(steps).tolist():
            ranges[source] = range(ranges[source].start, ranges[source].start + size * steps[source], steps[source])
            order.append(source)
        expected += (second - indices.flat[0]) * np.indices(indices.shape, sparse=True)[axis]
    inside = all(0 <= ranges[axis][-1] < x.shape[axis] for axis in order)
    if not (inside and (expected == indices).all() and len(order) == len(set(order)) == sum(n > 1 for n in shape)):
        return None
    x = nodes.transpose(nodes.sliced(x, ranges), [*order, *(axis for axis in ranges if axis not in order)])
    return nodes.broadcast(nodes.reshape(x, shape), indices.shape)


def _rearrange(equation: graph.Equation, x: Node, others: Sequence[Any]) -> list[Node]:
    """Runs the operation on each element's index, so that JAX alone need know its parameters."""
    name, params = graph.name(equation), graph.params(equation)
    if any(isinstance(other, Node) for other in others):
        raise Unsupported(f"`{name}` with indices that depend on the input, as in an embedding")
    if name == "tile":
        spread = [size for pair in zip(params["reps"], x.shape, strict=True) for size in pair]
        x = nodes.reshape(x, [size for old in x.shape for size in (1, old)])
        return [nodes.reshape(nodes.broadcast(x, tuple(spread)), graph.shape(graph.result(equation)))]
    params = params | ({"fill_value": -1} if name == "gather" else {})
    results = graph.bind_with(equation, [np.arange(x.size, dtype=np.int32).reshape(x.shape), *others], params)
    views = [_view_at(x, np.asarray(indices)) for indices in results]
    if None in views:
        raise Unsupported(f"`{name}` with indices that are not evenly spaced")
    return [view for view in views if view]


def _power(x: Node, exponent: int) -> Node:
    if exponent <= 0:
        return elementwise("div", 1, _power(x, -exponent)) if exponent else elementwise("pow", x, 0)
    return x if exponent == 1 else elementwise("mul", _power(x, exponent - 1), x)


def _sign_input(equation: graph.Equation, operands: list[Node]) -> Node | None:
    """The `x` of `where(isnan(x), x, sign)`, which is how a sign passes NaN on."""
    if graph.name(equation) != "select_n" or len(operands) != 3:
        return None
    test, sign, x = operands
    return x if nan.is_test(test) and test.op == "ne" and test.operands[0] is x and sign.op == "select" else None


def _is_maximum(x: Node) -> bool:
    x = x.operands[0] if x.op == "reshape" else x
    return (x.op == "reduce" and x.settings[0] == "max") or (x.op == "max" and any(map(_is_maximum, x.operands)))


def _is_whole(x: Node) -> bool:
    x = x.operands[0] if x.op == "reshape" else x
    takes_bits = x.op == "product" and x.operands[0].op in _LABELS.values()
    return takes_bits and x.settings.planes > 0 and x.settings.border % 1 == 0


def _compute(equation: graph.Equation, operands: list[Node]) -> Node | None:
    name, params, x = graph.name(equation), graph.params(equation), operands[0]
    shape, dtype = graph.shape(graph.result(equation)), graph.dtype(graph.result(equation))
    if name == "reshape":
        return nodes.reshape(nodes.transpose(x, params["dimensions"]) if params["dimensions"] else x, shape)
    if name == "concatenate":
        return nodes.concatenate(operands, params["dimension"])
    if name == "stack":
        axis = params["axis"]
        return nodes.concatenate([nodes.reshape(y, (*shape[:axis], 1, *shape[axis + 1 :])) for y in operands], axis)
    if name == "pad" and operands[1].op == "constant" and x.kind == "real":
        return nodes.pad(x, float(operands[1].settings), params["padding_config"])
    if name == "select_n" and len(operands) == 3 and x.kind == "truth":
        return elementwise("select", *operands)
    if dtype not in (np.float32, bool):
        raise Unsupported(
            f"`{name}` with a result in {dtype}" + ", as in an embedding" * (name == "add" and dtype.kind == "i")
        )
    if name == "convert_element_type":
        if dtype == np.bool:
            return x if x.kind == "truth" else elementwise("ne", x, 0)
        return x if x.kind == "real" else elementwise("real", x)
    if name == "reduce_precision" and (params["exponent_bits"], params["mantissa_bits"]) == (8, 7):
        return x if x.op in ("sign", "bfloat16") else elementwise("bfloat16", x)
    if name == "round" and _is_whole(x):
        return x
    if name == "round" and params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return None
    if name in nodes.LOGICAL:
        return elementwise(name, *operands)
    if name == "is_finite" and _is_maximum(x):  # As in `logsumexp`, where it replaces no NaN that matters.
        return elementwise("lt", elementwise("abs", x), np.inf)
    if dtype == np.bool:
        return None
    if name in (*nodes.UNARY, *nodes.BINARY):
        return elementwise(name, *operands)
    if name in _COMPOSED:
        return _COMPOSED[name](*operands)
    if name == "name":
        return elementwise(_LABELS[params["name"]], x)
    if name == "integer_pow":
        return _power(x, params["y"])
    if name == "dot_general":
        return products.dot(x, operands[1], shape, **params)
    if name == "conv_general_dilated":
        return products.convolution(x, operands[1], shape, **params)
    kind, _, suffix = name.rpartition("_")
    if kind == "reduce_window" and (op := _COMBINES.get(suffix)):
        return products.pool(op, x, shape, **params)
    if kind == "reduce" and (op := _COMBINES.get(suffix)):
        kept = tuple(1 if axis in params["axes"] else size for axis, size in enumerate(x.shape))
        return nodes.reshape(x if math.prod(kept) == x.size else Node("reduce", [x], kept, (op, params["axes"])), shape)
    return None


def _constants(jaxpr: graph.Jaxpr) -> tuple[list[graph.Equation], dict[int, Any]]:
    """The equations that depend on the input, and the other values that they or the caller read."""
    varying, equations = set(map(id, graph.inputs(jaxpr))), []
    for equation in graph.needed_for(jaxpr, graph.outputs(jaxpr)):
        if varying.intersection(map(id, graph.inputs(equation))):
            varying.update(map(id, graph.outputs(equation)))
            equations.append(equation)
    read = [*(atom for equation in equations for atom in graph.inputs(equation)), *graph.outputs(jaxpr)]
    wanted = [atom for atom in read if id(atom) not in varying]
    values = jax.jit(lambda: graph.replay(jaxpr, [None] * len(graph.inputs(jaxpr)), wanted=wanted))()
    return equations, dict(zip(map(id, wanted), jax.device_get(values), strict=True))


def _check_batch(jaxpr: graph.Jaxpr, call: Call, result: Any) -> None:
    """Refuses a graph with a free batch size in which examples are not independent."""
    jaxpr = _inlined(jaxpr, call)
    mixing = [graph.name(each) for each in graph.needed_for(jaxpr, graph.outputs(jaxpr)) if batch.mixes_examples(each)]
    if mixing:
        named = next((f"`{name}`" for name in mixing if name != "dim_as_value"), "a count")
        raise Unsupported(f"{named} over the batch, which makes an example depend on the others")
    if any(like.shape[:1] != (call.examples,) for like in jax.tree.leaves((call, result))):
        raise Unsupported("an input or output whose first axis is not the batch")


def lower(function: Function, free_jaxpr: graph.Jaxpr, call: Call, result: Any) -> list[Node]:
    """The model's outputs for a batch of one, given its trace at a free batch size. Raises `Unsupported`."""
    _check_batch(free_jaxpr, call, result)
    jaxpr = _inlined(*trace(function, call, 1)[:2])
    equations, values = _constants(jaxpr)
    for index, variable in enumerate(graph.inputs(jaxpr)):
        dtype = graph.dtype(variable)
        if not (dtype in (np.float32, bool) or jnp.issubdtype(dtype, jnp.integer)):
            raise Unsupported(f"an input in {dtype}")
        values[id(variable)] = Node("input", [], graph.shape(variable), index, "truth" if dtype == np.bool else "real")

    def read(atoms: Sequence[graph.Atom]) -> list[Node]:
        found = [values[id(atom)] for atom in atoms]
        return [value if isinstance(value, Node) else nodes.constant(value) for value in found]

    sign_inputs: dict[Node, Node] = {}
    for equation in equations:
        operands = read(graph.inputs(equation))
        if graph.name(equation) in _REARRANGEMENTS:
            results = _rearrange(equation, operands[0], [values[id(atom)] for atom in graph.inputs(equation)[1:]])
        elif x := _sign_input(equation, operands):
            results, sign_inputs[operands[1]] = [operands[1]], x
        elif node := _compute(equation, operands):
            results = [node]
            sign_inputs |= {node: operands[0]} if graph.name(equation) == "sign" else {}
        else:
            raise Unsupported(f"`{graph.name(equation)}`")
        values.update(zip(map(id, graph.outputs(equation)), results, strict=True))
    results = nan.propagate(read(graph.outputs(jaxpr)), sign_inputs)
    thresholds.pack_inputs(results)
    return results
