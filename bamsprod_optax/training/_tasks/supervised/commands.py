"""`bamsprod evaluate`, `predict` and `export`, for classification and regression."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._data import arrays, folders, load, pictures, table
from bamsprod_optax.training._data.examples import Names, ReadOptions, Split
from bamsprod_optax.training._messages import listed, printable, warn
from bamsprod_optax.training._tasks.supervised import exported, plot, trained
from bamsprod_optax.training._tasks.supervised.description import Description
from bamsprod_optax.training._tasks.supervised.model import outputs_of

_PICTURES_AT_ONCE = 1000


def _from_pictures(images: np.ndarray, description: Description, source: object) -> np.ndarray:
    """Converts picture files' values to the units of the training data."""
    if description.black_and_white is None:
        raise ValueError(
            f"The model takes inputs of shape {description.shape}, not pictures like {source}. "
            "Pass a .csv, .npy or .npz file."
        )
    black, white = description.black_and_white
    return images if (black, white) == (0, 255) else images[:] * np.float32((white - black) / 255) + np.float32(black)


def _from_arrays(inputs: np.ndarray, columns: Names | None, description: Description, source: object) -> np.ndarray:
    """Puts named columns into the model's order, and checks the shape and the units."""
    if columns and description.columns and columns != description.columns:
        if missing := [name for name in description.columns if name not in columns]:
            raise ValueError(
                f"{source} has no column {listed(missing)}. The model needs {listed(description.columns, 20)}."
            )
        inputs = inputs[:, [columns.index(name) for name in description.columns]]
    if inputs.shape[1:] != description.shape:
        raise ValueError(
            f"{source} holds inputs of shape {inputs.shape[1:]}, but the model takes {description.shape}. "
            "Save them as the training data was saved."
        )
    description.check_inputs(inputs, source)
    return inputs


def _test_data(run: Path, opened: trained.Trained, data: str | None, options: ReadOptions) -> Split:
    """The run's own test split, or else the test split or the whole of other data."""
    _, description, settings = opened
    if not (source := data or (settings and settings.data)):
        raise ValueError(f"{run} does not say where its data is. Pass --data.")
    contents, own = load.read(source, options), None
    with contextlib.suppress(ValueError):  # Data to evaluate on need not be fit for training.
        own = load.as_dataset(contents, source, options.task) if settings else None
    if own and settings and own.checksum() == settings.data_checksum and own.classes == description.classes:
        inputs, labels = own.test
        print(f"The run's test split: {len(labels):,} examples")
    else:
        inputs, labels = load.with_encoded_labels(contents, description.classes, source)[-1]
        if len(contents.splits) == 1 and not data:
            raise ValueError(f"{source} has changed, so the run's test split is lost. Pass it or other data as --data.")
        part = "The test split" if len(contents.splits) > 1 else "All"
        print(f"{part} of {source}: {len(labels):,} examples. Any training examples among them inflate the score.")
    if contents.from_picture_files:
        return Split(_from_pictures(inputs, description, source), labels)
    return Split(_from_arrays(inputs, contents.columns, description, source), labels)


def evaluate(
    run: Path,
    data: str | None,
    model: str | None,
    label: str | None,
    decimal: str | None,
    frozen: Path | None,
    plot_file: Path | None,
) -> dict[str, Any]:
    if frozen and run.is_file():
        raise ValueError("--frozen compares a file with its run. Name the run's folder, or leave --frozen out.")
    network, description, _ = opened = trained.load(run, model, data)
    options = description.read_options._replace(label=label or description.label, decimal=decimal)
    (inputs, labels), task = _test_data(run, opened, data, options), description.task
    outputs = outputs_of(network, inputs)
    if frozen:
        before, outputs = task.predictions(outputs), outputs_of(bnn.load(frozen, network), inputs)
        print(f"Same prediction as the trained model: {np.sum(task.predictions(outputs) == before)} of {len(labels)}")
    task.print_details(outputs, labels)
    path = plot_file or (run / task.picture if run.is_dir() else run.with_suffix(f".{task.picture}"))
    try:
        if not (plot_file or plot.may_write(path)):
            raise FileExistsError(f"{path} is not ours to replace")
        task.draw(outputs, labels, path)
    except OSError as error:  # The score is still worth printing.
        warn(f"nothing was drawn ({error}). Name another file with --plot.")
    return task.print_score(outputs, labels)


def _read_file(path: Path, description: Description, options: ReadOptions) -> tuple[list[str], np.ndarray]:
    """Returns a name for each example in a table or an array, and their inputs."""
    if path.suffix.lower() in table.SUFFIXES:
        contents, lines = table.read_unlabelled(path, options)
        if contents.cell_types and any(contents.cell_types.categories) and not description.columns:
            raise ValueError(f"{path} holds text, but the model takes only numbers. Remove those columns.")
        inputs, columns, names = contents.splits[0].inputs, contents.columns, [f"{path}:{line}" for line in lines]
    else:
        inputs, columns = arrays.read_unlabelled(path)
        if inputs.shape in (description.shape, description.shape[:2]):  # One example, with no axis for the count.
            inputs = inputs[None]
        inputs = arrays.as_inputs(inputs, path)
        names = [f"{path}[{row}]" for row in range(len(inputs))]
    return names, _from_arrays(inputs, columns, description, path)


def _batches(
    paths: list[Path], description: Description, options: ReadOptions
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yields names and inputs, in order. Pictures that follow each other share a batch."""

    def is_picture(path: str) -> bool:
        return Path(path).suffix.lower() not in (*table.SUFFIXES, ".npy", ".npz")

    files = [file for path in paths for file in (folders.pictures_in(path) if path.is_dir() else [str(path)])]
    for are_pictures, group in itertools.groupby(files, is_picture):
        while batch := list(itertools.islice(group, _PICTURES_AT_ONCE if are_pictures else 1)):
            if are_pictures:
                images = pictures.read(batch, options.shape, options.eight_bit)
                yield batch, _from_pictures(images, description, batch[0])
            else:
                yield _read_file(Path(batch[0]), description, options)


def predict(run: Path, inputs: list[Path], data: str | None, model: str | None, decimal: str | None) -> dict[str, Any]:
    if missing := [path for path in inputs if not path.exists()]:
        raise FileNotFoundError(f"There is no {listed(missing)}. Name pictures, folders, or .csv, .npy or .npz files.")
    network, description, _ = trained.load(run, model, data)
    rows = []
    for names, batch in _batches(inputs, description, description.read_options._replace(decimal=decimal)):
        for name, cells in zip(names, description.task.cells(outputs_of(network, batch)), strict=True):
            print(*map(printable, (name, *cells)), sep="\t")
            rows.append((name, *cells[:-1], float(str(cells[-1]))))
    return {"predictions": rows}


def export(run: Path, file: Path, data: str | None, model: str | None, no_check: bool) -> dict[str, Any]:
    if run.is_file():
        raise ValueError(f"{run} is a file. Name the run's folder first, and then the file to write.")
    network, description, _ = trained.load(run, model, data)
    if description.in_float:
        raise ValueError(f"{run} was trained with --float, so it has no bits to export. Pass it as a --teacher.")
    if description.real_weights:
        raise ValueError(f"{run} was trained with --real-weights, so it has no bits to export. Pass it as --init.")
    exported.write(file, network, description, sample := description.sample(16), check=not no_check)
    header = f" and {file.with_suffix('.h')}" if file.suffix.lower() == ".c" else ""
    checked = "" if no_check else f", and checked it on {len(sample)} synthetic inputs"
    print(f"Wrote {file} ({file.stat().st_size:,} bytes){header}{checked}.")
    return {"file": file}
