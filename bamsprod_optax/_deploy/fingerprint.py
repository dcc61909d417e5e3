"""A digest of a frozen model's outputs on seeded synthetic inputs, by which `load` knows the same model."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bamsprod_optax._deploy import checking, one_device, rounding
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model.calls import Call, settings_in, shapes_of
from bamsprod_optax._model.network import Arrays

Fingerprint = dict[str, Any]  # JSON; docs/deployment.md lists its keys

_ROWS, _MOST_VALUES, _MOST_FEATURES = 32, 2**22, 256  # of the inputs
_PROJECTIONS, _PICKS = 3, 16  # of each row of an output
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


def _coarse_range(x: np.ndarray) -> list[list[float]]:
    """The least and greatest value of each feature, rounded outwards so that the file does not hold the sample."""
    if not jnp.issubdtype(x.dtype, jnp.floating):  # Wider integers could lie outside a vocabulary.
        return [[float(x.min())], [float(x.max())]]
    features = x.shape[-1] if x.ndim > 1 and x.shape[-1] <= _MOST_FEATURES else 1
    values = np.ma.masked_invalid(x.astype(np.float64).reshape(-1, features))
    low, high = values.min(0).filled(0), values.max(0).filled(0)
    step = 2.0 ** np.floor(np.log2(np.where(high > low, (high - low) / 4, np.abs(high) / 2).clip(2.0**-126)))
    return [(np.floor(low / step) * step).tolist(), (np.ceil(high / step) * step).tolist()]


def input_ranges(sample: Call) -> list[Any]:
    """For each array of the sample, its range, or `None` if it has no real values."""

    def has_range(x: Any) -> bool:
        is_concrete = not isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) and np.size(x) > 0
        return is_concrete and any(jnp.issubdtype(jnp.result_type(x), kind) for kind in (jnp.floating, jnp.integer))

    return [_coarse_range(np.asarray(x)) if has_range(x) else None for x in sample.arrays]


def _synthetic(seed: int, shape: list[int], dtype: str, rows: int, bounds: list[Any] | None) -> ArrayLike:
    """A seeded input. Even rows lie within `bounds`. The rest grow from 0.1 to 300, so that any size is tried."""
    random = np.random.RandomState(seed)  # NumPy promises never to change this stream.
    if dtype.startswith("key"):
        return jax.random.split(jax.random.key(seed), tuple(shape))
    is_batch, is_real = shape[:1] == [rows] and rows > 1, jnp.issubdtype(jnp.dtype(dtype), jnp.inexact)
    sizes = np.logspace(-1, 2.5, rows).reshape(-1, *[1] * (len(shape) - 1)) if is_batch else 1
    limits = 2 if dtype == "bool" else np.clip(sizes, 2, 127)
    values = np.asarray(random.normal(size=shape) * sizes if is_real else random.uniform(size=shape) * limits // 1)
    if bounds is not None:
        low, high = map(np.squeeze, bounds)
        inside = random.uniform(low, high, shape) if is_real else random.uniform(low, high + 1, shape) // 1
        chosen = np.s_[::2] if is_batch else ...
        values[chosen] = np.asarray(inside)[chosen]
    return values.astype(jnp.dtype(dtype))


def _synthetic_call(call: Call, saved: Fingerprint) -> Call:
    ranges = saved.get("ranges") or [None] * len(saved["inputs"])
    inputs = enumerate(zip(saved["inputs"], ranges, strict=True))
    return call.with_arrays(
        [_synthetic(seed, shape, dtype, saved["rows"], bounds) for seed, ((shape, dtype), bounds) in inputs]
    )


def _outputs(program: Program, arrays: Arrays, call: Call, saved: Fingerprint) -> list[np.ndarray]:
    def run(arrays: Arrays) -> Any:
        return jax.device_get(jax.jit(program.run)(arrays, _synthetic_call(call, saved)))

    with rounding.full_precision():
        return jax.tree.leaves(one_device.call(run, saved["mesh"], arrays))


def _digest(output: np.ndarray, saved: Fingerprint) -> np.ndarray:
    """For each row: a few values as they are, after a norm and projections of all of them if there are more."""
    values = checking.as_table(output, checking.count_rows([output], saved["rows"]))
    bounded = np.sign(np.nan_to_num(values, nan=1))
    values = np.where(np.isfinite(values), values, bounded)  # JSON has no infinity.
    width, picks = values.shape[1], saved.get("picks", 0)  # Version 2 has none.
    if 0 < width <= picks:
        return values
    summed = np.where(np.abs(values) < 1e8, values, bounded)  # A masked logit must not drown the others.
    random = np.random.RandomState(0)
    projections = summed @ random.normal(size=(width, _PROJECTIONS))
    return np.column_stack([np.linalg.norm(summed, axis=1), projections, values[:, random.permutation(width)[:picks]]])


def _calls(program: Program) -> list[Call]:
    """The input shapes to try, in order."""
    if (sample := program.sample or program.network.guess_call(program.network.shapes | program.packed)) is None:
        return []
    per_row = sum(like.size for like in sample.arrays) / max(sample.examples, 1)
    return [sample.with_batch(max(1, min(_ROWS, math.floor(_MOST_VALUES / max(per_row, 1))))), sample]


def take(program: Program, arrays: Arrays) -> Fingerprint | None:
    """The model's fingerprint, or `None` with a warning if it runs on no synthetic input."""
    for call in _calls(program):
        saved: Fingerprint = {
            "inputs": [[list(like.shape), str(like.dtype)] for like in call.arrays],
            "ranges": program.input_ranges,
            "rows": call.examples,
            "picks": _PICKS,
            "mesh": one_device.mesh_axes(arrays),
            "arguments": None,
            "keywords": {},
        }
        with contextlib.suppress(TypeError):
            saved["arguments"] = _encode(call.arguments())
        for name, value in settings_in(program.network.keywords).items():
            with contextlib.suppress(TypeError):
                saved["keywords"][name] = _encode(value)
        try:
            outputs = _outputs(program, arrays, call, saved)
        except Exception:  # The model's own code may refuse a shape in any way.
            continue
        tables = ([[float(f"{value:.8g}") for value in row] for row in _digest(y, saved)] for y in outputs)
        return saved | {"outputs": [dict(shape=y.shape, rows=rows) for y, rows in zip(outputs, tables, strict=True)]}
    warnings.warn(
        "The model did not run on synthetic inputs, so `load` can check only its layers, not the code between them. "
        "Give `freeze` a sample, or call the frozen model once before saving it.",
        stacklevel=4,
    )
    return None


