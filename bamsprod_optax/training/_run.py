"""A run's folder: who may write in it, its settings and its log."""

import contextlib
import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import jax
import numpy as np

from bamsprod_optax.training._recipes import RECIPES

VERSION = 5
_WRITTEN = "checkpoints", "metrics.jsonl", "training.png"
_LOCK = ".bamsprod.lock"


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Saved as `settings.json`. A field added later needs a default, so that older runs still open."""

    recipe: str
    data: str = dataclasses.field(compare=False)  # The data may move. Its checksum identifies it.
    data_checksum: int
    steps: int
    batch_size: int
    learning_rate: float | None  # `bamsprod`'s, or None for an optimizer that takes none
    seed: int
    model: str | None = None
    in_float: bool = False
    augment: tuple[str, ...] = ()
    teacher_checksum: int | None = None
    version: int = dataclasses.field(default=2, compare=False)  # Versions 1 and 2 did not store it.
    language: dict[str, Any] | None = None  # a language model's own flags

    def __post_init__(self) -> None:
        object.__setattr__(self, "augment", tuple(self.augment))
        if self.recipe not in (["lm"] if self.language else RECIPES):
            raise ValueError(f"there is no recipe {self.recipe!r}")
        if self.version > VERSION:
            raise ValueError(f"its version is {self.version}")

    @property
    def began_with_auto_muon(self) -> bool:
        """Whether the run's stored optimizer state is `auto_muon`'s, the default before version 5."""
        return self.learning_rate is None and self.version < 5

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        path = folder / "settings.json"
        if not path.is_file():
            raise FileNotFoundError(f"{folder} holds no run. Name the folder that `bamsprod train` printed.")
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{path} is damaged, another program's or from a newer release ({error}). "
                "Restore it, use another folder, or upgrade."
            ) from error

    def write(self, folder: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "language" or value}
        replace(folder / "settings.json", (json.dumps(fields, indent=2) + "\n").encode())

    def _compared(self) -> dict[str, Any]:
        fields = {field.name: vars(self)[field.name] for field in dataclasses.fields(self) if field.compare}
        language = fields.pop("language")
        return fields | (language or {})

    def difference(self, other: "Settings") -> str | None:
        for name, ours in self._compared().items():
            if ours != (theirs := other._compared().get(name)):
                return f"whose {name} is {ours}, not {theirs}"
        return None

    def agreed_with(self, folder: Path) -> "Settings":
        """Returns the settings saved in `folder`, if there are any, and raises if they differ."""
        saved = Settings.read(folder) if (folder / "settings.json").exists() else self
        if difference := saved.difference(self):
            raise ValueError(
                f"{folder} holds a run {difference}. Repeat its settings to resume it, or choose another --out."
            )
        return saved

    def rows(self, count: int, step: int) -> np.ndarray:
        """Which of `count` examples a step trains on."""
        epochs, places = np.divmod(step * self.batch_size + np.arange(self.batch_size), count)
        return np.concatenate(
            [_shuffled(count, self.seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]
        )


def check_batch_size(batch_size: int) -> None:
    if batch_size % jax.device_count():
        raise ValueError(f"--batch-size must be a multiple of the {jax.device_count()} devices, not {batch_size}.")


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps other trainers out. The system releases the lock when its process dies."""
    if (folder / "settings.json").exists():
        Settings.read(folder)
    elif taken := [name for name in _WRITTEN if os.path.lexists(folder / name)]:
        raise FileExistsError(
            f"{folder} holds no run, but has {' and '.join(taken)}, which a run would overwrite. Choose another --out."
        )
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise OSError(f"Another trainer is using {folder}. Wait for it, stop it, or choose another --out.") from None
    try:
        with lock:
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # While it is held, so that no other trainer's lock is removed.
                    (folder / _LOCK).unlink()
    finally:
        with contextlib.suppress(OSError):  # A run that never began leaves nothing.
            for path in created:
                path.rmdir()


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or move it away to start a new log.") from error


def log(folder: Path, step: int, values: dict[str, Any]) -> None:
    """Adds a line, and drops any that an interrupted run wrote at or after `step`."""
    # JSON has no NaN.
    record = {"step": step} | {name: float(value) if np.isfinite(value) else None for name, value in values.items()}
    records = [*(earlier for earlier in read_log(folder) if earlier["step"] < step), record]
    replace(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in records).encode())


def replace(path: Path, data: bytes) -> None:
    """Whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as scratch:
        with Path(scratch, "file").open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        Path(scratch, "file").replace(path)
