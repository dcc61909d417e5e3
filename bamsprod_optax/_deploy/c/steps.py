"""Turns nodes into a list of C calls, and chooses which values need a buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bamsprod_optax._deploy.c import layers
from bamsprod_optax._deploy.c.loops import FORMULAS, Loop, View, row_major
from bamsprod_optax._deploy.c.memory import Buffer, Constants, literal
from bamsprod_optax._deploy.dataflow import nodes
from bamsprod_optax._deploy.dataflow.nodes import Node, Threshold
from bamsprod_optax._quant.bits import word_count
from bamsprod_optax._quant.packed import Shape

_LOOPS = *nodes.ELEMENTWISE, "reduce", "concatenate", "pad"
# Unlike `maximum`, these may skip NaN. A `poison` node looks for it, which is faster.
_REDUCTIONS = {"add": "{0} + {1}", "max": "{0} > {1} ? {0} : {1}", "min": "{0} < {1} ? {0} : {1}"}
_STARTS = {"add": 0.0, "max": -np.inf, "min": np.inf}


class Step(NamedTuple):
    comment: str
    call: str  # up to the buffers, which are its last arguments
    buffers: Sequence[Buffer]


def _fused(readers: dict[Node, list[Node | None]]) -> set[Node]:
    """The nodes that need no buffer, because one loop or one product alone reads them."""
    owners: dict[Node | None, Node | None] = {}
    for node in reversed(readers):
        if node.op in nodes.ELEMENTWISE:
            # A value that is broadcast would be computed again and again.
            fits = all(
                r and r.op in _LOOPS and (r.op not in nodes.ELEMENTWISE or r.size == node.size) for r in readers[node]
            )
            loops = {owners.get(reader, reader) for reader in readers[node]}
            if fits and len(loops) == 1:
                owners[node] = loops.pop()
        elif node.op == "product" and [reader and reader.op for reader in readers[node]] == ["above"]:
            owners[node] = readers[node][0]
    return {node for node in owners if node}


def _dimensions(shape: Shape) -> str:
    return " x ".join(str(size) for size in shape if size > 1) or "1"


class Plan:
    """The steps that compute `results`. `inputs` and `outputs` name the caller's arrays."""

    def __init__(self, results: Sequence[Node], inputs: Sequence[str], outputs: Sequence[str]):
        self._inputs = inputs
        self.constants, self.steps = Constants(), list[Step]()
        self.definitions: list[str] = []  # of the structures and functions that the steps name
        readers = nodes.readers_of(results)
        self._fused, self._views = _fused(readers), dict[Node, View]()
        self._unread = {node: set(own) for node, own in readers.items()}
        for node in readers:
            if node not in self._fused and node.op != "constant":
                self._views[node] = self._compute(node)
                for done in self._fused_group(node):
                    for operand in done.operands:
                        self._unread[operand].discard(done)
        for result, name in zip(results, outputs, strict=True):
            last = self._contiguous(result)
            (last if last.arena == "reals" else self._copy(result)).arena = name

    def _fused_group(self, node: Node) -> list[Node]:
        """The fused nodes that `node` reads, in order, and then `node` itself."""
        found = nodes.in_order([node], lambda each: each is node or each in self._fused)
        return [each for each in found if each is node or each in self._fused]

    def _view(self, node: Node) -> View:
        if node.op == "constant":
            return View(self.constants.add("values", node.settings), row_major(node.settings.shape))
        return self._views[node]

    def _contiguous(self, node: Node) -> Buffer:
        view = self._view(node)
        if isinstance(view.base, Buffer) and (node.kind == "bits" or view.fills(node.shape)):
            return view.base
        return self._copy(node)

    def _copy(self, node: Node) -> Buffer:
        self._emit("A copy", self._loop(node, View(buffer := Buffer(node.size), row_major(node.shape))))
        return buffer

    def _define(self, kind: str, initializer: str) -> str:
        self.definitions.append(f"static const {kind} {kind}_{len(self.steps)} = {initializer};")
        return f"&{kind}_{len(self.steps)}"

    def _loop(self, node: Node, target: View, combine: str | None = None) -> Loop:
        """Writes `node`, which it computes unless that has been done."""
        loop, names = Loop(node.shape, [target]), dict[Node, str]()

        def value(x: Node) -> str:
            if x in names:
                return names[x]
            if x.op == "constant" and x.settings.size == 1:
                number = x.settings.item()
                return str(int(number)) if x.kind == "truth" else literal(number)
            element = loop.element(self._view(x))
            return f"({element} != 0)" if x.kind == "truth" else element

        for each in self._fused_group(node) if node.op in nodes.ELEMENTWISE and node not in self._views else ():
            operands = list(map(value, each.operands))
            kind, formula = "int" if each.kind == "truth" else "float", FORMULAS[each.op]
            formula = "{0} ? {2} : {1}" if (each.op, kind) == ("select", "int") else formula
            names[each] = f"v{len(names)}"
            loop.lines.append(f"const {kind} {names[each]} = {formula.format(*operands)};")
        result = f"(float){value(node)}" if node.kind == "truth" else value(node)
        loop.lines.append(f"{{0}} = {_REDUCTIONS[combine].format('{0}', result) if combine else result};")
        return loop

    def _emit(self, comment: str, loop: Loop) -> None:
        self.definitions.append(loop.function(name := f"loop_{len(self.steps)}"))
        self.steps.append(Step(f"{comment}, over {_dimensions(loop.shape)}", f"{name}(examples", loop.buffers))

    def _elementwise(self, node: Node, target: View) -> View:
        """Emits a fused loop. It overwrites a buffer that it is the last to read, and reads in the order of writing."""
        loop, run = self._loop(node, target), self._fused_group(node)
        for view in loop.views[1:]:
            holders = [each for each, held in self._views.items() if held.base is view.base]
            alone = sum(other.base is view.base for other in loop.views) == 1
            dead = all(self._unread[each] <= set(run) for each in holders)
            if view.fills(node.shape) and alone and dead and all(each.op != "input" for each in holders):
                loop.views[0] = view
                break
        self._emit(", ".join(dict.fromkeys(each.op for each in run)).capitalize(), loop)
        return loop.views[0]

    def _fill(self, shape: Shape, target: View, value: float) -> None:
        self._emit("A fill", Loop(shape, [target], [f"{{0}} = {literal(value)};"]))

    def _product(self, node: Node, then: Threshold | None, result: Buffer) -> None:
        (x,), (kernel, planes, sliding, _) = node.operands, node.settings
        buffers, patch = [self._contiguous(x), result], kernel[..., 0].size if sliding else 1
        if x.kind == "bits":
            function = "sign_product"
        else:
            function = "mixed_product" if planes else "real_product"
            buffers.append(Buffer(patch + bool(planes) * layers.TILE * word_count(node.shape[-1])))
        name = self._define("layer", layers.layer(node, then, self.constants))
        comment = layers.describe(node) + ", then a threshold" * bool(then)
        self.steps.append(Step(comment, f"{function}({name}, examples", buffers))

    def _bits(self, node: Node) -> Buffer:
        (x,), channels = node.operands, node.shape[-1]
        result = Buffer(node.size // channels * word_count(channels), "words")
        if x in self._fused:
            self._product(x, node.settings, result)
            return result
        source = self._contiguous(x)
        if node.op == "above":
            levels = self._define("threshold", layers.threshold(node.settings, self.constants))
            comment, call = "Packs signs", f"pack({levels}, examples * {node.size // channels}, {channels}"
        elif node.op == "any":
            window = self._define("window", layers.window(node, node.settings[0]))
            flips = self.constants.add("flips", layers.words(node.settings[1]))
            comment, call = "Max-pools signs", f"pool_signs({window}, {flips}, examples"
        elif channels == x.shape[-1] or channels % layers.TILE == x.shape[-1] % layers.TILE == 0:
            return source
        else:
            comment, call = "Reshapes signs", f"regroup(examples * {node.size}, {x.shape[-1]}, {channels}"
        self.steps.append(Step(comment, call, [source, result]))
        return result

    def _rearranged(self, node: Node) -> View:
        (x,) = node.operands
        if node.op == "reshape":
            return View(self._contiguous(x), row_major(node.shape))
        view = self._view(x)
        if node.op == "transpose":
            return view._replace(strides=tuple(view.strides[axis] for axis in node.settings))
        return view.part(node.settings) if node.op == "slice" else view

    def _compute(self, node: Node) -> View:
        if node.kind == "bits":
            return View(self._bits(node), ())
        if node.op in nodes.VIEWS:
            return self._rearranged(node)
        buffer = Buffer(node.size, self._inputs[node.settings] if node.op == "input" else "reals")
        target = View(buffer, row_major(node.shape))
        if node.op in nodes.ELEMENTWISE:
            return self._elementwise(node, target)
        if node.op == "product":
            self._product(node, None, buffer)
        elif node.op == "pool":
            (op, sliding), buffers = node.settings, [self._contiguous(node.operands[0]), buffer]
            call = f"pool({self._define('window', layers.window(node, sliding))}, {int(op == 'add')}, examples"
            self.steps.append(Step("Sum-pools" if op == "add" else "Max-pools", call, buffers))
        elif node.op == "poison":
            (x,), flags = node.operands, ", ".join(str(int(flag)) for flag in node.settings)
            self.steps.append(
                Step("Looks for NaN", f"poison({flags}, examples, {x.size}", [self._contiguous(x), buffer])
            )
        elif node.op == "reduce":
            self._fill(node.shape, target, _STARTS[node.settings[0]])
            self._emit("A reduction", self._loop(node.operands[0], target, node.settings[0]))
        elif node.op == "pad":
            self._fill(node.shape, target, node.settings[1])
            self._emit("Pads", self._loop(node.operands[0], target.part(node.settings[0])))
        elif node.op == "concatenate":
            start, places = 0, list(map(range, node.shape))
            for part in node.operands:
                places[node.settings] = range(start, start := start + part.shape[node.settings])
                self._emit("Concatenates", self._loop(part, target.part(places)))
        return target
