"""The decoder. It is Llama's, with nothing added, so that other programs can run it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax import int8_per_token, scaled_sign, ternary
from bamsprod_optax._kernels.attention import causal_attention
from bamsprod_optax.lm._config import Config
from bamsprod_optax.nnx import BinaryLinear

Past = tuple[jax.Array, jax.Array]  # keys and values, (batch, positions, heads, head_dim)


class Cache(NamedTuple):
    past: Past  # stacked by layer
    length: jax.Array  # the positions that are filled


def _dtype(config: Config) -> DTypeLike:
    return jnp.bfloat16 if config.bfloat16 else jnp.float32


def _frequencies(config: Config) -> np.ndarray:
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    if not config.rope_scaling:
        return frequencies
    factor, low, high, context = config.rope_scaling
    kept = np.clip((context * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / factor)


def _rotate(x: jax.Array, positions: jax.Array, config: Config) -> jax.Array:
    """RoPE. As in `transformers`, dimension `i` pairs with `i + head_dim / 2`."""
    angles = jnp.outer(positions.astype(jnp.float32), jnp.asarray(_frequencies(config), jnp.float32))[None, :, None]
    (first, second), cos, sin = jnp.split(x.astype(jnp.float32), 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs):
        quantizer = {"ternary": ternary, "binary": scaled_sign}.get(config.weights)
        linear = functools.partial(
            BinaryLinear,
            kernel_quantizer=quantizer and functools.partial(quantizer, group_size=config.group_size),
            input_quantizer=quantizer and int8_per_token,
            use_bias=False,
            dtype=_dtype(config),
            keep_dtype=True,
            rngs=rngs,
        )
        width, queries, keys = config.width, config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.config = config
        self.attention_norm = nnx.RMSNorm(width, epsilon=config.norm_eps, rngs=rngs)
        self.query, self.key, self.value = linear(width, queries), linear(width, keys), linear(width, keys)
        self.out = linear(queries, width)
        self.mlp_norm = nnx.RMSNorm(width, epsilon=config.norm_eps, rngs=rngs)
        self.gate, self.up = linear(width, config.mlp_width), linear(width, config.mlp_width)
        self.down = linear(config.mlp_width, width)

    def __call__(self, x: jax.Array, positions: jax.Array, past: Past | None) -> tuple[jax.Array, Past | None]:
        normed, heads = self.attention_norm(x), (*x.shape[:2], -1, self.config.head_dim)
        query, key, value = (layer(normed).reshape(heads) for layer in (self.query, self.key, self.value))
        query, key = _rotate(query, positions, self.config), _rotate(key, positions, self.config)
        if past is not None:
            key = lax.dynamic_update_slice_in_dim(past[0], key, positions[0], 1)
            value = lax.dynamic_update_slice_in_dim(past[1], value, positions[0], 1)
            past = key, value
        attended = causal_attention(query, key, value, positions)
        x = x + self.out(attended.reshape(*x.shape[:2], -1))
        normed = self.mlp_norm(x)
        return x + self.down(jax.nn.silu(self.gate(normed)) * self.up(normed)), past


class Llama(nnx.Module):
    """A decoder whose blocks run under `scan`, so give an optimizer `stacked={"blocks": 1}`.

    The embeddings, the norms and the head are real. `pack_weights` packs the rest.

    Examples:
        >>> from bamsprod_optax import lm
        >>> model = lm.Llama(lm.Config(vocab_size=10, width=32, num_layers=2), rngs=nnx.Rngs(0))
        >>> jax.eval_shape(model, jnp.array([[1, 2, 3]])).shape
        (1, 3, 10)
    """

    def __init__(self, config: Config, *, rngs: nnx.Rngs):
        self.config = config
        self.embed = nnx.Embed(config.vocab_size, config.width, rngs=rngs)
        keys = jax.random.split(rngs.params(), config.num_layers)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.norm = nnx.RMSNorm(config.width, epsilon=config.norm_eps, rngs=rngs)
        if not config.tied:
            self.head = nnx.Linear(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    def _run(
        self, tokens: jax.Array, start: int | jax.Array, past: Past | None, sharding: Any
    ) -> tuple[jax.Array, Any]:
        if tokens.ndim != 2 or not 0 < tokens.shape[1] <= self.config.context:
            raise ValueError(f"The tokens are {tokens.shape}. Pass (batch, 1 to {self.config.context} positions).")
        (graph, blocks), positions = nnx.split(self.blocks), start + jnp.arange(tokens.shape[1])

        def placed(x: jax.Array) -> jax.Array:
            return x if sharding is None else lax.with_sharding_constraint(x, sharding)

        def layer(x: jax.Array, own: tuple[Any, Past | None]) -> tuple[jax.Array, Past | None]:
            x, past = nnx.merge(graph, own[0])(placed(x), positions, own[1])
            return placed(x), past

        body = jax.checkpoint(layer, prevent_cse=False) if self.config.remat else layer
        x, past = lax.scan(body, placed(self.embed(tokens)), (blocks, past))
        head, dtype = self.embed.embedding[...].T if self.config.tied else self.head.kernel[...], _dtype(self.config)
        return placed(jnp.dot(self.norm(x).astype(dtype), head.astype(dtype), preferred_element_type=x.dtype)), past

    def __call__(self, tokens: ArrayLike, sharding: jax.sharding.Sharding | None = None) -> jax.Array:
        """The next token's logits at each position. Activations are kept in `sharding`, if there is one."""
        return self._run(jnp.asarray(tokens), 0, None, sharding)[0]

    def init_cache(self, batch_size: int = 1, length: int | None = None) -> Cache:
        """An empty KV cache for `decode`, with room for `length` tokens, by default the context."""
        config = self.config
        shape = config.num_layers, batch_size, length or config.context, config.num_kv_heads, config.head_dim
        return Cache((jnp.zeros(shape, _dtype(config)), jnp.zeros(shape, _dtype(config))), jnp.zeros((), jnp.int32))

    def decode(self, tokens: ArrayLike, cache: Cache) -> tuple[jax.Array, Cache]:
        """The logits of `tokens`, which follow those in `cache`, and the new cache.

        If they do not fit, it raises an error. Under `jit` the logits are NaN instead.
        """
        tokens, room = jnp.asarray(tokens), cache.past[0].shape[2]
        length = cache.length + tokens.shape[-1]
        if tokens.shape[-1] > room or (not isinstance(length, jax.core.Tracer) and length > room):
            raise ValueError(f"The cache holds only {room} tokens. Start a new one from the last of them.")
        logits, past = self._run(tokens, cache.length, cache.past, None)
        return jnp.where(length <= room, logits, np.nan), Cache(past, length)


def outline(config: Config) -> tuple[Any, Any]:
    """A model's graph, and its parameters' shapes."""
    return nnx.split(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