def keywords(saved: Fingerprint | None) -> dict[str, Any]:
    """The settings that the model was frozen with, such as `train=False`."""
    return _decode(saved["keywords"]) if saved else {}


def saved_call(saved: Fingerprint, sample: Call | None) -> Call | None:
    """The shapes of the fingerprint's call. `sample` gives its structure if the file could not."""
    call = Call.of(*_decode(saved["arguments"])) if saved["arguments"] else sample
    if call is None or len(call.arrays) != len(saved["inputs"]):
        return None
    return shapes_of(_synthetic_call(call, saved))


def difference(program: Program, arrays: Arrays, saved: Fingerprint, call: Call | None) -> str | None:
    """Describes how the model's outputs differ from those in the file, if they do. `call` is the `saved_call`."""
    if call is None:
        warnings.warn(
            "The model's outputs were not checked against the file, which cannot describe its inputs' classes. "
            "Give `load` a sample like the one that it was frozen with.",
            stacklevel=4,
        )
        return None
    try:
        outputs = _outputs(program, arrays, call, saved)
    except Exception as error:  # As in `take`.
        return f"it does not run on the inputs that the saved model took, {saved['inputs']} ({error})"
    here, there = [list(y.shape) for y in outputs], [output["shape"] for output in saved["outputs"]]
    if here != there:
        return f"its outputs have the shapes {there} in the file, but {here} here"

    def digests(outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [_digest(y, saved) for y in outputs]

    def reruns(rows: np.ndarray) -> Iterator[list[np.ndarray]]:
        for run in rounding.reruns(program.run, saved["mesh"], arrays, _synthetic_call(call, saved)):
            yield checking.select_rows(digests(run), rows, saved["rows"])

    recorded = [np.array(output["rows"]) for output in saved["outputs"]]
    # Version 2 states a tolerance, relative to each row's norm.
    stated = zip(saved["outputs"], recorded, strict=True)
    least = [np.broadcast_to(output.get("tolerance", 0) * rows[:, :1], rows.shape) for output, rows in stated]
    dtypes = [y.dtype if jnp.issubdtype(y.dtype, jnp.inexact) else np.float32 for y in outputs]
    wrong = checking.wrong_rows(recorded, digests(outputs), saved["rows"], reruns, dtypes=dtypes, least=least)
    if wrong.any():
        return f"its outputs differ from the saved model's on {wrong.mean():.0%} of a synthetic batch"
    return None
