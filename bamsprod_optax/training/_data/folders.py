"""A folder of pictures with one sub-folder per class, with or without folders for the splits above them."""

import itertools
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from bamsprod_optax.training._data import pictures
from bamsprod_optax.training._data.examples import Contents, ReadOptions, Split
from bamsprod_optax.training._messages import listed, warn

_SYSTEM = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir", "$recycle.bin"}
# The word in a folder's name that says which split it holds, with the best test split first.
_ROLES = {"train": "train(ing)?", "test": "test(ing)?", "validation": "val(id(ation)?)?|dev|eval(uation)?"}


def _raise(error: OSError) -> None:
    raise error


def _is_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM


def pictures_in(folder: Path) -> list[str]:
    """Lists the pictures at any depth, in a fixed order. Strings take far less memory than `Path`s."""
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
        warn(f"left out, as not PNG, JPEG, BMP, GIF, WebP or TIFF: {listed(sorted(others), 3)}.")
    if not found:
        raise ValueError(f"{folder} holds no pictures and no idx files. Name a folder that does.")
    return sorted(found, key=lambda path: unicodedata.normalize("NFC", path))  # macOS stores accents otherwise.


def _role(folder: str) -> str | None:
    """The split that a name such as `training_set`, `seg_test` or `Val2017` stands for."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", folder)]
    roles = [role for role, word in _ROLES.items() if any(re.fullmatch(f"({word})(set|data)?", w) for w in words)]
    return roles[0] if len(roles) == 1 else None


def _top_folders(root: Path, paths: list[str]) -> list[tuple[str, ...]]:
    """The first two folders above each picture. Unzipping often leaves `train/train/cat/`, which is `train/cat/`."""
    start = os.path.join(root, "")
    places = [tuple(unicodedata.normalize("NFC", path.removeprefix(start)).split(os.sep)[:-1][:3]) for path in paths]
    single = {place[0] for place in set(places) if place and (len(place) < 3 or place[1] != place[0])}
    short = {place: place[:2] if not place or place[0] in single else place[1:] for place in set(places)}
    return [short[place] for place in places]


def _class_depth(root: Path, inner: dict[str, set[str]], options: ReadOptions) -> int:
    """Whether the top folders are classes (1) or splits (2). `inner` has the sub-folders of each."""
    if options.class_depth:
        return options.class_depth
    if known := set(options.class_names):
        if known >= inner.keys():
            return 1
        if known & set().union(*inner.values()):
            return 2
    roles = {top: _role(top) for top in inner}
    # Splits repeat their class folders. Sub-folders that are themselves splits, as in cat/train/, are no classes.
    repeating = [
        (top, other)
        for top, other in itertools.permutations(inner, 2)
        if len(inner[top]) > 1 and inner[other] & inner[top] and not all(map(_role, inner[top]))
    ]
    is_named = any(roles[top] == "train" and inner[top] for top in inner) and all(roles.values())
    if is_named or any(roles[top] == "train" and roles[other] for top, other in repeating):
        return 2
    if all(roles.values()) and not any(inner.values()):
        raise ValueError(
            f"{root} holds {listed(inner)}, with no classes in them. Put the pictures in one sub-folder per class, "
            "or pass `--class-depth 1` if these are the classes."
        )
    if repeating or all(roles.values()) or any(roles[top] == "train" and inner[top] for top in inner):
        example = next(f"{top}/{min(inner[top])}" for top in (*(pair[0] for pair in repeating), *inner) if inner[top])
        raise ValueError(
            f"In {root}, {listed(inner)} could be splits or classes. If the class of {example}/ is the first folder, "
            "pass `--class-depth 1`. If it is the second, pass `--class-depth 2`, or name the splits train and test."
        )
    return 1


def _split_folders(inner: dict[str, set[str]]) -> list[list[str]]:
    """The top folders of the training and the test split, or if they are not named so, one list of them all."""
    nested = [top for top in sorted(inner) if inner[top]]
    train, *tests = ([top for top in nested if _role(top) == role] for role in _ROLES)
    return [train, next(filter(None, tests))] if train and any(tests) else [nested]


def read(root: Path, options: ReadOptions) -> Contents:
    paths, inner = pictures_in(root), defaultdict[str, set[str]](set)
    places = _top_folders(root, paths)
    for top, *below in filter(None, dict.fromkeys(places)):
        inner[top].update(below)
    depth = _class_depth(root, inner, options) if inner else 1
    splits = [set(tops) for tops in ([list(inner)] if depth == 1 else _split_folders(inner))]
    groups = [[row for row, place in enumerate(places) if len(place) >= depth and place[0] in tops] for tops in splits]
    if not groups[0]:
        raise ValueError(f"The pictures in {root} have no classes. Put them in one sub-folder per class.")
    if unused := sorted(set(range(len(paths))).difference(*groups)):
        where = "" if depth == 1 else f" in {listed(sorted(set().union(*splits)))}"
        warn(f"left out, as not in a class's folder{where}: {listed((paths[row] for row in unused), 3)}.")
    images = pictures.read_or_map([paths[row] for group in groups for row in group], options.shape, options.eight_bit)
    labels = [np.array([places[row][depth - 1] for row in group]) for group in groups]
    return Contents(list(map(Split, np.split(images, [len(groups[0])]), labels)), from_picture_files=True)
