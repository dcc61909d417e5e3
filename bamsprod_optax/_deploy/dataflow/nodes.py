"""The operations. Each value is an array of float32, of truth values or of packed signs, for one example."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from bamsprod_optax._quant.packed import Shape

UNARY = "neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "round", "floor", "ceil"
BINARY = "add", "sub", "mul", "div", "max", "min", "pow"
LOGICAL = "ge", "gt", "le", "lt", "eq", "ne", "and", "or", "not", "isnan"
# Their operands broadcast. `select` takes (condition, if false, if true), `sign` is +1 at 0, and `bfloat16` rounds.
# `bit` marks values that are 0 or 1, and is gone after `thresholds.pack_inputs`.
ELEMENTWISE = *UNARY, *BINARY, *LOGICAL, "select", "sign", "bit", "real", "bfloat16"
VIEWS = "reshape", "transpose", "slice", "broadcast"

Kind = Literal["real", "truth", "bits"]


class Unsupported(ValueError):
    """A model does something that has no node. The message names it."""


class Window(NamedTuple):
    """Slides over the two middle axes of (images, height, width, channels)."""

    size: Shape = (1, 1)
    strides: Shape = (1, 1)
    dilation: Shape = (1, 1)
    before: Shape = (0, 0)
    after: Shape = (0, 0)


class Product(NamedTuple):
    kernel: np.ndarray  # (taps, channels, outputs)
    planes: int  # 1 if it holds only ±1, 2 if also 0, and otherwise 0
    window: Window | None = None  # Without one, the input has any number of axes.
    border: float = 0.0


class Threshold(NamedTuple):
    """A set bit where `(x >= level) != flip`. Each holds one value for each channel."""

    level: np.ndarray
    flip: np.ndarray


class Poison(NamedTuple):
    """Which values of an example count as bad."""

    nan: bool
    infinity: bool


@dataclasses.dataclass(eq=False)
class Node:
    """One operation. Beside the elementwise ones there are these, each listed with what its `settings` holds.

    input: its index.
    constant: an array that broadcasts to `shape`.
    reshape, broadcast: nothing. A broadcast keeps the number of axes.
    transpose: the order of the axes.
    slice: a `range` for each axis.
    concatenate: the axis.
    pad: a `range` for each axis, which says where the operand goes, and the value elsewhere.
    reduce: `add`, `max` or `min`, and the axes. They stay, with size 1.
    pool: `add` or `max`, and a `Window`.
    product: a `Product`. Its operand is real, or bits.
    above: a `Threshold`. It gives bits.
    any: a `Window`, and the channels to flip afterwards. It pools bits.
    poison: a `Poison`. It gives one value: NaN if its operand holds a bad one, and otherwise 0.
    """

    op: str
    operands: list["Node"] = dataclasses.field(repr=False)
    shape: Shape
    settings: Any = None
    kind: Kind = "real"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def in_order(results: Iterable[Node], enter: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """Lists each node after its operands. It does not recurse, because an unrolled loop can be deep."""
    seen, order, stack = set(), [], [(node, False) for node in reversed(list(results))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((operand, False) for operand in node.operands[::-1] if enter(node))]
    return order


def readers_of(results: Sequence[Node]) -> dict[Node, list[Node | None]]:
    """Maps each node, in order, to the nodes that read it. `None` stands for the caller."""
    readers: dict[Node, list[Node | None]] = {node: [] for node in in_order(results)}
    for node in readers:
        for operand in dict.fromkeys(node.operands):
            readers[operand].append(node)
    for node in results:
        readers[node].append(None)
    return readers


def compact(array: np.ndarray) -> np.ndarray:
    """Shrinks to size 1 each axis along which `array` is constant."""
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(1),)]
        array = first if (array == first).all() else array
    return array


def constant(value: Any) -> Node:
    array = np.asarray(value)
    kind: Kind = "truth" if array.dtype == bool else "real"
    return Node("constant", [], array.shape, compact(array if kind == "truth" else array.astype(np.float32)), kind)


def elementwise(op: str, *operands: Node | float) -> Node:
    nodes = [x if isinstance(x, Node) else constant(x) for x in operands]
    kind = "truth" if op in LOGICAL else nodes[1].kind if op == "select" else "real"
    return Node(op, nodes, np.broadcast_shapes(*(node.shape for node in nodes)), kind=kind)


def _view(op: str, x: Node, shape: Iterable[int], settings: Any = None) -> Node:
    if x.op in ("sign", "bit"):  # It stays last, where a product looks for it.
        return elementwise(x.op, _view(op, x.operands[0], shape, settings))
    return Node(op, [x], tuple(shape), settings, x.kind)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    x = x.operands[0] if x.op == "reshape" else x
    return x if x.shape == tuple(shape) else _view("reshape", x, shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] > 1]
    return reshape(x, shape) if moved == sorted(moved) else _view("transpose", x, shape, tuple(order))


def sliced(x: Node, ranges: dict[int, range]) -> Node:
    """Slices `x` by a `range` for some of its axes."""
    every = [ranges.get(axis, range(size)) for axis, size in enumerate(x.shape)]
    return x if every == list(map(range, x.shape)) else _view("slice", x, map(len, every), every)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else _view("broadcast", x, shape)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    first, *rest = parts = [part for part in parts if part.size]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return Node("concatenate", parts, shape, axis, first.kind) if rest else first


def pad(x: Node, value: float, widths: Sequence[Sequence[int]]) -> Node:
    """Pads `x` as `lax.pad` does."""
    places, shape, kept = [], [], {}
    for axis, (size, (before, after, between)) in enumerate(zip(x.shape, widths, strict=True)):
        places.append(range(max(before, 0), max(before, 0) + (size - 1) * (between + 1) + 1, between + 1))
        shape.append(places[-1].stop + max(after, 0))
        kept[axis] = range(max(-before, 0), shape[-1] + min(after, 0))
    return sliced(x if tuple(shape) == x.shape else Node("pad", [x], tuple(shape), (places, value), x.kind), kept)
