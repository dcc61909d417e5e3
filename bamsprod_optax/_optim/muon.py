"""The direction of `auto_muon`'s step. docs/auto.md has the equations."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.moments import average, bounded, clip, unzip, zero_moments
from bamsprod_optax._optim.stacks import Shape
from bamsprod_optax._quant import sharding

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # Muon's coefficients (Jordan et al., 2024)
REAL_B1 = 0.9
BLOCK = 256  # Rows orthogonalized together. It keeps the cost per weight from growing with the width.


class ScaleByBinaryMuonState(NamedTuple):
    """The state of `scale_by_binary_muon`."""

    step: jax.Array  # Not `count`, which `optax.tree.get` must find once in a chain with a schedule.
    mu: optax.Updates
    nu: optax.Updates  # zero for an orthogonalized kernel
    binary: jax.Array  # how many binary layers each leaf holds, for `diagnose`


def as_matrix(shape: Shape) -> tuple[int, int]:
    """The squarest cut of a kernel's axes. For Flax's kernels, its rows are usually the inputs."""
    return min(((math.prod(shape[:cut]), math.prod(shape[cut:])) for cut in range(len(shape) + 1)), key=max)


def is_matrix(shape: Shape) -> bool:
    return min(as_matrix(shape)) > 1


def _orthogonalize(u: jax.Array, eps: jax.Array) -> jax.Array:
    """Two Newton-Schulz steps on the small Gram matrix, so that only two products involve `u`."""
    wide, (a, b, c) = u.shape[-2] <= u.shape[-1], NEWTON_SCHULZ
    short = min(u.shape[-2:])
    if (block := next((size for size in range(BLOCK, BLOCK // 4, -1) if short % size == 0), short)) < short:
        blocks = (u if wide else u.mT).reshape(*u.shape[:-2], short // block, block, -1)
        # Blocks can line up, so this keeps the bound on the whole step's spectral norm.
        found = _orthogonalize(blocks, eps).reshape(*u.shape[:-2], short, -1) * math.sqrt(block / short)
        return found if wide else found.mT
    gram, tiny = u @ u.mT if wide else u.mT @ u, jnp.finfo(u.dtype).tiny ** 0.25
    identity = jax.lax.broadcast_to_rank(jnp.eye(gram.shape[-1], dtype=u.dtype), u.ndim)
    trace = (gram * identity).sum((-2, -1), keepdims=True)
    gram = gram / jnp.where(trace > 0, trace, 1)
    square = gram @ gram
    # A closer bound on the largest eigenvalue than the trace, which saves Newton-Schulz steps.
    top = jnp.maximum(jnp.sqrt(jnp.sqrt((square * square).sum((-2, -1), keepdims=True))), tiny)
    gram, square = gram / top, square / top**2
    first = a * identity + b * gram + c * square
    gram = first @ gram @ first
    both = (a * identity + b * gram + c * gram @ gram) @ first / (jnp.sqrt(trace * top) + jnp.maximum(eps, tiny))
    return both @ u if wide else u @ both


@functools.partial(jax.jit, static_argnames="stack")  # Equal leaves are traced once.
def _orthogonal(g: jax.Array, m: jax.Array, b1: jax.Array, eps: jax.Array, stack: Shape) -> tuple[jax.Array, jax.Array]:
    g, matrix = bounded(g, m), as_matrix(m.shape[len(stack) :])
    m = average(m, g, b1)

    def direction(u: jax.Array) -> jax.Array:
        return _orthogonalize(u.reshape(*stack, *matrix), jnp.asarray(eps, u.dtype)).reshape(u.shape)

    step = sharding.left_to_the_compiler(direction, average(m, g, b1), result=lambda own: own)
    return math.sqrt(max(matrix)) / 2 * step, m


@jax.jit
def _adaptive(g: jax.Array, m: jax.Array, v: jax.Array, step: jax.Array, eps: jax.Array) -> tuple[jax.Array, ...]:
    g, t = bounded(g, m), step.astype(m.dtype)
    # A memory that keeps growing avoids Adam's counterexamples, as AMSGrad's maximum does, but forgets a spike.
    m, v = average(m, g, REAL_B1), v + t**-0.8 * (g * g - v)
    least = jnp.maximum(jnp.asarray(eps, m.dtype), jnp.finfo(m.dtype).tiny ** 0.5)
    return clip(m / (1 - REAL_B1**t) / (jnp.sqrt(v) + least), -1.0, 1.0), m, v


def scale_by_binary_muon(
    b1: float = 0.75, eps: float = 1e-8, *, binary: masks.Mask = None, stacked: stacks.Stacked = None
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction for binary kernels, from two Newton-Schulz steps, and an Adam-like one for other leaves.

    Both have an RMS below 1. Inside `shard_map`, each shard of a kernel is orthogonalized on its own.

    Args:
        b1: Decay of the binary kernels' Nesterov momentum.
        eps: Added to the denominators.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_muon`.

    Examples:
        >>> params = {"binary_kernel": jnp.zeros((2, 2))}
        >>> tx = scale_by_binary_muon()
        >>> updates, _ = tx.update({"binary_kernel": jnp.diag(jnp.array([10.0, 1.0]))}, tx.init(params), params)
        >>> [f"{x:.1f}" for x in jnp.diag(updates["binary_kernel"])]
        ['0.8', '0.7']
    """
    _checks.in_range("b1", b1, 0, 1)
    _checks.in_range("eps", eps, 0)

    def init(params: optax.Params) -> ScaleByBinaryMuonState:
        flags = masks.binary_flags(params, binary)
        masks.warn_if_none(flags)
        layers = stacks.layer_counts(flags, stacks.stack_shapes(params, stacked, flags))
        return ScaleByBinaryMuonState(jnp.zeros((), jnp.int32), zero_moments(params), zero_moments(params), layers)

    def update(
        updates: optax.Updates, state: ScaleByBinaryMuonState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByBinaryMuonState]:
        _checks.needs_params(params, "scale_by_binary_muon")
        flags, step = masks.binary_flags(params, binary), jnp.asarray(optax.safe_increment(state.step))
        layers = iter(zip(flags, stacks.stack_shapes(params, stacked, flags), strict=True))

        def direction(g: jax.Array, m: jax.Array, v: jax.Array, w: jax.Array) -> tuple[jax.Array, ...]:
            flag, stack = next(layers)
            if flag and is_matrix(m.shape[len(stack) :]):
                found, m = _orthogonal(g, m, b1, eps, stack)
            else:
                found, m, v = _adaptive(g, m, v, step, eps)
            return found.astype(jnp.result_type(w)), m, v

        results = jax.tree.map(direction, updates, state.mu, state.nu, params)
        updates, mu, nu = unzip(params, results)
        return updates, ScaleByBinaryMuonState(step, mu, nu, state.binary)

    return optax.GradientTransformationExtraArgs(init, update)
