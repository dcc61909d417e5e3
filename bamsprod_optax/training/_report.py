"""What the commands print about data and results."""

import numpy as np

from bamsprod_optax.training._classifier import Description
from bamsprod_optax.training._data import units
from bamsprod_optax.training._data.examples import some, warn
from bamsprod_optax.training._data.load import Dataset

_MOST_LINES = 40


def as_text(name: object) -> str:
    """A name from the user's files can neither break a line nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(name))


def _print_table(rows: list[tuple[object, ...]], most: int | None = None) -> None:
    cells = [list(map(as_text, row)) for row in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
    if len(cells) < len(rows):
        print(f"  and {len(rows) - len(cells):,} more")


def print_data(source: str, data: Dataset, description: Description) -> None:
    names, (low, high) = description.classes.names, description.units[:2]
    kind = "rows of {} columns" if len(description.shape) == 1 else "images of {}x{}x{}"
    print(
        f"Read {source}: {len(data.train.labels):,} training and {len(data.test.labels):,} test "
        f"{kind.format(*description.shape)}, with values in [{min(low):.7g}, {max(high):.7g}]"
    )
    counts = [np.bincount(split.labels, minlength=len(names)).tolist() for split in (data.train, data.test)]
    classes = [row for row in zip(names, *counts, strict=True) if row[0] is not None]
    _print_table([("class", "training", "test"), *classes], _MOST_LINES)
    if data.columns:
        ranges = [(name, f"{a:.7g}", f"{b:.7g}") for name, a, b in zip(data.columns, low, high, strict=True)]
        _print_table([("column", "least", "most"), *ranges], _MOST_LINES)
    if unseen := [name for name, training, _ in classes if not training]:
        warn(f"there are no training examples of {some(unseen)}. Add some, or check the classes' spelling.")
    units.compare(data.test.inputs, description.units, data.columns, "the test split")


def print_accuracies(labels: np.ndarray, predicted: np.ndarray, description: Description) -> None:
    names = description.classes.names
    counts, right = (np.bincount(part, minlength=len(names)) for part in (labels, labels[labels == predicted]))
    rows = [(names[index], counts[index], f"{right[index] / counts[index]:.2%}") for index in np.flatnonzero(counts)]
    _print_table([("class", "examples", "accuracy"), *rows])
