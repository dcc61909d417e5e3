"""Brings JAX's general products and pools to one form: channels last, two spatial axes, one group."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bamsprod_optax._deploy.dataflow import nodes
from bamsprod_optax._deploy.dataflow.nodes import Node, Product, Unsupported, Window
from bamsprod_optax._quant.packed import Shape


def _planes(kernel: np.ndarray) -> int:
    ones = np.abs(kernel) == 1
    return 1 if ones.all() else 2 if (ones | (kernel == 0)).all() else 0


def _weights(kernel: Node) -> np.ndarray:
    if kernel.op != "constant":
        raise Unsupported("a product of two values that both depend on the input, as in attention")
    return np.broadcast_to(kernel.settings, kernel.shape)


def _dense(x: Node, matrix: np.ndarray) -> Node:
    return Node("product", [x], (*x.shape[:-1], matrix.shape[1]), Product(matrix[None], _planes(matrix)))


def dot(x: Node, kernel: Node, shape: Shape, dimension_numbers: Any, **_: Any) -> Node:
    (summed, kernel_summed), (stacked, kernel_stacked) = dimension_numbers
    free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *stacked)]
    if x.op == "constant":
        count, split = len(stacked), len(shape) - len(free)
        other = *shape[:count], *shape[count + len(free) :], *shape[count : count + len(free)]
        y = dot(kernel, x, other, ((kernel_summed, summed), (kernel_stacked, stacked)))
        return nodes.transpose(y, [*range(count), *range(split, len(shape)), *range(count, split)])
    inputs, groups = (math.prod(x.shape[axis] for axis in axes) for axes in (summed, stacked))
    leading = *kernel_stacked, *kernel_summed
    matrices = np.moveaxis(_weights(kernel), leading, range(len(leading))).reshape(groups, inputs, -1)
    rows = [x.shape[axis] for axis in free]
    x = nodes.transpose(x, [*stacked, *free, *summed])
    if not stacked:
        return nodes.reshape(_dense(nodes.reshape(x, [*rows, inputs]), matrices[0]), shape)
    x = nodes.reshape(x, [groups, *rows, inputs])
    parts = [_dense(nodes.sliced(x, {0: range(index, index + 1)}), matrix) for index, matrix in enumerate(matrices)]
    return nodes.reshape(nodes.concatenate(parts, 0), shape)


def _window(size: Shape, strides: Shape, dilation: Shape, padding: Sequence[Sequence[int]]) -> Window:
    if len(size) > 2:
        raise Unsupported(f"a convolution or pool over {len(size)} axes")
    ones, zeros = (1,) * (2 - len(size)), [(0, 0)] * (2 - len(size))
    return Window((*ones, *size), (*ones, *strides), (*ones, *dilation), *zip(*zeros, *padding, strict=True))


def _as_images(shape: Sequence[int]) -> Shape:
    return shape[0], *(1, 1, *shape[1:-1])[-2:], shape[-1]


def _depthwise(x: Node, kernel: np.ndarray, window: Window, border: float, shape: Shape) -> Node:
    """Writes a depthwise convolution as a sum of shifted images."""
    widths = [(0, 0, 0), *((*pad, 0) for pad in zip(window.before, window.after, strict=True)), (0, 0, 0)]
    x, terms = nodes.pad(x, border, widths), []
    for tap, weights in zip(itertools.product(*map(range, window.size)), kernel, strict=True):
        starts = np.multiply(tap, window.dilation).tolist()
        ranges = (range(a, a + n * step, step) for a, n, step in zip(starts, shape[1:3], window.strides, strict=True))
        view = nodes.sliced(x, dict(enumerate(ranges, 1)))
        terms.append(nodes.elementwise("mul", view, nodes.constant(weights.reshape(1, 1, 1, -1))))
    return functools.reduce(functools.partial(nodes.elementwise, "add"), terms)


def convolution(x: Node, kernel: Node, shape: Shape, **params: Any) -> Node:
    (batch, channel, *spatial), (outputs, inputs, *taps), result = params["dimension_numbers"]
    if params["batch_group_count"] > 1:
        raise Unsupported("a convolution with batch groups")
    x, weights = nodes.transpose(x, [batch, *spatial, channel]), _weights(kernel).transpose(*taps, inputs, outputs)
    order, padding, border = [result[0], *result[2:], result[1]], params["padding"], 0.0
    if max(params["lhs_dilation"], default=1) > 1 or np.min(padding, initial=0) < 0:
        widths = [(*pad, step - 1) for pad, step in zip(padding, params["lhs_dilation"], strict=True)]
        x, padding = nodes.pad(x, 0, [(0, 0, 0), *widths, (0, 0, 0)]), [(0, 0)] * len(spatial)
    elif x.op == "pad" and not np.any(padding):  # As `pad_value` is written.
        (inner,), (places, value) = x.operands, x.settings
        if (inner.shape[0], inner.shape[-1]) == (x.shape[0], x.shape[-1]) and all(p.step == 1 for p in places):
            padding = [(place.start, size - place.stop) for place, size in zip(places, x.shape, strict=True)][1:-1]
            x, border = inner, value
    window = _window(weights.shape[:-2], params["window_strides"], params["rhs_dilation"], padding)
    weights, groups = weights.reshape(-1, *weights.shape[-2:]), params["feature_group_count"]
    x, images = nodes.reshape(x, _as_images(x.shape)), _as_images([shape[axis] for axis in order])
    if 1 < groups == x.shape[-1] == images[-1]:
        y = _depthwise(x, weights, window, border, images)
    else:
        parts, channels = [], weights.shape[1]
        for index, part in enumerate(np.split(weights, groups, -1)):
            own = nodes.sliced(x, {3: range(index * channels, (index + 1) * channels)})
            settings = Product(part, _planes(part), window, border)
            parts.append(Node("product", [own], (*images[:-1], part.shape[-1]), settings))
        y = nodes.concatenate(parts, 3)
    return nodes.transpose(nodes.reshape(y, [shape[axis] for axis in order]), np.argsort(order).tolist())


def pool(op: str, x: Node, shape: Shape, **params: Any) -> Node:
    if op == "min":
        return nodes.elementwise("neg", pool("max", nodes.elementwise("neg", x), shape, **params))
    if max(params["base_dilation"]) > 1 or np.min(params["padding"]) < 0:
        raise Unsupported("a pool with base dilation or negative padding")
    settings = [params[name] for name in ("window_dimensions", "window_strides", "window_dilation", "padding")]
    active = [axis for axis in range(len(shape)) if settings[0][axis] * settings[1][axis] > 1 or any(settings[3][axis])]
    if not active:
        return x
    if all(shape[axis] == 1 and settings[0][axis] == x.shape[axis] and not any(settings[3][axis]) for axis in active):
        return Node("reduce", [x], shape, (op, tuple(active)))
    first, last = active[0], active[-1] + 1
    window = _window(*(setting[first:last] for setting in settings))

    def images(shape: Shape) -> Shape:
        return _as_images([math.prod(shape[:first]), *shape[first:last], math.prod(shape[last:])])

    return nodes.reshape(Node("pool", [nodes.reshape(x, images(x.shape))], images(shape), (op, window)), shape)
