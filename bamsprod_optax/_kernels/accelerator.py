"""GPU and TPU products that never hold a whole unpacked kernel. `planes` are as in `bitwise`.

`scale`, if there is one, is (groups, outputs): each group of consecutive inputs has a scale for each output.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from bamsprod_optax._kernels.bitwise import pad_to_words
from bamsprod_optax._quant.bits import WORD, pack_bits

_SLICES = 8  # An eighth of the kernel is unpacked at a time.


def sign_dot(x: jax.Array, planes: Sequence[jax.Array]) -> jax.Array:
    """The product for a few rows of ±1, by XOR and popcount."""

    def one_row(row: jax.Array) -> jax.Array:
        bits = pack_bits(row >= 0)[:, None]  # Spare bits are 0 on both sides, so they never differ.
        differing = jnp.asarray(sum(lax.population_count(bits ^ words) for words in planes)).sum(0)
        return len(row) - differing.astype(x.dtype) * (2 // len(planes)) + 0 * row.sum()  # The last term keeps a NaN.

    return lax.map(one_row, x)


def _scales_of(scale: jax.Array, positions: jax.Array | np.ndarray, inputs: int) -> jax.Array:
    """The row of `scale` for the input at each position."""
    return scale.take(positions // (inputs // len(scale)), 0, mode="clip")


def signed_dot(x: jax.Array, planes: Sequence[jax.Array], scale: jax.Array | None = None) -> jax.Array:
    """The product for a few rows of any values: each input is added or subtracted.

    XLA reads the words in place only if the 32 bits are written out as a sum and the rows take turns. Given either as
    an axis, it stores every product before it sums them.
    """
    inputs, starts = x.shape[1], WORD * np.arange(len(planes[0]))
    run = WORD if scale is None else math.gcd(WORD, inputs // len(scale))  # bits that always share a scale

    def one_row(row: jax.Array) -> jax.Array:
        # Otherwise XLA moves the masking of each bit out of the loop, and stores its results.
        row, masks = lax.optimization_barrier((row, 1 << jnp.arange(WORD, dtype=jnp.uint32)))

        def sum_of_run(first: int) -> jax.Array:
            terms = (
                jnp.where(words & masks[bit], row[:, bit, None], -row[:, bit, None])
                for bit in range(first, first + run)
                for words in planes
            )
            total = jnp.asarray(sum(terms)) / len(planes)
            return total if scale is None else total * _scales_of(scale, starts + first, inputs)

        return jnp.asarray(sum(map(sum_of_run, range(0, WORD, run)))).sum(0)

    return lax.map(one_row, pad_to_words(x, 0).reshape(len(x), len(starts), WORD))


def _scaled_into_range(values: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Returns float32 values with their largest along `axis` just under 2**15, which float16 holds, and their unit.

    The unit is a power of two that is built from bits, because an accelerator's `pow` and division are not exact.
    """
    largest = lax.bitcast_convert_type(jnp.abs(values).max(axis, keepdims=True), jnp.int32)
    exponent = jnp.clip((largest >> 23) - 14, 1, 253)  # with float32's bias of 127
    unit, inverse = (lax.bitcast_convert_type(each << 23, jnp.float32) for each in (exponent, 254 - exponent))
    return values * inverse, unit


def _split(values: jax.Array, source: DTypeLike, half: DTypeLike) -> list[jax.Array]:
    """Values of the dtype `source`, as one array of the dtype `half`, or if they need more bits as the sum of two."""
    if jnp.finfo(source).nmant <= (bits := jnp.finfo(half).nmant):
        return [values.astype(half)]
    high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=bits)  # XLA may skip a cast there and back.
    return [high.astype(half), (values - high).astype(half)]


def half_precision_dot(
    x: jax.Array,
    planes: Sequence[jax.Array],
    scale: jax.Array | None = None,
    *,
    half: DTypeLike,
    input_dtype: DTypeLike | None,
    scale_dtype: DTypeLike,
) -> jax.Array:
    """The product for many rows, on the matrix units: operands of the dtype `half`, and float32 sums.

    Each turn of the loop unpacks a few bit positions of every word, so a sharded kernel stays sharded.
    `input_dtype` and `scale_dtype` say how many bits the values have. Inputs that are whole levels have `None`.
    """
    (rows, inputs), (count, outputs) = x.shape, planes[0].shape
    # With this many rows the result is larger than the unpacked kernel, and the loop would save no memory.
    slices = 1 if isinstance(rows, int) and rows >= inputs else _SLICES
    x, row_unit = _scaled_into_range(x, 1) if input_dtype else (x, 1.0)
    scale, column_unit = (None, 1.0) if scale is None else _scaled_into_range(scale, 0)
    parts = _split(pad_to_words(x, 0), input_dtype or half, half)
    parts = [part.reshape(rows, count, slices, WORD // slices) for part in parts]

    def products(index: jax.Array) -> Iterator[jax.Array]:
        shifts = index.astype(jnp.uint32) * (WORD // slices) + jnp.arange(WORD // slices, dtype=jnp.uint32)
        bits = [(words[:, None] >> shifts[None, :, None]) & np.uint32(1) for words in planes]
        kernels = [levels := ((bits[0] + bits[-1]).astype(half) - 1).reshape(-1, outputs)]
        if scale is not None:
            positions = WORD * jnp.arange(count, dtype=jnp.uint32)[:, None] + shifts[None]
            scales = _split(_scales_of(scale, positions.ravel(), inputs), scale_dtype, half)
            kernels = [levels * part for part in scales]
        matrices = [lax.dynamic_index_in_dim(part, index, 2).reshape(rows, len(levels)) for part in parts]
        # The product of the two low parts is below float32's resolution.
        for matrix, kernel in list(itertools.product(matrices, kernels))[:3]:
            yield jnp.dot(matrix, kernel, precision="default", preferred_element_type=x.dtype)

    # Under `shard_map`, the total must vary as the products do. Their values are not computed for this.
    zeros = jnp.zeros_like(next(products(jnp.zeros((), int))))
    return lax.fori_loop(0, slices, lambda index, total: sum(products(index), total), zeros) * row_unit * column_unit
