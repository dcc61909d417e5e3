"""`bamsprod evaluate`, `predict` and `export`."""

import argparse
import contextlib
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _classifier, _exported, _plot, _report, _trained
from bamsprod_optax.training._classifier import Description
from bamsprod_optax.training._data import arrays, folders, labels, load, pictures, table, units
from bamsprod_optax.training._data.examples import Names, Split, some, warn

_PICTURES_AT_ONCE = 1000


def _from_pictures(images: np.ndarray, description: Description, source: object) -> np.ndarray:
    if description.black_and_white is None:
        raise ValueError(f"The model takes rows of a table, not pictures like {source}. Pass a .csv file.")
    black, white = description.black_and_white
    return images if (black, white) == (0, 255) else images * np.float32((white - black) / 255) + np.float32(black)


def _fitted(inputs: np.ndarray, columns: Names | None, description: Description, source: object) -> np.ndarray:
    """Arrays or rows as the model takes them."""
    if columns and description.columns and columns != description.columns:
        if missing := [name for name in description.columns if name not in columns]:
            raise ValueError(
                f"{source} has no column {some(missing)}. The model needs {some(description.columns, 20)}."
            )
        inputs = inputs[:, [columns.index(name) for name in description.columns]]
    if inputs.shape[1:] != description.shape:
        raise ValueError(
            f"{source} holds inputs of shape {inputs.shape[1:]}, but the model takes {description.shape}. "
            "Save them as the training data was saved."
        )
    units.compare(inputs, description.units, description.columns, source)
    return inputs


def _test_data(args: argparse.Namespace, trained: _trained.Trained) -> Split:
    _, description, settings = trained
    if not (source := args.data or (settings and settings.data)):
        raise ValueError(f"{args.run} does not say where its data is. Pass --data.")
    found = load.read(source, description.wanted._replace(label=args.label or description.label))
    own = None
    with contextlib.suppress(ValueError):  # Data to evaluate on need not be fit for training.
        own = load.as_dataset(found, source) if settings else None
    if own and settings and own.checksum() == settings.data_checksum:
        inputs, classes = own.test
        print(f"The run's test split: {len(classes):,} examples")
    else:
        inputs, classes = found.splits[-1].inputs, labels.encode(found.splits[-1].labels, description.classes, source)
        if len(found.splits) == 1 and not args.data:
            raise ValueError(f"{source} has changed, so the run's test split is lost. Pass it or other data as --data.")
        part = "The test split" if len(found.splits) > 1 else "All"
        print(f"{part} of {source}: {len(classes):,} examples. Any that the model was trained on will flatter it.")
    if found.pictures:
        return Split(_from_pictures(inputs, description, source), classes)
    return Split(_fitted(inputs, found.columns, description, source), classes)


def _draw(args: argparse.Namespace, truth: np.ndarray, predicted: np.ndarray, description: Description) -> None:
    path = args.plot or (args.run / "confusion.png" if args.run.is_dir() else args.run.with_suffix(".confusion.png"))
    try:
        if not (args.plot or _plot.may_write(path)):
            raise FileExistsError(f"{path} is not ours to replace")
        _plot.confusion(truth, predicted, description.classes.names, path)
    except OSError as error:  # The figures are still worth printing.
        warn(f"the confusion matrix was not drawn ({error}). Name another file with --plot.")
    else:
        print(f"Confusion matrix drawn in {path}")


def evaluate(args: argparse.Namespace) -> None:
    if args.frozen and args.run.is_file():
        raise ValueError("--frozen compares a file with its run. Name the run's folder, or leave --frozen out.")
    model, description, _ = trained = _trained.load(args.run, args.model, args.data)
    inputs, truth = _test_data(args, trained)
    predicted = _classifier.probabilities(model, description, inputs).argmax(1)
    if args.frozen:
        before = predicted
        predicted = _classifier.probabilities(bnn.load(args.frozen, model), description, inputs).argmax(1)
        print(f"Same prediction as the trained model: {np.sum(predicted == before)} of {len(truth)}")
    _report.print_accuracies(truth, predicted, description)
    _draw(args, truth, predicted, description)
    print(f"Test accuracy: {np.mean(predicted == truth):.2%}")


def _read_file(path: Path, description: Description) -> tuple[list[str], np.ndarray]:
    """A table or an array, and a name for each of its examples."""
    columns: Names | None
    if path.suffix.lower() in table.SUFFIXES:
        inputs, _, columns, lines = table.read(path, description.wanted._replace(label=None))
        return [f"{path}:{line}" for line in lines], _fitted(inputs, columns, description, path)
    inputs, columns = arrays.read_unlabelled(path)
    if inputs.shape in (description.shape, description.shape[:2]):  # One example, with no axis for the count.
        inputs = inputs[None]
    inputs = _fitted(arrays.as_inputs(inputs, path), columns, description, path)
    return [f"{path}[{row}]" for row in range(len(inputs))], inputs


def _examples(paths: list[Path], description: Description) -> Iterator[tuple[list[str], np.ndarray]]:
    """In order. Pictures that follow each other share a batch."""

    def is_picture(path: str) -> bool:
        return Path(path).suffix.lower() not in (*table.SUFFIXES, ".npy", ".npz")

    files = [file for path in paths for file in (folders.pictures_in(path) if path.is_dir() else [str(path)])]
    for are_pictures, group in itertools.groupby(files, is_picture):
        while batch := list(itertools.islice(group, _PICTURES_AT_ONCE if are_pictures else 1)):
            if are_pictures:
                images = pictures.read(batch, description.wanted.shape)
                yield batch, _from_pictures(images, description, batch[0])
            else:
                yield _read_file(Path(batch[0]), description)


def predict(args: argparse.Namespace) -> None:
    if missing := [path for path in args.inputs if not path.exists()]:
        raise FileNotFoundError(f"There is no {some(missing)}. Name pictures, folders, or .csv, .npy or .npz files.")
    model, description, _ = _trained.load(args.run, args.model, args.data)
    for names, inputs in _examples(args.inputs, description):
        for name, row in zip(names, _classifier.probabilities(model, description, inputs), strict=True):
            print(*map(_report.as_text, (name, description.classes.names[row.argmax()])), f"{row.max():.4f}", sep="\t")


def export(args: argparse.Namespace) -> None:
    if args.run.is_file():
        raise ValueError(f"{args.run} is a file. Name the run's folder first, and then the file to write.")
    model, description, _ = _trained.load(args.run, args.model, args.data)
    if description.in_float:
        raise ValueError(f"{args.run} was trained with --float, so it has no bits to export. Pass it as a --teacher.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".* was not checked")
        _exported.write(args.file, model, description, sample := description.sample(16))
    messages = [str(each.message) for each in caught]
    for message in messages:
        warn(message)
    header = f" and {args.file.with_suffix('.h')}" if args.file.suffix.lower() == ".c" else ""
    unchecked = any(" was not checked" in message for message in messages)
    checked = "" if unchecked else f", and checked it on {len(sample)} synthetic inputs"
    print(f"Wrote {args.file} ({args.file.stat().st_size:,} bytes){header}{checked}.")
