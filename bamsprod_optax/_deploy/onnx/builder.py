"""Collects ONNX nodes and constants. A runtime computes once, at load, whatever depends on constants alone."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy.dataflow.nodes import Window
from bamsprod_optax._quant.packed import Shape
from bamsprod_optax._saving import PRODUCER

Slots = dict[str, jax.ShapeDtypeStruct]  # inputs or outputs, by name

_OPSET, _IR_VERSION = 18, 8


def sizes(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class Builder:
    def __init__(self) -> None:
        self.onnx = optional_import("onnx", "onnx")
        self._nodes: list[Any] = []
        self._constants: dict[tuple, Any] = {}
        self._known: dict[str, str] = {}

    def _name(self, value: str | np.ndarray | np.generic) -> str:
        if isinstance(value, str):
            return value
        tensor = self.onnx.numpy_helper.from_array(np.asarray(value), f"/c{len(self._constants)}")
        return self._constants.setdefault((value.dtype, value.shape, value.tobytes()), tensor).name

    def add(self, op: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Adds a node, unless an equal one exists, and returns the name of its result."""
        names = list(map(self._name, inputs))
        key = repr((op, names, attributes))
        if key not in self._known:
            self._known[key] = name = f"/{len(self._nodes)}"  # Names are most of a small model's graph.
            self._nodes.append(self.onnx.helper.make_node(op, names, [name], **attributes))
        return self._known[key]

    def cast(self, x: str | np.ndarray, dtype: Any) -> str:
        return self.add("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def unpacked(self, levels: np.ndarray, planes: int) -> str:
        """Adds int8 weights. The file holds `planes` bits for each, and a table that unpacks a byte."""
        per_byte, values = 8 // planes, np.array([[-1, 1], [-1, 0, 1, 0]][planes - 1], np.int8)
        shifts = planes * np.arange(per_byte, dtype=np.uint8)
        codes = np.pad(((levels.ravel() + 1) * planes // 2).astype(np.uint8), (0, -levels.size % per_byte))
        packed = np.bitwise_or.reduce(codes.reshape(-1, per_byte) << shifts, 1)
        every_byte = self.add("Unsqueeze", self.add("Range", *map(np.int32, (0, 256, 1))), sizes(1))
        table_codes = self.add("Mod", self.add("Div", every_byte, 1 << shifts.astype(np.int32)), np.int32(2**planes))
        table = self.add("Gather", values, table_codes)
        flat = self.add("Reshape", self.add("Gather", table, self.cast(packed, np.int32)), sizes(-1))
        return self.add("Reshape", self.add("Slice", flat, sizes(0), sizes(levels.size)), sizes(*levels.shape))

    def windows(self, x: str, window: Window, image: Shape, outputs: Shape, border: np.generic) -> tuple[str, str]:
        """Pads `x`, (images, pixels, channels), and indexes the pixel at each (row, column, tap row, tap column)."""
        pixels, indices = image[0] * image[1], []
        for axis, step in enumerate((image[1], 1)):
            starts = np.arange(outputs[axis]) * window.strides[axis] - window.before[axis]
            places = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
            places = np.where((places >= 0) & (places < image[axis]), places * step, pixels).astype(np.int32)
            indices.append(np.expand_dims(places, (1 - axis, 3 - axis)))
        if any(places.max() == pixels for places in indices):  # One more pixel stands for the whole border.
            x = self.add("Pad", x, sizes(0, 0, 0, 0, 1, 0), border)
        return x, self.add("Min", self.add("Add", *indices), np.int32(pixels))

    def model(self, results: Sequence[str], inputs: Slots, outputs: Slots) -> Any:
        """Builds the ONNX model from the nodes that `results` need."""
        helper, needed = self.onnx.helper, set(results)
        kept = [helper.make_node("Identity", [x], [name]) for x, name in zip(results, outputs, strict=True)]
        for node in reversed(self._nodes):
            if node.output[0] in needed:
                needed.update(node.input)
                kept.append(node)

        def describe(name: str, x: jax.ShapeDtypeStruct) -> Any:
            shape = "batch", *x.shape[1:]
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

        slots = ([describe(*slot) for slot in each.items()] for each in (inputs, outputs))
        constants = [tensor for tensor in self._constants.values() if tensor.name in needed]
        graph = helper.make_graph(kept[::-1], "model", *slots, constants)
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, ir_version=_IR_VERSION, opset_imports=opsets, producer_name=PRODUCER)
