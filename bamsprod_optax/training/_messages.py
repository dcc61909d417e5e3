"""How the commands print warnings, tables and text from the user's files."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    """Escapes control characters, so that a name can neither break a line or a cell nor steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def listed(items: Iterable[object], most: int = 5) -> str:
    """Quotes the first few items, and counts the rest."""
    texts = [repr(str(item)) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def warn(message: object) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[object]], most: int | None = 40) -> None:
    """Prints aligned rows, the first of which is the header."""
    cells = [list(map(printable, row)) for row in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for first, *rest in cells:
        print("", first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
    if len(cells) < len(rows):
        print(f"  and {len(rows) - len(cells):,} more")
