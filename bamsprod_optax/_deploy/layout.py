"""The arrays that a frozen model stores. This is the file format: see docs/deployment.md."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from bamsprod_optax._quant import bits, groups
from bamsprod_optax._quant.packed import PackedArray, layout_of, vmap_axes


@jax.jit
def to_stored(packed: PackedArray) -> tuple[jax.Array, jax.Array | None]:
    """Returns `ceil(size / 32)` words for each plane, whatever the kernel's shape, and each distinct scale once."""
    layout = layout_of(packed)
    full, rest = divmod(layout.inputs, bits.WORD)

    def plane(words: jax.Array) -> jax.Array:
        matrix = layout.as_matrix(words)
        tail = bits.unpack(matrix[full:], rest, axis=0) > 0
        return jnp.concatenate([matrix[:full].ravel(), bits.pack_bits(tail.ravel())])

    def one(words: tuple[jax.Array, ...], scale: jax.Array | None) -> tuple[jax.Array, jax.Array | None]:
        if scale is not None:
            scale = scale.max().ravel() if packed.encoding.scale == "tensor" else layout.as_matrix(scale).ravel()
        return jnp.stack(list(map(plane, words))), scale

    stack = layout.stack_axes(packed.ndim)
    return vmap_axes(one, stack, tuple(range(len(stack))))(packed.words, packed.scale)


def from_stored(like: PackedArray, planes: jax.Array, scale: jax.Array | None) -> PackedArray:
    """The inverse of `to_stored`. For a whole number of words of inputs, it only reshapes."""
    layout = layout_of(like)
    (full, rest), outputs = divmod(layout.inputs, bits.WORD), math.prod(layout.outputs)

    def plane(words: jax.Array) -> jax.Array:
        matrix = words[: full * outputs].reshape(full, outputs)
        if rest:
            tail = words[full * outputs :]
            if outputs % bits.WORD:
                rows = list(bits.unpack(tail, rest * outputs).reshape(rest, outputs))
            else:  # One at a time, XLA unpacks them where they are used.
                rows = [bits.unpack(row, outputs) for row in tail.reshape(rest, -1)]
            # Written out, because XLA's CPU reductions are slow.
            last = functools.reduce(jnp.bitwise_or, (jnp.uint32(row > 0) << bit for bit, row in enumerate(rows)))
            matrix = jnp.concatenate([matrix, last[None]])
        return layout.from_matrix(matrix, layout.word_shape)

    def one(planes: jax.Array, scale: jax.Array | None) -> tuple[tuple[jax.Array, ...], jax.Array | None]:
        if scale is not None and (size := like.encoding.group_size):
            scale = layout.from_matrix(scale, groups.coarse_shape(layout.shape, layout.contracted, size))
        elif scale is not None:
            scale = jnp.expand_dims(jnp.broadcast_to(scale, outputs).reshape(layout.outputs), layout.contracted)
        return tuple(map(plane, planes)), scale

    stack = layout.stack_axes(like.ndim)
    words, scale = vmap_axes(one, tuple(range(len(stack))), stack)(planes, scale)
    return dataclasses.replace(like, words=words, scale=scale)
