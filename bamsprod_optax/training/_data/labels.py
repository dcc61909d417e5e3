"""Whether labels are classes or quantities, and which of a model's outputs stands for each class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from bamsprod_optax.training._data.cells import usual_spelling
from bamsprod_optax.training._data.examples import Contents, Names
from bamsprod_optax.training._messages import listed, warn

MOST_CLASSES = 10_000
FEW_CLASSES = 20  # So many whole numbers are classes unless `--task` says otherwise.
_WHOLE = re.compile(r"[+-]?\d+")


class Classes(NamedTuple):
    names: tuple[str | None, ...]  # for each output; None where the labels skip a number
    numbered: bool  # whether output `i` is the label `i`


def choose_task(labels: np.ndarray, requested: str | None, source: object, is_table: bool) -> str:
    """Decides what labels that are numbers mean. It raises if they could as well be classes as quantities."""
    values, fractional = np.unique(labels), labels[labels % 1 != 0]
    if not requested and len(values) <= FEW_CLASSES and 0 < len(fractional) <= max(len(labels) / 50, len(labels) >= 10):
        raise ValueError(
            f"The labels in {source} are a few whole numbers, except for {fractional[0]:g}. Correct that one, or pass "
            "`--task regression` or `--task classification`."
        )
    if requested or len(fractional):
        return requested or "regression"
    # Pictures and windows of many classes number them from 0 or 1. In a table, so does a count.
    if len(values) <= FEW_CLASSES or (not is_table and values[0] in (0, 1) and (np.diff(values) == 1).all()):
        return "classification"
    raise ValueError(
        f"The labels in {source} are {len(values):,} different whole numbers, from {values[0]:g} to {values[-1]:g}. "
        "Pass `--task regression` if they measure or count something, or else `--task classification`."
    )


def _name(label: Any, source: object) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, str):
        return usual_spelling(label)
    if not isinstance(label, int | float) or not np.isfinite(label):
        raise ValueError(f"{source}: the label {label} is neither a name nor a finite number. Give each example one.")
    return str(int(label) if float(label).is_integer() else label)


def _distinct(labels: np.ndarray, source: object) -> tuple[list[str], np.ndarray]:
    """Returns the distinct labels' names, and each example's index among them."""
    values, inverse = np.unique(labels, return_inverse=True)
    if len(values) > MOST_CLASSES:
        raise ValueError(f"{source} has {len(values):,} classes, and the limit is {MOST_CLASSES:,}. Check its labels.")
    return [_name(value, source) for value in values.tolist()], inverse


def warn_of_lookalikes(names: Collection[str], subject: str) -> None:
    """Warns of names that may be one name, typed in several ways. Merging them could lose a real difference."""
    plain = {name: unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names}
    counts = Counter(plain.values())
    if alike := sorted(name for name in names if counts[plain[name]] > 1):
        warn(f"{subject} {listed(alike)} count as different. If they mean the same, spell them alike.")


def _are_indices(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "buif" and labels.min() >= 0 and labels.max() < MOST_CLASSES and not (labels % 1).any()


def _names_by_number(labels: np.ndarray, class_names: Names | None, source: object) -> dict[str, str]:
    """Maps numbered labels to a file's `class_names`. If both start at 1, the first name is that of label 1."""
    if not class_names or labels.dtype.kind not in "buif":
        return {}
    low, high = int(labels.min()), int(labels.max())
    if (first := low if len(class_names) == high - low + 1 else 0) > low or first + len(class_names) <= high:
        raise ValueError(
            f"{source} names {len(class_names)} classes, but its labels run from {low} to {high}. Name every class."
        )
    return {str(number): name for number, name in enumerate(class_names, first)}


def _all_labels(contents: Contents) -> np.ndarray:
    return np.concatenate([split.labels for split in contents.splits])


def classes_of(contents: Contents, source: object) -> Classes:
    labels = _all_labels(contents)
    present, names = set(_distinct(labels, source)[0]), _names_by_number(labels, contents.class_names, source)
    if len(in_training := set(_distinct(contents.splits[0].labels, source)[0])) < 2:
        raise ValueError(f"{source} has the single class {listed(in_training)}. Give examples of two or more.")
    if _are_indices(labels):
        numbers = map(str, range(int(labels.max()) + 1))
        return Classes(tuple(names.get(number, number) if number in present else None for number in numbers), True)
    if len(present) > max(len(labels) / 2, FEW_CLASSES):
        raise ValueError(f"{source} has {len(present):,} classes for {len(labels):,} examples. Check its labels.")
    warn_of_lookalikes(present, "the classes")
    ordered = sorted(sorted(present), key=int) if all(map(_WHOLE.fullmatch, present)) else sorted(present)
    return Classes(tuple(names.get(label, label) for label in ordered), False)


def encode(contents: Contents, classes: Classes, source: object) -> list[np.ndarray]:
    """Returns each split's labels as outputs' indices. They match by name, or by number if either side has no names."""
    outputs = {name: index for index, name in enumerate(classes.names) if name is not None}
    numbers = {str(index): index for index in outputs.values()} if classes.numbered else {}
    labels = _all_labels(contents)
    present, inverse = _distinct(labels, source)
    names = _names_by_number(labels, contents.class_names, source)
    named, model_has_names = [names.get(label, label) for label in present], outputs != numbers
    if names and (model_has_names or set(named) <= outputs.keys()):
        present, known = named, outputs
    else:
        known = outputs | numbers if labels.dtype.kind in "buif" else numbers | outputs
    if unknown := [name for name in present if name not in known]:
        raise ValueError(
            f"{source} has the classes {listed(unknown)}, but the model knows only {listed(outputs, 20)}. "
            "Rename them, or leave their examples out."
        )
    encoded = np.array([known[name] for name in present], np.int32)[inverse]
    return np.split(encoded, [len(contents.splits[0].labels)] * (len(contents.splits) - 1))


def quantities(contents: Contents, source: object) -> list[np.ndarray]:
    """Returns each split's labels for a regression."""
    labels = _all_labels(contents)
    if labels.dtype.kind not in "buif" or not (np.abs(labels.astype(float)) < np.finfo(np.float32).max).all():
        raise ValueError(f"A regression needs a finite number for each label, and {source} has others. Replace them.")
    return [split.labels.astype(np.float32) for split in contents.splits]
