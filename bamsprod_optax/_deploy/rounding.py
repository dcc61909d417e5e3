"""Runs a model with simulated rounding errors, to show how far another order of arithmetic can move its outputs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._deploy import one_device
from bamsprod_optax._deploy.inlining import EXACT, inline, round_to_bfloat16, widened
from bamsprod_optax._model import graph

# Relative errors, of about 32 and 4 units in float32's last place.
_LARGE_ERROR, _SMALL_ERROR = 2.0**-18, 2.0**-21
_ARITHMETIC = "add", "sub", "mul", "div"
_SUMS = *graph.PRODUCTS, "reduce_sum", "reduce_window_sum", "cumsum"
_BOUNDED = "tanh", "logistic", "erf", "erfc", "sin", "cos"  # Libraries bound their absolute error.
_UNROUNDED = {*EXACT, "neg", "abs", "sign", "round", "floor", "ceil", "clamp", "reduce_max", "reduce_min", "iota"}
_UNROUNDED |= {"rev", "gather", "split", "stack", "unstack", "tile", "convert_element_type", "dynamic_update_slice"}
_UNROUNDED |= {"reduce_precision"}


@contextlib.contextmanager
def full_precision(precision: str | None = "highest") -> Iterator[None]:
    """Computes on the CPU, unless JAX was told to leave it out. A GPU's or TPU's products round their operands."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        stack.enter_context(jax.default_matmul_precision(precision))
        yield


def _noise(y: jax.Array, error: jax.Array, seed: jax.Array) -> jax.Array:
    """Uniform in [-1, 1], as a hash of each value. `jax.random` would take far longer to compile.

    Sums that cancel here have the same value but other terms, so there the position counts too.
    """
    position = jnp.where(jnp.abs(y) <= error, lax.iota(jnp.uint32, y.size).reshape(y.shape), 0)
    bits = lax.bitcast_convert_type(y.astype(jnp.float32), jnp.uint32) + seed * np.uint32(0x9E3779B1)
    bits += position * np.uint32(0x27D4EB2F)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(multiplier)
    return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) / 2.0**31


def _is_whole(x: Any) -> jax.Array:
    return (x == jnp.round(x)) & (jnp.abs(x) < 2**23)


def _error_bound(name: str, operands: Sequence[Any], y: jax.Array, again: Callable[..., list[Any]]) -> jax.Array:
    """How far float32 arithmetic may miss `y`, which is the result of the primitive `name`."""
    if name in _SUMS:  # The terms' size counts, however much they cancel.
        terms = jnp.sqrt(again([jnp.square(x) for x in operands])[0].astype(jnp.float32))
        is_exact = jnp.all(jnp.stack([_is_whole(x).all() for x in operands])) & _is_whole(y)
        return jnp.where(is_exact, 0, _LARGE_ERROR * jnp.maximum(terms, jnp.abs(y)))
    if name in _BOUNDED:
        return jnp.where(operands[0] == 0, 0, _SMALL_ERROR)
    if name in ("cond", "while", "shard_map"):  # Their insides are not simulated.
        size = jnp.abs(y) + (jnp.median(jnp.abs(y), -1, keepdims=True) if y.ndim else 0)
        return jnp.where(_is_whole(y), 0, _LARGE_ERROR * size)
    return jnp.where(_is_whole(y), 0, (_SMALL_ERROR if name in _ARITHMETIC else _LARGE_ERROR) * jnp.abs(y))


def _run(function: Callable[..., Any], arguments: Any, seed: jax.Array, strict: bool) -> list[Any]:
    sites = itertools.count()

    def perturb(name: str, operands: Sequence[Any], y: Any, dtype: Any, again: Callable[..., list[Any]]) -> Any:
        if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize > 4:
            return y
        y = jnp.asarray(y)
        error = jnp.zeros(()) if name in _UNROUNDED else _error_bound(name, operands, y, again)
        if dtype.itemsize < 4 and not strict and (name not in _UNROUNDED or name == "convert_element_type"):
            # XLA may or may not round a half-precision value between two operations.
            error += jnp.where(_is_whole(y) & (jnp.abs(y) <= 256), 0, float(jnp.finfo(dtype).eps) * jnp.abs(y))
        elif name in _UNROUNDED:
            return y
        return jnp.where(jnp.isfinite(error), y + error * _noise(y, error, seed + next(sites)), y).astype(y.dtype)

    jaxpr = graph.trace(function, *arguments)[0]
    return inline(jaxpr, list(map(widened, jax.tree.leaves(arguments))), {}, round_to_bfloat16, perturb)


def reruns(
    function: Callable[..., Any], axes: Mapping[str, str], *arguments: Any, strict: bool = False
) -> Iterator[list[Any]]:
    """Yields the arrays of `function(*arguments)` without end, each time under other rounding errors.

    `axes` are as for `one_device.call`. With `strict`, half-precision values are rounded after every operation.
    """
    run = jax.jit(lambda arguments, seed: _run(function, arguments, seed, strict))
    for index in itertools.count():
        with full_precision():
            outputs = jax.device_get(one_device.call(run, axes, arguments, np.uint32(index << 20)))
        yield outputs
