"""Writes a frozen model in one of three formats, and runs the file before it keeps it."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy import files, loading, one_device, onnx, stablehlo
from bamsprod_optax._deploy.frozen import FrozenModel, freeze
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network


def _write_graph(exporter: ModuleType, frozen: FrozenModel, path: Path, sample: Call, arrays: Arrays) -> Any:
    """Every exporter reads the same traced graph, whose batch size is free."""

    def convert(stored: Arrays, sample: Call) -> bytes:
        free = sample.with_batch(*jax.export.symbolic_shape("batch"))
        try:
            jaxpr, result = jax.make_jaxpr(functools.partial(frozen._program.run, stored), return_shape=True)(free)
        except Exception as error:  # The model's own code may refuse a symbolic size in any way.
            raise ValueError(
                "The model does not run with a free batch size. The batch must be the first axis of the inputs, "
                f"and the model must read it as `x.shape[0]`, not `len(x)`. JAX says: {error}"
            ) from error
        return exporter.convert(jaxpr, free, result)

    path.write_bytes(one_device.call(convert, one_device.mesh_axes(arrays), frozen.arrays, sample))
    return exporter.run(path.read_bytes(), sample.arrays)


def _write_safetensors(frozen: FrozenModel, path: Path, sample: Call, arrays: Arrays) -> Any:
    frozen.save(path)
    loaded = loading.load(path, frozen._program.network, arrays, sample, check_outputs=False)
    return loaded._program.compiled(loaded.arrays, sample)


_WRITERS: dict[str, Callable[..., Any]] = {
    ".safetensors": _write_safetensors,
    ".stablehlo": functools.partial(_write_graph, stablehlo),
    ".onnx": functools.partial(_write_graph, onnx),
}


def _check(expected: Any, actual: Any, path: Path) -> None:
    for trained, exported in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        real = jnp.issubdtype(trained.dtype, jnp.floating)
        tolerance = max(1e-4, 4 * float(jnp.finfo(trained.dtype).eps)) if real else 0
        trained, exported = np.asarray(trained, np.float64), np.asarray(exported, np.float64)
        largest = np.abs(trained[np.isfinite(trained)]).max(initial=0)
        agree = trained.shape == exported.shape and np.isclose(exported, trained, 0, tolerance * largest)
        if not np.all(agree):
            raise ValueError(
                f"{path} was not written: {1 - np.mean(agree):.1%} of its outputs differ from the trained model's. "
                "Look for NaN in the sample, and for code whose result depends on the number of devices. "
                "Rounding just before a sign can also do it, rarely: then another sample will pass."
            )


def export(path: str | os.PathLike[str], network: Network, arrays: Arrays, sample: Call | None) -> None:
    path = Path(path)
    if path.suffix.lower() not in _WRITERS:
        raise ValueError(f"{path} names no known format. End it with one of {', '.join(_WRITERS)}.")
    if sample is None or not sample.examples:
        raise ValueError("`export` checks the file on sample inputs. Pass a batch of them after the path.")
    sample = jax.tree.map(jnp.asarray, sample)
    frozen = freeze(network, arrays, sample)
    with files.replacing(path) as scratch:
        actual = _WRITERS[path.suffix.lower()](frozen, scratch, sample, arrays)
        _check(jax.jit(lambda arrays, sample: network.apply(arrays, sample)[0])(arrays, sample), actual, path)
