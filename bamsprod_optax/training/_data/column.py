"""One column of a CSV file, and the checks that name its faulty cells."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bamsprod_optax.training._data import cells, labels
from bamsprod_optax.training._data.examples import Names
from bamsprod_optax.training._messages import listed, warn

MOST_CATEGORIES = 1000


class Column(NamedTuple):
    """A column's text. Each distinct cell is parsed once."""

    path: Path
    name: str
    distinct: list[str]
    indices: np.ndarray  # into `distinct`, for each row
    lines: np.ndarray

    def describe(self, text: str) -> str:
        """Says where a cell first occurs."""
        line = self.lines[np.argmax(self.indices == self.distinct.index(text))]
        return f"{self.path}, line {line}: column {self.name!r} holds {text!r}"

    def categories(self, is_declared: bool) -> Names:
        """Returns the sorted categories. It raises for free text, and for numbers with a few words among them."""
        others, mostly_numbers = cells.non_numbers(self.distinct)
        if mostly_numbers and not is_declared:
            raise ValueError(
                f"{self.describe(others[0])}, which is not a finite number written like the rest of that column. "
                f"Correct or empty the cell, or pass --ignore {self.name!r} or --categorical {self.name!r}."
            )
        found = cells.as_categories(self.distinct, set(self.distinct) if is_declared else ())
        names, filled = sorted(set(filter(None, found))), np.array(list(map(bool, found)))[self.indices].sum()
        if len(names) > MOST_CATEGORIES or (len(names) > max(filled / 2, 20) and not is_declared):
            raise ValueError(
                f"{self.path}: column {self.name!r} has {len(names):,} different texts, such as {listed(names, 2)}. "
                f"Free text, dates and identifiers cannot be inputs, nor can over {MOST_CATEGORIES:,} categories. "
                f"Pass --ignore {self.name!r}, or write it as numbers."
            )
        labels.warn_of_lookalikes(names, f"in column {self.name!r}, the categories")
        return tuple(names)

    def indices_in(self, categories: Names) -> np.ndarray:
        """Each row's place among `categories`. One that is not there is counted, and is NaN as a missing one is."""
        folded = [name.casefold() for name in categories]
        places = {name: place for place, name in enumerate(folded) if folded.count(name) == 1}
        places |= {name: place for place, name in enumerate(categories)}
        names = cells.as_categories(self.distinct, categories)
        found = np.array(
            [places.get(name, places.get(name.casefold(), math.nan)) if name else math.nan for name in names]
        )
        if (is_unseen := np.isnan(found) & np.array(list(map(bool, names)))).any():
            warn(
                f"{self.path}: in {is_unseen[self.indices].sum():,} of {len(self.indices):,} rows, column "
                f"{self.name!r} has a category that training did not ({listed(np.array(names)[is_unseen])}). "
                "It counts as missing."
            )
        return found[self.indices]

    def check_unit(self, numbers: cells.Numbers | None, trained: str) -> None:
        """Raises unless a column that held numbers in training still does, in the same unit."""
        if not numbers:
            raise ValueError(
                f"{self.describe(cells.non_numbers(self.distinct)[0][0])}, but the model takes numbers there, all "
                "written alike. Correct or empty the cell."
            )
        units = {trained, numbers.symbol}
        # A unit may simply be left off, except that 12% may be saved as 12 or as 0.12.
        if len(units) > 1 and ("" not in units or "%" in units) and not np.isnan(numbers.any_reading).all():
            raise ValueError(
                f"{self.path}: column {self.name!r} is in {numbers.symbol or 'plain numbers'}, but in training it was "
                f"in {trained or 'plain numbers'}. Convert it."
            )
