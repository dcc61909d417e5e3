"""The study's data. Each function returns the training, validation and test examples."""

import collections
import functools
import re
import subprocess
from collections.abc import Callable

import numpy as np

from bamsprod_optax.training._data.examples import hold_out
from bamsprod_optax.training._data.load import load_data
from benchmarks.study import models

Examples = tuple[np.ndarray, np.ndarray]
Splits = tuple[Examples, Examples, Examples]
PARTS = slice(8000, None), slice(4000), slice(4000, 8000)  # of the shuffled verses


@functools.cache
def fashion() -> Splits:
    data = load_data("fashion-mnist")
    train, validation = hold_out(data.train, 10_000)
    return tuple((np.float32(split.inputs / 127.5 - 1), split.labels) for split in (train, validation, data.test))


@functools.cache
def pictures_alone() -> Splits:
    """Fashion-MNIST with each picture as its own target."""
    return tuple((pictures, pictures) for pictures, _ in fashion())


@functools.cache
def shifted() -> Splits:
    """Fashion-MNIST moved one pixel down and to the right, with only 4,000 training pictures."""
    (pictures, labels), *others = ((np.roll(x, (1, 1), (1, 2)), y) for x, y in fashion())
    return (pictures[:4000], labels[:4000]), *others


@functools.cache
def noisy() -> Splits:
    """Fashion-MNIST at half its size, with Gaussian noise on the inputs and none on the targets."""
    random, small = np.random.RandomState(0), (x.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4)) for x, _ in fashion())
    return tuple((np.float32(x + 0.5 * random.normal(size=x.shape)), x) for x in small)


def verses() -> list[list[bytes]]:
    """The reference and the text of each verse of the King James Bible, from Debian's `bible-kjv`."""
    lines = subprocess.run(["bible", "-f", "gen1:1-rev22:21"], capture_output=True, check=True).stdout.splitlines()
    return [line.split(b" ", 1) for line in lines]


def verses_by_book(encode: Callable[[list[bytes]], np.ndarray]) -> Splits:
    """Each verse, labelled by its book. `encode` gets the shuffled texts, and the first 8,000 are not trained on."""
    order = np.random.RandomState(0).permutation(len(all_verses := verses()))
    references, texts = zip(*(all_verses[i] for i in order), strict=True)
    inputs, labels = encode(texts), np.unique([re.match(rb"\d?\D+", x)[0] for x in references], return_inverse=True)[1]
    return tuple((inputs[part], np.int32(labels[part])) for part in PARTS)


@functools.cache
def books() -> Splits:
    """The first words of each verse, labelled by its book. Word 1 stands for any that the vocabulary lacks."""

    def encode(texts: list[bytes]) -> np.ndarray:
        words = [re.findall(rb"[a-z]+", text.lower())[: models.CONTEXT] for text in texts]
        common = collections.Counter(word for verse in words[8000:] for word in verse).most_common(models.WORDS - 2)
        ids = {word: index for index, (word, _) in enumerate(common, 2)}
        return np.int32([[ids.get(word, 1) for word in verse] + [0] * (models.CONTEXT - len(verse)) for verse in words])

    return verses_by_book(encode)


@functools.cache
def bible() -> Splits:
    """The King James text, cut into windows that do not overlap."""
    text = np.frombuffer(b" ".join(text for _, text in verses()), np.uint8).astype(np.int32) - 32
    windows = text[: len(text) // (models.CONTEXT + 1) * (models.CONTEXT + 1)].reshape(-1, models.CONTEXT + 1)
    windows = windows[np.random.RandomState(0).permutation(len(windows))]
    return tuple((part[:, :-1], part[:, 1:]) for part in (windows[3000:], windows[:1000], windows[1000:3000]))
