"""Takes an NNX model apart and puts it together. All that depends on how Flax stores a model is here."""

import copyreg
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from bamsprod_optax._model import batch_stats
from bamsprod_optax._model.batch_stats import TALLY, Tally
from bamsprod_optax._model.binarize import form_of, is_plain
from bamsprod_optax._model.calls import ARRAYS, Call, settings_in, shapes_of
from bamsprod_optax._model.network import Arrays, Layer, Network, Observer, binary_layer, flatten, norm_layer
from bamsprod_optax._quant.packed import is_packed, packed_spec
from bamsprod_optax.nnx._layers import BINARY_FORMS, Binary

Model = TypeVar("Model", bound=nnx.Module)

_SHARDING_KEYS = "out_sharding", "sharding_names"  # of a variable's metadata, in Flax 0.12 and 0.11


def modules(model: nnx.Module) -> dict[str, Any]:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"Expected an NNX module, got a {type(model).__name__}. For Linen, use `bamsprod_optax.linen`.")
    return {"/".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}


def retype(model: Model, classes: Mapping[str, type]) -> Model:
    """Puts an instance of another class, with the same attributes, in place of the module at each path."""
    found, new = modules(model), dict[int, Any]()
    for path, cls in classes.items():
        new[id(found[path])] = object.__new__(cls)
        new[id(found[path])].__setstate__(found[path].__getstate__())

    def is_node(value: object) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    for holder in [new.get(id(node), node) for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]:
        for name, value in vars(holder).items():
            if any(id(leaf) in new for leaf in jax.tree.leaves(value, is_node)):
                vars(holder)[name] = jax.tree.map(lambda leaf: new.get(id(leaf), leaf), value, is_leaf=is_node)
    return new.get(id(model), model)


@functools.cache
def binary_class(cls: type) -> type:
    """The binary form of one of Flax's layers. A subclass keeps its methods, whose `super()` is then binary."""
    if cls in BINARY_FORMS:
        return BINARY_FORMS[cls]
    form = next(form for flax_layer, form in BINARY_FORMS.items() if issubclass(cls, flax_layer))
    # The new class has no name to be pickled by, so a pickle holds a call of this function, whose name must stay.
    metaclass = type("BinaryMeta", (type(cls),), {})
    copyreg.pickle(metaclass, lambda _: (binary_class, (cls,)))
    return metaclass(f"Binary{cls.__name__}", (cls, form), {})


class _Measuring(nnx.BatchNorm):
    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
    ) -> jax.Array:
        variables = [getattr(self, name) for name in TALLY]
        batch, tally = batch_stats.observe(self, x, mask, Tally(*(variable[...] for variable in variables)))
        for variable, value in zip((*variables, self.mean, self.var), (*tally, batch.mean, batch.var), strict=True):
            variable[...] = value.astype(variable[...].dtype)
        return super().__call__(x, True)


@functools.cache
def _measuring(cls: type) -> type:
    """A subclass keeps its own `__call__`, whose `super()` then measures."""
    return _Measuring if cls is nnx.BatchNorm else type(cls)(cls.__name__, (cls, _Measuring), {})  # type: ignore[misc]


def _with_tallies(model: nnx.Module) -> nnx.Module:
    norms = {path: norm for path, norm in modules(model).items() if isinstance(norm, nnx.BatchNorm)}
    shared: dict[int, list[nnx.Variable]] = {}  # Norms that share their statistics share a tally.
    for norm in norms.values():
        empty = [norm.mean.replace(zeros) for zeros in Tally.empty(norm.mean[...])]
        for name, variable in zip(TALLY, shared.setdefault(id(norm.mean), empty), strict=True):
            setattr(norm, name, variable)
    return retype(model, {path: _measuring(type(norm)) for path, norm in norms.items()})


@dataclasses.dataclass(frozen=True, eq=False)
class _NnxNetwork(Network):
    graph: nnx.GraphDef
    structure: jax.tree_util.PyTreeDef  # of the state
    names: list[str]

    def _apply(
        self, arrays: Arrays, args: tuple, kwargs: dict[str, Any], observer: Observer | None, measure: bool
    ) -> tuple[Any, Arrays]:
        model = nnx.merge(self.graph, jax.tree.unflatten(self.structure, [arrays[name] for name in self.names]))
        for path, layer in modules(model).items() if observer else ():
            if observer and isinstance(layer, Binary):
                # An attribute follows the layer through the model's own `scan`, and is part of any `jit`'s key.
                layer._observer = functools.partial(observer, path)  # type: ignore[assignment]
        model = _with_tallies(model) if measure else model
        outputs = model(*args, **kwargs)
        return outputs, flatten(nnx.state(model))[0]


