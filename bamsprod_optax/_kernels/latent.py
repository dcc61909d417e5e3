"""The product with a kernel that is not packed, and how it is computed while it is differentiated."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from bamsprod_optax._kernels import bitwise, convolution, exact
from bamsprod_optax._kernels.operations import Convolution, Dot, Product
from bamsprod_optax._quant import sharding
from bamsprod_optax._quant.bits import WORD
from bamsprod_optax._quant.encoding import with_gradient

# Labels a convolution's result for `jax.checkpoint`, in the narrowest dtype that holds it exactly.
SUMS = "bamsprod_sums"
_NAN = np.iinfo(np.int16).min  # stands for NaN among sums of 16 bits
# With fewer multiply-adds, popcount saves less time in a run than it takes to compile. With fewer rows, it saves less
# than packing the kernel takes.
LEAST_WORK, _LEAST_ROWS = 2**25, 32
# XLA's CPU compiler repeats cheap work, such as popcount, in everything that uses its result. Only a barrier stops it,
# and earlier releases drop barriers first. There, popcount and a block's `checkpoint` would slow a step down.
BARRIERS_HOLD = jax.__version_info__ >= (0, 11, 2)


def _sums(product: Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    operation, options = product.operation, dict(product.options)
    if product.input_levels is None:
        return operation(x, kernel, **options)
    sums = exact.float32_sums(operation, x, kernel, options, whole=not product.grouped)
    # A GPU's FFT or Winograd convolution leaves an error in whole sums.
    return jnp.round(sums) if product.is_whole and product.is_convolution else sums


def _terms(product: Product, kernel: jax.Array) -> int:
    """The number of terms in one sum of a dot or a convolution."""
    axes = product.operation.contracted[1] if isinstance(product.operation, Dot) else range(kernel.ndim - 1)
    return math.prod(kernel.shape[axis] for axis in axes)


def _popcount_pays(product: Product, x: jax.Array, kernel: jax.Array, result: Any) -> bool:
    operation = product.operation
    if not (BARRIERS_HOLD and product.input_levels == "sign" and product.is_whole and isinstance(result.size, int)):
        return False
    if isinstance(operation, Convolution):
        is_suited = operation.groups == 1 and max(operation.input_dilation) == 1 and x.shape[-1] >= WORD // 4
    else:
        is_suited = isinstance(operation, Dot) and not operation.batch[0]
    work = is_suited and result.size * _terms(product, kernel)
    return work >= max(LEAST_WORK, _LEAST_ROWS * kernel.size)


def _by_popcount(product: Product, result: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Packs the kernel's levels, and multiplies by XOR and popcount."""
    barrier = lax.optimization_barrier
    operation, x, kernel = product.operation, x.astype(result.dtype), barrier(kernel)
    nan = 0 * kernel.sum()  # Packing loses any NaN.

    def planes(matrix: jax.Array) -> list[jax.Array]:
        return [barrier(bitwise.pack_rows(bits)) for bits in (matrix >= 0, matrix > 0)[: 1 + product.has_zeros]]

    if isinstance(operation, Convolution):
        spare = [(0, 0)] * (kernel.ndim - 2) + [(0, -x.shape[-1] % WORD), (0, 0)]
        matrix = jnp.pad(kernel, spare, constant_values=-1).reshape(-1, kernel.shape[-1])
        return bitwise.sign_conv(x, planes(matrix), operation, kernel.shape[:-2], result.shape, barrier) + nan
    assert isinstance(operation, Dot)
    (x_axes, kernel_axes), terms = operation.contracted, _terms(product, kernel)
    rows = jnp.moveaxis(x, x_axes, range(-len(x_axes), 0)).reshape(-1, terms)
    matrix = jnp.moveaxis(kernel, kernel_axes, range(len(kernel_axes))).reshape(terms, -1)
    return barrier(bitwise.sign_dot(rows, planes(matrix)).reshape(result.shape) + nan)


def _sums_in_training(product: Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same as `_sums`, faster on a CPU. Inference keeps the plain product, which exporters read."""
    plain = functools.partial(_sums, product)
    result = jax.eval_shape(plain, x, kernel)
    if isinstance(product.operation, Convolution) and product.operation.groups > 1:
        routine = functools.partial(convolution.grouped, product.operation, preferred_element_type=result.dtype)
    elif _popcount_pays(product, x, kernel, result):
        routine = functools.partial(_by_popcount, product, result)
    else:
        return plain(x, kernel)
    return lax.platform_dependent(x, kernel, default=plain, cpu=functools.partial(sharding.sharded_as, result, routine))


def _tangent(product: Product, primals: tuple, tangents: tuple) -> jax.Array:
    """The operands' dtype and the product's options govern the gradient."""
    operation, options = product.operation, dict(product.options)
    (x, kernel), (dx, dkernel) = primals, tangents
    if isinstance(operation, Convolution) and operation.pad_value:  # The border is constant.
        padded = operation.padded
        (operation, x), dx = padded(x), jax.jvp(lambda x: padded(x)[1], (x,), (dx,))[1]

    def plain(x: jax.Array, kernel: jax.Array, dx: jax.Array, dkernel: jax.Array) -> jax.Array:
        return operation(dx, kernel, **options) + operation(x, dkernel, **options)

    if not product.is_convolution or any(map(sharding.explicit_sharding, primals)):
        return plain(x, kernel, dx, dkernel)
    on_cpu = functools.partial(convolution.tangent, operation, **options)
    return lax.platform_dependent(x, kernel, dx, dkernel, default=plain, cpu=on_cpu)


def _labelled(product: Product, sums: jax.Array, kernel: jax.Array) -> jax.Array:
    """The same sums, which a `checkpoint` may keep as `SUMS`."""
    if not (product.is_convolution and BARRIERS_HOLD):
        return sums
    most = _terms(product, kernel) * max(abs(getattr(product.operation, "pad_value", 0)), 1)
    is_small = isinstance(product.operation, Convolution) and most < -_NAN
    if not (is_small and product.is_whole and product.input_levels == "sign"):
        return checkpoint_name(sums, SUMS)
    narrow = checkpoint_name(lax.optimization_barrier(jnp.where(jnp.isnan(sums), _NAN, sums).astype(jnp.int16)), SUMS)
    return with_gradient(sums, jnp.where(narrow == _NAN, np.nan, narrow.astype(sums.dtype)), 1.0)


_plain, _in_training = (jax.custom_jvp(function, nondiff_argnums=(0,)) for function in (_sums, _sums_in_training))


@functools.partial(jax.jit, static_argnums=0)
def _jvp(product: Product, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    sums = _labelled(product, _in_training(product, *primals), primals[1])
    return sums, _tangent(product, primals, tangents).astype(sums.dtype)


_plain.defjvp(_jvp)
_in_training.defjvp(_jvp)


def latent_product(product: Product, x: jax.Array, kernel: jax.Array) -> jax.Array:
    """The product with a kernel's levels, held as floats."""
    if product.is_custom or not (product.input_levels or product.is_convolution):
        return product.operation(x, kernel, **dict(product.options))
    # The derivative may be traced later, outside any `default_matmul_precision`.
    options = dict(product.options)
    options["precision"] = options.get("precision") or jax.config.values["jax_default_matmul_precision"]
    return _plain(product._replace(options=tuple(options.items())), x, kernel)
