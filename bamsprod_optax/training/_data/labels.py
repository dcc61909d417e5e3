"""From labels as files spell them to the numbers of a model's outputs."""

import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from bamsprod_optax.training._data.examples import Found, some, warn

MAX_CLASSES = 10_000
_WHOLE = re.compile(r"[+-]?\d+")


class Classes(NamedTuple):
    names: tuple[str | None, ...]  # for each output; None where the labels skip a number
    numbered: bool  # whether output `i` is the label `i`


def _spelled(label: Any, source: object) -> str:
    if isinstance(label, bytes):
        label = label.decode(errors="backslashreplace")
    if isinstance(label, str):
        text = unicodedata.normalize("NFC", label).strip()
        return re.sub(r"^(-?\d+)[.,]0$", r"\1", text)  # A data frame saves whole numbers so.
    if not isinstance(label, int | float) or not float(label).is_integer():
        raise ValueError(
            f"{source}: the label {label} is neither a name nor a whole number. Give each example a class."
        )
    return str(int(label))


def _distinct(labels: np.ndarray, source: object) -> tuple[list[str], np.ndarray]:
    values, inverse = np.unique(labels, return_inverse=True)
    if len(values) > MAX_CLASSES:
        raise ValueError(f"{source} has {len(values):,} classes, and the limit is {MAX_CLASSES:,}. Check its labels.")
    return [_spelled(value, source) for value in values.tolist()], inverse


def classes_of(found: Found, source: object) -> Classes:
    labels = np.concatenate([split.labels for split in found.splits])
    names = set(_distinct(labels, source)[0])
    if labels.dtype.kind in "buif" and labels.min() >= 0 and labels.max() < MAX_CLASSES:
        numbers = [str(number) for number in range(int(labels.max()) + 1)]
        first = int(labels.min()) if found.names and len(found.names) == len(numbers) - labels.min() else 0
        shown = (
            (*numbers[:first], *found.names) if found.names and first + len(found.names) >= len(numbers) else numbers
        )
        return Classes(tuple(name if n in names else None for n, name in zip(numbers, shown, strict=False)), True)
    if len(names) < 2:
        raise ValueError(f"{source} has the single class {some(names)}. Give examples of two or more.")
    if len(names) > max(len(labels) / 2, 20):
        raise ValueError(f"{source} has {len(names):,} classes for {len(labels):,} examples. Check its labels.")
    folded = Counter(name.casefold() for name in names)
    if alike := sorted(name for name in names if folded[name.casefold()] > 1):
        warn(f"the classes {some(alike)} differ only in letter case, and count as different.")
    return Classes(tuple(sorted(sorted(names), key=int) if all(map(_WHOLE.fullmatch, names)) else sorted(names)), False)


def encode(labels: np.ndarray, classes: Classes, source: object) -> np.ndarray:
    """By name, or for numbered classes by number."""
    used = {name: index for index, name in enumerate(classes.names) if name is not None}
    numbers = {str(index): index for index in used.values()} if classes.numbered else {}
    known = used | numbers if labels.dtype.kind in "buif" else numbers | used
    names, inverse = _distinct(labels, source)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(
            f"{source} has the classes {some(unknown)}, but the model knows only {some(used, 20)}. "
            "Rename them, or leave their examples out."
        )
    return np.array([known[name] for name in names], np.int32)[inverse]
