"""From the text of a column's cells to numbers or categories. The whole column decides, never one cell."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

_MISSING = {
    *("", "na", "n/a", "n.a.", "nan", "-nan", "null", "<na>", "\\n", "?"),
    *("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
}
_MISSING_AMONG_NUMBERS = _MISSING | {"none", "missing", "unknown", "-", "--", "–", "—", ".", ".."}
_LARGEST = float(np.finfo(np.float32).max)
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_EITHER_MARK = re.compile(r"\D*\d{1,3}(?<!\b0)[.,]\d{3}(?![\d.,])")  # 1.250, but not 0.250, 1.25 or 1,000.250
_WRITTEN = {
    mark: re.compile(
        rf"""(?P<sign>[-+(]?) (?P<currency>[$€£¥₹]?) \ ? (?P<inner_sign>[-(]?) (?=[{mark}]?\d)
        (?P<whole> [1-9]\d{{0,2}} (?P<gap>[{other}\ '’]) (\d\d\d?(?P=gap))* \d\d\d | \d*)
        ([{mark}] (?P<fraction>\d*))? (?P<exponent>[eE][-+]?\d+)? (?P<end>[-)]?)
        \ ? (?P<unit>(?:(?:[^\W\d_]|[%°/$€£¥₹])+[23]?)?)""",
        re.VERBOSE,
    )
    for mark, other in (".,", ",.")
}


class Numbers(NamedTuple):
    """A column's distinct cells as numbers."""

    readings: dict[str, np.ndarray]  # for each decimal mark under which all of them are numbers
    symbol: str
    shows_mark: np.ndarray  # whether only one mark reads the cell
    is_ambiguous: np.ndarray  # whether the two marks read it as different numbers

    @property
    def any_reading(self) -> np.ndarray:
        return next(iter(self.readings.values()))


def _number(text: str, mark: str) -> tuple[float, str] | None:
    """The value of a cell and the unit beside it, or `None` if it is no number that float32 can hold."""
    if mark == "." and _PLAIN.fullmatch(text):
        value, symbol = float(text), ""
    elif match := _WRITTEN[mark].fullmatch(unicodedata.normalize("NFKC", text).replace("−", "-")):
        signs, symbol = match["sign"] + match["inner_sign"] + match["end"], match["currency"] + match["unit"]
        if signs not in ("", "+", "-", "()"):
            return None
        value = float(f"0{re.sub(r'[^0-9]', '', match['whole'])}.{match['fraction'] or 0}{match['exponent'] or ''}")
        value = -value if signs in ("-", "()") else value
    else:
        return None
    return (value, symbol) if abs(value) <= _LARGEST else None


def as_numbers(distinct: Sequence[str]) -> Numbers | None:
    """Reads cells as numbers with one decimal mark and one unit, or returns `None`. Missing values become NaN."""
    readings, symbols = {}, set()
    for mark in _WRITTEN:
        values = []
        for text in distinct:
            if number := _number(text, mark):
                symbols.add(number[1])
            elif text.casefold() not in _MISSING_AMONG_NUMBERS:
                break
            values.append(number[0] if number else math.nan)
        else:
            readings[mark] = np.array(values)
    if not readings or len(symbols) > 1:
        return None
    first, *others = readings.values()
    is_ambiguous = np.abs(first - others[0]) > 0 if others else np.fromiter(map(_EITHER_MARK.match, distinct), bool)
    has_mark = np.fromiter(("." in text or "," in text for text in distinct), bool) & ~np.isnan(first)
    return Numbers(readings, "".join(symbols), has_mark & ~is_ambiguous, is_ambiguous)


def non_numbers(distinct: Sequence[str]) -> tuple[list[str], bool]:
    """Returns the cells that keep a column from being read as numbers, and whether most of its values are numbers."""
    texts = [text for text in distinct if text.casefold() not in _MISSING_AMONG_NUMBERS]
    forms = [{(mark, number[1]) for mark in _WRITTEN if (number := _number(text, mark))} for text in texts]
    counts = Counter(form for each in forms for form in sorted(each, reverse=True))
    if not counts:
        return texts, False
    usual = counts.most_common(1)[0][0]
    in_usual_unit = sum(any(symbol == usual[1] for _, symbol in each) for each in forms)
    return [text for text, each in zip(texts, forms, strict=True) if usual not in each], in_usual_unit > len(texts) / 2


def usual_spelling(text: str) -> str:
    """One spelling for what programs write in several ways: accents, and a data frame's 12.0 for 12."""
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", unicodedata.normalize("NFC", text).strip())


def _category_name(text: str) -> str:
    """The usual spelling, with truth values in lower case."""
    text = usual_spelling(text)
    return text.lower() if text.lower() in ("true", "false") else text


def as_categories(distinct: Sequence[str], literal: Collection[str]) -> list[str | None]:
    """Returns each cell's category, or `None` if it is missing. A cell in `literal` is a category, even "NA"."""
    is_missing = (not text or (text.casefold() in _MISSING and text not in literal) for text in distinct)
    return [None if missing else _category_name(text) for text, missing in zip(distinct, is_missing, strict=True)]
