"""The one product. It alone chooses a kernel, from the operands' encodings, their shapes and the platform."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from bamsprod_optax._kernels import bitwise, integer
from bamsprod_optax._kernels.exact import Convolution, Dot, Operation, TransposedConvolution, exactly, rounded
from bamsprod_optax._quant import sharding
from bamsprod_optax._quant.bits import WORD
from bamsprod_optax._quant.packed import PackedArray, layout_of, values_of

# The name scope of a product whose operands are both bits. `summary` reads it.
ONE_BIT = "bamsprod_one_bit"

_Fast = tuple[Callable[..., jax.Array], tuple[str, ...]]  # The function takes x, the planes and any group scales.


class Product(NamedTuple):
    operation: Operation
    options: tuple[tuple[str, Any], ...]  # the operation's keywords, such as `precision`
    input_levels: str | None  # as in `Encoding`, if the input holds only levels and the kernel's are known
    grouped: bool = False  # whether the kernel's levels come with their scales, which differ along the sum

    @property
    def is_users(self) -> bool:
        return getattr(self.operation, "function", None) is not None

    @property
    def is_whole(self) -> bool:
        """Whether every sum is exactly a whole number."""
        pad_value = float(getattr(self.operation, "pad_value", 0))
        return self.input_levels is not None and not (self.is_users or self.grouped) and pad_value.is_integer()


def _plain(product: Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    operation, options = product.operation, dict(product.options)
    if product.input_levels is None or product.is_users:
        return operation(x, kernel, **options)
    sums = exactly(operation, x, kernel, options, whole=not product.grouped)
    return rounded(sums) if product.is_whole and isinstance(operation, Convolution | TransposedConvolution) else sums


def _matrix_product(product: Product, rows: int, kernel: PackedArray) -> _Fast | None:
    size, levels = kernel.encoding.group_size, product.input_levels
    if levels == "int8" or size:
        if levels and isinstance(rows, int) and rows <= integer.FEW_ROWS and (size or 0) % WORD == 0:
            return integer.paired_dot, ("cpu",)
        return None if size else (integer.byte_dot, ("cpu",))
    if levels == "sign":
        # An accelerator's matrix unit should win once there are rows enough to pay for unpacking.
        return bitwise.sign_dot, ("cpu", "cuda", "rocm", "tpu") if bitwise.few(rows) else ("cpu",)
    return (bitwise.real_dot, ("cpu",)) if bitwise.few(rows) else None


def _fast_dot(product: Product, dot: Dot, x: jax.Array, kernel: PackedArray) -> _Fast | None:
    layout, (x_axes, kernel_axes) = layout_of(kernel), dot.contracted
    rows = math.prod(size for axis, size in enumerate(x.shape) if axis not in x_axes)
    if dot.batch[0] or kernel_axes != layout.contracted or layout.inputs < WORD:
        return None
    if (found := _matrix_product(product, rows, kernel)) is None:
        return None
    function, platforms = found

    def run(x: jax.Array, *operands: Any) -> jax.Array:
        matrix = jnp.moveaxis(x, x_axes, range(-len(x_axes), 0)).reshape(rows, layout.inputs)
        return function(matrix, *operands)

    return run, platforms


def _fast(product: Product, x: jax.Array, kernel: PackedArray, shape: tuple[int, ...]) -> _Fast | None:
    """A product on the bits themselves, and the platforms on which it beats unpacking."""
    operation, signs = product.operation, product.input_levels == "sign"
    if isinstance(operation, Dot):
        return _fast_dot(product, operation, x, kernel)
    if not (isinstance(operation, Convolution) and signs and product.is_whole):
        return None
    if operation.groups > 1 or max(operation.input_dilation) > 1 or x.shape[-1] % WORD or 0 in shape[1:]:
        return None
    return functools.partial(bitwise.sign_conv, conv=operation, window=kernel.shape[:-2], shape=shape), ("cpu",)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _on_bits(product: Product, dtype: DTypeLike, x: jax.Array, kernel: PackedArray) -> jax.Array:
    def unpacking(x: jax.Array, kernel: PackedArray) -> jax.Array:
        return _plain(product, x, values_of(kernel, dtype))

    result = jax.eval_shape(unpacking, x, kernel)
    if (fast := _fast(product, x, kernel, result.shape)) is None:
        return unpacking(x, kernel)
    run, platforms = fast

    def on_words(x: jax.Array, words: tuple[jax.Array, ...], scale: jax.Array | None) -> jax.Array:
        as_matrix, wide = layout_of(kernel).as_matrix, jnp.promote_types(x.dtype, jnp.float32)
        scales = () if scale is None else (as_matrix(scale).astype(dtype).astype(wide),)  # Rounded as in training.
        sums = run(x.astype(wide), list(map(as_matrix, words)), *scales)
        return sums.reshape(result.shape).astype(result.dtype)

    def packed(x: jax.Array, kernel: PackedArray) -> jax.Array:
        wanted = sharding.explicit_sharding(result)
        sums = sharding.left_to_the_compiler(
            on_words, x, kernel.words, kernel.scale, result=lambda like: wanted or sharding.replicated(like)
        )
        return sharding.place(sums, wanted)

    # The default branch never reads bits, and it is the one that the C and ONNX exporters take.
    return lax.platform_dependent(x, kernel, default=unpacking, **dict.fromkeys(platforms, packed))


@_on_bits.defjvp
def _on_bits_jvp(product: Product, dtype: DTypeLike, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Bits have no gradient, but the layers before them still need theirs."""
    x, kernel = primals
    levels = values_of(kernel, dtype)
    return _on_bits(product, dtype, x, kernel), jax.jvp(lambda x: _plain(product, x, levels), (x,), tangents[:1])[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def packed_product(product: Product, dtype: DTypeLike, x: jax.Array, kernel: PackedArray) -> jax.Array:
    """One node in a traced graph."""
    return _on_bits(product, dtype, x, kernel)


def multiply(product: Product, x: jax.Array, kernel: jax.Array | PackedArray, dtype: DTypeLike) -> jax.Array:
    """`x` by the kernel's levels, which count as `dtype` if packed. The caller applies all scales but groups'."""
    with jax.named_scope(ONE_BIT) if product.input_levels == "sign" else contextlib.nullcontext():
        if not isinstance(kernel, PackedArray):
            return _plain(product, x, kernel)
        if product.is_users:
            return _plain(product, x, values_of(kernel, dtype))
        return packed_product(product, dtype, x, kernel)
