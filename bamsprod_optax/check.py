"""Checks this library against NumPy on JAX's default device, and times it: `python -m bamsprod_optax.check`."""

import functools
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn

__all__: list[str] = []

_WIDTH, _RATE = 1024, 0.01


class _Case(NamedTuple):
    name: str
    function: Callable[..., jax.Array]
    arguments: tuple[Any, ...]
    expected: np.ndarray
    tolerance: float = 0.0


def _eighths(seed: int, *shape: int) -> np.ndarray:
    """Values in [-1, 1] that survive bfloat16, so that every device must give the same sums."""
    return np.random.RandomState(seed).randint(-8, 9, shape).astype(np.float32) / 8


def _signs(x: np.ndarray) -> np.ndarray:
    return np.where(x < 0, -1.0, 1.0)


def _layer_case(name: str, layer: nnx.Module, x: np.ndarray, expected: np.ndarray) -> _Case:
    graph, state = nnx.split(layer)
    return _Case(name, lambda state, x: nnx.merge(graph, state)(x), (state, x), expected)


def _exact_sums() -> Iterator[_Case]:
    options: dict[str, Any] = dict(dtype=jnp.bfloat16, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x, total = np.ones((8, 4, 257), jnp.bfloat16), np.full((8, 4, 8), 257)
    yield _layer_case("257 ones in bfloat16, dense", bnn.BinaryLinear(257, 8, **options), x, total)
    yield _layer_case("257 ones in bfloat16, conv", bnn.BinaryConv(257, 8, (1,), **options), x, total)
    ternary = bnn.BinaryLinear(257, 8, input_quantizer=bo.ternary, **options)
    yield _layer_case("257 ones in bfloat16, ternary inputs", ternary, x, total)


def _training_step() -> Iterator[_Case]:
    x, w, cotangent = _eighths(0, 256, _WIDTH), _eighths(1, _WIDTH, _WIDTH), _eighths(2, 256, _WIDTH)
    tx, params = bo.bamsprod(_RATE), {"binary_kernel": w}

    def step(params: dict, state: optax.OptState, x: jax.Array, cotangent: jax.Array) -> jax.Array:
        grads = jax.grad(lambda params: (bo.binary_dot(x, params["binary_kernel"]) * cotangent).sum())(params)
        return params["binary_kernel"] + tx.update(grads, state, params)[0]["binary_kernel"]

    # The first step moves each weight by the rate, against its gradient.
    expected = np.clip(w - _RATE * np.sign(_signs(x).T @ cotangent), -1, 1)
    yield _Case("training step, 256 rows", step, (params, tx.init(params), x, cotangent), expected, 1e-5)


def _packed_dense() -> Iterator[_Case]:
    w = _eighths(0, _WIDTH, _WIDTH)
    scale = np.abs(w).mean() + 1e-5
    signs, ternary = (bo.PackedArray.quantize(w, quantizer) for quantizer in (bo.ste_sign, bo.ternary))
    levels, real = np.round(w / scale).clip(-1, 1), functools.partial(bo.binary_dot, input_quantizer=None)
    for rows, count in ((1, "1 row"), (256, "256 rows")):
        x = _eighths(1, rows, _WIDTH)
        yield _Case(f"float32 dense, {count}", jnp.dot, (x, w), x @ w)
        yield _Case(f"packed dense, {count}", bo.binary_dot, (x, signs), _signs(x) @ _signs(w))
        yield _Case(f"packed ternary, real inputs, {count}", real, (x, ternary), x @ levels * scale, 1e-3)


def _convolutions() -> Iterator[_Case]:
    x, w = _eighths(0, 8, 16, 16, 64), _eighths(1, 3, 3, 64, 64)
    layer = bnn.BinaryConv(64, 64, (3, 3), pad_value=1, kernel_init=lambda *_: jnp.asarray(w), rngs=nnx.Rngs(0))
    padded = np.pad(_signs(x), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    expected = np.einsum("nyxcij,ijco->nyxo", windows, _signs(w), optimize=True)
    yield _layer_case("latent 3x3 conv", layer, x, expected)
    yield _layer_case("packed 3x3 conv", bnn.pack_weights(layer), x, expected)


def _passes(case: _Case) -> bool:
    function, arguments = jax.jit(case.function), jax.device_put(case.arguments)
    error = np.abs(np.asarray(function(*arguments), np.float64) - case.expected).max()
    seconds = statistics.median(timeit.repeat(lambda: function(*arguments).block_until_ready(), number=1, repeat=21))
    passed = bool(error <= case.tolerance)
    print(f"{case.name:<40}{'ok' if passed else 'FAILED':<8}{error:>8.2g}{1000 * seconds:>10.3f}", flush=True)
    return passed


def _main() -> None:
    device = jax.local_devices()[0]
    print(f"Device: {device.device_kind} ({device.platform}, 1 of {jax.device_count()}), jax {jax.__version__}")
    print(f"{'check':<40}{'result':<8}{'error':>8}{'ms':>10}")
    groups = _exact_sums, _training_step, _packed_dense, _convolutions
    if failed := [case.name for group in groups for case in group() if not _passes(case)]:
        raise SystemExit(f"This device disagrees with NumPy on: {'; '.join(failed)}. Please report the table above.")
    print("All checks passed.")


if __name__ == "__main__":
    _main()
