"""Writes a model in one of four formats, and runs the file before it keeps it."""

import functools
import importlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._deploy import checking, frozen, loading, one_device, rounding
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network
from bamsprod_optax._quant.packed import is_packed, with_scaled_terms

# Each format's writer, which is imported when it is used.
_FORMATS = {".safetensors": "files", ".stablehlo": "stablehlo", ".onnx": "onnx.model", ".c": "c.export"}

_Run = Callable[[Arrays, Call], Any]


class _Trained(NamedTuple):
    """The model to export, and its sample."""

    network: Network
    arrays: Arrays
    sample: Call

    def run(self, arrays: Arrays, call: Call) -> Any:
        return self.network.apply(arrays, call)[0]

    def outputs_on_one_cpu(self, run: _Run, weights: Arrays, precision: str | None = "highest") -> list[Any]:
        axes = one_device.mesh_axes(self.arrays)
        with rounding.full_precision(precision):
            return jax.device_get(jax.tree.leaves(one_device.call(run, axes, weights, self.sample)))

    def outputs_on_cpus(self, run: _Run, weights: Arrays, precision: str | None = "highest") -> list[Any]:
        """The outputs of `run`. An accelerator rounds a latent product's operands, but not always a packed one's."""
        if jax.default_backend() != "cpu":
            return self.outputs_on_one_cpu(run, weights, precision)
        with rounding.full_precision(precision):  # The model can stay on its mesh.
            return jax.device_get(jax.tree.leaves(run(weights, self.sample)))

    def on_one_device(self, convert: Callable[..., Any], run: _Run, weights: Arrays) -> Any:
        """Calls `convert(function, sample)`, where the function is `run` with its `weights`."""

        def converted(weights: Arrays, sample: Call) -> Any:
            return convert(functools.partial(run, weights), sample)

        return one_device.call(converted, one_device.mesh_axes(self.arrays), weights, self.sample)

    def packed(self) -> Arrays:
        """The arrays with packed kernels. It refuses a model that is not a pure function."""
        packed = frozen.pack_trained(*self)
        Program.of(self.network, packed).check_stateless(self.network.trace(packed, self.sample))
        return packed

    def packed_as_trained(self) -> Arrays:
        """Packed arrays whose products round where the trained model's do.

        Under `SoftStart` or an undeclared quantizer, training sums scaled weights, so a sum of 0 may get either sign.
        """
        exact = {kernel.name for kernel in self.network.kernels.values() if kernel.exact}
        exact |= {name for name, array in self.arrays.items() if is_packed(array)}
        packed = self.packed()
        return packed | {name: with_scaled_terms(x) for name, x in packed.items() if is_packed(x) and name not in exact}


def _check(model: _Trained, path: Path, actual: Any) -> None:
    """Raises unless the file's outputs on the sample, `actual`, are the trained model's."""
    (_, arrays, sample), axes, suffix = model, one_device.mesh_axes(model.arrays), path.suffix.lower()
    # A file that JAX runs may keep excess precision, as the model does. Any other is held to strict arithmetic.
    if strict := suffix in (".c", ".onnx"):
        run = jax.jit(model.run, compiler_options={"xla_allow_excess_precision": False})
        expected = model.outputs_on_one_cpu(run, arrays)
    else:  # A .stablehlo file has the present precision built in.
        precision = jax.default_matmul_precision.value if suffix == ".stablehlo" else "highest"
        expected = model.outputs_on_cpus(jax.jit(model.run), arrays, precision)
    if any((y != y).any() for y in expected):
        raise ValueError(
            f"{path} was not written: the model gives NaN on the sample, so the file cannot be checked. "
            "Pass inputs on which it gives numbers."
        )

    def reruns(rows: np.ndarray) -> Iterator[list[Any]]:
        call = sample
        if strict and checking.count_rows(expected, sample.examples) > 4 * len(rows):  # It takes any batch size.
            call = jax.tree.map(lambda x: np.asarray(x)[rows] if x.shape[:1] == (sample.examples,) else x, sample)
            rows = np.arange(len(rows))
        for outputs in rounding.reruns(model.run, axes, model.packed_as_trained(), call, strict=strict):
            yield checking.select_rows(outputs, rows, call.examples)

    wrong = checking.wrong_rows(expected, jax.tree.leaves(actual), sample.examples, reruns)
    if wrong.any():
        raise ValueError(
            f"{path} was not written: for {wrong.sum()} of {len(wrong)} examples, its outputs differ from the "
            "trained model's. Look for infinity in the sample, and for code whose result depends on the number "
            "of devices. If rounding decides many signs in most of the examples, pass more of them, from real data."
        )


