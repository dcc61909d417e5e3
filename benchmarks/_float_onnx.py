"""The float and int8 rivals of a recipe, written as ONNX Runtime runs them best."""

import logging
from pathlib import Path

import numpy as np
import onnx
from flax import nnx
from jax import lax
from onnx import helper, numpy_helper
from onnxruntime import quantization

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised import recipes as _recipes


class _Graph:
    """Channels come first, and each norm is folded into the layer before it."""

    def __init__(self, shape: tuple[int, ...]):
        self.nodes, self.weights, self.size = [], [], shape[0]
        self.value = self.add("Transpose", "input", perm=(0, 3, 1, 2))

    def add(self, op: str, *inputs: object, **attributes: object) -> str:
        names = []
        for x in inputs:
            if not isinstance(x, str):
                self.weights.append(numpy_helper.from_array(np.float32(x), f"w{len(self.weights)}"))
            names.append(x if isinstance(x, str) else self.weights[-1].name)
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def window(self, op: str, *inputs: object, size: int, stride: int, **attributes: object) -> str:
        ((before, after),) = lax.padtype_to_pads([self.size], [size], [stride], "SAME")
        pads = [int(before)] * 2 + [int(after)] * 2
        return self.add(op, *inputs, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads, **attributes)

    def product(self, layer: nnx.Module, norm: nnx.BatchNorm | None, shift: object = 0) -> None:
        kernel, bias = np.array(layer.kernel[...]), layer.bias[...] if layer.use_bias else 0
        if norm:
            scale = norm.scale[...] / np.sqrt(norm.var[...] + norm.epsilon)
            kernel, bias = kernel * scale, (bias - norm.mean[...]) * scale + norm.bias[...] + shift
        x = self.add("Relu", self.value) if getattr(layer, "input_quantizer", None) else self.value
        if kernel.ndim == 2:
            # The rows follow the flattened image, whose channels now come first.
            rows = kernel.reshape(self.size**2, -1, kernel.shape[1]).swapaxes(0, 1).reshape(kernel.shape)
            self.value, self.size = self.add("Gemm", x, rows, bias), 1
        else:
            stride = int(np.ravel(layer.strides)[0])
            self.value = self.window("Conv", x, kernel.transpose(3, 2, 0, 1), bias, size=len(kernel), stride=stride)
            self.size = -(-self.size // stride)

    def residual(self, block: bnn.BiRealBlock, plain: bool) -> None:
        shortcut, activation = self.value, block.activation
        if block.strides > 1:
            pooled = self.window("AveragePool", shortcut, size=2, stride=2, count_include_pad=1)
            shortcut = self.add("Concat", pooled, pooled, axis=1)
        self.product(block.conv, block.norm, -activation.threshold[...])
        if plain:
            self.value = self.add("Relu", self.add("Add", self.value, shortcut))
            return
        bent = self.add("PRelu", self.add("Add", self.value, shortcut), activation.slope[...][:, None, None])
        self.value = self.add("Add", bent, activation.shift[...][:, None, None])


def write_float(model: nnx.Sequential, shape: tuple[int, ...], path: Path, plain: bool = False) -> None:
    """The model as `--float` trains it: its latent weights, and a ReLU for each sign. Norms' scales are positive.

    `plain` puts a ReLU in place of each `RPReLU` too, as in a ResNet.
    """
    graph, layers = _Graph(shape), list(model.layers)
    for index, layer in enumerate(layers):
        if isinstance(layer, nnx.Conv | nnx.Linear):
            norms = (each for each in layers[index + 1 : index + 3] if isinstance(each, nnx.BatchNorm))
            graph.product(layer, next(norms, None))
        elif isinstance(layer, bnn.BiRealBlock):
            graph.residual(layer, plain)
        elif layer is _recipes._max_pool:
            graph.value, graph.size = graph.window("MaxPool", graph.value, size=2, stride=2), -(-graph.size // 2)
        elif layer is _recipes._average:
            graph.value, graph.size = graph.add("Flatten", graph.add("GlobalAveragePool", graph.value)), 1
        elif layer is _recipes._flatten:
            graph.value = graph.add("Flatten", graph.value)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sizes])]
        for name, sizes in (("input", shape), (graph.value, [10]))
    )
    written = helper.make_graph(graph.nodes, "float", inputs, outputs, graph.weights)
    onnx.save(helper.make_model(written, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)


def write_int8(source: Path, images: np.ndarray) -> list[Path]:
    """By ONNX Runtime's own quantizer, in each of its three ways."""

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([{"input": images}])

        def get_next(self) -> dict | None:
            return next(self.batches, None)

    logging.disable(logging.WARNING)  # Its advice to fold the norms first.
    paths = [source.with_suffix(f".{name}.onnx") for name in ("dynamic", "qdq", "operators")]
    quantization.quantize_dynamic(source, paths[0])
    for path, form in zip(paths[1:], (quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator), strict=True):
        quantization.quantize_static(source, path, Reader(), form, activation_type=quantization.QuantType.QUInt8)
    logging.disable(logging.NOTSET)
    return paths
