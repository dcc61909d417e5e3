"""Convolutions and their derivatives, in the forms that XLA compiles to fast code on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._kernels.operations import Convolution, Operation, channels_last


def is_grouped(operation: Operation) -> bool:
    return isinstance(operation, Convolution) and operation.groups > 1


def by_taps(conv: Convolution, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """A grouped or depthwise convolution, as a sum over the kernel's window. XLA's own is 10 to 100 times slower."""
    *window, inputs, outputs = kernel.shape
    dtype = options.get("preferred_element_type") or x.dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    matrices = kernel.astype(wide).reshape(math.prod(window), inputs, conv.groups, outputs // conv.groups)

    def term(pixels: jax.Array, matrix: jax.Array) -> jax.Array:
        groups = pixels.reshape(-1, conv.groups, inputs)
        sums = groups * matrix if inputs == 1 else jnp.einsum("pgi,igo->pgo", groups, matrix)
        return sums.reshape(*pixels.shape[:-1], outputs)

    first, *others = map(term, conv.taps(x.astype(wide), window), matrices)
    return sum(others, first).astype(dtype)


def tangent(operation: Operation, primals: tuple, tangents: tuple, **options: Any) -> jax.Array:
    """A convolution's derivative, in layouts that JAX transposes into convolutions with their channels last.

    XLA brings other layouts into that one only outside loops. Inside `scan`, they take about 30 times as long.
    """
    (x, kernel), (dx, dkernel) = primals, tangents
    if isinstance(operation, Convolution) and is_grouped(operation):
        return by_taps(operation, dx, kernel, **options) + by_taps(operation, x, dkernel, **options)
    image, weights, _ = channels_last(x.ndim)
    swapped_image, swapped_weights = ((spec[1], spec[0], *spec[2:]) for spec in (image, weights))
    by_input = lax.ConvDimensionNumbers(image, swapped_weights, image)
    # In the kernel's gradient, the batch is summed over and the input's channels are the batch.
    by_kernel = lax.ConvDimensionNumbers(swapped_image, swapped_image, swapped_weights)
    from_kernel = operation(
        lax.optimization_barrier(x).swapaxes(0, -1), jnp.moveaxis(dkernel, -2, 0), by_kernel, **options
    )
    return operation(dx, kernel.swapaxes(-2, -1), by_input, **options) + jnp.moveaxis(from_kernel, -2, 0)
