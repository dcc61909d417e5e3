"""Exported files that also hold their classifier's description."""

import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._classifier import Description
from bamsprod_optax.training._run import replace

KEY = "classifier"


def _checksum(text: str) -> str:
    return str(zlib.crc32(text.encode()))


def _describe(path: Path, text: str) -> None:
    if path.suffix.lower() == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() | {KEY: text, f"{KEY}_crc32": _checksum(text)}
            data = safetensors.numpy.save({name: file.get_tensor(name) for name in file.keys()}, metadata)  # noqa: SIM118
        path.write_bytes(data)
    elif path.suffix.lower() == ".onnx":
        import onnx  # In its own extra, which `export` has asked for by now.

        model = onnx.load_from_string(path.read_bytes())
        model.metadata_props.add(key=KEY, value=text)
        path.write_bytes(model.SerializeToString())
    else:  # `jax.export` has no place for it, but reads past what follows its own data.
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr(zipfile.ZipInfo(f"{KEY}.json"), text)


def write(path: Path, model: nnx.Module, description: Description, sample: np.ndarray) -> None:
    if path.suffix.lower() == ".c":
        bnn.export(model, path, sample, class_names=[name or "" for name in description.classes.names])
        header = path.with_suffix(".h")
        text = description.to_json().replace("/", r"\u002f")  # It must not end the comment.
        replace(header, header.read_bytes() + f"\n/* {KEY}: {text} */\n".encode())
        return
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder) / path.name
        try:
            bnn.export(model, scratch, sample)
        except ValueError as error:
            raise ValueError(str(error).replace(str(scratch), str(path))) from error
        _describe(scratch, description.to_json())
        replace(path, scratch.read_bytes())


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
