"""A folder of pictures with one sub-folder per class, with or without `train/` and `test/` above."""

import os
import unicodedata
from pathlib import Path

import numpy as np

from bamsprod_optax.training._data import pictures
from bamsprod_optax.training._data.examples import Found, Shape, Split, some, warn

_SYSTEM = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def _raise(error: OSError) -> None:
    raise error


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM


def pictures_in(folder: Path) -> list[str]:
    """At any depth, in an order that the file system does not decide. Strings take far less memory than paths."""
    found: list[str] = []
    others: list[str] = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if "settings.json" in files and "checkpoints" in folders:  # A run, whose plots are not data.
            folders.remove("checkpoints")
            files = []
        if any(Path(parent).samefile(above) for above in Path(parent).parents if above.is_relative_to(folder)):
            raise ValueError(f"{parent} links to a folder above it. Remove the link.")
        folders[:] = filter(_is_users, folders)
        for name in filter(_is_users, files):
            (found if Path(name).suffix.lower() in pictures.SUFFIXES else others).append(os.path.join(parent, name))
    if others:
        warn(f"left out, as not PNG, JPEG, BMP, GIF, WebP or TIFF: {some(sorted(others), 3)}.")
    if not found:
        raise ValueError(f"{folder} holds no pictures and no idx files. Name a folder that does.")
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path))  # macOS stores accents otherwise.


def _folders_between(root: Path, path: str) -> list[str]:
    start = os.path.join(root, "")
    return path.removeprefix(start).split(os.sep)[:-1] if path.startswith(start) else []


def _split_folders(folder: Path, paths: list[str]) -> list[Path]:
    """The folders whose sub-folders are classes. A `train/` that holds only pictures is a class itself."""
    places = {tuple(_folders_between(folder, path)[:2]) for path in paths} - {()}
    tops, nested = sorted({place[0] for place in places}), sorted({place[0] for place in places if place[1:]})
    train, tests = ([top for name in names for top in nested if top.lower() == name] for names in (_TRAIN, _TEST))
    if not train:
        if tests and len(tests) == len(tops):
            raise ValueError(f"{folder} has {tests[0]}/ but no train/. Name the folder that holds the classes.")
        return [folder]
    if unknown := [top for top in tops if top != train[0] and top.lower() not in _TEST]:
        raise ValueError(
            f"{folder} holds {train[0]}/ beside {some(unknown)}, so it could be a split or a class. "
            "Keep only train/ and test/ at the top, or rename the class."
        )
    return [folder / name for name in (train[0], *tests[:1])]


def read(folder: Path, shape: Shape) -> Found:
    paths = pictures_in(folder)
    roots = _split_folders(folder, paths)
    groups = [[path for path in paths if _folders_between(root, path)] for root in roots]
    if not groups[0]:
        raise ValueError(f"The pictures in {folder} have no classes. Put them in one sub-folder per class.")
    if unused := [path for path in paths if not any(_folders_between(root, path) for root in roots)]:
        where = " or ".join(f"{root.name}/" for root in roots)
        warn(f"left out, as not in a class's folder in {where}: {some(unused, 3)}.")
    images = np.split(pictures.read([path for group in groups for path in group], shape), [len(groups[0])])
    labels = [
        np.array([_folders_between(root, path)[0] for path in group]) for root, group in zip(roots, groups, strict=True)
    ]
    return Found(list(map(Split, images, labels)), pictures=True)
