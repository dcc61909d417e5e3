"""Looks inside a Linen model. All that depends on how Flax runs a model and stores its variables is here."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import core, errors, serialization, traverse_util
from flax import linen as nn
from flax.core.scope import in_filter, union_filters
from flax.linen.module import Interceptor, InterceptorContext
from flax.typing import VariableDict

from bamsprod_optax._model import batch_stats
from bamsprod_optax._model.batch_stats import TALLY, Tally
from bamsprod_optax._model.binarize import form_of, is_plain
from bamsprod_optax._model.calls import Call, shapes_of
from bamsprod_optax._model.network import Arrays, Layer, Network, Observer, binary_layer, flatten, join, norm_layer
from bamsprod_optax._optim.masks import BINARY_KERNEL
from bamsprod_optax._quant.packed import PackedArray, is_packed, packed_spec
from bamsprod_optax.linen._layers import BINARY_FORMS, Binary

new_key = itertools.count().__next__
_INTERCEPTORS = jax.make_user_context(())

serialization.register_serialization_state(
    PackedArray,
    lambda packed: serialization.to_state_dict({"words": packed.words, "scale": packed.scale}),
    lambda packed, state: dataclasses.replace(
        packed, **serialization.from_state_dict({"words": packed.words, "scale": packed.scale}, state)
    ),
)


@contextlib.contextmanager
def intercepting(interceptor: Interceptor, key: int | None = None) -> Iterator[None]:
    """`nn.jit` does not know of interceptors, and would reuse a trace made without this one. So it gets a key."""
    with _INTERCEPTORS((*_INTERCEPTORS.value, new_key() if key is None else key)), nn.intercept_methods(interceptor):
        yield


def settings_of(module: nn.Module, cls: type) -> dict[str, Any]:
    """The values in `module` of the arguments of `cls`."""
    names = [field.name for field in dataclasses.fields(cls) if field.init and field.name not in ("parent", "name")]
    return {name: getattr(module, name) for name in names}


def check_model(model: object, variables: object, sample: tuple) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a Linen module, got a {type(model).__name__}. For NNX, use `bamsprod_optax.nnx`.")
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise TypeError('`variables` must be what `model.init` returns: `{"params": ..., "batch_stats": ...}`.')
    if not sample:
        raise ValueError("A Linen model shows its layers only when it runs. Pass sample inputs after `variables`.")


def _flatten(variables: VariableDict) -> tuple[Arrays, jax.tree_util.PyTreeDef]:
    """The two usual collections are left out of the names, as in NNX."""
    arrays, structure = flatten(variables)
    paths = [name.partition("/") for name in arrays]
    names = [
        rest if collection in ("params", "batch_stats") else f"{rest}:{collection}" for collection, _, rest in paths
    ]
    if len(set(names)) < len(names):
        raise ValueError("A module has a parameter and a batch statistic of the same name. Rename one.")
    return dict(zip(names, arrays.values(), strict=True)), structure


def _is_multiply(context: InterceptorContext) -> bool:
    return isinstance(context.module, Binary) and context.method_name == "_multiply"


def _is_measured(context: InterceptorContext) -> bool:
    """Whether this is Flax's own `BatchNorm.__call__`, which a subclass or a lifted transform may call in turn."""
    method = inspect.unwrap(context.orig_method.func)  # type: ignore[attr-defined]
    return method is inspect.unwrap(nn.BatchNorm.__call__) and context.module.has_variable("batch_stats", TALLY[0])


def _measure(
    norm: nn.Module, x: jax.Array, use_running_average: bool | None = None, *, mask: jax.Array | None = None
) -> Any:
    batch, tally = batch_stats.observe(norm, x, mask, Tally(*(norm.get_variable("batch_stats", n) for n in TALLY)))
    for name, value in zip(TALLY, tally, strict=True):
        norm.put_variable("batch_stats", name, value)
    twin = nn.BatchNorm(**settings_of(norm, nn.BatchNorm), parent=None).clone(use_running_average=True)
    statistics = {"mean": batch.mean, "var": batch.var}
    return twin.apply({"params": norm.variables.get("params", {}), "batch_stats": statistics}, x)


def _with_tallies(variables: VariableDict) -> VariableDict:
    flat = traverse_util.flatten_dict(variables)
    for (*path, name), mean in list(flat.items()):
        if (path[0], name) == ("batch_stats", "mean"):
            flat |= {(*path, key): zeros for key, zeros in zip(TALLY, Tally.empty(nn.unbox(mean)), strict=True)}
    return traverse_util.unflatten_dict(flat)


