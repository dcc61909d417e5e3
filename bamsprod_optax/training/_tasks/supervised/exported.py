"""Exported files that also hold their model's description."""

import zlib
from pathlib import Path

import numpy as np
import safetensors
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised.description import Description

KEY = "classifier"


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def write(path: Path, model: nnx.Module, description: Description, sample: np.ndarray, check: bool = True) -> None:
    suffix, text = path.suffix.lower(), description.to_json()
    metadata = {f"{KEY}.json" if suffix == ".stablehlo" else KEY: text}
    if suffix == ".safetensors":
        metadata[f"{KEY}_crc32"] = _checksum(text)
    classes = description.classes if suffix == ".c" else None
    names = {"class_names": [name or "" for name in classes.names]} if classes else {}
    bnn.export(model, path, sample, metadata=metadata, check_outputs=check, **names)


def read_description(path: Path) -> Description:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated, or not a safetensors file ({error}). Name a run's folder, "
            "or the .safetensors file that `bamsprod export` wrote."
        ) from error
    if KEY not in metadata:
        raise ValueError(f"{path} does not say what its classes and inputs are. Write it with `bamsprod export`.")
    if metadata.get(f"{KEY}_crc32") != _checksum(metadata[KEY]):
        raise ValueError(f"{path} is damaged: its checksum does not match. Copy or export it again.")
    return Description.from_json(metadata[KEY], path)
