"""Exported C and ONNX on one core, beside ONNX Runtime's float32 and int8, Larq Compute Engine and JAX."""

import argparse
import ctypes
import functools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised.model import to_float
from benchmarks import _float_onnx, _toolchains
from benchmarks._machine import RESULTS, describe
from benchmarks._models import IMAGES, SHAPE, build, in_jax
from benchmarks._timing import milliseconds, record

BATCHES = {1: 200, 256: 2}  # and the calls in a round
BUILDS = {
    "C": "gcc -O3 -march=native",
    "C, clang": "clang -O3 -march=native",
    "C, no vector popcount": "gcc -O3 -march=skylake-avx512",
    "C, AVX2 only": "gcc -O3 -march=haswell",
    "C, portable": "gcc -O3",
}
Runner = Callable[[np.ndarray], Callable[[], np.ndarray]]  # from inputs to a call on them


def _in_onnx_runtime(path: Path) -> Runner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: lambda: session.run(None, {"input": x})[0]


def _ours(model: nnx.Module, folder: Path) -> dict[str, Runner]:
    for name in ("net.c", "net.onnx"):
        bnn.export(model, folder / name, IMAGES[:16])
    # Any other processor has that path as its native one, or cannot run it.
    labels = [label for label in BUILDS if label != "C, no vector popcount" or "avx512_vpopcntdq" in describe()]
    libraries = {label: _toolchains.library(folder / "net.c", BUILDS[label]) for label in labels}
    runners = {key: functools.partial(_toolchains.bound, lib.net_predict, outputs=10) for key, lib in libraries.items()}
    frozen = bnn.freeze(model, IMAGES[:1])
    runners["ONNX"] = _in_onnx_runtime(folder / "net.onnx")
    runners["JAX"] = lambda x: functools.partial(lambda x: frozen(x).block_until_ready(), jax.device_put(x))
    expected = in_jax(model)(IMAGES)
    for label, runner in runners.items():
        assert np.isclose(runner(IMAGES)(), expected, atol=1e-3).all(1).mean() > 0.98, label
    return runners


def _rivals(name: str, model: nnx.Module, folder: Path) -> dict[str, Runner]:
    to_float(real := nnx.clone(model))
    bnn.reestimate_batch_stats(real, IMAGES)
    _float_onnx.write_float(real, SHAPE, path := folder / "float.onnx")
    runners = {"float32": _in_onnx_runtime(path)}
    assert np.allclose(runners["float32"](IMAGES)(), in_jax(real)(IMAGES), atol=1e-3)
    runners |= {f"int8 {each.stem[6:]}": _in_onnx_runtime(each) for each in _float_onnx.write_int8(path, IMAGES)}
    if name == "bireal":
        _float_onnx.write_float(real, SHAPE, path, plain=True)
        runners["float32, ReLU"] = _in_onnx_runtime(path)
    return runners


def _popcount(folder: Path) -> Callable[[], float]:
    (folder / "popcount.c").write_bytes((_toolchains.SOURCES / "popcount.c").read_bytes())
    function = _toolchains.library(folder / "popcount.c", BUILDS["C"]).count_bits
    function.restype = ctypes.c_double
    return functools.partial(function, 1)


def measure(name: str, larq_python: Path | None) -> dict:
    model = build(name)
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        runners = _ours(model, folder) | _rivals(name, model, folder)
        result = {"onnx_file": (folder / "net.onnx").stat().st_size}
        popcount = _popcount(folder) if "avx512_vpopcntdq" in describe() else None
    for batch, calls in BATCHES.items():
        functions = {label: runner(IMAGES[:batch]) for label, runner in runners.items()}
        times = milliseconds(functions | ({"popcount": popcount} if popcount else {}), calls, rounds=15, wait=id)
        if popcount:
            times["popcount"] *= batch * bnn.summary(model, IMAGES[:1]).total.binary_macs / popcount()
        if larq_python:
            command = [larq_python, Path(__file__).with_name("larq_engine.py"), name, str(batch)]
            larq = json.loads(subprocess.check_output(command).splitlines()[-1])
            times["Larq Compute Engine"], result["larq_version"] = larq["ms"], larq["version"]
        result[f"batch {batch}"] = times
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "exports.json")
    parser.add_argument("--larq-python", type=Path, help="an interpreter that can run larq_engine.py")
    args = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Before JAX counts its threads.
    names = "mlp-sign", "mlp", "conv", "conv-48", "bireal"
    cases = {name: functools.partial(measure, name, args.larq_python) for name in names}
    record(args.results, f"{describe('onnxruntime')}, {_toolchains.versions('gcc', 'clang')}", cases)