class _ChangesVariablesError(ValueError):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class _LinenNetwork(Network):
    model: nn.Module
    structure: jax.tree_util.PyTreeDef  # of the variables
    names: list[str]
    stateful: bool = False  # whether it runs only if it may change its variables

    def _run(self, variables: VariableDict, args: tuple, kwargs: dict[str, Any], also: list[str]) -> tuple[Any, Any]:
        """What `apply` returns for `kwargs`, and all that changed, though `kwargs` may not allow it."""
        asked = kwargs.get("mutable", False)
        asked = union_filters(asked, "intermediates") if kwargs.get("capture_intermediates") else asked
        mutable: Any = union_filters(asked, core.DenyList("params") if self.stateful else also) or []
        try:
            outputs, state = self.model.apply(variables, *args, **dict(kwargs, mutable=mutable))
        except errors.ModifyScopeVariableError as error:
            raise _ChangesVariablesError(
                f"This call changes the model's variables. Pass `train=False`, or use `pack_weights`. {error}"
            ) from error
        if asked is not False:
            outputs = outputs, {name: value for name, value in state.items() if in_filter(asked, name)}
        return outputs, state

    def _apply(
        self, arrays: Arrays, args: tuple, kwargs: dict[str, Any], observer: Observer | None, measure: bool
    ) -> tuple[Any, Arrays]:
        def interceptor(proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
            if observer and _is_multiply(context):
                _, x, kernel, _ = args
                return observer("/".join(context.module.path), context.module, x, kernel, proceed(*args))
            return _measure(context.module, *args, **kwargs) if _is_measured(context) else proceed(*args, **kwargs)

        variables = jax.tree.unflatten(self.structure, [arrays[name] for name in self.names])
        variables = _with_tallies(variables) if measure else variables
        with intercepting(interceptor) if observer or measure else contextlib.nullcontext():
            outputs, state = self._run(variables, args, kwargs, ["batch_stats"] * measure)
        return outputs, _flatten(state)[0]


def _apply_module(module: nn.Module, structure: Any, variables: list[Any], w: jax.Array) -> Any:
    return module.apply(jax.tree.unflatten(structure, variables), w)


def _as_function(quantizer: nn.Module) -> tuple[Any, tuple[str, ...]]:
    """A `ModuleSplitter`."""
    module, variables = quantizer.unbind()
    in_model = {(collection, *quantizer.path): tree for collection, tree in variables.items()}
    names = tuple(_flatten(traverse_util.unflatten_dict(in_model))[0])
    return functools.partial(_apply_module, module, jax.tree.structure(variables)), names


def _describe(context: InterceptorContext, args: tuple) -> Layer | None:
    module = context.module
    if _is_multiply(context):
        geometry, _, kernel, _ = args
        return binary_layer(module, geometry, join("/".join(module.path), BINARY_KERNEL), kernel.shape, _as_function)
    if context.method_name != "__call__":
        return None
    if is_plain(module, nn.BatchNorm):
        return norm_layer(module)
    form = form_of(module, BINARY_FORMS)
    if not form or form._flax_layer is nn.Einsum or not is_plain(module, form._flax_layer):
        return None
    # A layer that `binarize` converted has no `kernel`. Its binary twin is called next.
    return Layer(form._geometry_class(module).settings()) if module.has_variable("params", "kernel") else None


def open_model(
    model: nn.Module, variables: VariableDict, sample: tuple, kwargs: dict[str, Any]
) -> tuple[Network, Arrays, Call]:
    """`variables` may be abstract, as from `jax.eval_shape`. `kwargs` go to `model.apply`."""
    check_model(model, variables, sample)
    (arrays, structure), call = _flatten(variables), Call.of(sample, {})
    trainable, statistics = (frozenset(flatten(variables.get(name, {}))[0]) for name in ("params", "batch_stats"))
    network = _LinenNetwork(shapes_of(arrays), trainable, statistics, {}, {}, kwargs, model, structure, list(arrays))

    def discover(proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
        layer, path = _describe(context, args), "/".join(context.module.path)
        # A module that the model applies by hand has paths of its own, which are not the variables'.
        if layer and (layer.kernel is None or layer.kernel.name in arrays):
            earlier = network.layers.setdefault(path, layer)
            reshaped = earlier.kernel and layer.kernel and earlier.kernel[:4] != layer.kernel[:4]
            if reshaped or earlier.settings.get("kernel") != layer.settings.get("kernel"):
                raise ValueError(f"Layers that differ use the kernel of {path!r}. Give each a kernel of its own.")
        return proceed(*args, **kwargs)

    with intercepting(discover):
        try:
            jax.eval_shape(network.apply, arrays, call)
        except _ChangesVariablesError:
            network = dataclasses.replace(network, stateful=True)
            jax.eval_shape(network.apply, arrays, call)
    return network, arrays, call


def with_arrays(variables: VariableDict, arrays: Arrays) -> VariableDict:
    """`variables` with `arrays` in place of their own, under the names that `open_model` gives."""

    def annotated(box: Any) -> Any:
        packed = isinstance(box, nn.Partitioned) and is_packed(box.value)
        return box.replace(names=packed_spec(box.value, box.names)) if packed else box

    old, structure = _flatten(variables)
    variables = jax.tree.unflatten(structure, (old | arrays).values())
    return jax.tree.map(annotated, variables, is_leaf=lambda node: isinstance(node, nn.Partitioned | PackedArray))
