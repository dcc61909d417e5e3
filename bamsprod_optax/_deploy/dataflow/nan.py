"""Carries NaN to the outputs, around the signs that cannot hold it."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from bamsprod_optax._deploy.dataflow import nodes
from bamsprod_optax._deploy.dataflow.nodes import Node, Poison, Unsupported, elementwise

# From finite values, these can make NaN, or an infinity that turns into NaN later.
_SOURCES = "sqrt", "log", "log1p", "pow", "div", "exp", "expm1"


def is_test(node: Node) -> bool:
    """Whether `node` is JAX's `isnan` or its opposite, which compare a value with itself."""
    return node.op in ("ne", "eq") and node.operands[0] is node.operands[1]


def _passes_nan_on(test: Node, readers: Sequence[Node | None]) -> bool:
    """Matches `logaddexp`, and so `softplus`, which gives `a + b` where `a - b` is NaN."""
    difference = test.operands[0]

    def varying(node: Node) -> list[Node]:
        return [operand for operand in node.operands if operand.op != "constant"]

    def is_sum(node: Node | None) -> bool:
        chosen = node.operands[2] if node and node.op == "select" else None
        return chosen is not None and chosen.op == "add" and varying(chosen) == varying(difference)

    return difference.op == "sub" and all(map(is_sum, readers))


def _fills_an_input(test: Node, readers: Mapping[Node, Sequence[Node | None]]) -> bool:
    """Matches `where(isnan(input), value, input)`, if nothing else reads that input."""
    x = test.operands[0]

    def is_test_of_x(node: Node) -> bool:
        return (is_test(node) or node.op == "isnan") and node.operands[0] is x

    def is_fill(node: Node) -> bool:
        return node.op == "select" and is_test_of_x(node.operands[0]) and node.operands[2] is not x

    return x.op == "input" and all(node and (is_test_of_x(node) or is_fill(node)) for node in readers[x])


def _lower_tests(results: Sequence[Node]) -> None:
    """Turns tests into `isnan`, in place. A test after a sign would miss the NaN that went around that sign."""
    readers = nodes.readers_of(results)
    for test in filter(is_test, readers):
        if test.op != "ne" or not (_fills_an_input(test, readers) or _passes_nan_on(test, readers[test])):
            raise Unsupported("a test for NaN, other than `where(isnan(input), value, input)` at its start")
        test.op, test.operands = "isnan", test.operands[:1]


def _is_source(node: Node) -> bool:
    if node.op == "constant":
        return not np.isfinite(node.settings).all()
    if node.op == "div" and node.operands[1].op == "constant":
        return not node.operands[1].settings.all()
    return node.op in _SOURCES


def _watched(result: Node, sign_inputs: Mapping[Node, Node]) -> dict[Node, Poison]:
    """The values in which a NaN could be lost on its way to `result`, in the order in which they are computed."""
    order = nodes.in_order([result])
    # Inputs that reach a comparison are tested at once. Another, such as a mask, may well hold infinity.
    compared = nodes.in_order(node for node in order if node.op in ("sign", "bit") or node in sign_inputs)
    filled = {node.operands[0] for node in order if node.op == "isnan"}
    watched = {node: Poison(nan=node not in filled, infinity=True) for node in compared if node.op == "input"}
    may_be_nan: set[Node] = set()
    for node in order:
        # Some runtimes skip NaN in a maximum over an axis.
        skips_nan = node.op == "reduce" and node.settings[0] != "add"
        lost = sign_inputs.get(node) or (node.operands[0] if skips_nan or node.op in ("sign", "bit") else None)
        if lost is not None and lost in may_be_nan:
            watched[lost] = Poison(nan=True, infinity=False)
        is_untested_input = node.op == "input" and node not in watched
        passes_on = lost is None and may_be_nan.intersection(node.operands)
        if node.kind == "real" and (is_untested_input or _is_source(node) or passes_on):
            may_be_nan.add(node)
    return watched


def propagate(results: Sequence[Node], sign_inputs: Mapping[Node, Node]) -> list[Node]:
    """The results, each made NaN throughout an example where a sign before it was given NaN.

    `sign_inputs` maps each sign that passes NaN on in JAX to its input.
    """
    _lower_tests(results)

    @functools.cache
    def poison(x: Node, settings: Poison) -> Node:
        return Node("poison", [x], (1,), settings)

    def guarded(result: Node) -> Node:
        terms = [poison(*item) for item in _watched(result, sign_inputs).items()] if result.kind == "real" else []
        # The tests come first, so that no buffer is kept for them alone.
        return functools.reduce(functools.partial(elementwise, "add"), [*terms, result])

    return list(map(guarded, results))
