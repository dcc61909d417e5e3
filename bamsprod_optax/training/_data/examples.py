"""What the readers return, and how to go through it without a second copy."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
Names = tuple[str, ...]


class Split(NamedTuple):
    inputs: np.ndarray  # (count, height, width, channels) or (count, columns), in the file's units and dtype
    labels: np.ndarray


class Found(NamedTuple):
    """Labels are still as the file spells them."""

    splits: list[Split]  # all the data, or the training and the test split
    columns: Names | None = None
    names: Names | None = None  # of labels that are numbers
    pictures: bool = False  # whether the inputs come from picture files


class Wanted(NamedTuple):
    """How to read a table or a folder of pictures."""

    label: str | None = None
    ignore: Names = ()
    columns: Names | None = None
    shape: Shape = ()  # nothing, (height, width) or (height, width, channels)


def chunks(inputs: np.ndarray, most_rows: int = 2**20) -> Iterator[np.ndarray]:
    """A few megabytes at a time, as the model sees them."""
    rows = min(max(2**20 // math.prod(inputs.shape[1:]), 1), most_rows)
    for start in range(0, len(inputs), rows):
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(inputs[start : start + rows], np.float32)
        yield chunk


def held_rows(total: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The rest, and `count` rows drawn the same way on every call."""
    order = np.random.RandomState(0).permutation(total)  # NumPy never changes this stream.
    return order[count:], order[:count]


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    rest, held = (Split(split.inputs[rows], split.labels[rows]) for rows in held_rows(len(split.labels), count))
    return rest, held


def some(items: Iterable[object], most: int = 5) -> str:
    texts = [repr(str(item)) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
