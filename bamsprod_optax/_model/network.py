"""One view of an NNX or a Linen model: flat arrays by name, its layers, and a pure forward pass."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.geometry import Geometry
from bamsprod_optax._optim.masks import leaf_names
from bamsprod_optax._quant.activations import SoftStartModule
from bamsprod_optax._quant.encoding import SIGN, Axes, PureModule, Quantizer, SignModule, encoding_of, is_module
from bamsprod_optax._quant.packed import Shape, is_packed
from bamsprod_optax._quant.quantizers import ste_sign

Arrays = dict[str, Any]  # by name, such as `block/conv/binary_kernel`; each an array or a `PackedArray`
Settings = dict[str, Any]
# From a binary layer's path, the layer, and its input, kernel and output, to what the layer then returns.
Observer = Callable[[str, Any, jax.Array, jax.Array, jax.Array], jax.Array]
# From a quantizer module to a function of its variables and a kernel, and the names of those variables.
ModuleSplitter = Callable[[Any], tuple[Callable[[list[Any], jax.Array], jax.Array], tuple[str, ...]]]

_INPUT = "<input>"


def join(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def owner(name: str) -> str:
    return name.rpartition("/")[0]


def is_input(name: str) -> bool:
    return name.startswith(_INPUT)


def flatten(tree: object) -> tuple[Arrays, jax.tree_util.PyTreeDef]:
    """The arrays by name, with a `PackedArray` as one, and the tree's structure."""
    leaves, structure = jax.tree.flatten(tree, is_packed)
    return dict(zip(leaf_names(jax.tree.unflatten(structure, range(len(leaves)))), leaves, strict=True)), structure


class Kernel(NamedTuple):
    """What packing needs to know of a binary layer's kernel."""

    name: str
    shape: Shape  # of one kernel; `scan` and `vmap` stack more axes
    contracted: Axes
    as_matrix: bool
    quantizer: Quantizer | None
    variables: tuple[str, ...]  # the names of the quantizer's own arrays, if it is a `PureModule`
    exact: bool = True  # whether training sums the levels before it scales them, as a packed kernel does


class Layer(NamedTuple):
    """A dense, conv or batch-norm layer."""

    settings: Settings  # what a saved file must agree with
    kernel: Kernel | None = None  # of a binary layer
    normalizes_last_axis: bool = False
    dtype: DTypeLike | None = None  # that a norm was told to compute in


def norm_layer(norm: Any) -> Layer:
    settings = {"kind": "norm", "epsilon": float(norm.epsilon)}
    return Layer(settings, normalizes_last_axis=norm.axis == -1, dtype=norm.dtype)


def binary_layer(layer: Any, geometry: Geometry, name: str, shape: Shape, as_function: ModuleSplitter) -> Layer:
    quantizer, inputs = layer.kernel_quantizer, encoding_of(layer.input_quantizer)
    if isinstance(quantizer, SignModule) and not quantizer.shifted:
        quantizer = ste_sign  # The same at inference, and it holds no variables.
    if isinstance(quantizer, SoftStartModule):
        quantizer = quantizer.quantizer
    encoding, variables = encoding_of(quantizer), tuple[str, ...]()
    if is_module(quantizer):
        apply, variables = as_function(quantizer)
        quantizer = PureModule(apply, encoding)
    settings = geometry.settings() | {
        "inputs": "signs" if inputs == SIGN else "real" if layer.input_quantizer is None else "custom",
        "input_encoding": inputs and [inputs.levels, inputs.scale],
        "kernel": {"sign": "binary", "ternary": "ternary"}[encoding.levels] if encoding else "custom",
    }
    if quantizer is None:
        settings["kernel"] = "real"
    exact = encoding_of(layer.kernel_quantizer) is not None
    return Layer(settings, Kernel(name, shape, geometry.contracted, geometry.as_matrix, quantizer, variables, exact))


class Trace(NamedTuple):
    """One call of a model, as a graph."""

    jaxpr: graph.Jaxpr
    inputs: list[Any]  # the values of the jaxpr's inputs
    origins: list[graph.Origin]  # and their names
    result: Any  # the shapes of the outputs
    steps: list[graph.Step]
    outputs: list[graph.Origin]
    written: dict[str, graph.Origin]  # the variables and arguments that the call changes

    @property
    def read(self) -> frozenset[str]:
        """The names of the arrays on which the outputs depend."""
        return frozenset[str]().union(*(origin.sources for origin in self.outputs))


