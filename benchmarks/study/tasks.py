"""The study's tasks."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import optax
from flax import nnx

from benchmarks.study import bert, models
from benchmarks.study.data import Splits, bible, books, fashion, noisy, pictures_alone, shifted


def squared_error(outputs: jax.Array, targets: jax.Array) -> jax.Array:
    """The squared error of each picture, summed over its pixels."""
    return optax.squared_error(outputs, targets).sum((1, 2, 3))


class Pretraining(NamedTuple):
    data: Callable[[], Splits]
    kernels: str  # "float" or "quantized"
    steps: int = 6000


class Task(NamedTuple):
    model: Callable[[nnx.Rngs], nnx.Module]
    data: Callable[[], Splits]
    batch: int
    score: str  # "accuracy" or "loss"
    sample: int = 1  # training examples on which batch statistics are taken
    held_out: bool = False  # Named before any tuning, and kept out of every decision on defaults.
    budgets: tuple[int, ...] = (1000,)  # in steps
    stack: str | None = None  # the scanned part of which the optimizers are told
    loss: Callable[[jax.Array, jax.Array], jax.Array] = optax.softmax_cross_entropy_with_integer_labels
    pretraining: Pretraining | None = None
    soft_start: bool = False  # whether it is also run with `SoftStart`

    @property
    def sign(self) -> int:
        """Times the score, it is higher for the better run."""
        return -1 if self.score == "loss" else 1

    @property
    def stacked(self) -> dict[str, int] | None:
        return self.stack and {self.stack: 1}


_SIGN_LM, _TERNARY_LM = (functools.partial(models.Transformer, x) for x in (models.SignBlock, models.TernaryBlock))
_also_long = functools.partial(Task, budgets=(1000, 4000))
TASKS = {
    "MLP": _also_long(models.MLP, fashion, 100, "accuracy", 5000, soft_start=True),
    "conv": _also_long(models.ConvNet, fashion, 32, "accuracy", 2000),
    "1-bit LM": _also_long(_SIGN_LM, bible, 8, "loss", soft_start=True),
    "ternary LM": _also_long(_TERNARY_LM, bible, 8, "loss", soft_start=True),
    "mixer": _also_long(models.Mixer, fashion, 32, "accuracy", stack="stack"),
    "GRU": _also_long(models.GRU, bible, 16, "loss", soft_start=True),
    "text classifier": Task(models.BagOfWords, books, 64, "accuracy"),
    "autoencoder": Task(models.Autoencoder, pictures_alone, 64, "loss", loss=squared_error),
    "TCN": Task(models.TemporalConvNet, bible, 8, "loss"),
    "ViT": Task(models.VisionTransformer, fashion, 32, "accuracy"),
    "fine-tuning": Task(_TERNARY_LM, bible, 8, "loss", pretraining=Pretraining(bible, "float"), soft_start=True),
    "adaptation": Task(models.Mixer, shifted, 32, "accuracy", pretraining=Pretraining(fashion, "quantized")),
    "BERT": Task(bert.Classifier, bert.books, 16, "accuracy"),
    "masked words": Task(bert.MaskedWords, bert.masked_words, 32, "loss"),
    "large batch": Task(models.GatedMLP, bible, 64, "loss"),
    "LSTM": Task(models.LSTM, fashion, 32, "accuracy"),
    "next verse": Task(bert.NextVerse, bert.verse_pairs, 16, "accuracy", held_out=True),
    "denoiser": Task(models.Denoiser, noisy, 256, "loss", 2000, loss=squared_error, held_out=True),
    "experts": Task(models.MixtureOfExperts, bible, 8, "loss", held_out=True),
}
