"""Converts a float NNX model."""

from typing import Any, TypeVar

import jax
from flax import nnx

from bamsprod_optax._model.binarize import Selector, choose, form_of, is_real_kernel
from bamsprod_optax._quant.encoding import Quantizer
from bamsprod_optax._quant.quantizers import ste_sign
from bamsprod_optax.nnx._internals import modules, retype
from bamsprod_optax.nnx._layers import BINARY_FORMS, Binary

Model = TypeVar("Model", bound=nnx.Module)


def _own_copy(option: Any) -> Any:
    if not isinstance(option, nnx.Module):
        return option
    # Copies of one random stream would give every layer the same noise, so those stay shared.
    return option if nnx.state(option, nnx.RngState) else nnx.clone(option)


def _has_real_kernel(layer: nnx.Module) -> bool:
    params = ((name, value) for name, value in vars(layer).items() if isinstance(value, nnx.Param))
    return any(is_real_kernel(str(name), leaf.ndim) for name, param in params for leaf in jax.tree.leaves(param))


def binarize(
    model: Model,
    *,
    where: Selector | None = None,
    real_inputs: Selector | None = None,
    kernel_quantizer: Quantizer | None = ste_sign,
    input_quantizer: Quantizer | None = ste_sign,
    pad_value: float = 0.0,
) -> Model:
    """A copy of `model` with binary layers, whose latent weights are the float model's kernels.

    It converts `Linear`, `LinearGeneral` (attention's projections), `Einsum`, `Conv` and `ConvTranspose`, and
    warns of any other layer that has a kernel. Each keeps its output dtype. Binary layers stay as they are.

    Args:
        model: The float model. It is not changed.
        where: Given a layer's path, such as `"block/conv"`, and the layer, whether to convert it.
            By default, every layer.
        real_inputs: Likewise, whether a converted layer keeps real inputs. A first layer should.
        kernel_quantizer: `scaled_sign` keeps the size of the outputs, for layers that no norm follows.
        input_quantizer: Applied to the input of each converted layer.
        pad_value: For convolutions; see `BinaryConv`.

    Examples:
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))
        >>> binary = binarize(model, where=lambda path, layer: path != "layers/0")
        >>> [type(layer).__name__ for layer in binary.layers]
        ['Linear', 'BinaryLinear']
    """
    modules(model)  # It refuses what is no NNX model.
    model = nnx.clone(model)
    layers = {
        path: layer
        for path, layer in modules(model).items()
        if _has_real_kernel(layer) and not isinstance(layer, Binary)
    }
    plan = choose(layers, BINARY_FORMS, where, real_inputs, kernel_quantizer, input_quantizer, pad_value)
    model = retype(model, {path: form_of(layers[path], BINARY_FORMS) for path in plan})
    layers = modules(model)
    for path, options in plan.items():
        if "pad_value" in options:
            layers[path].pad_value = options.pop("pad_value")
        layers[path]._adopt(**{name: _own_copy(option) for name, option in options.items()})
    return model
