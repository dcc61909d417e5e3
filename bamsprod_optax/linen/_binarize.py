"""Converts a float Linen model, by intercepting the calls of its layers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import core, traverse_util
from flax import linen as nn
from flax.linen.module import InterceptorContext
from flax.typing import VariableDict

from bamsprod_optax._model.binarize import (
    Factory,
    Plan,
    Selector,
    choose,
    form_of,
    is_real_kernel,
    refuse_constant_signs,
    takes_signs,
)
from bamsprod_optax._optim.masks import BINARY_KERNEL
from bamsprod_optax._quant.encoding import Quantizer
from bamsprod_optax._quant.quantizers import ste_sign
from bamsprod_optax.linen._internals import check_model, intercepting, new_key, open_model, settings_of
from bamsprod_optax.linen._layers import BINARY_FORMS, Binary

_QUANTIZERS = {"kernel_quantizer", "input_quantizer"}


def _convertible(context: InterceptorContext) -> bool:
    layer = context.module
    return context.method_name == "__call__" and form_of(layer, BINARY_FORMS) and not isinstance(layer, Binary)


def _is_flaxs_call(context: InterceptorContext) -> bool:
    """Whether a convertible layer runs Flax's own `__call__`, which a subclass or a lifted transform calls in turn."""
    flax_layer = form_of(context.module, BINARY_FORMS)._flax_layer
    return context.orig_method.func is inspect.unwrap(flax_layer.__call__)  # type: ignore[attr-defined]


def _twin(layer: nn.Module, options: dict[str, Any], parent: core.Scope | None) -> Binary:
    """The binary layer with `layer`'s settings."""
    form = form_of(layer, BINARY_FORMS)
    options = {
        name: value.clone(name=None) if isinstance(value, nn.Module) else value for name, value in options.items()
    }
    return form(**settings_of(layer, form._flax_layer), **options, parent=parent)


def _converted(model: nn.Module, plan: Plan) -> nn.Module:
    """`model` as an instance of a subclass whose methods run the binary twins of the planned layers."""
    cls, key = type(model), new_key()

    def converting(method: Callable) -> Callable:
        def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            def interceptor(proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
                layer = context.module
                if _convertible(context) and _is_flaxs_call(context) and layer.path[: len(self.path)] == self.path:
                    options = plan.get("/".join(layer.path[len(self.path) :]))
                    if options is not None:
                        return _twin(layer, options, layer.scope and layer.scope.rewound())(*args, **kwargs)
                return proceed(*args, **kwargs)

            with intercepting(interceptor, key):
                return method(self, *args, **kwargs)

        return functools.update_wrapper(wrapper, method, updated=())

    fields = {field.name for field in dataclasses.fields(cls)}
    methods = {
        name: converting(method)
        for name, method in inspect.getmembers_static(cls, inspect.isfunction)
        if name == "__call__" or not (name.startswith("_") or name in fields or hasattr(nn.Module, name))
    }

    def like(module: nn.Module, kind: type) -> nn.Module:
        return kind(**settings_of(module, cls), name=module.name, parent=None)

    # The subclass has no name to be pickled by, so a pickle holds how to make it.
    methods["__reduce__"] = nn.nowrap(lambda self: (_converted, (like(self, cls), plan)))
    return like(model, type(cls.__name__, (cls,), methods))


def binarize(
    model: nn.Module,
    variables: VariableDict,
    *sample: Any,
    where: Selector | None = None,
    real_inputs: Selector | None = None,
    quantizers: Factory | None = None,
    kernel_quantizer: Quantizer | None = ste_sign,
    input_quantizer: Quantizer | None = ste_sign,
    pad_value: float = 0.0,
    **kwargs: Any,
) -> tuple[nn.Module, VariableDict]:
    """As `bamsprod_optax.nnx.binarize`, for `Dense`, `DenseGeneral`, `Einsum`, `Conv` and `ConvTranspose`.

    A Linen model shows its layers only when it runs, so this needs `sample` inputs and the `kwargs`
    of `model.apply`. Paths are those of the variables, such as `"Block_0/Dense_1"`.

    Returns:
        The binary model and its variables.

    Examples:
        >>> model, x = nn.Sequential([nn.Dense(8), nn.Dense(2)]), jnp.ones((1, 4))
        >>> variables = model.init(jax.random.key(0), x)
        >>> model, variables = binarize(model, variables, x, where=lambda path, layer: path != "layers_0")
        >>> sorted(variables["params"]["layers_1"])
        ['bias', 'binary_kernel']
    """
    check_model(model, variables, sample)
    layers, calling_parent = dict[str, nn.Module](), set[str]()
    params = traverse_util.flatten_dict(variables["params"])
    with_kernels = {
        "/".join(path[:-1])
        for path, value in params.items()
        if any(is_real_kernel(path[-1], leaf.ndim) for leaf in jax.tree.leaves(value))
    }

    def discover(proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
        path = "/".join(context.module.path)
        if _convertible(context):  # Under `nn.remat(nn.Dense)`, the plain layer comes last and so wins.
            layers[path] = context.module
            calling_parent.update([path] * _is_flaxs_call(context))
        elif path in with_kernels:
            layers.setdefault(path, context.module)
        return proceed(*args, **kwargs)

    with intercepting(discover):
        jax.eval_shape(lambda: model.init(jax.random.key(0), *sample, **kwargs))
    choices = where, real_inputs, quantizers, kernel_quantizer, input_quantizer, pad_value
    plan = choose(layers, BINARY_FORMS, calling_parent.__contains__, *choices)
    binary = _twin(model, plan[""], None) if type(model) in BINARY_FORMS else _converted(model, plan)

    def renamed(path: tuple[str, ...]) -> tuple[str, ...]:
        return (*path[:-1], BINARY_KERNEL) if path[-1] == "kernel" and "/".join(path[1:-1]) in plan else path

    flat = {renamed(path): value for path, value in traverse_util.flatten_dict(variables).items()}
    converted = traverse_util.unflatten_dict(flat)
    any_mode: dict[str, Any] = kwargs | {"mutable": True, "rngs": jax.random.key(0)}
    if any(isinstance(option, nn.Module) for options in plan.values() for option in options.values()):
        # The call creates the quantizers' own variables. A learned scale starts from the trained kernel.
        created = traverse_util.flatten_dict(binary.apply(converted, *sample, **any_mode)[1])
        converted = traverse_util.unflatten_dict({p: x for p, x in created.items() if _QUANTIZERS & set(p)} | flat)
    if takes_signs(plan):
        refuse_constant_signs(*open_model(binary, converted, sample, any_mode), plan)
    return binary, core.freeze(converted) if isinstance(variables, core.FrozenDict) else converted
