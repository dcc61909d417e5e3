"""Which layers `binarize` converts, and into what."""

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from bamsprod_optax._model import constant_signs
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.forward import check_pad_value
from bamsprod_optax._model.network import Arrays, Network
from bamsprod_optax._optim.masks import BINARY_KERNEL
from bamsprod_optax._quant.encoding import Quantizer, check_quantizer, encoding_of

Selector = Callable[[str, Any], bool]
Factory = Callable[[str, Any], Mapping[str, Quantizer | None]]
Plan = dict[str, dict[str, Any]]  # for each chosen path, the arguments that its binary form adds
Forms = Mapping[type, Any]  # from each of Flax's layers to its binary class

_KERNEL_NAME = re.compile(r".*(kernel|weight).*|w|w_.*|.*_w", re.IGNORECASE)
_FACTORY_EXAMPLE = (
    "Pass a function that returns a dict with a `kernel_quantizer`, an `input_quantizer` or both, such as "
    "`lambda path, layer: {'input_quantizer': ste_sign}`."
)


def form_of(layer: object, forms: Forms) -> Any:
    """The binary class for one of Flax's layers, or `None` for any other module."""
    return next((form for flax_layer, form in forms.items() if isinstance(layer, flax_layer)), None)


def is_plain(layer: object, flax_layer: type) -> bool:
    """Whether `layer` computes just what Flax's class does."""
    return isinstance(layer, flax_layer) and type(layer).__call__ is flax_layer.__call__


def is_real_kernel(name: str, ndim: int) -> bool:
    return ndim > 1 and name != BINARY_KERNEL and _KERNEL_NAME.fullmatch(name) is not None


def _checked(quantizers: Any) -> dict[str, Any]:
    if not isinstance(quantizers, Mapping) or quantizers.keys() - {"kernel_quantizer", "input_quantizer"}:
        raise TypeError(f"`quantizers` returned {quantizers!r}. {_FACTORY_EXAMPLE}")
    for name, quantizer in quantizers.items():
        check_quantizer(name, quantizer)
    return dict(quantizers)


def choose(
    layers: dict[str, Any],
    forms: Forms,
    calls_parent: Callable[[str], bool],
    where: Selector | None,
    real_inputs: Selector | None,
    quantizers: Factory | None,
    kernel_quantizer: Quantizer | None,
    input_quantizer: Quantizer | None,
    pad_value: float,
) -> Plan:
    """The layers to convert, among `layers`, which are the modules that hold a real kernel.

    `calls_parent` says whether the subclass at a path uses its kernel only through Flax's own `__call__`.
    """
    for name, selector in (("where", where), ("real_inputs", real_inputs)):
        if not (selector is None or callable(selector)):
            raise TypeError(f"`{name}` must be a function, such as `lambda path, layer: path != 'head'`.")
    defaults = _checked(dict(kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer))
    if not (quantizers is None or callable(quantizers)):
        raise TypeError(f"`quantizers` is {quantizers!r}. {_FACTORY_EXAMPLE}")
    check_pad_value(pad_value)
    plan, unconverted = Plan(), {}
    for path, layer in layers.items():
        form = form_of(layer, forms)
        is_einsum = hasattr(layer, "einsum_str")
        # A `where` may read attributes that only dense and conv layers have.
        is_chosen, is_real = None, False
        with contextlib.suppress(*[AttributeError] * (form is None or is_einsum)):
            if where is not None and not where(path, layer):
                continue
            is_chosen, is_real = form, form and real_inputs is not None and real_inputs(path, layer)
        if is_chosen and (is_plain(layer, form._flax_layer) or calls_parent(path)):
            plan[path] = {"input_quantizer": None} if is_real else {}
            plan[path] |= {"pad_value": pad_value} if hasattr(form, "pad_value") else {}
        elif form and not is_einsum:
            raise TypeError(
                f"{path!r} has its own `__call__`, which did not use the kernel through `super().__call__` alone, so "
                "it would stay real. Rewrite it so, or leave it out with `where`."
            )
        else:
            unconverted[path] = type(layer).__name__
    if not plan:
        known = [path for path in layers if path not in unconverted]
        unknown = f" It cannot convert {unconverted}." if unconverted else ""
        raise ValueError(f"`binarize` has nothing to convert. `where` can choose among {known}.{unknown}")
    for path, options in plan.items():
        own = _checked(quantizers(path, layers[path])) if quantizers else {}
        plan[path] = defaults | own | options | {"keep_dtype": True}
    if unconverted:
        warnings.warn(
            f"`binarize` cannot convert {unconverted}, so their kernels stay real. Rewrite them with `binary_dot` or a "
            "binary layer, or leave them out with `where`.",
            stacklevel=3,
        )
    return plan


def takes_signs(plan: Plan) -> bool:
    """Whether any planned layer may take the sign of what the model computes. A lone layer has nothing before it."""
    quantizers = filter(None, (options["input_quantizer"] for path, options in plan.items() if path))
    return any(encoding is None or encoding.levels == "sign" for encoding in map(encoding_of, quantizers))


def refuse_constant_signs(network: Network, arrays: Arrays, sample: Call, plan: Plan) -> None:
    if found := [path for path in constant_signs.find(network, arrays, sample) if path in plan]:
        raise ValueError(
            f"The inputs of {found} are never negative, as after a ReLU, so their signs would all be +1. Take that "
            "activation out of the model or use `RPReLU`, keep these inputs real with `real_inputs`, or pass "
            "`ste_heaviside` or `dorefa` as their `input_quantizer`."
        )
