"""XLA's account of the scratch memory of packed products and of attention, compiled for GPUs. Nothing is run."""

import functools

import jax
import jax.numpy as jnp

import bamsprod_optax as bo
from bamsprod_optax._kernels.attention import causal_attention
from benchmarks._gpu import compiled_for
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record

WIDTH = 4096
KERNELS = {
    "signs": bo.scaled_sign,
    "ternary": bo.ternary,
    "ternary in groups of 256": functools.partial(bo.ternary, group_size=256),
}
INPUTS = {"signs": bo.ste_sign, "8 bits": bo.int8_per_token, "float32": None}
ATTENTIONS = {
    "ours": lambda *arrays: causal_attention(*arrays, jnp.arange(arrays[0].shape[1])),
    "`jax.nn.dot_product_attention`": functools.partial(jax.nn.dot_product_attention, is_causal=True),
}


def packed_product(gpu: str, rows: int, kernel: str, inputs: str) -> jax.stages.Compiled:
    packed = jax.eval_shape(lambda: bo.PackedArray.quantize(jnp.ones((WIDTH, WIDTH)), KERNELS[kernel]))
    product = functools.partial(bo.binary_dot, input_quantizer=INPUTS[inputs])
    return compiled_for(gpu, product, jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32), packed)


def bytes_per_weight(compiled: jax.stages.Compiled) -> float:
    return compiled.memory_analysis().temp_size_in_bytes / WIDTH**2


def attention_megabytes(name: str, tokens: int) -> float:
    """For one sequence with 16 heads of 64 features, forward and backward, in bfloat16 on an H100."""
    gradient = jax.grad(lambda arrays: jnp.square(ATTENTIONS[name](*arrays).astype(jnp.float32)).sum())
    arrays = [jax.ShapeDtypeStruct((1, tokens, 16, 64), jnp.bfloat16)] * 3
    return compiled_for("H100", gradient, arrays).memory_analysis().temp_size_in_bytes / 1e6


def _products(kernel: str, inputs: str) -> dict[str, float]:
    columns = [("H100", rows) for rows in (1, 4, 16, 256)] + [("T4", rows) for rows in (1, 256)]
    return {f"{gpu}, {rows}": bytes_per_weight(packed_product(gpu, rows, kernel, inputs)) for gpu, rows in columns}


def _attention(name: str) -> dict[str, float]:
    return {f"{tokens:,} tokens": attention_megabytes(name, tokens) for tokens in (1024, 4096, 16384)}


if __name__ == "__main__":
    cases = {f"product: {k}, {x}": functools.partial(_products, k, x) for k in KERNELS for x in INPUTS}
    cases |= {f"attention: {name}": functools.partial(_attention, name) for name in ATTENTIONS}
    record(RESULTS / "gpu_memory.json", describe("jax-cuda12-plugin", "nvidia-cuda-nvcc-cu12"), cases)
