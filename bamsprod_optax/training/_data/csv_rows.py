"""The layout of a CSV file: its separator, its header and its rows of text."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from bamsprod_optax.training._data.examples import Names

_SEPARATORS = ",;\t| "
_HEADER_WITHIN = 100  # lines


class Header(NamedTuple):
    names: list[str]  # without the empty cells at its end
    line: int  # counted from 1
    separator: str


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Iterable[str]]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise ValueError(f'{path} is not a CSV file in UTF-8 ({error}). Save it as "CSV UTF-8".') from error


def _filled_rows(path: Path, lines: Iterable[str], separator: str, line: int) -> Iterator[tuple[int, list[str]]]:
    """Yields each row that is not empty, with the number of its first line. `line` is that of the first row."""
    reader, first = csv.reader(lines, delimiter=separator, skipinitialspace=True), line
    try:
        for row in reader:
            if any(map(str.strip, row)) and not (len(row) == 1 and row[0].startswith("#")):
                yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"{path}, line {line}: {error}. Look for a quote that is never closed.") from error


def _trimmed(row: list[str]) -> list[str]:
    return list(itertools.dropwhile(lambda cell: not cell, map(str.strip, reversed(row))))[::-1]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def _respelled(row: list[str], wanted: Names) -> list[str]:
    """Spells names as in `wanted`. Letter case, spaces and underscores matter only where both spellings occur."""
    names = _trimmed(row)
    absent = {_plain(name): name for name in set(wanted) - set(names)}
    return [name if not name or name in wanted else absent.get(_plain(name), name) for name in names]


def find_header(path: Path, wanted: Names) -> Header:
    """Returns the first row that has the `wanted` names and is as wide as the next row, or else the nearest to that."""
    with _open(path) as stream:
        lines = list(itertools.islice(stream, _HEADER_WITHIN))
    if "\0" in "".join(lines):
        raise ValueError(f'{path} holds NUL bytes, so it is UTF-16 or not text. Save it as "CSV UTF-8".')
    declared = re.match(r'"?sep=(.)', "".join(lines[:1]), re.IGNORECASE)
    candidates = []
    for separator in declared[1] if declared else _SEPARATORS:
        for start in range(bool(declared), len(lines)):
            with contextlib.suppress(ValueError):  # No two rows follow, or a quote is open.
                (line, row), (_, below) = itertools.islice(_filled_rows(path, lines[start:], separator, start + 1), 2)
                names = _respelled(row, wanted)
                fits, has_several = len(_trimmed(below)) <= len(names) <= len(below), sum(map(bool, names)) > 1
                rank = len(set(wanted) & set(names)), has_several and fits, fits, separator != " ", -line, len(names)
                candidates.append((rank, Header(names, line, separator)))
                if not start and rank[:4] == (len(set(wanted)), True, True, True):
                    break
    if not candidates:
        raise ValueError(f"{path} has no rows. It needs a header, and then one row for each example.")
    header = max(candidates, key=lambda candidate: candidate[0])[1]
    return header._replace(names=["", *header.names]) if _has_row_names(path, lines, header) else header


def _has_row_names(path: Path, lines: list[str], header: Header) -> bool:
    """Whether each row starts with a name that the header has no cell for, as R writes them.

    A stray separator or a forgotten name also adds a cell, so the first ones must be distinct, and look like names.
    """
    rows = list(_filled_rows(path, lines[header.line :], header.separator, header.line + 1))
    rows = rows[:-1] if len(lines) == _HEADER_WITHIN else rows  # The last may be cut short.
    if any(len(row) != len(header.names) + 1 for _, row in rows) or not any(row[-1].strip() for _, row in rows):
        return False
    names = [row[0] for _, row in rows]
    if len(set(names)) < len(names):
        return False
    if not all(map(str.isdecimal, names)):
        return all(re.search(r"[^\W\deE]", name) for name in names)
    is_quoted = all(lines[line - 1].startswith('"') for line, _ in rows)
    return is_quoted or list(map(int, names)) == list(range(1, len(names) + 1))


def _swallows_rows(cell: str, header: Header) -> bool:
    """Whether a quoted cell holds a row's worth of separators for each of its line breaks."""
    breaks = sum(bool(line.strip()) for line in cell.splitlines()[1:])
    return 0 < breaks * max(len(header.names) - 1, 1) <= cell.count(header.separator)


def rows_below(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and cells of each row of data. It raises where a row could be lost or its cells shifted."""
    width = len(header.names)
    with _open(path) as stream:
        rows = _filled_rows(path, itertools.islice(stream, header.line - 1, None), header.separator, header.line)
        _, names = next(rows)
        for line, row in rows:
            text = "".join(row)
            if ("\n" in text or "\r" in text) and any(_swallows_rows(cell, header) for cell in row):
                raise ValueError(
                    f"{path}, line {line}: a quote is not closed on its line, and takes in the rows below it. "
                    "Close or remove the quote."
                )
            if "\0" in text:
                raise ValueError(f"{path}, line {line} holds a NUL byte, so the file is damaged. Save it again.")
            if row == names:  # Files that were joined repeat their header.
                continue
            if len(row) < width or any(map(str.strip, row[width:])):
                raise ValueError(
                    f"{path}, line {line}: there are {len(row)} cells, but line {header.line} names {width}. Give each "
                    "column a name and each row a cell for it, quote text that holds a separator, and delete any notes."
                )
            yield line, row
