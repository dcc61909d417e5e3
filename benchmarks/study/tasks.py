"""The study's tasks and their data."""

import collections
import functools
import re
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx

from bamsprod_optax.training._data.examples import hold_out
from bamsprod_optax.training._data.load import load_data
from benchmarks.study import models

Examples = tuple[np.ndarray, np.ndarray]


@functools.cache
def fashion() -> tuple[Examples, Examples, Examples]:
    data = load_data("fashion-mnist")
    train, validation = hold_out(data.train, 10_000)
    return tuple((np.float32(split.inputs / 127.5 - 1), split.labels) for split in (train, validation, data.test))


@functools.cache
def pictures_alone() -> tuple[Examples, Examples, Examples]:
    """Fashion-MNIST with each picture as its own target."""
    return tuple((pictures, pictures) for pictures, _ in fashion())


def _verses() -> list[list[bytes]]:
    """The reference and the text of each verse of the King James Bible, from Debian's `bible-kjv`."""
    lines = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout.splitlines()
    return [line.split(b" ", 1) for line in lines]


@functools.cache
def books() -> tuple[Examples, Examples, Examples]:
    """The first words of each verse, labelled by its book. Word 1 stands for any that the vocabulary lacks."""
    verses = _verses()
    verses = [verses[index] for index in np.random.RandomState(0).permutation(len(verses))]
    words = [re.findall(rb"[a-z]+", text.lower())[: models.CONTEXT] for _, text in verses]
    common = collections.Counter(word for verse in words[8000:] for word in verse).most_common(models.WORDS - 2)
    ids = {word: index for index, (word, _) in enumerate(common, 2)}
    inputs = np.int32([[ids.get(word, 1) for word in verse] + [0] * (models.CONTEXT - len(verse)) for verse in words])
    labels = np.unique([re.match(rb"\d?\D+", reference)[0] for reference, _ in verses], return_inverse=True)[1]
    return tuple((inputs[part], np.int32(labels[part])) for part in (slice(8000, None), slice(4000), slice(4000, 8000)))


@functools.cache
def bible() -> tuple[Examples, Examples, Examples]:
    """The King James text, cut into windows that do not overlap."""
    text = np.frombuffer(b" ".join(text for _, text in _verses()), np.uint8).astype(np.int32) - 32
    windows = text[: len(text) // (models.CONTEXT + 1) * (models.CONTEXT + 1)].reshape(-1, models.CONTEXT + 1)
    windows = windows[np.random.RandomState(0).permutation(len(windows))]
    return tuple((part[:, :-1], part[:, 1:]) for part in (windows[3000:], windows[:1000], windows[1000:3000]))


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The squared error of each picture, summed over its pixels."""
    return optax.squared_error(outputs, targets).sum((1, 2, 3))


class Task(NamedTuple):
    model: Callable[[nnx.Rngs], nnx.Module]
    data: Callable[[], tuple[Examples, Examples, Examples]]  # training, validation and test
    batch: int
    score: str  # "accuracy" or "loss"
    sample: int = 1  # training examples on which batch statistics are taken
    held_out: bool = False  # Named before any tuning, and kept out of every decision on defaults.
    budgets: tuple[int, ...] = (1000, 4000)  # in steps
    stacked: dict[str, int] | None = None
    loss: Callable[[jax.Array, jax.Array], jax.Array] = optax.softmax_cross_entropy_with_integer_labels
    pretraining: int = 0  # steps that the model first takes with float weights
    soft_start: bool = False  # whether it is also run with `SoftStart`
    ablations: bool = False  # whether it is also run with variants of our rule

    @property
    def sign(self) -> int:
        """Times the score, it is higher for the better run."""
        return -1 if self.score == "loss" else 1


_TERNARY_LM = functools.partial(models.Transformer, models.TernaryBlock)
_held_out = functools.partial(Task, held_out=True, budgets=(1000,))
TASKS = {
    "MLP": Task(models.MLP, fashion, 100, "accuracy", 5000, soft_start=True, ablations=True),
    "conv": Task(models.ConvNet, fashion, 32, "accuracy", 2000, soft_start=True),
    "1-bit LM": Task(
        functools.partial(models.Transformer, models.SignBlock), bible, 8, "loss", soft_start=True, ablations=True
    ),
    "ternary LM": Task(_TERNARY_LM, bible, 8, "loss", soft_start=True),
    "mixer": Task(models.Mixer, fashion, 32, "accuracy", stacked={"stack": 1}),
    "GRU": Task(models.GRU, bible, 16, "loss", soft_start=True, ablations=True),
    "text classifier": Task(models.BagOfWords, books, 64, "accuracy", budgets=(1000,)),
    "fine-tuning": Task(_TERNARY_LM, bible, 8, "loss", budgets=(1000,), pretraining=6000, soft_start=True),
    "autoencoder": _held_out(models.Autoencoder, pictures_alone, 64, "loss", loss=squared_error),
    "TCN": _held_out(models.TemporalConvNet, bible, 8, "loss"),
    "ViT": _held_out(models.VisionTransformer, fashion, 32, "accuracy"),
}
