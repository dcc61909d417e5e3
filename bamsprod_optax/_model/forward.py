"""A binary layer's forward pass, on latent or packed weights, for NNX, Linen and plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from bamsprod_optax._kernels.operations import Operation, Product
from bamsprod_optax._kernels.product import multiply, multiply_with_wide_gradient
from bamsprod_optax._model.geometry import Contraction, Geometry, as_tuple, spread
from bamsprod_optax._model.graph import KERNEL, SIGN_SUMS, SIGNS, ZEROS_AND_ONES
from bamsprod_optax._model.inputs import quantize_input
from bamsprod_optax._quant import groups, packed
from bamsprod_optax._quant.encoding import SIGN, Quantizer, check_quantizer, encoding_of, factor, is_built_in_function
from bamsprod_optax._quant.packed import PackedArray
from bamsprod_optax._quant.quantizers import promote_rounded, ste_sign, widen, with_nonzero_scale

Kernel = jax.Array | PackedArray
Promote = Callable[..., Any]  # from several arrays, or `None`s, to the same in the dtype of the computation

_BIT_LABELS: dict[str | None, str] = {"sign": SIGNS, "uint1": ZEROS_AND_ONES}
LEAST_RECOMPUTED = 2**17  # inputs, in a batch. With fewer, the memory is not worth the time to compile.


def check_pad_value(pad_value: object) -> None:
    if not isinstance(pad_value, int | float | np.number) or not math.isfinite(pad_value):
        raise ValueError(f"`pad_value` is {pad_value!r}. Pass a finite number, usually 0, 1 or -1.")


def check_packed(kernel: Kernel, quantizer: Quantizer | None) -> None:
    """Raises if a layer's quantizer has changed its encoding since the kernel was packed."""
    if isinstance(kernel, PackedArray) and (quantizer is None or encoding_of(quantizer) not in (None, kernel.encoding)):
        raise ValueError(
            f"The kernel was packed as {kernel.encoding}, but the layer's `kernel_quantizer` is {quantizer}. "
            "Build the model as it was when packed, or pack its latent weights again."
        )


def _factor_kernel(kernel: Kernel, quantizer: Quantizer | None, geometry: Geometry) -> tuple[Kernel, jax.Array | None]:
    """Returns the kernel's levels, and the scale to apply after the product. Scales of groups stay in the levels."""
    if not isinstance(kernel, PackedArray):
        levels, scale = factor(quantizer, checkpoint_name(kernel, KERNEL), geometry.contracted, geometry.as_matrix)
        if scale is None:
            return levels, None
        if (encoding := encoding_of(quantizer)) and encoding.group_size:
            return jnp.multiply(*with_nonzero_scale(levels, groups.repeat(scale, geometry.contracted, levels))), None
        return with_nonzero_scale(levels, scale)
    packed.check_shard(kernel)
    layout, scale = kernel._layout, kernel.scale
    if kernel.ndim != len(layout.shape):
        raise ValueError(f"The packed kernel is a stack, of shape {kernel.shape}. Slice it with `scan` or `vmap`.")
    if kernel.encoding.scale in ("output", "group") and layout.contracted != geometry.contracted:
        raise ValueError(
            f"The kernel has a scale per {kernel.encoding.scale}, and was packed for sums over the axes "
            f"{layout.contracted}, not {geometry.contracted}. Pack it for this product."
        )
    if scale is not None and kernel.encoding.scale == "tensor":
        scale = scale.max(keepdims=True)  # The copies are equal, and a sharded axis cannot be indexed.
    within, after = (scale, None) if kernel.encoding.group_size else (None, scale)
    return dataclasses.replace(kernel, words=checkpoint_name(kernel.words, KERNEL), scale=within), after


