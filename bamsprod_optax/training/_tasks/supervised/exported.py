"""Exported files that also hold their model's description."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from bamsprod_optax import _saving
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised.description import Description

KEY = "classifier"


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _add_description(path: Path, described: Path, text: str) -> None:
    """Writes a copy of the exported file at `path`, with `text` where its format has room."""
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() | {KEY: text, f"{KEY}_crc32": _checksum(text)}
            data = safetensors.numpy.save({name: file.get_tensor(name) for name in file.keys()}, metadata)  # noqa: SIM118
        described.write_bytes(data)
    elif path.suffix.lower() == ".onnx":
        import onnx  # In its own extra, which `export` has asked for by now.

        model = onnx.load_from_string(path.read_bytes())
        model.metadata_props.add(key=KEY, value=text)
        described.write_bytes(model.SerializeToString())
    elif path.suffix == ".h":
        text = text.replace("/", r"\u002f")  # It must not end the comment.
        described.write_bytes(path.read_bytes() + f"\n/* {KEY}: {text} */\n".encode())
    else:  # `jax.export` has no place for it, but reads past what follows its own data.
        described.write_bytes(path.read_bytes())
        with zipfile.ZipFile(described, "a") as archive:
            archive.writestr(zipfile.ZipInfo(f"{KEY}.json"), text)


def write(path: Path, model: nnx.Module, description: Description, sample: np.ndarray) -> None:
    is_c, classes = path.suffix.lower() == ".c", description.classes
    names = {"class_names": [name or "" for name in classes.names]} if is_c and classes else {}
    bnn.export(model, path, sample, **names)
    path = path.with_suffix(".h") if is_c else path
    with _saving.replacing(path) as described:
        _add_description(path, described, description.to_json())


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
