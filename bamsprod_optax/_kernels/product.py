"""Chooses how to compute a binary layer's product, from the operands' encodings, their shapes and the platform."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from bamsprod_optax._kernels import accelerator, bitwise, integer
from bamsprod_optax._kernels.latent import latent_product
from bamsprod_optax._kernels.operations import Convolution, Dot, Product
from bamsprod_optax._quant import sharding
from bamsprod_optax._quant.bits import WORD
from bamsprod_optax._quant.encoding import UNSIGNED
from bamsprod_optax._quant.packed import PackedArray, layout_of, values_of
from bamsprod_optax._quant.quantizers import promote_rounded

# The name scope of a product whose operands are both bits. `summary` reads it.
ONE_BIT = "bamsprod_one_bit"

_GPUS = "cuda", "rocm"
_Routine = Callable[..., jax.Array]  # It takes the input, the kernel's bit planes and any scales of groups.
_Routines = dict[tuple[str, ...], _Routine]  # by the platforms that use each


def _cpu_dot(levels: str | None, rows: int, group_size: int | None) -> _Routines:
    if levels == "int8" or levels in UNSIGNED or group_size:
        if levels and isinstance(rows, int) and rows <= integer.MOST_PAIRED_ROWS and (group_size or 0) % WORD == 0:
            return {("cpu",): integer.paired_dot}
        return {} if group_size else {("cpu",): integer.int8_dot}
    if levels == "sign":
        return {("cpu",): bitwise.sign_dot}
    return {("cpu",): bitwise.real_dot} if bitwise.has_few_rows(rows) else {}


def _accelerator_dot(product: Product, rows: int, input_dtype: DTypeLike, scale_dtype: DTypeLike) -> _Routines:
    if bitwise.has_few_rows(rows):
        only_signs = product.input_levels == "sign" and not product.grouped
        return {(*_GPUS, "tpu"): accelerator.sign_dot if only_signs else accelerator.signed_dot}
    if jnp.promote_types(input_dtype, jnp.float32) != jnp.float32:  # Two halves do not hold a float64.
        return {}
    dtypes: dict[str, Any] = dict(input_dtype=None if product.input_levels else input_dtype, scale_dtype=scale_dtype)
    return {
        platforms: functools.partial(accelerator.half_precision_dot, half=half, **dtypes)
        for platforms, half in ((_GPUS, jnp.float16), (("tpu",), jnp.bfloat16))
    }


def _dot_routines(product: Product, dot: Dot, dtype: DTypeLike, x: jax.Array, kernel: PackedArray) -> _Routines:
    layout, (x_axes, kernel_axes) = layout_of(kernel), dot.contracted
    rows = math.prod(size for axis, size in enumerate(x.shape) if axis not in x_axes)
    if dot.batch[0] or kernel_axes != layout.contracted or layout.inputs < WORD:
        return {}

    def on_matrix(routine: _Routine, x: jax.Array, *operands: Any) -> jax.Array:
        return routine(jnp.moveaxis(x, x_axes, range(-len(x_axes), 0)).reshape(rows, layout.inputs), *operands)

    routines = _cpu_dot(product.input_levels, rows, kernel.encoding.group_size)
    if kernel.size and jnp.issubdtype(x.dtype, jnp.floating):
        routines |= _accelerator_dot(product, rows, x.dtype, dtype)
    return {platforms: functools.partial(on_matrix, routine) for platforms, routine in routines.items()}


def _routines(
    product: Product, dtype: DTypeLike, x: jax.Array, kernel: PackedArray, shape: tuple[int, ...]
) -> _Routines:
    """The routines that compute a result of `shape` from the packed words. Other platforms unpack the kernel."""
    operation = product.operation
    if isinstance(operation, Dot):
        return _dot_routines(product, operation, dtype, x, kernel)
    if not (isinstance(operation, Convolution) and product.input_levels == "sign" and product.is_whole):
        return {}
    if operation.groups > 1 or max(operation.input_dilation) > 1 or x.shape[-1] % WORD or 0 in shape[1:]:
        return {}
    return {("cpu",): functools.partial(bitwise.sign_conv, conv=operation, window=kernel.shape[:-2], shape=shape)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _multiply_packed(product: Product, dtype: DTypeLike, x: jax.Array, kernel: PackedArray) -> jax.Array:
    def unpacking(x: jax.Array, kernel: PackedArray) -> jax.Array:
        return latent_product(product, x, values_of(kernel, dtype))

    result = jax.eval_shape(unpacking, x, kernel)

    def on_words(routine: _Routine, x: jax.Array, words: tuple[jax.Array, ...], scale: jax.Array | None) -> jax.Array:
        as_matrix, wide = layout_of(kernel).as_matrix, jnp.promote_types(x.dtype, jnp.float32)
        # Scales and real inputs are rounded as in training. Levels need no rounding.
        scales = () if scale is None else (promote_rounded(as_matrix(scale).astype(dtype), wide).astype(wide),)
        x = x.astype(wide) if product.input_levels else promote_rounded(x, wide)
        sums = routine(x, list(map(as_matrix, words)), *scales)
        return sums.reshape(result.shape).astype(result.dtype)

    def branch(routine: _Routine, x: jax.Array, kernel: PackedArray) -> jax.Array:
        return sharding.sharded_as(result, functools.partial(on_words, routine), x, kernel.words, kernel.scale)

    branches: dict[str, _Routine] = {}
    for platforms, routine in _routines(product, dtype, x, kernel, result.shape).items():
        branches |= dict.fromkeys(platforms, functools.partial(branch, routine))  # One function is traced once.
    # The C and ONNX exporters take the default branch, which needs no popcount.
    return lax.platform_dependent(x, kernel, default=unpacking, **branches) if branches else unpacking(x, kernel)


@_multiply_packed.defjvp
def _multiply_packed_jvp(
    product: Product, dtype: DTypeLike, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    """Differentiates by the input alone. Bits have no gradient, but the layers before them still need theirs."""
    x, kernel = primals
    levels = values_of(kernel, dtype)
    tangent = jax.jvp(lambda x: latent_product(product, x, levels), (x,), tangents[:1])[1]
    return _multiply_packed(product, dtype, x, kernel), tangent


@functools.partial(jax.jit, static_argnums=(0, 1))
def packed_product(product: Product, dtype: DTypeLike, x: jax.Array, kernel: PackedArray) -> jax.Array:
    """The product with a packed kernel, jitted so that it is one equation of a jaxpr."""
    return _multiply_packed(product, dtype, x, kernel)


def multiply(product: Product, x: jax.Array, kernel: jax.Array | PackedArray, dtype: DTypeLike) -> jax.Array:
    """Multiplies `x` by the kernel's levels, which count as `dtype` if packed. Only groups' scales are applied here."""
    with jax.named_scope(ONE_BIT) if product.input_levels in ("sign", "uint1") else contextlib.nullcontext():
        if not isinstance(kernel, PackedArray):
            return latent_product(product, x, kernel)
        if product.is_custom:
            return latent_product(product, x, values_of(kernel, dtype))
        return packed_product(product, dtype, x, kernel)


def multiply_with_wide_gradient(
    product: Product, x: jax.Array, kernel: jax.Array | PackedArray, dtype: DTypeLike
) -> jax.Array:
    """`multiply`, with its operands rounded to `dtype`. The result and the gradient are at least float32."""

    def in_dtype(dtype: DTypeLike, x: jax.Array, kernel: jax.Array | PackedArray) -> jax.Array:
        kernel = kernel if isinstance(kernel, PackedArray) else kernel.astype(dtype)
        return promote_rounded(multiply(product, x.astype(dtype), kernel, dtype), jnp.float32)

    sums = jax.custom_jvp(functools.partial(in_dtype, dtype))
    wide = functools.partial(in_dtype, jnp.promote_types(dtype, jnp.float32))
    sums.defjvp(lambda primals, tangents: (sums(*primals), jax.jvp(wide, primals, tangents)[1]))
    return sums(x, kernel)
