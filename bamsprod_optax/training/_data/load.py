"""Chooses a reader, and makes a training and a test split of what it finds."""

import zlib
from pathlib import Path
from typing import NamedTuple

from bamsprod_optax.training._data import arrays, folders, idx, labels, table
from bamsprod_optax.training._data.examples import Found, Names, Split, Wanted, chunks, hold_out

NAMED = "digits", *idx.PUBLISHED


class Dataset(NamedTuple):
    train: Split
    test: Split
    classes: labels.Classes
    columns: Names | None
    pictures: bool

    def checksum(self) -> int:
        value = 0
        for split in (self.train, self.test):
            for part in chunks(split.inputs):
                value = zlib.crc32(part.data, value)
            value = zlib.crc32(split.labels.data, value)
        return value


def locate(source: str) -> str:
    """What `read` needs to find the data again, from any directory."""
    return source if source in NAMED else str(Path(source).expanduser().resolve())


def read(source: str, wanted: Wanted) -> Found:
    if source == "digits":
        from sklearn.datasets import load_digits  # Slow to import, and needed only here.

        digits = load_digits()
        return Found([arrays.as_split(digits.images, digits.target, source)])
    if source in idx.PUBLISHED:
        return idx.read_published(source)
    path, kinds = Path(locate(source)), "digits, fashion-mnist, mnist, a folder, a .csv or an .npz file"
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Pass {kinds} as --data.")
    if path.is_dir():
        return idx.read_folder(path) if idx.is_in(path) else folders.read(path, wanted.shape)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".json", ".zip", ".gz"):
        raise ValueError(f"{path} is of a kind that cannot be read. Unpack it, or save it as a .csv or an .npz file.")
    return table.read_labelled(path, wanted) if path.suffix.lower() in table.SUFFIXES else arrays.read_npz(path)


def as_dataset(found: Found, source: str) -> Dataset:
    classes = labels.classes_of(found, source)
    train, *tests = (Split(inputs, labels.encode(raw, classes, source)) for inputs, raw in found.splits)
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
    if len(train.labels) < 2:
        raise ValueError(f"{source}: one training example is too few to set a validation split aside. Give more.")
    return Dataset(train, test, classes, found.columns, found.pictures)


def load_data(source: str, wanted: Wanted | None = None) -> Dataset:
    return as_dataset(read(source, wanted or Wanted()), source)
