"""Makes the sums of a product of quantized levels exact."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._kernels.operations import Dot, Einsum, Operation


def float32_sums(
    operation: Operation, x: jax.Array, kernel: jax.Array, options: dict[str, Any], whole: bool
) -> jax.Array:
    """Accumulates a product in float32. `whole` says that both operands are whole levels, so the sums are exact."""
    dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    # Levels, up to 127, survive a TPU's bfloat16 passes and a GPU's TF32. Naming the precision overrides a global
    # preset that would also accumulate in fewer bits.
    precision = lax.Precision.DEFAULT if whole else options["precision"]

    def product(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return operation(x, kernel, **options | dict(precision=precision, preferred_element_type=dtype))

    def in_float16(x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Every GPU's tensor cores take float16, and those before Ampere take no bfloat16."""
        return product(x.astype(jnp.float16), kernel.astype(jnp.float16))

    # XLA gives a convolution float32 sums by widening its operands, so there float16 would gain nothing.
    if whole and dtype == jnp.float32 and isinstance(operation, Dot | Einsum):
        return lax.platform_dependent(x, kernel, default=product, cuda=in_float16, rocm=in_float16)
    return product(x, kernel)
