"""BERT-Tiny (Turc et al., arXiv:1908.08962) with its published weights, made ternary, to classify verses."""

import functools

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

from bamsprod_optax import nnx as bnn
from bamsprod_optax import ternary
from benchmarks.study import data
from benchmarks.study.models import BOOKS, CONTEXT

NAME, WIDTH, HEADS, DEPTH = "google/bert_uncased_L-2_H-128_A-2", 128, 2, 2


@functools.cache
def _tokens() -> tuple[data.Splits, np.ndarray]:
    """The verses, and the word pieces that occur in them. Dropping the other embeddings only saves time."""
    tokenizer = BertWordPieceTokenizer(hf_hub_download(NAME, "vocab.txt"))
    tokenizer.enable_truncation(CONTEXT)
    tokenizer.enable_padding(length=CONTEXT)
    splits = data.verses_by_book(lambda texts: np.int32([tokenizer.encode(text.decode()).ids for text in texts]))
    used = np.unique(np.concatenate([tokens for tokens, _ in splits]))  # The padding, 0, keeps its number.
    return tuple((np.int32(np.searchsorted(used, tokens)), labels) for tokens, labels in splits), used


def books() -> data.Splits:
    return _tokens()[0]


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    return load_file(hf_hub_download(NAME, "model.safetensors"))


def _linear(name: str) -> nnx.Module:
    kernel = _weights()[f"bert.{name}.weight"].T
    layer = nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = jax.device_put((kernel, _weights()[f"bert.{name}.bias"]))
    return bnn.binarize(layer, kernel_quantizer=ternary, input_quantizer=None)


def _norm(name: str) -> nnx.Module:
    layer = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = jax.device_put([_weights()[f"bert.{name}.{x}"] for x in ("weight", "bias")])
    return layer


class Block(nnx.Module):
    def __init__(self, name: str):
        self.qkv = nnx.List([_linear(f"{name}.attention.self.{part}") for part in ("query", "key", "value")])
        self.out, self.norm1 = _linear(f"{name}.attention.output.dense"), _norm(f"{name}.attention.output.LayerNorm")
        self.up, self.down = _linear(f"{name}.intermediate.dense"), _linear(f"{name}.output.dense")
        self.norm2 = _norm(f"{name}.output.LayerNorm")

    def __call__(self, x: jax.Array, is_word: jax.Array) -> jax.Array:
        qkv = (layer(x).reshape(*x.shape[:2], HEADS, -1) for layer in self.qkv)
        x = self.norm1(x + self.out(jax.nn.dot_product_attention(*qkv, mask=is_word[:, None, None]).reshape(x.shape)))
        return self.norm2(x + self.down(jax.nn.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    """Only the head is new. It reads the mean over the words."""

    def __init__(self, rngs: nnx.Rngs):
        words, positions, kinds = (
            _weights()[f"bert.embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self.words = nnx.Dict(embedding=nnx.Param(jax.device_put(words[_tokens()[1]])))
        self.positions = nnx.Dict(embedding=nnx.Param(jax.device_put(positions[:CONTEXT] + kinds[0])))
        self.norm, self.head = _norm("embeddings.LayerNorm"), nnx.Linear(WIDTH, BOOKS, rngs=rngs)
        self.blocks = nnx.List([Block(f"encoder.layer.{index}") for index in range(DEPTH)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.norm(self.words.embedding[...][tokens] + self.positions.embedding[...])
        for block in self.blocks:
            x = block(x, tokens > 0)
        return self.head(x.mean(1, where=tokens[..., None] > 0))
