"""Quantizes a binary layer's input, one example at a time, and applies its scale to the layer's sums."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bamsprod_optax._model.geometry import Geometry, Windowed, spread
from bamsprod_optax._quant.encoding import (
    INT8,
    UNSIGNED,
    WINDOW,
    Axes,
    Quantizer,
    encoding_of,
    factor,
    is_built_in_function,
    is_module,
)
from bamsprod_optax._quant.packed import Shape
from bamsprod_optax._quant.quantizers import promote_rounded


class QuantizedInput(NamedTuple):
    values: jax.Array
    levels: str | None = None  # as in `Encoding`, if `values` holds only whole levels
    rescale: Callable[[jax.Array], jax.Array] | None = None  # With it, `values` may be wider than the input.


def _per_example(function: Callable[[jax.Array], Any], x: jax.Array, axes: Axes, as_vector: bool) -> Any:
    """Maps `function` over all but `axes`. Each result holds one value for an example, or one for each element."""
    last, outer = tuple(range(-len(axes), 0)), x.ndim - len(axes)
    moved = jnp.moveaxis(x, axes, last)
    shape = moved.shape[outer:]

    def one(example: jax.Array) -> Any:
        results = function(example.reshape(math.prod(shape)) if as_vector else example)
        return jax.tree.map(lambda y: y.reshape(shape if y.size == example.size else (1,) * len(axes)), results)

    for _ in range(outer):
        one = jax.vmap(one)
    return jax.tree.map(lambda y: jnp.moveaxis(y, last, axes), one(moved))


def _scaling(scale: jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that scales sums, and keeps their dtype."""
    return lambda sums: sums * promote_rounded(scale, sums.dtype).astype(sums.dtype)


def _token_scaling(scale: jax.Array, summed: Axes, batch: Axes) -> Callable[[jax.Array], jax.Array]:
    """Returns a function that scales each token's sums. Their axes are the input's batch axes, then its free ones."""
    order = *batch, *(axis for axis in range(scale.ndim) if axis not in (*batch, *summed))
    scale = scale.transpose(*order, *summed).squeeze(range(len(order), scale.ndim))
    return lambda sums: sums * spread(promote_rounded(scale, sums.dtype), tuple(range(len(order))), sums)


def _scaled_by_example(
    quantizer: Quantizer, x: jax.Array, geometry: Geometry, kernel: Shape, as_levels: bool
) -> QuantizedInput:
    """Applies a quantizer such as `scaled_sign`, whose scale is a statistic, to each token or image alone."""
    encoding, dot, axes = encoding_of(quantizer), geometry.as_dot(x, kernel), geometry.example_axes(x)
    assert encoding is not None
    is_image, dtype = isinstance(geometry, Windowed), jnp.result_type(x, float)
    if encoding.scale == "output" and not is_image and is_built_in_function(quantizer):
        raise ValueError("A dense layer's inputs cannot have a scale per channel. Leave `per_channel` out.")
    if not (as_levels and encoding.scale == "tensor" and (dot or is_image)):
        return QuantizedInput(_per_example(quantizer, x, axes, not is_image))
    levels, scale = _per_example(lambda e: factor(quantizer, e, tuple(range(e.ndim - is_image))), x, axes, not is_image)
    scale = scale.astype(dtype)  # It is rounded as the quantizer's values are.
    rescale = _token_scaling(scale, axes, dot.batch[0]) if dot else _scaling(scale)
    return QuantizedInput(levels, encoding.levels, rescale)


def quantize_input(
    quantizer: Quantizer | None, x: jax.Array, geometry: Geometry, kernel: Shape, as_levels: bool
) -> QuantizedInput:
    """Quantizes `x`. With `as_levels`, a scale waits until after the product if it can, so that sums stay whole."""
    if quantizer is None:
        return QuantizedInput(x)
    if (encoding := encoding_of(quantizer)) is None:
        return QuantizedInput(quantizer(x))
    dtype, name = jnp.result_type(x, float), encoding.levels if as_levels else None
    if encoding in (INT8, WINDOW):
        if dot := geometry.as_dot(x, kernel):
            levels, scale = factor(quantizer, x, dot.contracted[0])
            assert scale is not None
            if not as_levels:
                return QuantizedInput((levels * scale).astype(dtype))
            return QuantizedInput(levels, name, _token_scaling(scale, dot.contracted[0], dot.batch[0]))
        if encoding == INT8 or not isinstance(geometry, Windowed):  # The scale differs along the sum.
            return QuantizedInput(quantizer(x))
        levels, scale = factor(quantizer, x, (x.ndim - 1,))
        means = geometry.window_means(jnp.asarray(scale))
        return QuantizedInput(levels, name, lambda sums: sums * means.astype(sums.dtype))
    # The border lacks the scale, so there the scale cannot wait.
    is_scaled = encoding.scale is not None or UNSIGNED.get(encoding.levels, 1) > 1
    as_levels = as_levels and not (is_scaled and geometry.pad_value)
    if encoding.scale and not is_module(quantizer):
        return _scaled_by_example(quantizer, x, geometry, kernel, as_levels)
    if not as_levels or encoding.scale not in (None, "tensor"):
        return QuantizedInput(quantizer(x))
    levels, scale = factor(quantizer, x, tuple(range(x.ndim - 1)))
    if scale is None:
        return QuantizedInput(levels.astype(dtype), name)
    return QuantizedInput(levels, name, _scaling(scale.reshape(()).astype(dtype)))
