"""A digest of a frozen model's outputs on seeded synthetic inputs, by which `load` knows the same model."""

import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bamsprod_optax._deploy import one_device
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model.calls import Call, settings_in
from bamsprod_optax._model.network import Arrays

Fingerprint = dict[str, Any]  # JSON; docs/deployment.md lists its keys

_ROWS, _MOST_VALUES, _PROJECTIONS = 16, 2**22, 3
_CONTAINERS = {"tuple": tuple, "list": list}


def _encode(value: Any) -> Any:
    """Arguments as JSON, with `[]` for each array. Other classes than Python's own raise a `TypeError`."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return []
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, *map(_encode, value)]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _encode(item) for key, item in value.items()}
    if type(value) in (bool, int, float, str, type(None)):
        return value
    raise TypeError(type(value))


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return _CONTAINERS[value[0]](map(_decode, value[1:])) if value else np.zeros(())
    return {key: _decode(item) for key, item in value.items()} if isinstance(value, dict) else value


def _synthetic(seed: int, shape: list[int], dtype: str, rows: int) -> ArrayLike:
    """Rows grow from 0.1 to 300, since a model may expect any units and a change may show at any size."""
    random = np.random.RandomState(seed)  # NumPy promises never to change this stream.
    if dtype.startswith("key"):
        return jax.random.split(jax.random.key(seed), tuple(shape))
    sizes = np.logspace(-1, 2.5, rows).reshape(-1, *[1] * (len(shape) - 1)) if shape[:1] == [rows] and rows > 1 else 1
    if jnp.issubdtype(jnp.dtype(dtype), jnp.inexact):
        return np.asarray(random.normal(size=shape) * sizes).astype(jnp.dtype(dtype))
    limits = 2 if dtype == "bool" else np.clip(sizes, 2, 127)
    return np.asarray(random.uniform(size=shape) * limits // 1).astype(dtype)


def _digest(program: Program, arrays: Arrays, call: Call, found: Fingerprint) -> list[dict[str, Any]]:
    """For each row of each output: its size, and a few random projections."""

    def run(arrays: Arrays) -> Any:
        inputs = [_synthetic(seed, shape, dtype, found["rows"]) for seed, (shape, dtype) in enumerate(found["inputs"])]
        with jax.default_matmul_precision("highest"):
            return jax.device_get(program.compiled(arrays, call.with_arrays(inputs)))

    digests = []
    for output in jax.tree.leaves(one_device.call(run, found["mesh"], arrays)):
        rows = found["rows"] if output.shape[:1] == (found["rows"],) else 1
        values = np.stack([output.real, output.imag], -1) if np.iscomplexobj(output) else output
        # A bounded stand-in for what is not finite: a masked logit must not drown the others.
        values = np.asarray(values, np.float64).reshape(rows, values.size // rows)
        values = np.where(np.abs(values) < 1e8, values, np.sign(np.nan_to_num(values, nan=1)))
        directions = np.random.RandomState(0).normal(size=(values.shape[1], _PROJECTIONS))
        table = np.column_stack([np.linalg.norm(values, axis=1), values @ directions])
        real = jnp.issubdtype(output.dtype, jnp.inexact)
        tolerance = max(1e-4, 4 * float(jnp.finfo(output.dtype).eps)) if real else 1e-5
        rounded = [[float(f"{value:.7g}") for value in row] for row in table]
        digests.append({"shape": list(output.shape), "tolerance": tolerance, "rows": rounded})
    return digests


def _guesses(program: Program) -> Iterator[Call]:
    """For a model that was frozen without a sample and never called: one input, of a shape that its kernels suggest."""
    shapes = [like.shape for like in program.network.shapes.values() if like.ndim > 1]
    widths = sorted({size for shape in shapes for size in (shape[0], shape[-2])})
    for middle in ((), (8,), (32, 32), (28, 28), (8, 8)):
        for width in widths[:8]:
            yield Call.of([jax.ShapeDtypeStruct((_ROWS, *middle, width), jnp.float32)], {})
    yield Call.of([jax.ShapeDtypeStruct((_ROWS, 8), jnp.int32)], {})


def _calls(program: Program) -> Iterator[Call]:
    if (sample := program.sample) is None:
        yield from _guesses(program)
        return
    per_row = sum(like.size for like in sample.arrays) / max(sample.examples, 1)
    yield sample.with_batch(max(1, min(_ROWS, math.floor(_MOST_VALUES / max(per_row, 1)))))
    yield sample


def _platform() -> str:
    return f"{jax.local_devices()[0].device_kind}, jax {jax.__version__}"


def take(program: Program, arrays: Arrays) -> Fingerprint | None:
    sample = program.sample
    for call in _calls(program):
        found: Fingerprint = {
            "inputs": [[list(like.shape), str(like.dtype)] for like in call.arrays],
            "rows": call.examples,
            "mesh": one_device.mesh_axes(arrays),
            "platform": _platform(),
            "arguments": None,
            "keywords": {},
        }
        with contextlib.suppress(TypeError):
            found["arguments"] = _encode(call.arguments())
        for name, value in settings_in(program.network.keywords).items():
            with contextlib.suppress(TypeError):
                found["keywords"][name] = _encode(value)
        try:
            return found | {"outputs": _digest(program, arrays, call, found)}
        except Exception:  # The model's own code may refuse a shape in any way.
            continue
        finally:
            program.sample = sample  # A guess is no sample.
    warnings.warn(
        "The model did not run on synthetic inputs, so `load` can check only its layers, not the code between them. "
        "Give `freeze` a sample, or call the frozen model once before saving it.",
        stacklevel=3,
    )
    return None


def keywords(found: Fingerprint | None) -> dict[str, Any]:
    """The settings that the model was frozen with, such as `train=False`."""
    return _decode(found["keywords"]) if found else {}


def difference(program: Program, arrays: Arrays, found: Fingerprint, sample: Call | None) -> str | None:
    """How the model's outputs differ from those in the file, if they do."""
    call = Call.of(*_decode(found["arguments"])) if found["arguments"] else sample
    if call is None or len(call.arrays) != len(found["inputs"]):
        warnings.warn(
            "The model's outputs were not checked against the file, which cannot describe its inputs' classes. "
            "Give `load` a sample like the one that it was frozen with.",
            stacklevel=4,
        )
        return None
    try:
        ours = _digest(program, arrays, call, found)
    except Exception as error:  # As in `take`.
        return f"it does not run on the inputs that the saved model took, {found['inputs']} ({error})"
    here, saved = ([digest["shape"] for digest in side] for side in (ours, found["outputs"]))
    if here != saved:
        return f"its outputs have the shapes {saved} in the file, but {here} here"
    # Rounding just before a sign can change a whole row, and other hardware rounds otherwise.
    allowed = 1 / _ROWS if found["platform"] == _platform() else 1 / 2
    for new, old in zip(ours, found["outputs"], strict=True):
        rows, expected = np.array(new["rows"]), np.array(old["rows"])
        differing = np.mean((np.abs(rows - expected) > old["tolerance"] * expected[:, :1]).any(1))
        if differing > allowed:
            return f"its outputs differ from the saved model's on {differing:.0%} of a synthetic batch"
    return None
