"""Keeps large data on disk. It is converted once, into a cache, and then memory-mapped."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import filelock

from bamsprod_optax._saving import replacing
from bamsprod_optax.training._data import memory

LARGE = 2**28  # bytes
_VERSION = 1  # Raise it when a reader starts to give other numbers for the same file.

Sources = Sequence[str | Path]


def is_large(size: float) -> bool:
    """Whether this many bytes of data belong on disk."""
    return size > LARGE or not memory.fits(size)


def entry(sources: Sources, settings: object) -> Path:
    """Where the cache keeps these files, converted with these settings. Any change to a file changes the name."""
    state = hashlib.sha256(bytes([_VERSION]))
    for source in sources:
        status = os.stat(source)
        state.update(ascii((os.path.abspath(source), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    origin = hashlib.sha256(ascii((os.path.abspath(os.path.commonpath(sources)), settings)).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bamsprod", "converted")
    return cache / origin.hexdigest()[:16] / state.hexdigest()[:16] / "data"


def check_disk(size: float, folder: Path, what: object) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"{what} would take {size / 1e9:,.1f} GB as numbers, and {folder} has {free / 1e9:,.1f} GB free. "
            "Free some space, set XDG_CACHE_HOME to a folder on a larger disk, or use less data."
        )


def convert_once(path: Path, size: float, what: object, write: Callable[[Path], None]) -> Path:
    """Returns the `entry` at `path`. If it is new, `write` fills it, with about `size` bytes."""
    if path.exists():
        return path
    folder = path.parents[1]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "lock").acquire()  # Of several processes, one converts and the others wait.
    except OSError as error:
        raise OSError(f"{what} cannot be cached ({error}). Set XDG_CACHE_HOME to a folder you can write.") from error
    with lock:
        if not path.exists():
            for outdated in filter(Path.is_dir, list(folder.iterdir())):
                shutil.rmtree(outdated, ignore_errors=True)  # Windows keeps a file that another run has mapped.
            check_disk(size, folder, what)
            print(f"Converting {what} once, into {folder}", file=sys.stderr)
            with replacing(path) as scratch:
                write(scratch)
    return path
