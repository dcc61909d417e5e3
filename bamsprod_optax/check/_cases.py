"""Small computations, each with the answer that NumPy or a hand calculation gives."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._kernels.attention import QUERY_BLOCK, causal_attention

_WIDTH, _RATE, _STEPS = 256, 0.01, 40
PRECISIONS = "float32", "bfloat16"
OPTIMIZERS: dict[str, Callable[[], optax.GradientTransformation]] = {
    "auto_bamsprod": lambda: bo.auto_bamsprod(_STEPS),
    "bamsprod": lambda: bo.bamsprod(_RATE),
    "bop": lambda: bo.bop(_RATE),
    "bop2": lambda: bo.bop2(_RATE),
}


class Case(NamedTuple):
    name: str
    compute: Callable[[], jax.Array]
    expected: np.ndarray
    tolerance: float = 0.0


def largest_error(case: Case) -> float:
    return float(np.abs(np.asarray(case.compute(), np.float64) - case.expected).max())


def _jitted(function: Callable[..., jax.Array], *arguments: Any) -> Callable[[], jax.Array]:
    """The arrays are arguments, because XLA would compute with constants on the host."""
    return functools.partial(nnx.jit(function), *arguments)


def _call(model: Any, x: jax.Array) -> jax.Array:
    return model(x)


def _eighths(seed: int, *shape: int) -> np.ndarray:
    """Values in [-1, 1] that survive bfloat16, so that every device must give the same sums."""
    return np.random.RandomState(seed).randint(-8, 9, shape).astype(np.float32) / 8


def _signs(x: np.ndarray) -> np.ndarray:
    return np.where(x < 0, -1.0, 1.0)


def _holding(w: np.ndarray, dtype: str) -> dict[str, Any]:
    """The keywords of a layer whose kernel is `w`."""
    return dict(kernel_init=lambda *_: jnp.asarray(w), use_bias=False, dtype=dtype, rngs=nnx.Rngs(0))


def _exact_sums() -> Iterator[Case]:
    """Neither half precision holds 2,049."""
    x, total, ones = np.ones((8, 4, 2049), jnp.bfloat16), np.full((8, 4, 8), 2049), np.ones((2049, 8), np.float32)
    layers = {
        "dense": bnn.BinaryLinear(2049, 8, **_holding(ones, "bfloat16")),
        "conv": bnn.BinaryConv(2049, 8, (1,), **_holding(ones[None], "bfloat16")),
        "ternary inputs": bnn.BinaryLinear(2049, 8, input_quantizer=bo.ternary, **_holding(ones, "bfloat16")),
    }
    for name, layer in layers.items():
        yield Case(f"2,049 ones in bfloat16, {name}", _jitted(_call, layer, x), total)


def _first_step(dtype: str) -> Iterator[Case]:
    """It moves each weight by the learning rate, against its gradient."""
    x, w, cotangent = _eighths(0, 64, _WIDTH), _eighths(1, _WIDTH, _WIDTH), _eighths(2, 64, _WIDTH)

    def step(layer: bnn.BinaryLinear, x: jax.Array, cotangent: jax.Array) -> jax.Array:
        grads = nnx.grad(lambda layer: (layer(x) * cotangent).sum())(layer)
        nnx.Optimizer(layer, bo.bamsprod(_RATE), wrt=nnx.Param).update(layer, grads)
        return layer.kernel[...]

    expected = np.clip(w - _RATE * np.sign(_signs(x).T @ cotangent), -1, 1)
    layer = bnn.BinaryLinear(_WIDTH, _WIDTH, **_holding(w, dtype))
    yield Case(f"a training step, {dtype}", _jitted(step, layer, x, cotangent), expected, 1e-5)


def _optimizers() -> Iterator[Case]:
    """Every weight starts with the wrong sign, and must end with the right one."""
    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)

    def train(tx: optax.GradientTransformation, target: jax.Array) -> jax.Array:
        def step(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], None]:
            params, state = carry
            grads = jax.grad(lambda params: -(bo.ste_sign(params["binary_kernel"]) * target).sum())(params)
            updates, state = tx.update(grads, state, params)
            return (optax.apply_updates(params, updates), state), None

        params = {"binary_kernel": -0.05 * target}
        return bo.ste_sign(jax.lax.scan(step, (params, tx.init(params)), length=_STEPS)[0][0]["binary_kernel"])

    for name, make in OPTIMIZERS.items():
        yield Case(f"{_STEPS} steps of {name}", _jitted(functools.partial(train, make()), hadamard), hadamard)


def _dense(dtype: str) -> Iterator[Case]:
    w = _eighths(0, _WIDTH, _WIDTH)
    scale, halves = np.abs(w).mean() + 1e-5, np.repeat(np.float32([1, 0.5]), _WIDTH // 2)[:, None]
    ternary, in_groups = np.round(w / scale).clip(-1, 1) * scale, functools.partial(bo.scaled_sign, group_size=32)

    def packed(layer: nnx.Module, x: np.ndarray) -> jax.Array:
        return _jitted(_call, bnn.pack_weights(layer), x)()

    for rows, count in ((1, "1 row"), (64, "64 rows")):
        x, whole = _eighths(1, rows, _WIDTH), np.random.RandomState(2).randint(-127, 128, (rows, _WIDTH))
        whole[:, 0] = 127  # Each row's scale is then 1.
        kinds: list[tuple[str, Any, Any, np.ndarray, np.ndarray, np.ndarray, float]] = [
            ("signs", bo.ste_sign, bo.ste_sign, w, x, _signs(x) @ _signs(w), 0),
            ("ternary, real inputs", bo.ternary, None, w, x, x @ ternary, 1e-3 if dtype == "float32" else 0.25),
            ("8-bit inputs", bo.ste_sign, bo.int8_per_token, w, whole, whole @ _signs(w), 0.01),
            ("groups", in_groups, bo.int8_per_token, _signs(w) * halves, whole, whole @ (_signs(w) * halves), 0.01),
        ]
        for name, kernel_quantizer, input_quantizer, kernel, inputs, expected, tolerance in kinds:
            options = _holding(kernel.astype(np.float32), dtype)
            options |= dict(kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer)
            layer, inputs = bnn.BinaryLinear(_WIDTH, _WIDTH, **options), inputs.astype(np.float32)
            if rows > 1:
                yield Case(f"latent {name}, {dtype}", _jitted(_call, layer, inputs), expected, tolerance)
            yield Case(
                f"packed {name}, {count}, {dtype}", functools.partial(packed, layer, inputs), expected, tolerance
            )


def _convolution(dtype: str) -> Iterator[Case]:
    x, w = _eighths(0, 8, 8, 8, 32), _eighths(1, 3, 3, 32, 32)
    layer = bnn.BinaryConv(32, 32, (3, 3), pad_value=1, **_holding(w, dtype))
    padded = np.pad(_signs(x), [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=1)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    sums = np.einsum("nyxcij,ijco->nyxo", windows, _signs(w), optimize=True)
    yield Case(f"latent 3x3 conv, {dtype}", _jitted(_call, layer, x), sums)

    # `freeze` packs both kernels, and folds the norm and the sign into thresholds.
    norm, head = nnx.BatchNorm(32, use_running_average=True, rngs=nnx.Rngs(0)), _eighths(2, 32, 4)
    norm.mean[...] = jnp.asarray(means := np.arange(-31, 32, 2, dtype=np.float32))  # Odd, and every sum is even.
    model = nnx.Sequential(layer, norm, bnn.BinaryLinear(32, 4, **_holding(head, dtype)))
    yield Case(f"frozen conv net, {dtype}", lambda: bnn.freeze(model, x)(x), _signs(sums - means) @ _signs(head))


def _attention(dtype: str) -> Iterator[Case]:
    length = QUERY_BLOCK + 44
    query, (key, value) = _eighths(0, length, 4, 16), _eighths(1, 2, length, 1, 16)
    weights = np.tril(np.exp(np.einsum("qhd,kd->hqk", query, key[:, 0]) / 4))
    expected = np.einsum("hqk,kd->qhd", weights / weights.sum(-1, keepdims=True), value[:, 0])
    arrays = (array[None].astype(dtype) for array in (query, key, value))
    # By default a TPU rounds the weights to bfloat16 in either precision.
    yield Case(f"attention, {dtype}", _jitted(causal_attention, *arrays, np.arange(length)), expected[None], 0.01)


def every_case() -> Iterator[Case]:
    yield from _exact_sums()
    yield from _optimizers()
    for dtype in PRECISIONS:
        for cases in (_first_step, _dense, _convolution, _attention):
            yield from cases(dtype)
