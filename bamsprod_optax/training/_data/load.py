"""Chooses a reader, and makes a training and a test split of what it finds."""

import importlib.util
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bamsprod_optax.training._data import arrays, folders, idx, labels, table
from bamsprod_optax.training._data.examples import Contents, ReadOptions, Split, chunks, hold_out

_NAMED = "digits", *idx.PUBLISHED


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: labels.Classes | None  # A regression has none.
    details: Contents  # without its splits

    def checksum(self) -> int:
        """Covers the numbers, and what each category's index stands for."""
        categories = self.details.cell_types.categories if self.details.cell_types else ()
        value = zlib.crc32(json.dumps(categories).encode()) if any(categories) else 0
        for split in (self.train, self.test):
            for part in chunks(split.inputs):
                value = zlib.crc32(part.data, value)
            value = zlib.crc32(split.labels.data, value)
        return value


def locate(source: str) -> str:
    """What `read` needs to find the data again, from any directory."""
    return source if source in _NAMED else str(Path(source).expanduser().resolve())


def _digits() -> Contents:
    """Reads scikit-learn's file. Importing the package would take a tenth of the default run's time."""
    if not (package := importlib.util.find_spec("sklearn")):
        raise ModuleNotFoundError("scikit-learn is missing. Install bamsprod-optax with its `train` extra.")
    rows = np.loadtxt(Path(str(package.origin)).parent / "datasets" / "data" / "digits.csv.gz", delimiter=",")
    return Contents([arrays.as_split(rows[:, :-1].reshape(-1, 8, 8), rows[:, -1].astype(int), "digits")])


def read(source: str, options: ReadOptions) -> Contents:
    if source in _NAMED:
        return _digits() if source == "digits" else idx.read_published(source)
    path, kinds = Path(locate(source)), "digits, fashion-mnist, mnist, a folder, a .csv or an .npz file"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass {kinds} as --data.")
    if path.is_dir():
        return idx.read_folder(path) if idx.is_in(path) else folders.read(path, options)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".json", ".zip", ".gz"):
        raise ValueError(f"{path} is of a kind that cannot be read. Unpack it, or save it as a .csv or an .npz file.")
    return table.read_labelled(path, options) if path.suffix.lower() in table.SUFFIXES else arrays.read_npz(path)


def _task(contents: Contents, requested: str | None, source: str) -> str:
    inputs, first_labels = contents.splits[0]
    if contents.task or contents.class_names or first_labels.dtype.kind not in "iuf":
        return contents.task or requested or "classification"
    values = np.concatenate([split.labels for split in contents.splits])
    return labels.choose_task(values[np.isfinite(values)], requested, source, is_table=inputs.ndim == 2)


def with_encoded_labels(contents: Contents, classes: labels.Classes | None, source: str) -> list[Split]:
    """The splits, with labels as a model takes them: indices of `classes`, or else quantities."""
    encoded = labels.encode(contents, classes, source) if classes else labels.quantities(contents, source)
    return [Split(split.inputs, each) for split, each in zip(contents.splits, encoded, strict=True)]


def as_dataset(contents: Contents, source: str, task: str | None) -> Dataset:
    classes = labels.classes_of(contents, source) if _task(contents, task, source) == "classification" else None
    train, *tests = with_encoded_labels(contents, classes, source)
    if tests:
        (test,) = tests
    elif len(train.labels) < 10:
        raise ValueError(
            f"{source}: {len(train.labels)} examples are too few to set a test split aside. Give 10 or more."
        )
    else:
        train, test = hold_out(train, len(train.labels) // 5)
    shapes = train.inputs.shape[1:], test.inputs.shape[1:]
    if shapes[0] != shapes[1]:
        raise ValueError(f"{source}: training inputs are {shapes[0]} but test inputs {shapes[1]}. Give both one size.")
    return Dataset(train, test, classes, contents._replace(splits=[]))


def load_data(source: str, options: ReadOptions = ReadOptions()) -> Dataset:  # noqa: B008
    return as_dataset(read(source, options), source, options.task)


def check_learnable(train: Split, source: str) -> None:
    """Raises if the training examples all have the same inputs, or the same label."""
    first = next(chunks(train.inputs))[0]
    if all(((chunk == first) | (np.isnan(chunk) & np.isnan(first))).all() for chunk in chunks(train.inputs)):
        raise ValueError(f"All the training inputs in {source} are alike, so nothing can be learned. Check the data.")
    if (train.labels == train.labels[0]).all():
        raise ValueError(f"All the training labels in {source} are alike, so nothing can be learned. Check the data.")