def _packing(layer: Binary) -> tuple:
    return layer._geometry().contracted, layer._kernel_shape(), layer.kernel_quantizer


def _untied(model: Model) -> Model:
    """A copy in which a kernel is shared only among binary layers that would pack it alike.

    Whatever else holds that variable, such as an embedding, keeps the latent weights.
    """
    modules(model)  # It refuses what is no NNX model.
    model, groups = nnx.clone(model), list[tuple[nnx.Variable, tuple, nnx.Variable]]()
    for layer in modules(model).values():
        if isinstance(layer, Binary):
            old, packing = layer.binary_kernel, _packing(layer)
            new = next((new for variable, how, new in groups if variable is old and how == packing), None)
            if new is None:
                groups.append((old, packing, new := jax.tree.map(lambda value: value, old)))
            layer.binary_kernel = new
    return model


def _apply_module(graph: nnx.GraphDef, structure: Any, streams: list[Any], variables: list[Any], w: jax.Array) -> Any:
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), streams)
    return nnx.merge(graph, *jax.tree.unflatten(structure, [*zeros, *variables]), copy=True)(w)


def _as_function(names: Mapping[int, str], quantizer: nnx.Module) -> tuple[Any, tuple[str, ...]]:
    """A `ModuleSplitter`, given the model's name for each variable by its `id`."""
    graph, streams, state = nnx.split(quantizer, nnx.RngState, ...)  # type: ignore[misc]
    own = _variable_names(quantizer)
    by_own_name = {name: names[key] for key, name in own.items()}
    structure = jax.tree.structure((streams, state))
    apply = functools.partial(_apply_module, graph, structure, shapes_of(jax.tree.leaves(streams)))
    return apply, tuple(by_own_name[name] for name in flatten(state)[0])


def _variable_names(model: nnx.Module) -> dict[int, str]:
    """The name of each variable and bare array, by its `id`. A shared one has its first name."""
    found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, (nnx.Variable, *ARRAYS)))
    return {id(node): "/".join(map(str, path)) for path, node in reversed(list(found))}


def _describe(module: nnx.Module, names: Mapping[int, str]) -> Layer | None:
    if isinstance(module, Binary):
        name, splitter = names[id(module.binary_kernel)], functools.partial(_as_function, names)
        return binary_layer(module, module._geometry(), name, module._kernel_shape(), splitter)
    if is_plain(module, nnx.BatchNorm):
        return norm_layer(module)
    form = form_of(module, BINARY_FORMS)
    if form and form._flax_layer is not nnx.Einsum and is_plain(module, form._flax_layer):
        return Layer(form._geometry_class(module).settings())
    return None


def open_model(model: nnx.Module, sample: tuple, kwargs: dict[str, Any]) -> tuple[Network, Arrays, Call | None]:
    """The model's arrays may be abstract, as from `nnx.eval_shape`."""
    model = _untied(model)
    model.eval()
    graph, state = nnx.split(model)
    (everything, structure), found = flatten(state), modules(model)
    trainable, statistics, streams = (
        flatten(nnx.state(model, kind))[0] for kind in (nnx.Param, nnx.BatchStat, nnx.RngState)
    )
    arrays = {name: array for name, array in everything.items() if name not in streams}
    names = _variable_names(model)
    layers = {path: layer for path, module in found.items() if (layer := _describe(module, names))}
    keywords = settings_in(kwargs)
    network = _NnxNetwork(
        shapes=shapes_of(arrays),
        trainable=frozenset(trainable),
        statistics=frozenset(statistics),
        streams=shapes_of(streams),
        layers=layers,
        keywords=keywords,
        graph=graph,
        structure=structure,
        names=list(everything),
    )
    inputs = {name: value for name, value in kwargs.items() if name not in keywords}
    return network, arrays, Call.of(sample, inputs) if sample or inputs else None


def with_arrays(model: Model, arrays: Arrays) -> Model:
    """A copy of `model` that holds `arrays`, under the names that `open_model` gives."""

    def annotated(variable: Any) -> Any:
        packed = next(filter(is_packed, jax.tree.leaves(variable, is_packed)), None)
        if packed is None:
            return variable
        specs = {key: spec for key in _SHARDING_KEYS if (spec := variable.get_metadata().get(key))}
        specs = {key: packed_spec(packed, spec) for key, spec in specs.items() if isinstance(spec, tuple)}
        return variable.replace(packed, **specs)

    graph, state = nnx.split(_untied(model))
    old, structure = flatten(state)
    streams = {name: jnp.array(x) for name, x in old.items() if name not in arrays and isinstance(x, jax.Array)}
    state = jax.tree.unflatten(structure, (old | streams | arrays).values())
    return nnx.merge(graph, jax.tree.map(annotated, state, is_leaf=lambda node: isinstance(node, nnx.Variable)))
