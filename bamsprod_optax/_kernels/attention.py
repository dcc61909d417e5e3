"""Causal attention whose memory grows with the context, not with its square."""

import jax
import jax.numpy as jnp
from jax import lax

QUERY_BLOCK = 256  # queries whose scores are held at once


def _attend(query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array) -> jax.Array:
    # `jax.nn.dot_product_attention` names a bfloat16 algorithm that GPUs before Ampere refuse.
    grouped = query.reshape(*query.shape[:2], key.shape[2], query.shape[2] // key.shape[2], query.shape[3])
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, key, preferred_element_type=wide) * query.shape[3] ** -0.5
    visible = positions[:, None] >= jnp.arange(key.shape[1])[None]
    weights = jax.nn.softmax(jnp.where(visible[None, None, None], scores, jnp.finfo(wide).min))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(value.dtype), value).reshape(query.shape)


def causal_attention(query: jax.Array, key: jax.Array, value: jax.Array, positions: jax.Array) -> jax.Array:
    """Each query attends to the keys up to its position. The arrays are (batch, tokens, heads, features).

    Consecutive query heads may share a key and value head. Long inputs go through in blocks of queries, whose scores
    the backward pass computes again.
    """
    length = query.shape[1]
    if length <= QUERY_BLOCK:
        return _attend(query, key, value, positions)
    count = -(-length // QUERY_BLOCK)
    spare = -length % count
    blocks = jnp.pad(query, ((0, 0), (0, spare), (0, 0), (0, 0))).reshape(len(query), count, -1, *query.shape[2:])
    attend = jax.checkpoint(lambda block: _attend(block[0], key, value, block[1]), prevent_cse=False)
    results = lax.map(attend, (blocks.swapaxes(0, 1), jnp.pad(positions, (0, spare)).reshape(count, -1)))
    return results.swapaxes(0, 1).reshape(len(query), length + spare, *query.shape[2:])[:, :length]
