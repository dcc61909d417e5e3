"""Convolutions and their derivatives, in the forms that XLA compiles to fast code on a CPU."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._kernels.operations import Convolution, Operation, channels_last

_MOST_SPLIT_GROUPS = 8  # Each is compiled on its own.


def _by_taps(conv: Convolution, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """A convolution with narrow groups, as a sum over the kernel's window."""
    *window, inputs, outputs = kernel.shape
    dtype = options.get("preferred_element_type") or x.dtype
    wide = jnp.promote_types(dtype, jnp.float32)
    conv, x = conv.padded(x.astype(wide))

    def term(pixels: jax.Array, matrix: jax.Array) -> jax.Array:
        if inputs == 1:
            return jnp.repeat(pixels, outputs // conv.groups, -1) * lax.broadcast_to_rank(matrix, x.ndim)
        groups, matrices = pixels.reshape(-1, conv.groups, inputs), matrix.reshape(inputs, conv.groups, -1)
        return jnp.einsum("pgi,igo->pgo", groups, matrices).reshape(*pixels.shape[:-1], outputs)

    matrices = kernel.astype(wide).reshape(math.prod(window), inputs, outputs)
    first, *others = map(term, conv.taps(lax.optimization_barrier(x), window), matrices)
    return sum(others, first).astype(dtype)


def _is_split(conv: Convolution, kernel: jax.Array) -> bool:
    return conv.groups <= min(_MOST_SPLIT_GROUPS, kernel.shape[-2])


def _by_groups(function: Callable[..., jax.Array], conv: Convolution, *arrays: jax.Array) -> jax.Array:
    single, parts = dataclasses.replace(conv, groups=1), (jnp.split(array, conv.groups, -1) for array in arrays)
    return jnp.concatenate([function(single, *group) for group in zip(*parts, strict=True)], -1)


def grouped(conv: Convolution, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
    """A grouped or depthwise convolution. XLA's own is many times slower."""
    if _is_split(conv, kernel):
        return _by_groups(functools.partial(Convolution.__call__, **options), conv, x, kernel)
    return _by_taps(conv, x, kernel, **options)


def tangent(
    operation: Operation, x: jax.Array, kernel: jax.Array, dx: jax.Array, dkernel: jax.Array, **options: Any
) -> jax.Array:
    """A convolution's derivative, in layouts that JAX transposes into convolutions with their channels last.

    XLA brings other layouts into that one only outside loops. Inside `scan`, they take about 30 times as long.
    """
    if isinstance(operation, Convolution) and operation.groups > 1:
        if _is_split(operation, kernel):
            return _by_groups(functools.partial(tangent, **options), operation, x, kernel, dx, dkernel)
        by_taps: Operation = functools.partial(_by_taps, operation, **options)
        return by_taps(dx, kernel) + jax.checkpoint(by_taps)(x, dkernel)  # It keeps `x`, not a copy for each tap.
    image, weights, _ = channels_last(x.ndim)
    swapped_image, swapped_weights = ((spec[1], spec[0], *spec[2:]) for spec in (image, weights))
    by_input = lax.ConvDimensionNumbers(image, swapped_weights, image)
    # In the kernel's gradient, the batch is summed over and the input's channels are the batch.
    by_kernel = lax.ConvDimensionNumbers(swapped_image, swapped_image, swapped_weights)
    x = lax.optimization_barrier(x).swapaxes(0, -1)  # A transpose is slow if the sign is fused into it.
    from_kernel = operation(x, jnp.moveaxis(dkernel, -2, 0), by_kernel, **options)
    return operation(dx, kernel.swapaxes(-2, -1), by_input, **options) + jnp.moveaxis(from_kernel, -2, 0)
