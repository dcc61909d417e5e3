"""CPU products of 8-bit inputs, held as floats, with a packed kernel. `planes` are as in `bitwise`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._kernels.bitwise import pad_to_words
from bamsprod_optax._quant.bits import WORD

# Up to this many rows, the words are read in place. Beyond it, unpacking them to bytes pays for itself.
MOST_PAIRED_ROWS = 16
_HALF = WORD // 2


def paired_dot(x: jax.Array, planes: Sequence[jax.Array], scale: jax.Array | None = None) -> jax.Array:
    """Multiplies by two weights in each 32-bit multiplication. `scale` is (groups, outputs), for groups of whole words.

    With `a` and `b` the set bits of weights `i` and `i + 16`, the upper half of
    `(a + (b << 16)) * ((x[i] << 16) + x[i + 16])` is `a * x[i] + b * x[i + 16]`.
    """
    words, outputs = planes[0].shape
    per_group = words if scale is None else words // len(scale)
    span = 2 - per_group % 2  # Words summed in one accumulator. Both of its halves stay within 15 bits.
    x = pad_to_words(x, 0).reshape(len(x), words // span, span, 2, _HALF)
    x = x.swapaxes(0, 1)
    whole = x.astype(jnp.int32)
    pairs = lax.optimization_barrier((whole[..., 0, :] << _HALF) + whole[..., 1, :])
    total = jnp.int32(1 << (_HALF - 1))  # A negative lower half then borrows nothing.
    for word in range(span):
        words_here = [plane.reshape(-1, span, outputs)[:, word] for plane in planes]
        # The planes' sum, in two bits, for the even weights and for the odd ones.
        counts = [jnp.asarray(sum((bits >> odd) & np.uint32(0x55555555) for bits in words_here)) for odd in (0, 1)]
        for bit in range(_HALF):
            both = (counts[bit % 2] >> (bit - bit % 2)) & np.uint32(0x30003)
            total = total + both.astype(jnp.int32)[:, None] * pairs[:, :, word, bit, None]
    # XLA vectorises a loop over spans well, but not a reduction of them, so that sum is written out.
    sums, inputs = lax.optimization_barrier((total >> _HALF, x.sum((2, 3, 4))[..., None]))
    terms = [sums[index].astype(x.dtype) * (2 // len(planes)) - inputs[index] for index in range(len(sums))]
    if scale is not None:
        terms = [term * scale[index * span // per_group, None] for index, term in enumerate(terms)]
    return sum(terms[1:], terms[0])


def int8_dot(x: jax.Array, planes: Sequence[jax.Array]) -> jax.Array:
    """Unpacks the kernel to int8, and calls XLA's integer product."""
    shifts = np.arange(WORD, dtype=np.uint32)[None, :, None]
    bits = [((plane[:, None] >> shifts) & np.uint32(1)).astype(jnp.int8) for plane in planes]
    levels = (bits[0] + bits[-1] - 1).reshape(-1, planes[0].shape[1])[: x.shape[1]]
    sums = lax.dot(x.astype(jnp.int8), levels, precision="default", preferred_element_type=jnp.int32)
    return sums.astype(x.dtype) + 0 * x.sum(1, keepdims=True)  # Restores any NaN, which int8 lost.
