"""What the readers take and return, and how to go through the examples without a second copy."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int, ...]
Names = tuple[str, ...]


class Split(NamedTuple):
    """Large inputs are an `np.memmap` or `Rows` of one, so read them in `chunks` or by row numbers."""

    inputs: np.ndarray  # (count, height, width, channels) or (count, columns), in the file's units and dtype
    labels: np.ndarray


class CellTypes(NamedTuple):
    """What the cells of a CSV file's columns hold."""

    categories: tuple[Names | None, ...]  # An input is an index into these. `None` marks a column of numbers.
    symbols: Names  # the unit or currency that is written beside each number, if any
    decimal_marks: tuple[tuple[str, str], ...] = ()  # The file's separator with its decimal mark, if it shows one.


class Contents(NamedTuple):
    """What a reader found. The labels are still as the file spells them, and a missing input is NaN."""

    splits: list[Split]  # all the data, or the training and the test split
    columns: Names | None = None
    class_names: Names | None = None  # of labels that are numbers
    cell_types: CellTypes | None = None
    task: str | None = None  # if the reader had to decide it
    from_picture_files: bool = False
    may_be_windows: bool = False  # Saved with three axes, and not called images. A fourth has been added.


class ReadOptions(NamedTuple):
    """What the user's flags, or a trained model, say about the data."""

    task: str | None = None
    label: str | None = None
    ignore: Names = ()
    categorical: Names = ()
    keep: Names = ()  # inputs, even if they count the rows
    ignore_label: Names = ()
    decimal: str | None = None
    columns: Names | None = None
    cell_types: CellTypes | None = None  # of `columns` in training
    class_names: tuple[str | None, ...] = ()
    class_depth: int | None = None
    shape: Shape = ()  # nothing, (height, width) or (height, width, channels)
    eight_bit: bool = False  # Reads pictures as runs before version 6 did: rounded to bytes, with no alpha channel.


def chunks(inputs: np.ndarray, most_rows: int = 2**20) -> Iterator[np.ndarray]:
    """Yields the inputs in float32, a few megabytes at a time."""
    rows = min(max(2**20 // math.prod(inputs.shape[1:]), 1), most_rows)
    for start in range(0, len(inputs), rows):
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(inputs[start : start + rows], np.float32)
        yield chunk


def held_out_rows(total: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the remaining rows, and `count` rows that are drawn the same way on every call."""
    order = np.random.RandomState(0).permutation(total)  # NumPy never changes this stream.
    return order[count:], order[:count]


def training_and_validation_rows(total: int) -> tuple[np.ndarray, np.ndarray]:
    return held_out_rows(total, min(max(total // 10, 1), 5000))


class Rows:
    """Some rows of a memory-mapped array, which are read only when they are indexed."""

    def __init__(self, array: np.ndarray, rows: np.ndarray):
        self._array, self._rows = array, rows
        self.shape, self.ndim, self.dtype = (len(rows), *array.shape[1:]), array.ndim, array.dtype
        self.size = math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self._array[self._rows[index]]


def take_rows(split: Split, rows: np.ndarray) -> Split:
    """Copies those rows, unless they are on disk."""
    inputs: Any = Rows(split.inputs, rows) if isinstance(split.inputs, np.memmap | Rows) else split.inputs[rows]
    return Split(inputs, split.labels[rows])


def hold_out(split: Split, count: int) -> tuple[Split, Split]:
    rest, held = (take_rows(split, rows) for rows in held_out_rows(len(split.labels), count))
    return rest, held
