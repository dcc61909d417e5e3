"""A run's folder: its lock and its log."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._runs.settings import Settings

LOG, PLOT = "metrics.jsonl", "training.png"
_LOCK = ".bamsprod.lock"


@contextlib.contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keeps other trainers out of a folder. The system releases the lock when its process dies."""
    if (folder / "settings.json").exists():
        Settings.read(folder)
    elif taken := [name for name in ("checkpoints", LOG, PLOT) if os.path.lexists(folder / name)]:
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
        with contextlib.suppress(OSError):  # A run that never began leaves no empty folders.
            for path in created:
                path.rmdir()


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / LOG
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or move it away to start a new log.") from error


def write_log(folder: Path, records: list[dict[str, Any]]) -> None:
    _saving.write_text(folder / LOG, "".join(json.dumps(record) + "\n" for record in records))


def log_record(step: int, values: dict[str, Any]) -> dict[str, Any]:
    """One line of the log. JSON has no NaN, so that is written as null."""
    return {"step": step} | {name: float(value) if np.isfinite(value) else None for name, value in values.items()}
