"""BERT-Tiny (Turc et al., arXiv:1908.08962) with its published weights, quantized, on verses."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

from bamsprod_optax import nnx as bnn
from bamsprod_optax import scaled_sign, ternary
from benchmarks.study import data
from benchmarks.study.models import BOOKS, CONTEXT

NAME, WIDTH, HEADS, DEPTH = "google/bert_uncased_L-2_H-128_A-2", 128, 2, 2
MASK = 103  # the id of `[MASK]`


def _encode(texts: list[bytes], length: int = CONTEXT) -> np.ndarray:
    tokenizer = BertWordPieceTokenizer(hf_hub_download(NAME, "vocab.txt"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length)
    return np.int32([tokenizer.encode(text.decode()).ids for text in texts])


@functools.cache
def _tokens() -> tuple[data.Splits, np.ndarray]:
    """The verses, and the word pieces that occur in them. Dropping the other embeddings only saves time."""
    splits = data.verses_by_book(_encode)
    used = np.unique(np.concatenate([tokens for tokens, _ in splits]))  # The padding, 0, keeps its number.
    return tuple((np.int32(np.searchsorted(used, tokens)), labels) for tokens, labels in splits), used


def books() -> data.Splits:
    return _tokens()[0]


@functools.cache
def masked_words() -> data.Splits:
    """Each verse with one word piece hidden, and that piece. The hidden one gets the id after the last in use."""

    def masked(tokens: np.ndarray) -> data.Examples:
        places = np.arange(len(tokens)), np.random.RandomState(0).randint(1, (tokens > 0).sum(1) - 1)
        (inputs := tokens.copy())[places] = len(_tokens()[1])
        return inputs, tokens[places]

    return tuple(masked(tokens) for tokens, _ in books())


@functools.cache
def _pairs() -> tuple[data.Splits, np.ndarray]:
    """The starts of two verses, labelled 0 if the second follows the first, and the word pieces that occur in them."""
    starts, random = _encode([text for _, text in data.verses()], CONTEXT // 2 + 1), np.random.RandomState(0)
    used, starts = np.unique(starts, return_inverse=True)
    first = random.permutation(len(starts) - 1)
    labels = random.randint(2, size=len(first), dtype=np.int32)
    second = np.where(labels, random.permutation(first), first) + 1
    tokens = np.int32(np.hstack([starts[first, :-1], starts[second, 1:]]))
    return tuple((tokens[part], labels[part]) for part in data.PARTS), used


def verse_pairs() -> data.Splits:
    return _pairs()[0]


@functools.cache
def _weights() -> dict[str, np.ndarray]:
    return {name.removeprefix("bert."): x for name, x in load_file(hf_hub_download(NAME, "model.safetensors")).items()}


def _linear(name: str, quantizer: Callable | None = None) -> nnx.Module:
    kernel = _weights()[f"{name}.weight"].T
    layer = nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0))
    layer.kernel[...], layer.bias[...] = jax.device_put((kernel, _weights()[f"{name}.bias"]))
    return bnn.binarize(layer, kernel_quantizer=quantizer, input_quantizer=None) if quantizer else layer


def _norm(name: str) -> nnx.Module:
    layer = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = jax.device_put([_weights()[f"{name}.{x}"] for x in ("weight", "bias")])
    return layer


class Block(nnx.Module):
    def __init__(self, name: str, quantizer: Callable):
        linear = functools.partial(_linear, quantizer=quantizer)
        self.qkv = nnx.List([linear(f"{name}.attention.self.{part}") for part in ("query", "key", "value")])
        self.out, self.norm1 = linear(f"{name}.attention.output.dense"), _norm(f"{name}.attention.output.LayerNorm")
        self.up, self.down = linear(f"{name}.intermediate.dense"), linear(f"{name}.output.dense")
        self.norm2 = _norm(f"{name}.output.LayerNorm")

    def __call__(self, x: jax.Array, is_word: jax.Array) -> jax.Array:
        qkv = (layer(x).reshape(*x.shape[:2], HEADS, -1) for layer in self.qkv)
        x = self.norm1(x + self.out(jax.nn.dot_product_attention(*qkv, mask=is_word[:, None, None]).reshape(x.shape)))
        return self.norm2(x + self.down(jax.nn.gelu(self.up(x), approximate=False)))


class Encoder(nnx.Module):
    def __init__(self, pieces: np.ndarray, quantizer: Callable, segments: np.ndarray | int = 0):
        words, positions, kinds = (
            _weights()[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self.words = nnx.Dict(embedding=nnx.Param(jax.device_put(words[pieces])))
        self.positions = nnx.Dict(embedding=nnx.Param(jax.device_put(positions[:CONTEXT] + kinds[segments])))
        self.norm = _norm("embeddings.LayerNorm")
        self.blocks = nnx.List([Block(f"encoder.layer.{index}", quantizer) for index in range(DEPTH)])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.norm(self.words.embedding[...][tokens] + self.positions.embedding[...])
        for block in self.blocks:
            x = block(x, tokens > 0)
        return x


class Classifier(nnx.Module):
    """Ternary, with a new head that reads the mean over the words."""

    def __init__(self, rngs: nnx.Rngs):
        self.encoder, self.head = Encoder(_tokens()[1], ternary), nnx.Linear(WIDTH, BOOKS, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(self.encoder(tokens).mean(1, where=tokens[..., None] > 0))


class MaskedWords(nnx.Module):
    """1-bit, with its own pretrained head, which shares the embedding."""

    def __init__(self, rngs: nnx.Rngs):
        self.encoder = Encoder(pieces := np.array([*_tokens()[1], MASK]), scaled_sign)
        self.dense, self.norm = _linear("cls.predictions.transform.dense"), _norm("cls.predictions.transform.LayerNorm")
        self.bias = nnx.Param(jax.device_put(_weights()["cls.predictions.bias"][pieces]))

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = self.encoder.words.embedding[...]
        hidden = self.encoder(tokens).sum(1, where=tokens[..., None] == len(table) - 1)
        return self.norm(jax.nn.gelu(self.dense(hidden), approximate=False)) @ table.T + self.bias[...]


class NextVerse(nnx.Module):
    """Ternary, with its own pretrained pooler and next-sentence head."""

    def __init__(self, rngs: nnx.Rngs):
        self.encoder = Encoder(_pairs()[1], ternary, segments=np.arange(CONTEXT) * 2 // CONTEXT)
        self.pooler, self.head = _linear("pooler.dense"), _linear("cls.seq_relationship")

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.head(jax.nn.tanh(self.pooler(self.encoder(tokens)[:, 0])))
