"""A CSV file: a header, then a row of numbers for each example."""

import array
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bamsprod_optax.training._data import memory
from bamsprod_optax.training._data.examples import Found, Names, Split, Wanted, some, warn

SUFFIXES = {".csv", ".tsv", ".txt"}
_TITLE = "If a title stands above the header, delete it."
_NO_LABEL = {"", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "?"}


class Table(NamedTuple):
    inputs: np.ndarray
    labels: list[str]
    columns: Names
    lines: array.array


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with its line's number."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            header = next((line for line in stream if line.strip(" ,;|\t\r\n")), "")
            stream.seek(0)
            separator = max(",;\t|", key=lambda mark: len(next(csv.reader([header], delimiter=mark))))
            reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
            yield from ((reader.line_num, row) for row in reader if any(map(str.strip, row)))
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f'{path} is not a CSV file in UTF-8 ({error}). Save it as "CSV UTF-8".') from error


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) <= float(np.finfo(np.float32).max)
    except ValueError:
        return False


def _choose(path: Path, line: int, header: list[str], wanted: Wanted) -> Names:
    label = [wanted.label] if wanted.label else []
    if missing := [name for name in (*label, *wanted.ignore, *(wanted.columns or ())) if name not in header]:
        raise ValueError(f"{path} has no column {some(missing)}: line {line} names {some(header, 20)}. {_TITLE}")
    if not label and not wanted.columns and all(map(_is_number, header)):
        raise ValueError(f"{path} starts with numbers. Add a header that names the columns.")
    # A column with no name is an index, as pandas and R write it, or follows a last separator.
    columns = wanted.columns or tuple(name for name in header if name and name not in (*label, *wanted.ignore))
    if twice := [name for name, count in Counter(header).items() if count > 1 and name in (*columns, *label)]:
        raise ValueError(f"{path} has more than one column {some(twice)}. Rename them.")
    if not columns:
        raise ValueError(f"{path} has no column of inputs: line {line} names {some(header)}. {_TITLE}")
    return columns


def _refuse_cell(where: str, columns: Names, cells: list[str]) -> ValueError:
    column, text = next((name, cell) for name, cell in zip(columns, cells, strict=True) if not _is_number(cell))
    return ValueError(
        f"{where}: column {column!r} holds {text!r}, which is not a finite number. Fill each cell with a plain number "
        "(a decimal point, no units or thousands separators), write categories as columns of 0 and 1, "
        f"or train with --ignore {column!r}."
    )


def _spelled_as_wanted(header: list[str], wanted: Wanted) -> list[str]:
    """Letter case does not matter, unless the header itself needs it."""
    header, names = [name.strip() for name in header], (wanted.label or "", *wanted.ignore, *(wanted.columns or ()))
    missing = {name.casefold(): name for name in names if name not in header}
    return [name if name in names else missing.get(name.casefold(), name) for name in header]


def _warn_of_thousands(path: Path, column: str, cells: list[str]) -> None:
    dotted = [cell for cell in cells if "." in cell]
    if 0 < len(dotted) < len(cells) and all(re.fullmatch(r"\s*-?[1-9]\d{0,2}\.\d{3}\s*", cell) for cell in dotted):
        warn(f"{path}: {dotted[0]!r} in column {column!r} is read as a decimal. If the dot marks thousands, remove it.")


def read(path: Path, wanted: Wanted) -> Table:
    rows = _rows(path)
    first, header = next(rows, (0, []))
    if not (start := list(itertools.islice(rows, 100))):
        raise ValueError(f"{path} has no rows. It needs a header, and then one row for each example.")
    header = _spelled_as_wanted(header, wanted)
    columns = _choose(path, first, header, wanted)
    count = path.stat().st_size / np.mean([len(",".join(row)) + 1 for _, row in start])
    memory.check(count * (4 * len(columns) + 40), path)
    place_of = {name: place for place, name in enumerate(header)}
    places, last = [place_of[name] for name in columns], max(place for name, place in place_of.items() if name)
    values, lines, labels, distinct = array.array("f"), array.array("q"), [], {}  # type: ignore[var-annotated]
    for line, row in itertools.chain(start, rows):
        if len(row) <= last or any(map(str.strip, row[last + 1 :])):
            raise ValueError(
                f"{path}, line {line}: there are {len(row)} cells, but line {first} names {last + 1}. "
                f"Give each column a name and each row a value for it, and quote text that holds a separator. {_TITLE}"
            )
        cells = [row[place] for place in places]
        try:
            values.extend(map(float, cells))
        except ValueError:
            raise _refuse_cell(f"{path}, line {line}", columns, cells) from None
        if wanted.label:
            if (label := row[place_of[wanted.label]].strip()) in _NO_LABEL:
                raise ValueError(
                    f"{path}, line {line}: the label {label!r} is no class. Give the row one, or delete it."
                )
            labels.append(distinct.setdefault(label, label))
        lines.append(line)
    inputs = np.frombuffer(values, np.float32).reshape(len(lines), -1)
    if not (finite := np.isfinite(inputs).all(1)).all():
        raise _refuse_cell(f"{path}, line {lines[finite.argmin()]}", columns, list(map(str, inputs[finite.argmin()])))
    for column, place in zip(columns, places, strict=True):
        _warn_of_thousands(path, column, [row[place] for _, row in start])
    if not wanted.columns and "" in header[:last]:
        warn(f"{path}: column {header.index('') + 1} has no name, and is left out.")
    return Table(inputs, labels, columns, lines)


def read_labelled(path: Path, wanted: Wanted) -> Found:
    if not wanted.label:
        header = next(_rows(path), (0, []))[1]
        raise ValueError(f"Name the column of {path} that holds the classes with --label. It has {some(header, 20)}.")
    table = read(path, wanted)
    for name, column in zip(table.columns, table.inputs.T, strict=True):
        if not wanted.columns and len(column) >= 10 and (np.diff(column) == 1).all():
            warn(f"column {name!r} counts the rows, which gives sorted labels away. Pass --ignore {name!r}.")
    return Found([Split(table.inputs, np.array(table.labels, object))], table.columns)
