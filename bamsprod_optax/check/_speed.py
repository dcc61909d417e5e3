"""Times our optimizers, layers and packed products beside their usual alternatives."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax.check._cases import PRECISIONS

_Call = Callable[[], Any]
_WIDTH = 4096
_LAYERS = 4  # Each has its own kernel, so that together they outgrow a GPU's cache, as a model does.
_ROUNDS, _SECONDS = 5, 0.1  # of timing, for each function


def _mean_seconds(call: _Call, count: int) -> float:
    """It waits only for the last call, as a training loop does."""
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / count


def _milliseconds(*calls: _Call) -> list[float]:
    """Each call's median time. They take turns, so that a busy machine slows them alike."""
    jax.block_until_ready([call() for call in calls])  # Compiles.
    counts = [max(round(_SECONDS / _mean_seconds(call, 1)), 1) for call in calls]
    rounds = [list(map(_mean_seconds, calls, counts)) for _ in range(_ROUNDS)]
    return [1000 * statistics.median(times) for times in zip(*rounds, strict=True)]


def _normal(seed: int, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape)


def _mlp(dtype: str, binary: bool) -> tuple[nnx.Module, jax.Array]:
    layer, width, rngs = bnn.BinaryLinear if binary else nnx.Linear, _WIDTH // 4, nnx.Rngs(0)
    pairs = [(layer(width, width, dtype=dtype, rngs=rngs), nnx.LayerNorm(width, rngs=rngs)) for _ in range(_LAYERS)]
    return nnx.Sequential(*(module for pair in pairs for module in pair)), _normal(0, width, width)


def _conv_net(dtype: str, binary: bool) -> tuple[nnx.Module, jax.Array]:
    layer, width, rngs = bnn.BinaryConv if binary else nnx.Conv, _WIDTH // 64, nnx.Rngs(0)
    conv = functools.partial(layer, width, width, (3, 3), dtype=dtype, rngs=rngs)
    pairs = [(conv(), nnx.LayerNorm(width, rngs=rngs)) for _ in range(_LAYERS)]
    return nnx.Sequential(*(module for pair in pairs for module in pair)), _normal(0, width, 16, 16, width)


def _training_step(tx: optax.GradientTransformation, model: nnx.Module, x: jax.Array) -> _Call:
    graph, params = nnx.split(model)
    carry = params, jax.jit(tx.init)(params)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
        grads = jax.grad(lambda params: jnp.square(nnx.merge(graph, params)(x) - x).mean())(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def advance() -> Any:
        nonlocal carry
        return (carry := step(*carry, x))

    return advance


def _products(multiply: Callable[[jax.Array, Any], jax.Array], kernels: list[Any], rows: int) -> _Call:
    def chain(x: jax.Array, kernels: list[Any]) -> jax.Array:
        return functools.reduce(lambda x, kernel: multiply(x, kernel).astype(x.dtype) / 64, kernels, x)

    x = _normal(0, rows, _WIDTH).astype(jnp.bfloat16)
    return functools.partial(jax.jit(chain), x, kernels)


def _comparisons() -> Iterator[tuple[str, str, list[float]]]:
    """Yields what we do, the baseline, and the milliseconds of each."""
    adam = optax.adam(1e-3)
    for name, build in (("MLP", _mlp), ("conv net", _conv_net)):
        with_adam = {dtype: _training_step(adam, *build(dtype, True)) for dtype in PRECISIONS}
        for label, tx in (("auto_bamsprod", bo.auto_bamsprod(10**6)), ("bamsprod", bo.bamsprod(1e-3))):
            times = _milliseconds(_training_step(tx, *build("float32", True)), with_adam["float32"])
            yield f"step with {label}, binary {name}", "with Adam", times
        for dtype, ours in with_adam.items():
            times = _milliseconds(ours, _training_step(adam, *build(dtype, False)))
            yield f"step of the binary {name}, {dtype}", "float layers", times
    latent = [_normal(seed, _WIDTH, _WIDTH) for seed in range(_LAYERS)]
    halves = [kernel.astype(jnp.bfloat16) for kernel in latent]
    signs, ternary = ([bo.PackedArray.quantize(w, each) for w in latent] for each in (bo.ste_sign, bo.ternary))
    kinds: dict[str, tuple[list[bo.PackedArray], Any]] = {
        "signs by signs": (signs, bo.ste_sign),
        "ternary by 8 bits": (ternary, bo.int8_per_token),
    }
    for rows in (1, 16, 256):
        baseline = _products(jnp.dot, halves, rows)
        for name, (kernels, quantizer) in kinds.items():
            ours = _products(functools.partial(bo.binary_dot, input_quantizer=quantizer), kernels, rows)
            times = [total / _LAYERS for total in _milliseconds(ours, baseline)]
            yield f"packed {name}, {rows}x{_WIDTH}x{_WIDTH}", "bfloat16", times


def table() -> Iterator[list[str]]:
    """Yields the rows of a Markdown table, each as soon as it is measured."""
    yield (header := ["Ours", "ms", "Baseline", "ms", "Speed-up"])
    yield ["---"] * len(header)
    for name, baseline, (ours, theirs) in _comparisons():
        yield [name, f"{ours:.4g}", baseline, f"{theirs:.4g}", f"{theirs / ours:.2f}x"]
