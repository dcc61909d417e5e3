"""CPU products that read a packed kernel without unpacking it.

`planes` are the kernel's matrices of words, of shape (inputs / 32, outputs). Signs have one, and ternary levels are the
mean of two.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._kernels.operations import Convolution
from bamsprod_optax._quant.bits import WORD, pack_bits

_Term = Callable[[jax.Array, jax.Array], jax.Array]

# XLA's CPU reductions are slow, so sums over words are written out, this many at a time.
_UNROLL = 64
# Up to this many rows, reading the kernel is the cost. Beyond it, unpacking pays for itself.
_FEW_ROWS = 4


def has_few_rows(rows: object) -> bool:
    return isinstance(rows, int) and rows <= _FEW_ROWS  # A symbolic batch size is not an int.


def _sum_over_words(term: _Term, x: jax.Array, words: jax.Array, unroll: int) -> jax.Array:
    """The sum over `i` of `term(x[:, i], words[i])`, of shape (rows, outputs)."""

    def add(total: jax.Array, x: jax.Array, words: jax.Array) -> jax.Array:
        return sum((term(x[:, i], words[i]) for i in range(len(words))), total)

    def add_chunk(index: jax.Array, total: jax.Array) -> jax.Array:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=index * unroll, slice_size=unroll)
        return add(total, cut(x, axis=1), cut(words, axis=0))

    total, looped = jnp.zeros_like(term(x[:, 0], words[0])), 0  # Under `shard_map`, it must vary as the terms do.
    if len(words) >= 2 * unroll:
        total, looped = lax.fori_loop(0, len(words) // unroll, add_chunk, total), len(words) // unroll * unroll
    return add(total, x[:, looped:], words[looped:])


def _pack_signs(x: jax.Array) -> jax.Array:
    """Packs the last axis. XLA's CPU code is several times faster with one word to a row."""
    if x.shape[-1] > WORD and x.shape[-1] % WORD:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % WORD)], constant_values=-1)
    # Each reshape only merges or only splits axes, as explicit sharding demands.
    width = min(x.shape[-1], WORD)
    words = pack_bits((x >= 0).ravel().reshape(x.size // width, width)).ravel()
    return words.reshape(*x.shape[:-1], x.shape[-1] // width)


def pack_rows(bits: jax.Array) -> jax.Array:
    """Packs a matrix of bools along its first axis. Transposing it for `pack_bits` would take ten times as long."""
    bits = jnp.pad(bits, ((0, -len(bits) % WORD), (0, 0))).reshape(-1, WORD, bits.shape[1])
    return (bits.astype(jnp.uint32) << np.arange(WORD, dtype=np.uint32)[None, :, None]).sum(1, dtype=jnp.uint32)


def _xor_dot(bits: jax.Array, words: jax.Array) -> jax.Array:
    """The product of packed signs, (rows, words) by (words, outputs): equal bits minus differing bits."""

    def differing(a: jax.Array, b: jax.Array) -> jax.Array:
        return lax.population_count(a[:, None] ^ b[None, :])

    outputs = words.shape[1]
    if outputs % 256 == 0 and not has_few_rows(bits.shape[0]):
        # Rows a multiple of 1 KiB apart compete for the same few cache sets. One more cache line spreads them.
        words = jnp.pad(words, ((0, 0), (0, 16)))
    counts = _sum_over_words(differing, bits, words, _UNROLL)
    return len(words) * WORD - 2 * counts[:, :outputs].astype(jnp.int32)


def _signed_dot(x: jax.Array, words: jax.Array) -> jax.Array:
    """The product of real inputs and packed signs: each input is added or subtracted."""

    def signed(values: jax.Array, word: jax.Array) -> jax.Array:
        terms = [
            jnp.where(word[None, :] & np.uint32(1 << bit), values[:, bit, None], -values[:, bit, None])
            for bit in range(WORD)
        ]
        return sum(terms[1:], terms[0])

    return _sum_over_words(signed, x.reshape(x.shape[0], len(words), WORD), words, 1)


def pad_to_words(x: jax.Array, value: int) -> jax.Array:
    spare = -x.shape[1] % WORD
    return jnp.pad(x, ((0, 0), (0, spare)), constant_values=value) if spare else x


def sign_dot(x: jax.Array, planes: Sequence[jax.Array]) -> jax.Array:
    """The product for inputs of ±1, by XOR and popcount."""
    bits = _pack_signs(pad_to_words(x, -1))  # Spare bits are 0 on both sides, so each adds one agreement.
    sums = jnp.asarray(sum(_xor_dot(bits, words) for words in planes), x.dtype) / len(planes) - (-x.shape[1] % WORD)
    return sums + 0 * x.sum(1, keepdims=True)  # Restores any NaN, which packing lost.


def real_dot(x: jax.Array, planes: Sequence[jax.Array]) -> jax.Array:
    """The product for real inputs."""
    return jnp.asarray(sum(_signed_dot(pad_to_words(x, 0), words) for words in planes)) / len(planes)


def sign_conv(
    x: jax.Array,
    planes: Sequence[jax.Array],
    conv: Convolution,
    window: Sequence[int],
    shape: Sequence[int],
    keep: Callable[[jax.Array], jax.Array] = lambda sums: sums,
) -> jax.Array:
    """The convolution for images of ±1. Each tap of the kernel begins a word. `shape` is the result's.

    The sums pass through `keep`, which may stop XLA from computing them again for each use.
    """

    def patches(image: jax.Array) -> jax.Array:
        """Pads with 0, then lays each window's taps side by side on the last axis."""
        return jnp.concatenate(dataclasses.replace(conv, pad_value=0.0).taps(image, window), -1)

    bits, spare = patches(_pack_signs(x)), math.prod(window) * (-x.shape[-1] % WORD)
    border = 1 - patches(jnp.ones((1, *x.shape[1:-1], 1), x.dtype))

    def convolve(words: jax.Array) -> jax.Array:
        sums = _xor_dot(bits.reshape(math.prod(bits.shape[:-1]), len(words)), words)
        # Spare bits are 0 on both sides, so each adds one agreement.
        sums = keep((sums - spare).astype(x.dtype)).reshape(shape)
        if conv.pad_value == -1 or not np.any(conv.padding):
            return sums
        # The border's bits read as -1. Add what `pad_value` would have given instead.
        ones = lax.population_count(words).reshape(math.prod(window), -1, shape[-1]).sum(1).astype(x.dtype)
        return sums + (conv.pad_value + 1) * jnp.dot(border, 2 * ones - x.shape[-1], precision="highest")

    nan = 0 * x.sum(range(1, x.ndim), keepdims=True)  # Restores any NaN, which packing lost.
    return sum(map(convolve, planes)) / len(planes) + nan
