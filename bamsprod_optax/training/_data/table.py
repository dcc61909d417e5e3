"""A CSV file as a matrix of inputs and a column of labels."""

import array
import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bamsprod_optax.training._data import cells, csv_rows, labels, memory
from bamsprod_optax.training._data.column import Column
from bamsprod_optax.training._data.decimal_mark import DecimalMark
from bamsprod_optax.training._data.examples import CellTypes, Contents, Names, ReadOptions, Split
from bamsprod_optax.training._messages import listed, warn

SUFFIXES = {".csv", ".tsv", ".tab", ".txt"}
_NO_LABEL, _MAYBE_NO_LABEL = {"", "#N/A", "NaN", "nan"}, {"NA", "N/A", "NULL", "?"}


class _Cells:
    """The text of the chosen columns, held about as compactly as the file holds it."""

    def __init__(self, path: Path, header: csv_rows.Header, names: Names):
        rows, lines = csv_rows.rows_below(path, header), array.array("q")
        self.path, self._texts = path, {name: bytearray() for name in names}
        places = [header.names.index(name) for name in names]
        while chunk := list(itertools.islice(rows, max(100, 10**5 // len(header.names)))):
            numbers, chunk_rows = zip(*chunk, strict=True)
            if not lines:
                size = path.stat().st_size
                count = size / np.mean([len(",".join(row)) + 1 for row in chunk_rows])
                memory.check(max(count * (4 * len(names) + 60), size * len(names) / len(header.names)), path)
            lines.extend(numbers)
            columns = list(zip(*chunk_rows, strict=False))
            for text, place in zip(self._texts.values(), places, strict=True):
                text += ("\0".join(columns[place]) + "\0").encode()
        if not lines:
            raise ValueError(f"{path} has no rows. It needs a header, and then one row for each example.")
        self.lines = np.array(lines)

    def take(self, name: str, rows: np.ndarray) -> Column:
        """Returns a column at the rows that a mask keeps, and frees its text."""
        texts = list(itertools.compress(self._texts.pop(name).decode().split("\0"), rows.tolist()))
        places = dict(zip(dict.fromkeys(texts), itertools.count()))
        indices = np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))
        return Column(self.path, name, [text.strip() for text in places], indices, self.lines[rows])


def _input_columns(path: Path, header: csv_rows.Header, options: ReadOptions) -> Names:
    label = [options.label] if options.label else []
    needed = *label, *options.ignore, *options.categorical, *(options.columns or ())
    if absent := [name for name in needed if name not in header.names]:
        raise ValueError(
            f"{path} has no column {listed(absent)}: line {header.line} names {listed(header.names, 20)}. "
            "Check the spelling, and that a header names the columns."
        )
    if not needed and cells.as_numbers(header.names):
        raise ValueError(f"{path} starts with numbers. Add a header that names the columns.")
    # A column with no name is an index, as pandas and R write it.
    columns = options.columns or tuple(name for name in header.names if name and name not in (*label, *options.ignore))
    if twice := [name for name, count in Counter(header.names).items() if count > 1 and name in (*columns, *label)]:
        raise ValueError(f"{path} has more than one column {listed(twice)}. Rename them.")
    if options.label in columns:
        raise ValueError(f"Column {options.label!r} is one of the model's inputs. Name another as --label.")
    if not columns:
        raise ValueError(f"{path} has no column of inputs: line {header.line} names {listed(header.names)}. Add one.")
    if not options.columns and "" in header.names:
        warn(f"{path}: column {header.names.index('') + 1} has no name, and is left out.")
    if header.line > 1:
        warn(f"{path}: line {header.line} is read as the header, and what stands above it is left out.")
    return columns


def _counts_rows(numbers: cells.Numbers, column: Column) -> bool:
    """Whether a column numbers the rows, in any order and with a few gaps. The last row may hold a total."""
    values = numbers.any_reading[column.indices[:-1]]
    is_dense = len(values) >= 9 and np.ptp(values) < 1.5 * len(values) and not (values % 1).any()
    return bool(is_dense and len(np.unique(values)) == len(values))


def _read_inputs(
    text: _Cells, columns: Names, rows: np.ndarray, decimal: DecimalMark, options: ReadOptions
) -> tuple[np.ndarray, Names, CellTypes]:
    """Returns the inputs at the rows that a mask keeps, and the columns that they come from."""
    inputs, trained = np.empty((rows.sum(), len(columns)), np.float32, "F"), options.cell_types
    kept, categories, symbols, undecided = list[str](), list[Names | None](), [], {}
    for name in columns:
        column, place, is_declared = text.take(name, rows), len(kept), name in options.categorical
        known = trained.categories[place] if trained else None
        numbers = None if is_declared or known is not None else cells.as_numbers(column.distinct)
        if trained and known is None:
            column.check_unit(numbers, trained.symbols[place])
        if not numbers:
            known = column.categories(is_declared) if known is None else known
            inputs[:, place] = column.indices_in(known)
        elif options.label and not options.columns and name not in options.keep and _counts_rows(numbers, column):
            warn(
                f"{text.path}: column {name!r} only numbers the rows, and is left out. To use it, pass --keep {name!r}."
            )
            continue
        elif decimal.observe(column, numbers):
            inputs[:, place] = numbers.any_reading[column.indices]
        else:
            undecided[place] = column, numbers
        kept.append(name)
        categories.append(known)
        symbols.append(numbers.symbol if numbers else "")
    if not kept:
        raise ValueError(f"{text.path} has no inputs but {listed(columns)}. Pass that as --keep, or add a column.")
    for place, (column, numbers) in undecided.items():
        inputs[:, place] = decimal.values(column, numbers)
    memory.return_freed()  # The text, before a test split copies the numbers.
    return inputs[:, : len(kept)], tuple(kept), CellTypes(tuple(categories), tuple(symbols))


def _open(path: Path, options: ReadOptions) -> tuple[Names, _Cells, DecimalMark]:
    label = (options.label,) if options.label else ()
    header = csv_rows.find_header(path, (*label, *options.ignore, *options.categorical, *(options.columns or ())))
    columns = _input_columns(path, header, options)
    text = _Cells(path, header, (*columns, *label))
    return columns, text, DecimalMark(header.separator, len(text.lines), options)


def read_unlabelled(path: Path, options: ReadOptions) -> tuple[Contents, Sequence[int]]:
    """Returns every row's inputs, and the line on which each row starts."""
    columns, text, decimal = _open(path, options := options._replace(label=None, categorical=()))
    inputs, columns, types = _read_inputs(text, columns, np.ones(len(text.lines), bool), decimal, options)
    return Contents([Split(inputs, np.empty(0))], columns, cell_types=types), text.lines.tolist()


def _quantities(label: Column, options: ReadOptions) -> cells.Numbers | None:
    """The labels as numbers, or `None` if they are classes."""
    if options.task == "classification" or label.name in options.categorical:
        return None
    if numbers := cells.as_numbers(label.distinct):
        values = np.concatenate([reading[label.indices] for reading in numbers.readings.values()])
        task = labels.choose_task(values[~np.isnan(values)], options.task, label.path, is_table=True)
        return numbers if task == "regression" else None
    others, mostly_numbers = cells.non_numbers(label.distinct)
    if options.task or (mostly_numbers and len(label.distinct) > labels.FEW_CLASSES):
        raise ValueError(
            f"{label.describe(others[0])}, which is not a number written like the other labels. Correct the "
            "cell, or pass `--task classification` if the labels are classes."
        )
    return None


def _ends_in_totals(columns: list[np.ndarray]) -> bool:
    """Whether the last row holds the sums of the rows above it, as in a spreadsheet."""
    filled = [column for column in columns if not np.isnan(column[-1])]
    adds_several = any(column[-1] and np.count_nonzero(column) > 5 for column in filled)
    return adds_several and all(np.isclose(x[-1], np.nansum(x[:-1], dtype=float), 1e-4, 0) for x in filled)


def _without_last_row(split: Split, types: CellTypes, keep_categories: bool) -> tuple[Split, CellTypes]:
    """Also forgets a category, such as "Total", that only that row has."""
    inputs, categories = split.inputs[:-1], list(types.categories)
    for place, (names, last) in enumerate(zip(types.categories, split.inputs[-1], strict=True)):
        if names and not keep_categories and not np.isnan(last) and last not in inputs[:, place]:
            inputs[:, place] -= inputs[:, place] > last
            categories[place] = names[: int(last)] + names[int(last) + 1 :]
    return Split(inputs, split.labels[:-1]), types._replace(categories=tuple(categories))


def _missing_labels(label: Column, options: ReadOptions) -> set[str]:
    """The spellings that mean no label. It raises for one such as NA, which among names may be North America."""
    if label.name in options.categorical:
        return {""}
    unclear = [text for text in label.distinct if text in _MAYBE_NO_LABEL]
    if unclear and not options.class_names and not cells.as_numbers(label.distinct):
        raise ValueError(
            f"{label.describe(unclear[0])}, which may be a class or a missing label. Pass --categorical "
            f"{label.name!r} to make it a class, or --ignore-label {unclear[0]!r} to leave its rows out."
        )
    return (_NO_LABEL | _MAYBE_NO_LABEL) - set(options.class_names)


def _labelled_rows(label: Column, numbers: cells.Numbers | None, options: ReadOptions) -> np.ndarray:
    """A mask of the rows that have a label. It says how many have none."""
    absent = set() if numbers else _missing_labels(label, options)
    is_absent = np.isnan(numbers.any_reading) if numbers else np.array([text in absent for text in label.distinct])
    if not (rows := ~is_absent[label.indices]).any():
        raise ValueError(f"{label.path}: column {label.name!r} is empty. Name the column that holds the labels.")
    if not rows.all():
        spellings = listed(dict.fromkeys([*options.ignore_label, *itertools.compress(label.distinct, is_absent)]))
        warn(
            f"{label.path}: {np.sum(~rows):,} of {len(rows):,} rows are left out, the first on line "
            f"{label.lines[~rows][0]}, as their label is missing ({spellings})."
        )
    return rows


def read_labelled(path: Path, options: ReadOptions) -> Contents:
    if not options.label:
        names = csv_rows.find_header(path, ()).names
        raise ValueError(f"Name the column of {path} that holds the labels with --label. It has {listed(names, 20)}.")
    columns, text, decimal = _open(path, options)
    label = text.take(options.label, np.ones(len(text.lines), bool))
    label = label._replace(distinct=["" if cell in options.ignore_label else cell for cell in label.distinct])
    is_settled = (quantities := _quantities(label, options)) and decimal.observe(label, quantities)
    rows = _labelled_rows(label, quantities, options)
    inputs, columns, types = _read_inputs(text, columns, rows, decimal, options)
    if quantities:
        targets = quantities.any_reading[label.indices] if is_settled else decimal.values(label, quantities)
    else:
        targets = np.array(label.distinct, object)[label.indices]
    split = Split(inputs, targets[rows])
    numeric = {name: x for name, x, names in zip(columns, inputs.T, types.categories, strict=True) if names is None}
    if _ends_in_totals([*numeric.values(), *[split.labels] * bool(quantities)]):
        warn(f"{path}: line {text.lines[rows][-1]} holds the sums of the rows above it, and is left out.")
        split, types = _without_last_row(split, types, keep_categories=bool(options.cell_types))
    types = types._replace(decimal_marks=((decimal.separator, decimal.mark),) if decimal.mark else ())
    return Contents([split], columns, cell_types=types, task="regression" if quantities else "classification")
