"""Gives each product of signs its input as bits, and moves the comparison as early as it can go.

`f(x) >= level` is `(x >= other) != flip` for any `f` that only rises or only falls. Bisecting through `f` itself finds
`other` with the rounding of `f`, so the result does not change.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy.bisection import find_steps
from bamsprod_optax._deploy.dataflow import nodes
from bamsprod_optax._deploy.dataflow.nodes import Node, Threshold, elementwise
from bamsprod_optax._quant.bits import WORD

# Each is monotonic in its first operand when the others are constant.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "neg": np.negative,
    "round": np.rint,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "ne": np.not_equal,  # of a truth value only
    "real": np.float32,
    "select": lambda truth, no, yes: np.where(truth, yes, no),
    "sign": lambda x: np.where(x >= 0, 1, -1),
    "bfloat16": lambda x: x.astype(jnp.bfloat16).astype(np.float32),
}
_LARGEST = int(np.finfo(np.float32).max.view(np.int32))


def _nth_float(rank: np.ndarray) -> np.ndarray:
    """The float32 at each `rank`, counted from zero. Subnormal numbers count as zero, as they do in XLA."""
    size = np.abs(rank).astype(np.int32).view(np.float32)
    return np.where(size < np.finfo(np.float32).tiny, 0, np.where(rank < 0, -size, size))


def _per_channel(array: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    array = nodes.compact(array)
    return np.broadcast_to(array.ravel(), shape[-1]) if array.shape[-1:] in ((), (array.size,)) else None


def _move_earlier(node: Node, threshold: Threshold) -> tuple[Node, Threshold] | None:
    """Moves a comparison from an elementwise node to its one varying operand, if the node is monotonic."""
    varying = [operand for operand in node.operands if operand.op != "constant"]
    if node.op not in _MONOTONIC or [each.shape for each in varying] != [node.shape]:
        return None
    (x,) = varying
    values = [None if each is x else _per_channel(each.settings, node.shape) for each in node.operands]
    if any(value is not None and not np.isfinite(value).all() for value in values):
        return None
    if sum(value is None for value in values) > 1 or (node.op == "ne" and x.kind != "truth"):
        return None
    if node.op in ("div", "select") and (values[0] is not None or (node.op == "div" and not np.all(values[1]))):
        return None

    def is_set(rank: np.ndarray) -> np.ndarray:
        trial = _nth_float(rank) >= 1 if x.kind == "truth" else _nth_float(rank)
        result = _MONOTONIC[node.op](*(trial if value is None else value for value in values))
        return (result >= threshold.level) != threshold.flip

    with np.errstate(all="ignore"):
        first, flip = find_steps(is_set, node.shape[-1], _LARGEST)
    return x, Threshold(_nth_float(first), flip)


def _compare_early(x: Node, threshold: Threshold, readers: Mapping[Node, Sequence[Node | None]]) -> Node:
    """Compares `x` with a threshold as early as possible. It stops at a real value that another node also reads."""
    while (len(readers[x]) == 1 or x.kind == "truth") and (earlier := _move_earlier(x, threshold)):
        x, threshold = earlier
    here = Node("above", [x], x.shape, threshold, "bits")
    if len(readers[x]) > 1 or not x.operands:
        return here
    inner = x.operands[0]
    if x.op == "pool" and x.settings[0] == "max":
        unflipped = Threshold(threshold.level, np.zeros_like(threshold.flip))
        return Node(
            "any", [_compare_early(inner, unflipped, readers)], x.shape, (x.settings[1], threshold.flip), "bits"
        )
    if x.op == "reshape" and inner.shape:
        level, flip = (_per_channel(np.broadcast_to(t, x.shape).reshape(inner.shape), inner.shape) for t in threshold)
        if level is not None and flip is not None:
            found = _compare_early(inner, Threshold(level, flip), readers)
            # Regrouping bits costs more than packing, so it must save a product from writing its sums.
            if inner.shape[-1] % WORD == 0 or found.op != "above" or found.operands[0].op == "product":
                return nodes.reshape(found, x.shape)
    return here


def _bits_as_signs(results: Sequence[Node]) -> None:
    """With `s = 2 * b - 1`, a product of bits `b` is half that of the signs `s`, plus half the weights' sum."""
    signs: dict[Node, Node] = {}
    for node in nodes.in_order(results):
        if node.op == "bit":
            (x,) = node.operands
            signs[node] = elementwise("sign", elementwise("sub", x, 0.5))
            node.op = "reshape"
        elif node.op == "product" and node.operands[0] in signs:
            kernel, planes, _, border = node.settings
            if planes and border in (0, 1):
                settings = node.settings._replace(border=2 * border - 1)
                sums = Node("product", [signs[node.operands[0]]], node.shape, settings)
                total = elementwise("add", sums, nodes.constant(kernel.sum((0, 1))))
                node.op, node.operands, node.settings = "mul", [total, nodes.constant(0.5)], None


def pack_inputs(results: Sequence[Node]) -> None:
    """Gives each product of 1-bit inputs with 1-bit or ternary weights its input as bits, in place."""
    _bits_as_signs(results)
    readers = nodes.readers_of(results)
    packed: dict[Node, Node] = {}
    for node in readers:
        if node.op == "product" and node.settings.planes and node.settings.border in (-1, 0, 1):
            (x,) = node.operands
            if x.op == "sign" and x not in packed:
                signs = Threshold(np.zeros(x.shape[-1], np.float32), np.zeros(x.shape[-1], bool))
                packed[x] = _compare_early(x.operands[0], signs, readers)
            node.operands = [packed.get(x, x)]
