"""The speed and size of frozen models beside float32, both in JAX."""

import argparse
import functools
import tempfile
from pathlib import Path

import jax
from flax import nnx

from bamsprod_optax import nnx as bnn
from benchmarks._machine import RESULTS, describe
from benchmarks._models import IMAGES, as_float, build, in_jax
from benchmarks._timing import milliseconds, record

BATCHES = {1: 100, 256: 5}  # and the calls in a round


def measure(name: str) -> dict:
    model = build(name)
    real = as_float(model)
    frozen, total = bnn.freeze(model, IMAGES[:1]), bnn.summary(model, IMAGES[:1]).total
    with tempfile.TemporaryDirectory() as folder:
        frozen.save(saved := Path(folder) / "model.safetensors")
        result = {"file": saved.stat().st_size}
    result |= {
        "binary_weights": total.binary_params,
        "bits": sum(array.nbytes for key, array in frozen.arrays.items() if key.endswith("/bits")),
        "memory": sum(array.nbytes for array in frozen.arrays.values()),
        "float_memory": sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(real))),
    }
    for batch, calls in BATCHES.items():
        x = jax.device_put(IMAGES[:batch])
        functions = {"float32": functools.partial(in_jax(real), x), "frozen": functools.partial(frozen, x)}
        scratch = jax.jit(lambda frozen, x: frozen(x)).lower(frozen, x).compile().memory_analysis().temp_size_in_bytes
        result[f"batch {batch}"] = {"ms": milliseconds(functions, calls, rounds=15), "scratch": scratch}
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "inference.json")
    cases = {name: functools.partial(measure, name) for name in ("mlp", "mlp-sign", "conv")}
    record(parser.parse_args().results, describe(), cases)
