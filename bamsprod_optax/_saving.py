"""Writes files without losing anything: atomically, and never over another program's."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

PRODUCER = "bamsprod-optax"  # Every exported format records it.


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which takes the place of `path` only if the block succeeds."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        scratch = Path(folder) / path.name
        yield scratch
        if scratch.is_file():
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
        scratch.replace(path)


def write_text(path: Path, text: str) -> None:
    """Replaces a text file atomically."""
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())


def delete(path: Path) -> None:
    """Deletes a file, if it exists. It is emptied first: Google Drive's trash would keep it, and count its size."""
    with contextlib.suppress(OSError):
        if not path.is_symlink() and path.stat().st_nlink == 1:  # A link's contents have another name too.
            path.write_bytes(b"")
    path.unlink(missing_ok=True)


def first_bytes(path: Path) -> bytes:
    """The start of a file, where most formats name their producer."""
    with path.open("rb") as file:
        return file.read(256)


def refuse_foreign(path: Path, is_ours: Callable[[Path], bool]) -> None:
    """Raises if writing `path` would destroy something that this package did not write."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_ours(path)):
        raise FileExistsError(
            f"{path} exists, and is not marked as written by {PRODUCER}, so it is kept. "
            "Choose another name, or delete it."
        )
