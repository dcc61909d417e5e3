"""Converts a float NNX model."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from bamsprod_optax._model import weights
from bamsprod_optax._model.binarize import (
    Factory,
    Plan,
    Selector,
    choose,
    is_plain,
    is_real_kernel,
    refuse_constant_signs,
    takes_signs,
)
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network
from bamsprod_optax._quant.encoding import Quantizer
from bamsprod_optax._quant.quantizers import ste_sign
from bamsprod_optax.nnx._internals import binary_class, modules, open_model, retype
from bamsprod_optax.nnx._layers import BINARY_FORMS, Binary

Model = TypeVar("Model", bound=nnx.Module)


def _own_copy(option: Any, layer: Binary) -> Any:
    """A quantizer module for this layer alone, with its variables repeated for each layer of a stack."""
    # Copies of one random stream would give every layer the same noise, so those stay shared.
    if not isinstance(option, nnx.Module) or nnx.state(option, nnx.RngState):
        return option
    graph, state = nnx.split(option)
    return nnx.merge(graph, jax.tree.map(lambda x: jnp.array(jax.lax.broadcast(x, layer._stack_shape())), state))


def _has_real_kernel(layer: nnx.Module) -> bool:
    params = ((name, value) for name, value in vars(layer).items() if isinstance(value, nnx.Param))
    return any(is_real_kernel(str(name), leaf.ndim) for name, param in params for leaf in jax.tree.leaves(param))


def _converted(model: Model, plan: Plan) -> Model:
    model = nnx.clone(model)
    classes: dict[str, type] = {path: type(layer) for path, layer in modules(model).items() if path in plan}
    model = retype(model, {path: binary_class(cls) for path, cls in classes.items()})
    layers = modules(model)
    for path, options in plan.items():
        layers[path]._adopt(None, None, keep_dtype=True)
        for name, option in options.items():
            setattr(layers[path], name, _own_copy(option, layers[path]))
    return model


def _open_to_trace(model: nnx.Module, sample: tuple, kwargs: dict[str, Any]) -> tuple[Network, Arrays, Call]:
    network, arrays, call = open_model(model, sample, kwargs)
    if (call := call or network.guess_call(arrays)) is None:
        raise ValueError(
            "`binarize` traces the model, to see that no sign follows a ReLU and that no subclass computes with its "
            "own kernel, and no usual input fits this one. Pass sample inputs after the model."
        )
    return network, arrays, call


def _calling_their_parent(model: nnx.Module, paths: list[str], sample: tuple, kwargs: dict[str, Any]) -> set[str]:
    """The layers, among these subclasses, that use their kernels only through Flax's own `__call__`."""
    network, arrays, call = _open_to_trace(_converted(model, dict.fromkeys(paths, {})), sample, kwargs)
    kernels = weights.multiplied_only(network.trace(arrays, call))
    return {path for path in paths if network.kernels[path].name in kernels}


def binarize(
    model: Model,
    *sample: Any,
    where: Selector | None = None,
    real_inputs: Selector | None = None,
    quantizers: Factory | None = None,
    kernel_quantizer: Quantizer | None = ste_sign,
    input_quantizer: Quantizer | None = ste_sign,
    pad_value: float = 0.0,
    **kwargs: Any,
) -> Model:
    """A copy of `model` with binary layers, whose latent weights are the float model's kernels.

    It converts `Linear`, `LinearGeneral` (attention's projections), `Einsum`, `Conv` and `ConvTranspose`, and their
    subclasses that leave the product to `super().__call__`, such as `LoRALinear`. It warns of any other layer that
    has a kernel. Each keeps its output dtype. Binary layers and LoRA's matrices stay as they are.
    It refuses to put a sign after a ReLU, where every sign would be +1.

    Args:
        model: The float model. It is not changed.
        *sample: Inputs on which to trace the model, to check such signs and subclasses. Without them it tries the
            shapes that the layers suggest, and asks for a sample if none fits.
        where: Given a layer's path, such as `"block/conv"`, and the layer, whether to convert it.
            By default, every layer.
        real_inputs: Likewise, whether a converted layer keeps real inputs. A first layer should.
        quantizers: Likewise, a dict with the layer's own `kernel_quantizer`, `input_quantizer` or both.
        kernel_quantizer: `scaled_sign` keeps the size of the outputs, for layers that no norm follows.
        input_quantizer: Applied to the input of each converted layer.
        pad_value: For convolutions; see `BinaryConv`.
        **kwargs: The model's keywords for the sample.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
        >>> binary = binarize(model, where=lambda path, layer: path != "layers/0")
        >>> [type(layer).__name__ for layer in binary.layers]
        ['Linear', 'BinaryLinear']
    """
    layers = {
        path: layer
        for path, layer in modules(model).items()
        if _has_real_kernel(layer) and not isinstance(layer, Binary)
    }

    @functools.cache
    def traced(cls: type) -> set[str]:
        return _calling_their_parent(model, [path for path in layers if type(layers[path]) is cls], sample, kwargs)

    def calls_parent(path: str) -> bool:
        cls: type = type(layers[path])
        return is_plain(layers[path], nnx.LoRALinear) or path in traced(cls)

    choices = where, real_inputs, quantizers, kernel_quantizer, input_quantizer, pad_value
    binary = _converted(model, plan := choose(layers, BINARY_FORMS, calls_parent, *choices))
    if takes_signs(plan):
        refuse_constant_signs(*_open_to_trace(binary, sample, kwargs), plan)
    return binary