def _forward(
    geometry: Geometry,
    x: jax.Array,
    kernel: Kernel,
    bias: jax.Array | None,
    *,
    kernel_quantizer: Quantizer | None,
    input_quantizer: Quantizer | None,
    promote: Promote,
    options: dict[str, Any],
    keep_dtype: bool = False,
) -> jax.Array:
    is_packed = isinstance(kernel, PackedArray)
    declared = kernel._layout.declared if isinstance(kernel, PackedArray) else encoding_of(kernel_quantizer) is not None
    inputs = encoding_of(input_quantizer) if declared or is_packed else None
    weights = kernel.encoding if isinstance(kernel, PackedArray) else encoding_of(kernel_quantizer)
    grouped = weights is not None and weights.scale == "group"
    options = {name: value for name, value in options.items() if value is not None or name == "precision"}

    placeholder = jnp.zeros((1,) * kernel.ndim, kernel.dtype)  # `promote` takes only arrays.

    def flax_dtype(*arrays: jax.Array | None) -> np.dtype:
        x, kernel, bias = jax.eval_shape(promote, *arrays)
        product = options.get("preferred_element_type") or jnp.result_type(x, kernel)
        return jnp.result_type(product, product if bias is None else bias)

    output_dtype = flax_dtype(x, placeholder, bias) if keep_dtype else None
    input_dtype = jnp.result_type(x, float)
    unrounded, input_levels, rescale = quantize_input(input_quantizer, x, geometry, kernel.shape, inputs is not None)
    x = unrounded.astype(input_dtype) if rescale else unrounded
    if is_packed and not declared and output_dtype is None:  # The sums are now exact, but keep training's dtype.
        output_dtype = flax_dtype(x, placeholder, None)

    levels, scale = _factor_kernel(kernel, kernel_quantizer, geometry)
    if geometry.mask is not None:
        if geometry.mask.shape != kernel.shape:
            raise ValueError(f"The mask is {geometry.mask.shape}, but must have the kernel's shape, {kernel.shape}.")
        levels = (packed.values_of(levels, kernel.dtype) if isinstance(levels, PackedArray) else levels) * geometry.mask
    operand = placeholder if isinstance(levels, PackedArray) else levels.astype(kernel.dtype) if declared else levels
    if inputs is None or input_levels:
        *promoted, _ = promote(x, operand, None)
    else:
        promoted = [array.astype(jnp.promote_types(x.dtype, jnp.float32)) for array in (x, operand)]
        options |= dict(preferred_element_type=promoted[0].dtype)
    dtype = promoted[1].dtype
    # A scale that follows the product shrinks the gradient before the product gets it, to below float16's range.
    is_widened = (rescale is not None or scale is not None) and np.dtype(np.float16) in (x.dtype, dtype)
    x, operand = (widen(unrounded), widen(operand)) if is_widened else promoted

    products, has_zeros = [], weights != SIGN or geometry.mask is not None

    def multiply_by_kernel(operation: Operation, x: jax.Array) -> jax.Array:
        products.append(product := Product(operation, tuple(options.items()), input_levels, grouped, has_zeros))
        if input_levels in _BIT_LABELS and not product.is_custom:
            x = checkpoint_name(x, _BIT_LABELS[input_levels])
        multiplier = multiply_with_wide_gradient if is_widened else multiply
        return multiplier(product, x, levels if isinstance(levels, PackedArray) else operand, dtype)

    y, places = geometry.sums(x, kernel.shape, multiply_by_kernel)
    if products[0].is_whole and inputs == SIGN and declared and geometry.mask is None:
        y = checkpoint_name(y, SIGN_SUMS)
    order = np.argsort(places).tolist()
    has_narrow_sums = is_widened and (input_levels is None or products[0].is_custom)
    sums_dtype = options.get("preferred_element_type", dtype) if has_narrow_sums else y.dtype
    if scale is not None:
        scale = promote_rounded(promote_rounded(scale, sums_dtype).astype(sums_dtype), y.dtype)
        y = y * spread(scale.squeeze(geometry.contracted).transpose(order), places, y)
    y = (rescale(y) if rescale else y).astype(sums_dtype)
    if bias is not None:
        sizes = [size for axis, size in enumerate(kernel.shape) if axis not in geometry.contracted]
        y = y + spread(bias.reshape([sizes[index] for index in order]), places, y)
    return y if output_dtype is None else y.astype(output_dtype)


def forward(geometry: Geometry, x: jax.Array, kernel: Kernel, bias: jax.Array | None, **settings: Any) -> jax.Array:
    """Computes a binary layer's output. The setting `options` holds the product's keywords, such as `precision`.

    For its gradient, a large dense layer keeps only what a float one would, and quantizes it again.
    """
    x = jnp.asarray(x)
    layer: Callable[..., jax.Array] = functools.partial(_forward, geometry, **settings)
    quantizers = [settings[name] for name in ("kernel_quantizer", "input_quantizer") if settings[name] is not None]
    is_pure = quantizers and all(map(is_built_in_function, quantizers)) and geometry.is_plain_dense()
    if is_pure and not isinstance(kernel, PackedArray) and isinstance(x.size, int) and x.size >= LEAST_RECOMPUTED:
        layer = jax.checkpoint(layer)
    return layer(x, kernel, bias)


def _promote(x: jax.Array, kernel: jax.Array, bias: None) -> tuple[jax.Array, jax.Array, None]:
    dtype = jnp.result_type(x, kernel, float)
    return x.astype(dtype), kernel.astype(dtype), bias


def binary_dot(
    inputs: ArrayLike,
    kernel: ArrayLike | PackedArray,
    dimension_numbers: lax.DotDimensionNumbers | None = None,
    *,
    kernel_quantizer: Quantizer | None = ste_sign,
    input_quantizer: Quantizer | None = ste_sign,
    precision: lax.PrecisionLike = None,
    out_sharding: jax.sharding.NamedSharding | jax.sharding.PartitionSpec | None = None,
) -> jax.Array:
    """The product of a binary dense layer, for latent weights in training or a `PackedArray` afterwards.

    When both quantizers declare an `Encoding`, the sums are exact and come back as float32.

    Args:
        inputs: The input, before its quantizer.
        kernel: Latent weights, or a `PackedArray`.
        dimension_numbers: As in `lax.dot_general`. By default, the input's last axis meets the kernel's first.
        kernel_quantizer: Applied to latent weights. A `PackedArray` is quantized already.
        input_quantizer: Applied to the input. Pass `None` in a first layer.
        precision: As in `lax.dot_general`.
        out_sharding: As in `lax.dot_general`.

    Examples:
        >>> x, w = jnp.array([0.7, 4.0, -0.1]), jnp.full((3, 1), 0.2)
        >>> print(binary_dot(x, w), binary_dot(x, PackedArray.quantize(w)))
        [1.] [1.]
    """
    check_quantizer("kernel_quantizer", kernel_quantizer)
    check_quantizer("input_quantizer", input_quantizer)
    contracted, batch = ((as_tuple(a), as_tuple(b)) for a, b in dimension_numbers or ((-1, 0), ((), ())))
    return forward(
        Contraction(contracted, batch),
        jnp.asarray(inputs),
        kernel if isinstance(kernel, PackedArray) else jnp.asarray(kernel),
        None,
        kernel_quantizer=kernel_quantizer,
        input_quantizer=input_quantizer,
        promote=_promote,
        options=dict(precision=precision, out_sharding=out_sharding),
    )
