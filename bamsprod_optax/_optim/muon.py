"""The two links that only `auto_muon` uses, with the states that its checkpoints hold."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, newton_schulz, schedule, spikes, stacks
from bamsprod_optax._optim.moments import EPS, average, bounded, clip, denominator, unzip, zero_moments
from bamsprod_optax._optim.stacks import Shape

REAL_B1 = 0.9
BLOCK_SIZE = 256
DECAY = schedule.Decay(share=0.95, delay=100, power=0.3)


class ScaleByBinaryMuonState(NamedTuple):
    """The state of `scale_by_binary_muon`."""

    step: jax.Array  # Not `count`, which `optax.tree.get` must find once in a chain with a schedule.
    mu: optax.Updates
    nu: optax.Updates  # zero for an orthogonalized kernel
    binary: jax.Array  # how many binary layers each leaf holds, for `diagnose`


@functools.partial(jax.jit, static_argnames="stack")  # Equal leaves are traced once.
def _orthogonal_step(
    g: jax.Array, m: jax.Array, w: jax.Array, b1: float, eps: float, stack: Shape
) -> tuple[jax.Array, jax.Array]:
    g = bounded(jnp.asarray(g, m.dtype))
    m = average(m, g, b1)

    def direction(u: jax.Array) -> jax.Array:
        if m.ndim - len(stack) > 2:  # It may be an undeclared stack, whose layers' gradients differ in size.
            u = u / denominator(jnp.square(u).sum(-1, keepdims=True), eps)
        blocks = newton_schulz.block_count(u.shape[-2:], BLOCK_SIZE)
        # Blocks can line up, so dividing by their number keeps the bound on the whole step's spectral norm.
        return math.sqrt(max(u.shape[-2:]) / blocks) / 2 * newton_schulz.orthogonal_factor(u, blocks, eps)

    return newton_schulz.on_matrices(direction, [average(m, g, b1)], [w], stack)[0], m


@jax.jit
def _adaptive_step(g: jax.Array, m: jax.Array, v: jax.Array, step: jax.Array, eps: float) -> tuple[jax.Array, ...]:
    g, t = bounded(jnp.asarray(g, m.dtype)), step.astype(m.dtype)
    rate = t**-0.8  # A memory that keeps growing avoids Adam's counterexamples, as AMSGrad's maximum does.
    factors = spikes.spike_factors([g], [v], 1.0, 1 - rate.astype(float), step == 2)
    new, old = (factor[0].astype(m.dtype) for factor in factors)
    g, m, v = new * g, old * m, old * (old * v)
    m, v = average(m, g, REAL_B1), v + rate * (g * g - v)
    return clip(m / (1 - REAL_B1**t) / denominator(v, eps), -1.0, 1.0), m, v


def scale_by_binary_muon(
    b1: float = 0.75, eps: float = EPS, *, binary: masks.Mask = None, stacked: stacks.Stacked = None
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction for binary kernels, from two Newton-Schulz steps, and an Adam-like one for other leaves.

    Both have an RMS below 1. Inside `shard_map`, each shard of a kernel is orthogonalized on its own.

    Args:
        b1: Decay of the binary kernels' Nesterov momentum.
        eps: Added to the denominators.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes count layers; see `auto_bamsprod`.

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
            if flag and stacks.is_matrix(m.shape[len(stack) :]):
                found, m = _orthogonal_step(g, m, w, b1, eps, stack)
            else:
                found, m, v = _adaptive_step(g, m, v, step, eps)
            return found.astype(jnp.result_type(w)), m, v

        results = jax.tree.map(direction, updates, state.mu, state.nu, params)
        updates, mu, nu = unzip(params, results)
        return updates, ScaleByBinaryMuonState(step, mu, nu, state.binary)

    return optax.GradientTransformationExtraArgs(init, update)


def scale_by_muon_schedule(total_steps: int | None, rate_factor: float) -> optax.GradientTransformation:
    """A warm-up and then at once a decay, with only a count for its state.

    The count stops at `total_steps`. So `diagnose` sees an ended schedule as a count behind the direction's `step`.
    """
    schedule.check_total_steps(total_steps)
    _checks.in_range("rate_factor", rate_factor, 0)
    factor = functools.partial(schedule.schedule_factor, total_steps=total_steps, decay=DECAY)
    link = optax.scale_by_learning_rate(lambda count: rate_factor * factor(count))

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = link.update(updates, state)
        return updates, state if total_steps is None else jax.tree.map(lambda x: jnp.minimum(x, total_steps), state)

    return optax.GradientTransformation(link.init, update)