def differing_outputs(outputs: Any, network: Network, arrays: Arrays, sample: Call | None) -> np.ndarray:
    """For each example, whether `outputs` are not the model's, by the rule of `checking`."""
    if sample is None:
        raise ValueError("Pass the inputs that gave these outputs, after them.")
    model, axes = _Trained(network, arrays, sample), one_device.mesh_axes(arrays)

    def reruns(rows: np.ndarray) -> Iterator[list[Any]]:
        for rerun in rounding.reruns(model.run, axes, arrays, sample):
            yield checking.select_rows(rerun, rows, sample.examples)

    expected = model.outputs_on_one_cpu(jax.jit(model.run), arrays)
    return checking.wrong_rows(expected, jax.tree.leaves(outputs), sample.examples, reruns)


def _check_metadata(metadata: Any) -> None:
    def is_entry(key: object, text: object) -> bool:
        return isinstance(key, str) and isinstance(text, str) and bool(re.fullmatch(r"\w[\w.-]*", key, re.ASCII))

    if not (isinstance(metadata, Mapping) and all(is_entry(*entry) for entry in metadata.items())):
        raise TypeError("`metadata` must be a dict of strings, whose keys are made of ASCII letters, digits and `_.-`.")


def export(
    path: str | os.PathLike[str],
    open_model: Callable[[dict], tuple[Network, Arrays, Call | None]],
    kwargs: dict,
    metadata: Mapping[str, str] | None,
    check_outputs: bool,
) -> None:
    """Writes the file. `open_model` takes the model's keywords."""
    path, suffix = Path(path), Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise ValueError(f"{path} names no known format. End it with one of {', '.join(_FORMATS)}.")
    _check_metadata(metadata := {} if metadata is None else metadata)
    writer = importlib.import_module(f"bamsprod_optax._deploy.{_FORMATS[suffix]}")
    _saving.refuse_foreign(path, writer.is_ours)
    if suffix == ".c":
        writer.check_name(path)
    # With the other formats, every keyword is the model's.
    class_names = kwargs.pop("class_names", None) if suffix == ".c" else None
    network, arrays, sample = open_model(kwargs)
    if sample is None or not sample.examples:
        raise ValueError("`export` checks the file on sample inputs. Pass a batch of them after the path.")
    model = _Trained(network, arrays, jax.tree.map(jnp.asarray, sample))
    check = functools.partial(_check, model, path) if check_outputs else None
    if suffix == ".c":

        def lower() -> Any:
            return model.on_one_device(writer.convert, model.run, model.packed())

        return writer.write(path, lower, model.sample, metadata, class_names, check)
    with _saving.replacing(path) as scratch:
        if suffix == ".safetensors":
            frozen.save(frozen.freeze(*model), scratch, metadata)
            if check:
                loaded = loading.load(scratch, *model, check_outputs=False)
                check(model.outputs_on_cpus(loaded._runner.compiled, loaded.arrays))
            return
        convert = functools.partial(writer.convert, metadata=metadata)
        if suffix == ".onnx":
            scratch.write_bytes(model.on_one_device(convert, model.run, model.packed()))
        else:
            folded = frozen.freeze(*model)
            scratch.write_bytes(model.on_one_device(convert, folded._runner.program.run, folded.arrays))
        if check:
            with rounding.full_precision():
                outputs = writer.run(scratch.read_bytes(), model.sample.arrays)
            check(outputs)
