"""The adaptive direction of AMSGrad and BAMSProd: momentum over the root of the largest second moment so far."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import batches, spikes, stacks
from bamsprod_optax._optim.moments import EPS, average, bounded, denominator, moment_dtype, value_at, zero_moments


class ScaleByRunningMaxState(NamedTuple):
    """The state of `scale_by_running_max`."""

    step: jax.Array  # Not `count`, which `optax.tree.get` must find once in a chain with a schedule.
    mu: optax.Updates
    nu: optax.Updates
    nu_max: optax.Updates
    # The moving averages of a constant 1: bias corrections that hold under any schedule.
    mu_correction: jax.Array
    nu_correction: jax.Array


class _Shared(NamedTuple):
    """What one step shares among its leaves."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    mu_factor: jax.Array  # the reciprocals of the bias corrections
    nu_factor: jax.Array
    spike_factors: tuple[jax.Array, jax.Array]  # with an entry per leaf


@functools.partial(jax.jit, static_argnums=(0, 1))  # Equal leaves are traced once.
def _update_leaf(
    nesterov: bool,
    dtype: DTypeLike,
    gradient: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    nu_max: jax.Array,
    index: jax.Array,
    now: _Shared,
) -> tuple[jax.Array, ...]:
    """Returns the direction in `dtype`, and the new `mu`, `nu` and `nu_max`."""
    wide = moment_dtype(jnp.zeros((), dtype))
    gradient = bounded(jnp.asarray(gradient, wide))
    new, old = stacks.entries(now.spike_factors, index, (), gradient)
    gradient = new * gradient
    mu = average(old * mu.astype(wide), gradient, now.b1).astype(mu.dtype)
    nu = average(old * (old * nu.astype(wide)), gradient * gradient, now.b2).astype(nu.dtype)
    nu_max = jnp.maximum((old * (old * nu_max.astype(wide))).astype(nu.dtype), nu)
    # Unlike Optax, the step reads the moments as stored. Reading them unrounded makes XLA copy the old ones.
    momentum = average(mu.astype(wide), gradient, now.b1) if nesterov else mu.astype(wide)
    root = denominator(nu_max.astype(wide) * now.nu_factor.astype(wide), now.eps)
    return (momentum / root * now.mu_factor.astype(wide)).astype(dtype), mu, nu, nu_max


def _check_dtypes(mu_dtype: DTypeLike | None, nu_dtype: DTypeLike | None, b2: float) -> None:
    if mu_dtype is not None and not jnp.issubdtype(mu_dtype, jnp.floating):
        raise ValueError(f"`mu_dtype` is {mu_dtype}, but must be a float type such as `jnp.bfloat16`.")
    if nu_dtype is None or jnp.dtype(nu_dtype) in (jnp.float32, jnp.float64):
        return
    if jnp.dtype(nu_dtype) != jnp.bfloat16:
        raise ValueError(f"`nu_dtype` is {nu_dtype}, but must have the range of float32, as `jnp.bfloat16` has.")
    if not isinstance(b2, jax.core.Tracer) and 1 - b2 < jnp.finfo(nu_dtype).eps:
        raise ValueError(f"`b2` is {b2}, but must be at most 0.992, or its decay rounds away in a bfloat16 `nu_dtype`.")


def scale_by_running_max(
    b1: optax.ScalarOrSchedule = 0.9,
    b2: float = 0.999,
    eps: float = EPS,
    *,
    nesterov: bool = False,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Divides the momentum by the root of the running maximum of the second moment, as AMSGrad and BAMSProd do.

    The maximum is taken before the bias correction, which is the papers' order and not `optax.amsgrad`'s. A maximum
    never falls, so a gradient that alone would more than double its leaf's largest one is first scaled down.

    Args:
        b1: Decay of the first moment, or a schedule.
        b2: Decay of the second moment.
        eps: Added to the denominator.
        nesterov: Whether to use Nesterov's momentum.
        mu_dtype: The dtype in which the first moment is stored.
        nu_dtype: The dtype in which the second moment and its maximum are stored.

    Examples:
        >>> tx, gradient = scale_by_running_max(), jnp.array([3.0, -1e-10])
        >>> print(tx.update(gradient, tx.init(gradient))[0].round(3))
        [ 1. -1.]
    """
    _checks.in_range("b1", b1, 0, 1)
    _checks.in_range("b2", b2, 0, 1)
    _checks.in_range("eps", eps, 0)
    _check_dtypes(mu_dtype, nu_dtype, b2)

    def init(params: optax.Params) -> ScaleByRunningMaxState:
        mu, nu, nu_max = (zero_moments(params, dtype) for dtype in (mu_dtype, nu_dtype, nu_dtype))
        return ScaleByRunningMaxState(jnp.zeros((), jnp.int32), mu, nu, nu_max, jnp.zeros(()), jnp.zeros(()))

    def update(
        updates: optax.Updates, state: ScaleByRunningMaxState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByRunningMaxState]:
        decay = value_at(b1, state.step)
        mu_correction, nu_correction = average(state.mu_correction, 1, decay), average(state.nu_correction, 1, b2)
        momentum_correction = average(mu_correction, 1, decay) if nesterov else mu_correction
        gradients, structure = jax.tree.flatten(updates)
        moments = [jax.tree.leaves(tree) for tree in (state.mu, state.nu, state.nu_max)]
        factors = spikes.spike_factors(gradients, moments[-1], state.nu_correction, b2, state.step == 1)
        now = _Shared(decay, b2, eps, 1 / momentum_correction, 1 / nu_correction, factors)
        options = [(nesterov, jnp.result_type(leaf)) for leaf in jax.tree.leaves(updates if params is None else params)]
        indices = list(np.arange(len(gradients), dtype=np.int32))
        results = batches.map_leaves(functools.partial(_update_leaf, now=now), options, gradients, *moments, indices)
        directions, mu, nu, nu_max = (
            jax.tree.unflatten(structure, [result[part] for result in results]) for part in range(4)
        )
        step = jnp.asarray(optax.safe_increment(state.step))
        return directions, ScaleByRunningMaxState(step, mu, nu, nu_max, mu_correction, nu_correction)

    return optax.GradientTransformationExtraArgs(init, update)
