"""One packed 2048x2048 layer with 8-bit inputs, their quantizer included, beside JAX's float32 product."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

import bamsprod_optax as bo
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import milliseconds, record

WIDTH, ROWS = 2048, (1, 16, 256)
KERNELS = {
    "1-bit": bo.scaled_sign,
    "ternary": bo.ternary,
    "1-bit, groups of 128": functools.partial(bo.scaled_sign, group_size=128),
    "ternary, groups of 256": functools.partial(bo.ternary, group_size=256),
}


def measure(rows: int) -> dict[str, float]:
    random = np.random.RandomState(0)
    x, w = (jnp.asarray(random.normal(size=(size, WIDTH)), jnp.float32) for size in (rows, WIDTH))
    dot = jax.jit(functools.partial(bo.binary_dot, input_quantizer=bo.int8_per_token))
    packed = {name: functools.partial(dot, x, bo.PackedArray.quantize(w, each)) for name, each in KERNELS.items()}
    return milliseconds({"float32": functools.partial(jax.jit(jnp.dot), x, w)} | packed, max(200 // rows, 10), 15)


if __name__ == "__main__":
    cores = len(os.sched_getaffinity(0))
    cases = {str(rows): functools.partial(measure, rows) for rows in ROWS}
    record(RESULTS / f"lm_products_{cores}.json", describe(), cases)
