"""Packs signs into the bits of 32-bit words, and unpacks them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

WORD = 32


def word_count(length: int) -> int:
    return -(-length // WORD)


def pack_bits(bits: jax.Array) -> jax.Array:
    """Packs bools along the last axis."""
    words = word_count(bits.shape[-1])
    bits = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, words * WORD - bits.shape[-1])])
    bits = bits.reshape(*bits.shape[:-1], words, WORD)
    values = np.expand_dims(1 << np.arange(WORD, dtype=np.uint32), tuple(range(bits.ndim - 1)))
    return jnp.where(bits, values, np.uint32(0)).sum(-1, dtype=jnp.uint32)


def pack(signs: ArrayLike, axis: int = -1) -> jax.Array:
    """Packs ±1 values into `uint32` words along `axis`.

    Element `i` is bit `i % 32` of word `i // 32`, counted from the least significant bit. A set bit
    means +1, and spare bits are 0. Other values are refused; under `jit` their sign is packed.

    Examples:
        >>> print(pack(jnp.array([1, -1, 1])))
        [5]
    """
    signs = jnp.asarray(signs)
    if not isinstance(signs, jax.core.Tracer) and (signs.dtype == bool or np.any(np.abs(signs) != 1)):
        raise ValueError("`pack` takes only -1 and +1. Apply `ste_sign` first, and check for NaN.")
    return jnp.moveaxis(pack_bits(jnp.moveaxis(signs >= 0, axis, -1)), -1, axis)


def unpack(words: ArrayLike, length: int, axis: int = -1, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The inverse of `pack`: `length` values of ±1 along `axis`.

    Examples:
        >>> print(unpack(jnp.array([5], jnp.uint32), 3))
        [ 1. -1.  1.]
    """
    words = jnp.asarray(words)
    if words.dtype != jnp.uint32:
        raise TypeError(f"`unpack` takes the uint32 words that `pack` returns, not {words.dtype}.")
    if length < 0 or words.shape[axis] != word_count(length):
        raise ValueError(f"{words.shape[axis]} words cannot hold {length} signs. Pass the length and axis of `pack`.")
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.signedinteger)):
        raise TypeError(f"{jnp.dtype(dtype)} cannot hold -1. Choose a float or a signed integer `dtype`.")
    axis %= words.ndim
    shape = [WORD if index == axis + 1 else 1 for index in range(words.ndim + 1)]
    bits = (jnp.expand_dims(words, axis + 1) >> np.arange(WORD, dtype=np.uint32).reshape(shape)) & np.uint32(1)
    bits = bits.reshape(*words.shape[:axis], words.shape[axis] * WORD, *words.shape[axis + 1 :])
    return 2 * jax.lax.slice_in_dim(bits, 0, length, axis=axis).astype(dtype) - 1
