"""The study's tasks and their data."""

import functools
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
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
def bible() -> tuple[Examples, Examples, Examples]:
    """The King James text of Debian's `bible-kjv`, cut into windows that do not overlap."""
    verses = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout.splitlines()
    text = np.frombuffer(b" ".join(verse.split(b" ", 1)[1] for verse in verses), np.uint8).astype(np.int32) - 32
    windows = text[: len(text) // (models.CONTEXT + 1) * (models.CONTEXT + 1)].reshape(-1, models.CONTEXT + 1)
    windows = windows[np.random.RandomState(0).permutation(len(windows))]
    return tuple((part[:, :-1], part[:, 1:]) for part in (windows[3000:], windows[:1000], windows[1000:3000]))


class Task(NamedTuple):
    model: Callable[[nnx.Rngs], nnx.Module]
    data: Callable[[], tuple[Examples, Examples, Examples]]  # training, validation and test
    batch: int
    score: str  # "accuracy" or "loss"
    sample: int = 1  # training examples on which batch statistics are taken
    held_out: bool = False  # Named before any tuning, and kept out of every decision on defaults.
    budgets: tuple[int, ...] = (1000, 4000)  # in steps
    stacked: dict[str, int] | None = None

    @property
    def sign(self) -> int:
        """Times the score, it is higher for the better run."""
        return -1 if self.score == "loss" else 1


TASKS = {
    "MLP": Task(models.MLP, fashion, 100, "accuracy", 5000),
    "conv": Task(models.ConvNet, fashion, 32, "accuracy", 2000),
    "1-bit LM": Task(functools.partial(models.Transformer, models.SignBlock), bible, 8, "loss"),
    "ternary LM": Task(functools.partial(models.Transformer, models.TernaryBlock), bible, 8, "loss"),
    "mixer": Task(models.Mixer, fashion, 32, "accuracy", held_out=True, stacked={"stack": 1}),
    "GRU": Task(models.GRU, bible, 16, "loss", held_out=True),
}
