"""The safetensors file of a frozen model. docs/deployment.md describes the format."""

import contextlib
import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._checks import optional_import
from bamsprod_optax._deploy.folding import Fold

FORMAT, VERSION = _saving.PRODUCER, 3
_TEXTS = "folds", "layers", "rounding", "fingerprint"  # Version 1 has the first two.


class Contents(NamedTuple):
    arrays: dict[str, Any]
    folds: dict[str, Fold]
    settings: dict[str, dict[str, Any]]
    fingerprint: dict[str, Any] | None
    version: int = VERSION


def is_ours(path: Path) -> bool:
    """Whether a file is a frozen model."""
    safetensors = optional_import("safetensors", "export")
    with contextlib.suppress(safetensors.SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("format") == FORMAT
    return False


def _checksum(arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    value = zlib.crc32("".join(metadata.get(name, "") for name in _TEXTS).encode())
    for name in sorted(arrays):
        value = zlib.crc32(arrays[name].tobytes(), value)
    return str(value)


def write(path: str | os.PathLike[str], contents: Contents, extra: Mapping[str, str]) -> None:
    """Writes the file atomically, with the user's `extra` metadata."""
    if taken := extra.keys() & {*_TEXTS, "format", "version", "crc32"}:
        raise ValueError(f"The file's format uses the metadata key {min(taken)!r}. Choose another.")
    _saving.refuse_foreign(Path(path), is_ours)
    arrays = {name: np.array(array, order="C") for name, array in contents.arrays.items()}
    norms, rounding = ({layer: fold[field] for layer, fold in contents.folds.items()} for field in range(2))
    parts = norms, contents.settings, rounding, contents.fingerprint
    metadata = {name: json.dumps(part, separators=(",", ":")) for name, part in zip(_TEXTS, parts, strict=True)}
    metadata |= dict(format=FORMAT, version=str(VERSION), crc32=_checksum(arrays, metadata))
    data = optional_import("safetensors.numpy", "export").save(arrays, {**extra, **metadata})
    with _saving.replacing(path) as scratch:
        scratch.write_bytes(data)


def read(path: str | os.PathLike[str]) -> Contents:
    safetensors = optional_import("safetensors", "export")
    if not Path(path).is_file():
        raise FileNotFoundError(f"{path} is not a file. Pass the path that `save` or `export` was given.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError(f"{path} is a safetensors file, but not a frozen model. Write one with `export`.")
            if metadata.get("version", "") not in map(str, range(1, VERSION + 1)):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this release reads up to {VERSION}. "
                    "Upgrade bamsprod-optax."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or not a safetensors file ({error}). Copy or save it again.") from error
    if metadata.get("crc32") != _checksum(arrays, metadata):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or save it again.")
    norms, settings, rounding, fingerprint = (json.loads(metadata.get(name, "null")) for name in _TEXTS)
    dtypes = {layer: tuple(names) for layer, names in (rounding or {}).items() if names is not None}
    folds = {layer: Fold(norm, dtypes.get(layer)) for layer, norm in norms.items()}
    return Contents(arrays, folds, settings, fingerprint, int(metadata["version"]))
