"""NumPy's files, and the checks that any array of inputs must pass."""

import contextlib
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import numpy as np

from bamsprod_optax.training._data import mapped, memory
from bamsprod_optax.training._data.examples import Contents, Names, Split, chunks
from bamsprod_optax.training._messages import warn

_LAYOUTS = (
    ("images", "labels", "test_images", "test_labels"),
    ("x_train", "y_train", "x_test", "y_test"),
    ("features", "labels", "test_features", "test_labels"),
    ("x", "y", "x_test", "y_test"),
)


def as_inputs(inputs: np.ndarray, source: object) -> np.ndarray:
    """Checks an array of inputs, and gives one with three axes a fourth."""
    if inputs.ndim not in (2, 3, 4) or 0 in inputs.shape:
        raise ValueError(
            f"{source}: the inputs have shape {inputs.shape}. "
            "Save them as (count, columns), (count, time, channels) or (count, height, width[, channels])."
        )
    if inputs.ndim == 4 and inputs.shape[1] <= 4 < inputs.shape[3]:
        raise ValueError(
            f"{source}: images of shape {inputs.shape} look channels-first. Save `images.transpose(0, 2, 3, 1)`."
        )
    is_bad = np.isinf if inputs.ndim == 2 else lambda x: ~np.isfinite(x)
    if inputs.dtype.kind not in "buif" or (inputs.dtype.kind == "f" and any(is_bad(x).any() for x in chunks(inputs))):
        raise ValueError(
            f"{source}: the inputs must hold numbers that are finite in float32. Only a table may have NaN for a "
            "missing value. Replace or remove the others."
        )
    return inputs[..., None] if inputs.ndim == 3 else inputs


def as_split(inputs: np.ndarray, labels: np.ndarray, source: object) -> Split:
    inputs = as_inputs(inputs, source)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "buif" and np.count_nonzero(labels) == len(labels):
        labels = labels.argmax(1) if (labels == 1).any(1).all() else labels
    if labels.ndim != 1:
        raise ValueError(f"{source}: the labels have shape {labels.shape}. Save one per example, or one-hot rows.")
    if len(inputs) != len(labels):
        raise ValueError(
            f"{source}: there are {len(inputs)} inputs but {len(labels)} labels. Use files that belong together."
        )
    return Split(inputs, labels)


@contextlib.contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged zip raises errors of many unrelated types.
        raise ValueError(
            f"{path} is not a whole {path.suffix or 'NumPy'} file of numbers or strings ({error}). "
            "Save it with `np.savez(path, images=..., labels=...)`, and names as `names.astype(str)`."
        ) from error


class _Archive:
    """An open `.npz`, whose keys may be in either case."""

    def __init__(self, path: Path, stack: contextlib.ExitStack):
        stream = stack.enter_context(path.open("rb"))
        with _naming_damage(path):
            self.path, self.file = path, np.lib.npyio.NpzFile(stream)
        self.zip = cast(zipfile.ZipFile, self.file.zip)
        self.keys = {key.lower(): key for key in sorted(self.file.files)}

    def _holds_pictures(self, member: zipfile.ZipInfo) -> bool:
        """Whether an array's header gives it more axes than a table has."""
        with _naming_damage(self.path), self.zip.open(member) as stream:
            is_first_version = np.lib.format.read_magic(stream) == (1, 0)
            header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            return len(header(stream)[0]) > 2

    def _read(self, member: zipfile.ZipInfo) -> np.ndarray:
        def extract(target: Path) -> None:
            with _naming_damage(self.path), self.zip.open(member) as stream, target.open("wb") as file:
                shutil.copyfileobj(stream, file)

        if mapped.is_large(member.file_size) and self._holds_pictures(member):
            file = mapped.convert_once(mapped.entry([self.path], member.filename), member.file_size, self.path, extract)
            with _naming_damage(self.path):
                return np.load(file, mmap_mode="r")
        memory.check(member.file_size, self.path, "Use fewer examples, a smaller dtype")
        with _naming_damage(self.path):
            return np.asarray(self.file[member.filename])

    def read(self, names: list[str]) -> list[np.ndarray]:
        members = {member.filename.removesuffix(".npy"): member for member in self.zip.infolist()}
        return [self._read(members[self.keys[name]]) for name in names]

    def strings(self, *names: str) -> Names | None:
        """Returns the first of these arrays that lists distinct strings. They are optional, so others are left out."""
        for name in filter(self.keys.__contains__, names):
            with contextlib.suppress(ValueError):
                (array,) = self.read([name])
                if array.ndim == 1 and array.dtype.kind in "SU" and len(set(array)) == len(array):
                    return tuple(array.astype(str).tolist())
            warn(f"{self.path}: `{name}` is left out. Save it as distinct strings, with `{name}.astype(str)`.")
        return None

    def columns(self, inputs: np.ndarray) -> Names | None:
        columns = self.strings("columns", "feature_names")
        return columns if columns and inputs.shape[1:] == (len(columns),) else None


def read_npz(path: Path) -> Contents:
    with contextlib.ExitStack() as stack:
        archive = _Archive(path, stack)
        if {"images", "x_train"} <= set(archive.file.files):
            raise ValueError(f"{path} holds both `images` and `x_train`. Save only the one to train on.")
        for layout in _LAYOUTS:
            names = [name for name in layout if name in archive.keys]
            # A test split under other names must not be replaced in silence.
            if len(names) == 4 or (names == list(layout[:2]) and not any("test" in key for key in archive.keys)):
                arrays = archive.read(names)
                splits = [as_split(*pair, path) for pair in zip(arrays[::2], arrays[1::2], strict=True)]
                columns, class_names = archive.columns(arrays[0]), archive.strings("class_names", "classes")
                may_be_windows = arrays[0].ndim == 3 and names[0] != "images"
                return Contents(splits, columns, class_names, may_be_windows=may_be_windows)
    raise ValueError(
        f"{path} holds {sorted(archive.file.files)}. It needs `images` and `labels`, and a test split must be both "
        "`test_images` and `test_labels`. For a table or sensor windows, write `features` in place of `images`."
    )


def read_unlabelled(path: Path) -> tuple[np.ndarray, Names | None]:
    """The inputs in an `.npy` or an `.npz`, and their columns' names."""
    if path.suffix.lower() == ".npy":
        with _naming_damage(path):
            return np.asarray(np.load(path, mmap_mode="r")), None
    with contextlib.ExitStack() as stack:
        archive = _Archive(path, stack)
        known = {name for layout in _LAYOUTS for name in layout[::2]}
        names = sorted(known & archive.keys.keys() or archive.keys)
        if len(names) != 1:
            raise ValueError(f"{path} holds {names}. Save just one array of inputs, as `images` or `features`.")
        (inputs,) = archive.read(names)
        return inputs, archive.columns(inputs)
