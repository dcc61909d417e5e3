"""MNIST and Fashion-MNIST: their idx files, and where to get them."""

import functools
import gzip
import hashlib
import http.client
import io
import math
import shutil
import struct
import urllib.request
import zlib
from pathlib import Path

import numpy as np

from bamsprod_optax.training._data import mapped
from bamsprod_optax.training._data.arrays import as_split
from bamsprod_optax.training._data.examples import Contents

_IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# The publishers' addresses, and the MD5 of each gzipped file.
PUBLISHED = {
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
    ),
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
    ),
}
_CLASSES = {
    "fashion-mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
}
_DEBIAN = Path("/usr/share/datasets")


def _copy(stream: io.BufferedIOBase, target: Path) -> None:
    with target.open("wb") as file:
        shutil.copyfileobj(stream, file)


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
            magic, *shape = struct.unpack(f">{rank + 1}I", stream.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise ValueError(f"{path} is not an idx file of {'images' if rank == 3 else 'labels'}. Check its name.")
            if mapped.is_large(size := math.prod(shape)):
                file = mapped.convert_once(mapped.entry([path], "idx"), size, path, functools.partial(_copy, stream))
                values = np.memmap(file, np.uint8, "r") if file.stat().st_size else np.zeros(0, np.uint8)
            else:
                values = np.frombuffer(stream.read(size + 1), np.uint8)  # To the end, where gzip checks.
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Download it again.") from error
    if values.size != size:
        raise ValueError(f"{path} is truncated or damaged: its size is not that of shape {shape}. Download it again.")
    return values.reshape(shape)


def _spellings(folder: Path, name: str) -> list[Path]:
    paths = (folder / spelling for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")))
    return [path for path in paths if path.is_file()]


def is_in(folder: Path) -> bool:
    return any(_spellings(folder, name) for name in _IDX_NAMES)


def read_folder(folder: Path) -> Contents:
    def read(name: str) -> np.ndarray:
        for path in _spellings(folder, name):
            return _read_idx(path, 3 if "images" in name else 1)
        raise FileNotFoundError(f"{folder} has no {name} or {name}.gz. Name the folder that holds the four idx files.")

    arrays = list(map(read, _IDX_NAMES))
    return Contents([as_split(arrays[0], arrays[1], folder), as_split(arrays[2], arrays[3], folder)])


def _download(name: str, folder: Path) -> Path:
    address, checksums = PUBLISHED[name]
    folder.mkdir(parents=True, exist_ok=True)
    for stem, checksum in zip(_IDX_NAMES, checksums, strict=True):
        path = folder / f"{stem}.gz"
        if path.exists() and hashlib.md5(path.read_bytes()).hexdigest() == checksum:
            continue
        advice = "Try again, or put the four idx files in a folder and pass it as --data."
        try:
            with urllib.request.urlopen(address + path.name, timeout=30) as response:
                data = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise OSError(f"Could not download {address}{path.name} ({error}). {advice}") from error
        if hashlib.md5(data).hexdigest() != checksum:
            raise ValueError(f"{address}{path.name} does not match the publisher's checksum. {advice}")
        path.write_bytes(data)
    return folder


def read_published(name: str) -> Contents:
    installed, cache = _DEBIAN / name, Path.home() / ".cache" / "bamsprod" / name
    contents = read_folder(installed if installed.is_dir() else _download(name, cache))
    return contents._replace(class_names=_CLASSES.get(name))
