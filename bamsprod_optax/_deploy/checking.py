"""Compares a file's outputs with the trained model's."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy import one_device
from bamsprod_optax._deploy.frozen import FrozenModel
from bamsprod_optax._deploy.inlining import inline, round_to_bfloat16, widened
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays
from bamsprod_optax._quant.quantizers import SIGN_INPUT

# Of a typical value: about 32 units in float32's last place.
_NUDGE = 2.0**-18


def _rows_agree(expected: list[np.ndarray], actual: list[Any], tolerances: list[float], rows: int) -> np.ndarray:
    agree = np.ones(rows, bool)
    for trained, exported, tolerance in zip(expected, actual, tolerances, strict=True):
        trained, exported = np.asarray(trained, np.float64), np.asarray(exported, np.float64)
        largest = np.abs(trained[np.isfinite(trained)]).max(initial=0)
        close = np.array(trained.shape == exported.shape and np.isclose(exported, trained, 0, tolerance * largest))
        agree &= close.all(tuple(range(1, close.ndim))) if close.shape[:1] == (rows,) else close.all()
    return agree


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """On the CPU, unless JAX was told to leave it out. A GPU's or TPU's products round their operands."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(RuntimeError):
            stack.enter_context(jax.default_device(jax.local_devices(backend="cpu")[0]))
        stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def _nudged(frozen: FrozenModel, stored: Arrays, sample: Call) -> list[list[Any]]:
    """The outputs when every value before a sign is a little lower, and when each is a little higher."""

    @jax.jit
    def run(stored: Arrays, sample: Call, nudge: float) -> list[Any]:
        def label(x: jax.Array, name: str) -> jax.Array:
            moves = (x != 0) | ((x == 0).mean() < 1e-3)  # Frequent zeros are exact ones, as among whole sums.
            return x + (nudge * jnp.abs(x).mean() * moves).astype(x.dtype) if name == SIGN_INPUT else x

        jaxpr = jax.make_jaxpr(functools.partial(frozen._program.run, stored))(sample)
        return inline(jaxpr, list(map(widened, sample.arrays)), {"name": label}, round_to_bfloat16)

    return [run(stored, sample, nudge) for nudge in (-_NUDGE, _NUDGE)]


def check(frozen: FrozenModel, arrays: Arrays, sample: Call, actual: Any, path: Path, in_jax: bool) -> None:
    """A file that JAX runs rounds as the model does, on the same device. Any other is held to strict arithmetic."""

    def trained(arrays: Arrays, sample: Call) -> Any:
        return frozen._program.network.apply(arrays, sample)[0]

    axes, actual = one_device.mesh_axes(arrays), jax.tree.leaves(actual)
    if in_jax:
        expected = jax.tree.leaves(jax.jit(trained)(arrays, sample))
    else:
        strict = jax.jit(trained, compiler_options={"xla_allow_excess_precision": False})
        with _full_precision():
            expected = jax.tree.leaves(one_device.call(strict, axes, arrays, sample))
    tolerances = [
        max(1e-4, 4 * float(jnp.finfo(y.dtype).eps)) if jnp.issubdtype(y.dtype, jnp.floating) else 0 for y in expected
    ]
    agree = functools.partial(_rows_agree, tolerances=tolerances, rows=sample.examples)
    differs = ~agree(expected, actual)
    if 0 < differs.mean() <= 0.5:
        # Adding in another order can flip a sign whose input is all but 0. That excuses only the rows that have one.
        with _full_precision():
            lower, higher = one_device.call(functools.partial(_nudged, frozen), axes, frozen.arrays, sample)
        differs &= agree(lower, higher)
    if differs.any():
        raise ValueError(
            f"{path} was not written: for {differs.sum()} of {len(differs)} examples, its outputs differ from the "
            "trained model's. Look for NaN or infinity in the sample, and for code whose result depends on the number "
            "of devices. If rounding decides a sign in most of the examples, pass more of them, from real data."
        )