@dataclasses.dataclass(frozen=True, eq=False)
class Network(abc.ABC):
    """A model in evaluation mode. It holds no weights, so a frozen model can keep it."""

    shapes: Arrays
    trainable: frozenset[str]
    statistics: frozenset[str]
    streams: Arrays  # the shapes of its random state, which is not among the arrays
    layers: dict[str, Layer]
    keywords: dict[str, Any]  # those that every call gets, unless it gives its own

    @abc.abstractmethod
    def _apply(
        self, arrays: Arrays, args: tuple, kwargs: dict[str, Any], observer: Observer | None, measure: bool
    ) -> tuple[Any, Arrays]: ...

    def apply(
        self, arrays: Arrays, call: Call, observer: Observer | None = None, measure: bool = False
    ) -> tuple[Any, Arrays]:
        """Returns the outputs, and the variables after the call. For `measure`, see `batch_stats`."""
        args, kwargs = call.arguments()
        outputs, state = self._apply(self._zero_streams() | arrays, args, self.keywords | kwargs, observer, measure)
        if len(after := Call.of(args, kwargs).arrays) == len(call.arrays):  # An argument may hold variables too.
            state |= {f"{_INPUT}{index}": array for index, array in enumerate(after)}
        return outputs, state

    def _zero_streams(self) -> Arrays:
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.streams)

    @property
    def kernels(self) -> dict[str, Kernel]:
        """The binary layers' kernels, by path."""
        return {path: layer.kernel for path, layer in self.layers.items() if layer.kernel}

    @property
    def norms(self) -> list[str]:
        """The paths that hold a running mean and variance."""
        paths = (owner(name) for name in self.shapes if name in self.statistics and name == join(owner(name), "mean"))
        return [path for path in paths if join(path, "var") in self.statistics]

    def guess_call(self, arrays: Arrays) -> Call | None:
        """Finds an input on which the model traces, among the shapes that its kernels suggest."""
        shapes = [like.shape for like in self.shapes.values() if like.ndim > 1]
        widths = sorted({size for shape in shapes for size in (shape[0], shape[-2])})[:8]
        images = [(side, side) for side in (32, 28, 8, 16, 64, 224)]
        guesses = [((2, *middle, width), jnp.float32) for middle in ((), (8,), *images) for width in widths]
        for shape, dtype in (*guesses, ((2, 8), jnp.int32)):
            call = Call.of([jax.ShapeDtypeStruct(shape, dtype)], {})
            with contextlib.suppress(Exception):  # The model's own code may refuse a shape in any way.
                jax.eval_shape(lambda arrays, call: Call.of(self.apply(arrays, call)[:1], {}).arrays, arrays, call)
                return call
        return None

    def trace(self, arrays: Arrays, call: Call, restore: Callable[[Arrays], Arrays] = dict) -> Trace:
        """Traces a call. `restore` makes the model's arrays from `arrays`, inside the graph."""
        given = self._zero_streams() | arrays | {f"{_INPUT}{index}": x for index, x in enumerate(call.arrays)}
        names: list[str] = []

        def run(given: Arrays) -> tuple[Any, list[Any]]:
            inputs = call.with_arrays([given.pop(f"{_INPUT}{index}") for index in range(len(call.arrays))])
            outputs, state = self.apply(restore(given), inputs)
            state = {name: value for name, value in state.items() if name in given or is_input(name)}
            names.extend(name for name, value in state.items() for _ in jax.tree.leaves(value))
            return outputs, jax.tree.leaves(list(state.values()))

        jaxpr, (result, _) = graph.trace(run, given)
        leaves = [(name, leaf) for name in sorted(given) for leaf in jax.tree.leaves(given[name])]
        origins = [
            graph.Origin(frozenset([name]), name, tuple(range(graph.rank(variable))))
            for (name, _), variable in zip(leaves, graph.inputs(jaxpr), strict=True)
        ]
        steps, results = graph.analyse(jaxpr, origins)
        count = len(results) - len(names)
        written = {
            name: origin
            for name, origin in zip(names, results[count:], strict=True)
            if origin.copy_of != name or origin.sources != {name}
        }
        return Trace(jaxpr, [leaf for _, leaf in leaves], origins, result, steps, results[:count], written)
