"""The speed and size of frozen models, beside float32, ONNX Runtime and Larq Compute Engine."""

import argparse
import functools
import json
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.export
import numpy as np
import onnxruntime
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax import ste_sign
from bamsprod_optax._deploy import onnx
from bamsprod_optax._model.calls import Call
from bamsprod_optax.training._recipes import conv, mlp
from benchmarks._machine import RESULTS, describe
from benchmarks._models import as_float
from benchmarks._timing import milliseconds, record

SHAPE = (28, 28, 1)
BATCHES = {1: 100, 256: 5}  # and the calls in a round


def build(name: str) -> nnx.Sequential:
    model = conv(SHAPE, 10, nnx.Rngs(0)) if name == "conv" else mlp(SHAPE, 10, nnx.Rngs(0), (2048,) * 3)
    if name == "mlp-sign":
        model.layers[1].input_quantizer = ste_sign
    return model


def _larq(python: Path, name: str, batch: int) -> dict:
    command = [python, Path(__file__).with_name("larq_engine.py"), name, batch, len(os.sched_getaffinity(0))]
    return json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])


def measure(name: str, larq_python: Path | None) -> dict:
    model = build(name)
    real = as_float(model)
    model.eval()
    real.eval()
    graph, state = nnx.split(real)
    run_real = jax.jit(lambda state, x: nnx.merge(graph, state)(x))
    images = np.round(np.random.RandomState(0).normal(size=(max(BATCHES), *SHAPE)) * 8).astype(np.float32) / 8
    frozen, total = bnn.freeze(model, images[:1]), bnn.summary(model, images[:1]).total
    with tempfile.TemporaryDirectory() as folder:
        frozen.save(saved := Path(folder) / "model.safetensors")
        bnn.export(model, exported := Path(folder) / "model.onnx", images[:4])
        sizes = {"file": saved.stat().st_size, "onnx_file": exported.stat().st_size}
        free = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 28, 28, 1"), np.float32)
        float_graph = onnx.convert(jax.make_jaxpr(lambda x: real(x))(free), Call.of([free], {}), None)
        graphs = {"our export": exported.read_bytes(), "float32": float_graph}
    sessions = {label: onnxruntime.InferenceSession(data) for label, data in graphs.items()}
    result = sizes | {
        "binary_weights": total.binary_params,
        "bits": sum(array.nbytes for key, array in frozen.arrays.items() if key.endswith("/bits")),
        "memory": sum(array.nbytes for array in frozen.arrays.values()),
        "float_memory": sum(leaf.nbytes for leaf in jax.tree.leaves(state)),
    }
    for batch, calls in BATCHES.items():
        x = jax.device_put(images[:batch])
        functions = {"float32": functools.partial(run_real, state, x), "frozen": functools.partial(frozen, x)}
        times = milliseconds(functions, calls, rounds=15)
        # Apart from JAX's rounds, because ONNX Runtime's threads keep spinning after a call.
        for label, session in sessions.items():
            run = functools.partial(session.run, None, {session.get_inputs()[0].name: images[:batch]})
            times |= milliseconds({f"ONNX Runtime, {label}": run}, calls)
        if larq_python:
            larq = _larq(larq_python, name, batch)
            times["Larq Compute Engine"], result["larq_version"] = larq["ms"], larq["version"]
        scratch = jax.jit(lambda frozen, x: frozen(x)).lower(frozen, x).compile().memory_analysis().temp_size_in_bytes
        result[f"batch {batch}"] = {"ms": times, "scratch": scratch}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "inference.json")
    parser.add_argument("--larq-python", type=Path, help="an interpreter that can run larq_engine.py")
    args = parser.parse_args()
    cases = {name: functools.partial(measure, name, args.larq_python) for name in ("mlp", "mlp-sign", "conv")}
    record(args.results, describe("onnxruntime"), cases)
