"""Writes nodes as ONNX. Signs are truth values, and meet packed weights in `MatMulInteger`. Channels stay last."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy.dataflow import nodes
from bamsprod_optax._deploy.dataflow.nodes import Node
from bamsprod_optax._deploy.onnx.builder import Builder, Slots, sizes
from bamsprod_optax._quant.packed import Shape

_RENAMED = dict(logistic="Sigmoid", ge="GreaterOrEqual", gt="Greater", le="LessOrEqual", lt="Less", eq="Equal")
_RENAMED["isnan"] = "IsNaN"
_REDUCTIONS = {"add": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
# ONNX Runtime repeats a short vector slowly, so a constant is expanded over an example of up to this size.
_MOST_EXPANDED = 2**16


class _Tensor(NamedTuple):
    """A node's elements for each example in turn, as `name * scale + shift`.

    Each operation is a pass over memory, so those that follow a product are merged into the two constants. That
    rounds about as much as the product does.
    """

    name: str
    shape: Shape  # after a free first axis
    scale: Any = None
    shift: Any = None
    merges: bool = False


def _rows(shape: Shape) -> Shape:
    """`shape` as (rows, channels). Most operations share that form, so few reshapes come between them."""
    rows = math.prod(shape[:-1])
    return (rows, *shape[-1:]) if rows > 1 else shape[-1:]


def _image(node: Node) -> Shape:
    return node.shape[1] * node.shape[2], node.shape[3]


def _sums_shape(node: Node) -> Shape:
    """The shape in which a product of signs gives its sums."""
    return _image(node) if node.settings.window else _rows(node.shape)


def _slopes(node: Node) -> tuple[Node, Node] | None:
    """Matches a PReLU, and returns its input and its slopes."""
    test, low, x = node.operands
    if test.op in ("gt", "ge") and test.operands[0] is x and low.op == "mul" and x in low.operands:
        zero, slopes = test.operands[1], low.operands[low.operands[0] is x]
        if zero.op == slopes.op == "constant" and not zero.settings.any():
            return x, slopes
    return None


class _Writer:
    def __init__(self, results: Sequence[Node], inputs: Slots):
        self.graph, self.inputs, self.readers = Builder(), inputs, nodes.readers_of(results)
        self.add, self.cast, self.tensors = self.graph.add, self.graph.cast, dict[Node, _Tensor]()
        for node in self.readers:
            if node.op != "constant" and not self._is_only_compared(node):
                self.tensors[node] = self._write(node)

    def _is_only_compared(self, node: Node) -> bool:
        """Whether `node` is a product of signs that only a threshold reads, and so can stay in integers."""
        readers = [reader and reader.op for reader in self.readers[node]]
        return node.op == "product" and node.operands[0].kind == "bits" and readers == ["above"]

    def read(self, node: Node, shape: Sequence[int]) -> str:
        """Returns the name of the node's value, reshaped to `shape` after a free first axis."""
        if node.op == "constant":  # One for each example.
            full = self.add("Concat", self.add("Shape", next(iter(self.inputs)), end=1), sizes(*node.shape), axis=0)
            return self.add("Reshape", self.add("Expand", node.settings, full), sizes(-1, *shape))
        name, tensor, scale, shift, _ = self.tensors[node]
        name = name if scale is None else self.add("Mul", name, scale)
        name = name if shift is None else self.add("Add", name, shift)
        return name if tensor == tuple(shape) else self.add("Reshape", name, sizes(-1, *shape))

    def _constant(self, value: np.ndarray, like: Shape, shape: Shape) -> str | np.ndarray:
        """Adds a constant that broadcasts to `like`, for an operation on `like` reshaped to `shape`."""
        if (value := nodes.compact(value)).size == 1:
            return value.reshape(())
        if value.size == math.prod(like):
            return value.reshape(shape)
        if math.prod(like) > _MOST_EXPANDED and value.size == value.shape[-1] == shape[-1]:
            return value.ravel()
        return self.add("Reshape", self.add("Expand", value, sizes(*like)), sizes(*shape))

    def _merged(self, node: Node, shape: Shape) -> _Tensor | None:
        """Merges an addition or multiplication into its operand's pending scale and shift, if it can."""
        for x, other in (node.operands, node.operands[::-1])[: 1 + (node.op != "sub")]:
            tensor = self.tensors.get(x)
            if tensor is None or not tensor.merges or (x.shape, tensor.shape) != (node.shape, shape):
                continue
            if other.op == "constant":
                value = self._constant(other.settings, node.shape, shape)
                if tensor.shift is not None or node.op != "mul":
                    shift = np.float32(0) if tensor.shift is None else tensor.shift
                    tensor = tensor._replace(shift=self.add(node.op.capitalize(), shift, value))
                if node.op != "mul":
                    return tensor
                return tensor._replace(scale=value if tensor.scale is None else self.add("Mul", tensor.scale, value))
            if node.op == "add" and other.shape == node.shape:
                scaled = tensor.name if tensor.scale is None else self.add("Mul", tensor.name, tensor.scale)
                return tensor._replace(name=self.add("Add", scaled, self.read(other, shape)), scale=None)
        return None

    def _elementwise(self, node: Node, shape: Shape) -> str:
        def operand(x: Node) -> Any:
            if x.op == "constant":
                return self._constant(x.settings, node.shape, shape)
            return self.read(x, shape if x.shape == node.shape else x.shape if x.size > 1 else (1,) * len(shape))

        if node.op == "select" and (found := _slopes(node)):  # `Where` and `PRelu` are several times slower.
            x, slopes = map(operand, found)
            if found[1].settings.max() <= 1:
                return self.add("Max", x, self.add("Mul", x, slopes))
            positive = self.add("Relu", x)
            return self.add("Add", positive, self.add("Mul", self.add("Sub", x, positive), slopes))
        x, *others = operands = list(map(operand, node.operands))
        if node.op == "select" and node.kind == "truth":
            return self.cast(self.add("Where", x, *(self.cast(y, np.uint8) for y in others[::-1])), bool)
        if node.op == "select":
            return self.add("Where", x, *others[::-1])
        if node.op == "sign":
            return self.add("Where", self.add("GreaterOrEqual", x, np.float32(0)), np.float32(1), np.float32(-1))
        if node.op in ("real", "bfloat16"):
            return self.cast(self.cast(x, jnp.bfloat16) if node.op == "bfloat16" else x, np.float32)
        if node.op in ("expm1", "log1p"):
            return self._near_zero(node.op, x)
        if node.op == "ne":
            return self.add("Not", self.add("Equal", *operands))
        return self.add(_RENAMED.get(node.op, node.op.capitalize()), *operands)

    def _sign_sums(self, node: Node, negated: np.ndarray) -> str:
        """Adds an int32 product of signs. They are the bytes 0 and 2, with a zero point of 1, so a border can be 0."""
        (x,), (kernel, planes, window, border) = node.operands, node.settings
        kernel = np.where(negated, -kernel, kernel).reshape(-1, kernel.shape[-1])
        ones = self.cast(self.read(x, _image(x) if window else _rows(x.shape)), np.uint8)
        rows = self.add("Add", ones, ones)
        if window:
            found = self.graph.windows(rows, window, x.shape[1:3], node.shape[1:3], np.uint8(border + 1))
            rows = self.add("Reshape", self.add("Gather", *found, axis=1), sizes(-1, _image(node)[0], len(kernel)))
        return self.add("MatMulInteger", rows, self.graph.unpacked(kernel, planes), np.uint8(1))

    def _real_product(self, node: Node) -> str:
        (x,), (kernel, planes, window, border) = node.operands, node.settings
        kernel = kernel.reshape(*window.size, *kernel.shape[1:]).transpose(3, 2, 0, 1) if window else kernel[0]
        weights = self.cast(self.graph.unpacked(kernel, planes), np.float32) if planes else kernel
        if not window:
            return self.add("MatMul", self.read(x, _rows(x.shape)), weights)
        image, pads = self.add("Transpose", self.read(x, x.shape[1:]), perm=(0, 3, 1, 2)), window.before + window.after
        if border:
            widths = sizes(0, 0, *window.before, 0, 0, *window.after)
            image, pads = self.add("Pad", image, widths, np.float32(border)), (0,) * 4
        sums = self.add("Conv", image, weights, strides=window.strides, dilations=window.dilation, pads=pads)
        return self.add("Transpose", sums, perm=(0, 2, 3, 1))

    def _product(self, node: Node) -> _Tensor:
        if node.operands[0].kind == "bits":
            sums = self._sign_sums(node, np.array(False))
            return _Tensor(self.cast(sums, np.float32), _sums_shape(node), merges=True)
        sums, shape = self._real_product(node), _rows(node.shape)
        sums = self.add("Reshape", sums, sizes(-1, *shape)) if node.settings.window else sums
        return _Tensor(sums, shape, merges=True)

    def _flipped(self, truths: str, flip: np.ndarray, shape: Shape) -> _Tensor:
        return _Tensor(self.add("Xor", truths, self._constant(flip, shape, shape)) if flip.any() else truths, shape)

    def _above(self, node: Node) -> _Tensor:
        (x,), (level, flip), shape = node.operands, node.settings, _rows(node.shape)
        if self._is_only_compared(x):
            level, shape = np.ceil(level.clip(-(2**24), 2**24)).astype(np.int32), _sums_shape(x)
            least = self._constant(np.where(flip, 1 - level, level), shape, shape)
            return _Tensor(self.add("GreaterOrEqual", self._sign_sums(x, flip), least), shape)
        values = self.cast(self.read(x, shape), np.float32) if x.kind == "truth" else self.read(x, shape)
        return self._flipped(self.add("GreaterOrEqual", values, self._constant(level, shape, shape)), flip, shape)

    def _pool(self, node: Node) -> _Tensor:
        (x,), shape = node.operands, _image(node)
        (op, window), flip = (("or", node.settings[0]), node.settings[1]) if node.op == "any" else (node.settings, None)
        border = {"or": np.False_, "add": np.float32(0), "max": np.float32(-np.inf)}[op]
        pixels, places = self.graph.windows(self.read(x, _image(x)), window, x.shape[1:3], node.shape[1:3], border)
        places = self.add("Reshape", places, sizes(shape[0], -1))
        taps = (self.add("Gather", places, np.int32(tap), axis=1) for tap in range(math.prod(window.size)))
        parts = (self.add("Gather", pixels, tap, axis=1) for tap in taps)
        pooled = functools.reduce(functools.partial(self.add, op.capitalize()), parts)
        return _Tensor(pooled, shape) if flip is None else self._flipped(pooled, flip, shape)

    def _along_axes(self, node: Node) -> str:
        """Adds an operation that needs all of the node's axes, after the batch."""
        x = self.read(node.operands[0], node.operands[0].shape)
        if node.op == "transpose":
            return self.add("Transpose", x, perm=(0, *(axis + 1 for axis in node.settings)))
        if node.op == "broadcast":
            return self.add("Expand", x, sizes(1, *node.shape))
        if node.op == "reduce":
            return self.add(_REDUCTIONS[node.settings[0]], x, sizes(*node.settings[1]) + 1)
        if node.op == "slice":
            bounds = [(r.start, r.stop if r.stop >= 0 else -(2**62), a, r.step) for a, r in enumerate(node.settings, 1)]
            return self.add("Slice", x, *np.array(bounds, np.int64).T)
        (places, value), shape = node.settings, node.operands[0].shape
        for axis, (place, size) in enumerate(zip(places, node.shape, strict=True)):
            if size > shape[axis]:  # The element after the last is the padding.
                indices = np.full(size, shape[axis], np.int32)
                indices[place] = range(shape[axis])
                x = self.add("Pad", x, sizes(0, 1), np.float32(value), sizes(axis + 1))
                x = self.add("Gather", x, indices, axis=axis + 1)
        return x

    def _poison(self, node: Node) -> _Tensor:
        values = self.read(x := node.operands[0], (x.size,))
        if not node.settings.infinity:  # The sum of magnitudes is NaN only if a term is, and `Min` keeps that.
            total = self.add("ReduceSum", self.add("Abs", values), sizes(1))
            return _Tensor(self.add("Min", total, np.float32(0)), (1,))
        if not node.settings.nan:
            values = self.add("Where", self.add("IsNaN", values), np.float32(0), values)
        total = self.add("ReduceSum", values, sizes(1))
        return _Tensor(self.add("Sub", total, total), (1,))

    def _near_zero(self, op: str, x: str) -> str:
        """Adds `expm1` or `log1p`, which ONNX lacks. Near 0 the plain formula loses digits, so a series takes over."""
        one, series = np.float32(1), x
        plain = self.add("Sub", self.add("Exp", x), one) if op == "expm1" else self.add("Log", self.add("Add", x, one))
        for ratio in (1 / 4, 1 / 3, 1 / 2) if op == "expm1" else (-3 / 4, -2 / 3, -1 / 2):
            series = self.add("Mul", x, self.add("Add", one, self.add("Mul", series, np.float32(ratio))))
        return self.add("Where", self.add("Less", self.add("Abs", x), np.float32(0.04)), series, plain)

    def _write(self, node: Node) -> _Tensor:
        if node.op == "input":
            name, like = list(self.inputs.items())[node.settings]
            return _Tensor(name if like.dtype in (bool, np.float32) else self.cast(name, np.float32), node.shape[1:])
        if node.op in nodes.ELEMENTWISE:
            alike = all(x.op == "constant" or x.shape == node.shape or x.size == 1 for x in node.operands)
            shape = _rows(node.shape) if alike else node.shape
            merged = node.op in ("add", "sub", "mul") and self._merged(node, shape)
            if merged:
                return merged
            # A constant that is the same everywhere is written as a scalar, which widens nothing.
            name, varying = self._elementwise(node, shape), (x.shape for x in node.operands if x.op != "constant")
            is_whole = np.broadcast_shapes(*varying) == node.shape
            return _Tensor(name if is_whole else self.add("Expand", name, sizes(1, *shape)), shape)
        if node.op == "reshape":
            return self.tensors[node.operands[0]]
        if node.op == "concatenate":
            outer = math.prod(node.shape[: node.settings])
            parts = (self.read(x, _rows((outer, x.size // outer))) for x in node.operands)
            return _Tensor(self.add("Concat", *parts, axis=-1), _rows((outer, node.size // outer)))
        if node.op == "above":
            return self._above(node)
        if node.op == "poison":
            return self._poison(node)
        if node.op in ("any", "pool"):
            return self._pool(node)
        return self._product(node) if node.op == "product" else _Tensor(self._along_axes(node), node.shape)

    def output(self, node: Node, like: jax.ShapeDtypeStruct) -> str:
        y = self.read(node, node.shape[1:])
        return y if like.dtype == np.float32 else self.cast(y, like.dtype)


def write(results: Sequence[Node], inputs: Slots, outputs: Slots) -> Any:
    writer = _Writer(results, inputs)
    return writer.graph.model(list(map(writer.output, results, outputs.values())), inputs, outputs)
