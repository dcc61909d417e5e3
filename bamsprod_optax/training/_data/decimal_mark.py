"""Decides whether a cell such as 1.250 has a decimal mark or a thousands mark."""

import math
from collections import Counter

import numpy as np

from bamsprod_optax.training._data import cells
from bamsprod_optax.training._data.column import Column
from bamsprod_optax.training._data.examples import ReadOptions


class DecimalMark:
    """The cells that only one mark can read, such as 0,5, settle the others. A few odd ones settle nothing."""

    def __init__(self, separator: str, rows: int, options: ReadOptions):
        trained = dict(options.cell_types.decimal_marks) if options.cell_types else {}
        # Where the comma marks decimals, programs separate cells otherwise.
        self.separator, self._flag, self._default = separator, options.decimal, ({",": "."} | trained).get(separator)
        self._enough = min(max(3, rows / 50), math.inf if self._default else rows / 2)  # A short file has fewer.
        self._counts, self._examples = Counter[str](), dict[str, str]()

    @property
    def mark(self) -> str | None:
        """The file's decimal mark, if the columns so far show one."""
        if shown := [mark for mark, count in self._counts.items() if count >= self._enough]:
            return self._flag or (None if shown[1:] else shown[0])
        return self._flag or (self._default if self._counts.keys() <= {self._default} else None)

    def observe(self, column: Column, numbers: cells.Numbers) -> bool:
        """Counts a column's evidence, and returns whether its own cells settle it."""
        mark, count = next(iter(numbers.readings)), int(numbers.shows_mark[column.indices].sum())
        if count:
            self._counts[mark] += count
            self._examples.setdefault(mark, column.describe(column.distinct[numbers.shows_mark.argmax()]))
        return count >= self._enough or not numbers.is_ambiguous.any()

    def values(self, column: Column, numbers: cells.Numbers) -> np.ndarray:
        """The number in each row of a column that only the whole file can settle."""
        if self.mark in numbers.readings:
            return numbers.readings[self.mark][column.indices]
        odd = numbers.shows_mark.any() and column.describe(column.distinct[numbers.shows_mark.argmax()])
        if self.mark:
            raise ValueError(f"{odd}, but the file's decimal mark is {self.mark!r}. Correct the cell.")
        others = " and ".join([odd] if odd else self._examples.values())
        raise ValueError(
            f"{column.describe(column.distinct[numbers.is_ambiguous.argmax()])}, and the file does not show whether "
            "that mark is for decimals or for thousands. Name the decimal mark, with `--decimal .` or `--decimal ,`"
            + (f", or correct an odd cell: {others}." if others else ".")
        )
