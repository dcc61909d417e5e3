"""The adaptive direction of AMSGrad and BAMSProd: momentum over the root of a running maximum of the second moment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers
from bamsprod_optax._optim.moments import (
    EPS,
    average,
    bounded,
    clip,
    denominator,
    moment_dtype,
    sharded_alike,
    value_at,
    zero_moments,
)

SMALLEST_SPIKE = 100.0  # a squared gradient, over the second moment
ROUNDING_ERROR = 64  # in machine epsilons of a typical leaf's largest gradient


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
    max_ratio: ArrayLike | None
    mu_factor: jax.Array  # the reciprocals of the bias corrections
    nu_factor: jax.Array
    typical: jax.Array  # the median of the leaves' largest gradients


def _largest(gradient: jax.Array, nu_max: jax.Array) -> layers.Results:
    # Both terms need one type, where a `shard_map` splits only one of the two arrays.
    terms = list(sharded_alike(*(lax.stop_gradient(x).astype(float) for x in (jnp.abs(gradient), nu_max))))
    # One pass for both, which a CPU takes three times as fast as two of `jnp.max`.
    largest = lax.reduce(terms, [jnp.zeros((), float)] * 2, lambda a, b: list(map(lax.max, a, b)), range(nu_max.ndim))
    return (), list(layers.over_shards(lax.pmax, jnp.stack(largest)))


def _spike_factors(new: jax.Array, peak: jax.Array, state: ScaleByRunningMaxState, b2: ArrayLike) -> list[jax.Array]:
    """Each leaf's factor for its new gradient, and for its earlier ones. Both are 1 unless there is a spike.

    A spike is a gradient that would more than double the leaf's largest second moment, and is over 10 times its root.
    The first gradient has none before it, so the second judges it.
    """
    old = jnp.sqrt(peak / state.nu_correction)
    limit, target = (jnp.sqrt(jnp.maximum(x / (1 - b2), SMALLEST_SPIKE)) for x in (1, state.nu_correction))
    comparable = (new > 0) & (old > 0)
    return [
        jnp.where(comparable & (new > limit * old), target * old / new, 1),
        jnp.where(comparable & (state.step == 1) & (old > limit * new), target * new / old, 1),
    ]


def _update_leaf(
    nesterov: bool,
    dtype: DTypeLike,
    gradient: jax.Array,
    mu: jax.Array,
    nu: jax.Array,
    nu_max: jax.Array,
    new: jax.Array,
    old: jax.Array,
    now: _Shared,
) -> layers.Results:
    """Returns the direction in `dtype`, and the new `mu`, `nu` and `nu_max`."""
    wide = moment_dtype(jnp.zeros((), dtype))
    new, old, now = jax.tree.map(lambda x: jnp.asarray(x, wide), (new, old, now))
    gradient = new * bounded(gradient.astype(wide))
    mu = average(old * mu.astype(wide), gradient, now.b1).astype(mu.dtype)
    # Unlike Optax, the step reads the moments as stored. Reading them unrounded makes XLA copy the old ones.
    nu = average(old * (old * nu.astype(wide)), gradient * gradient, now.b2).astype(nu.dtype)
    highest = jnp.inf if now.max_ratio is None else now.max_ratio * nu.astype(wide)
    nu_max = clip(old * (old * nu_max.astype(wide)), nu.astype(wide), highest).astype(nu.dtype)
    momentum = average(mu.astype(wide), gradient, now.b1) if nesterov else mu.astype(wide)
    root = denominator(nu_max.astype(wide) * now.nu_factor, now.eps)
    # This is 1 / root, but fades to 0 where the gradient is no larger than rounding error.
    noise = ROUNDING_ERROR * jnp.finfo(wide).eps * now.typical
    return ((now.mu_factor * momentum * root / (root * root + noise * noise)).astype(dtype), mu, nu, nu_max), ()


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
    max_ratio: float | None = None,
    nesterov: bool = False,
    mu_dtype: DTypeLike | None = None,
    nu_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Divides the momentum by the root of the running maximum of the second moment, as AMSGrad and BAMSProd do.

    The maximum is taken before the bias correction, which is the papers' order and not `optax.amsgrad`'s. A gradient
    that alone would more than double its leaf's largest one is first scaled down. A gradient that is only rounding
    error, beside those of the other leaves, gives almost no step.

    Args:
        b1: Decay of the first moment, or a schedule.
        b2: Decay of the second moment.
        eps: Added to the denominator.
        max_ratio: The maximum never exceeds this many times the second moment, so it forgets gradients that do not
            come back. With `None` it never falls, as in the papers.
        nesterov: Whether to use Nesterov's momentum.
        mu_dtype: The dtype in which the first moment is stored.
        nu_dtype: The dtype in which the second moment and its maximum are stored.

    Examples:
        >>> tx, gradient = scale_by_running_max(), jnp.array([3.0, -0.01, 1e-8])
        >>> print(tx.update(gradient, tx.init(gradient))[0].round(3))
        [ 1. -1.  0.]
    """
    _checks.in_range("b1", b1, 0, 1)
    _checks.in_range("b2", b2, 0, 1)
    _checks.in_range("eps", eps, 0)
    if max_ratio is not None:
        _checks.in_range("max_ratio", max_ratio, 1)
    _check_dtypes(mu_dtype, nu_dtype, b2)

    def init(params: optax.Params) -> ScaleByRunningMaxState:
        mu, nu, nu_max = (zero_moments(params, dtype) for dtype in (mu_dtype, nu_dtype, nu_dtype))
        return ScaleByRunningMaxState(jnp.zeros((), jnp.int32), mu, nu, nu_max, jnp.zeros(()), jnp.zeros(()))

    def update(
        updates: optax.Updates, state: ScaleByRunningMaxState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByRunningMaxState]:
        decay, (gradients, structure) = value_at(b1, state.step), jax.tree.flatten(updates)
        mu_correction, nu_correction = average(state.mu_correction, 1, decay), average(state.nu_correction, 1, b2)
        momentum_correction = average(mu_correction, 1, decay) if nesterov else mu_correction
        leaves = [gradients, *map(jax.tree.leaves, (state.mu, state.nu, state.nu_max))]
        whole: list[layers.Shape] = [()] * len(gradients)
        largest, peak = layers.map_layers(_largest, whole, [gradients, leaves[-1]])[1] or [layers.zeros(whole)] * 2
        factors = _spike_factors(largest := bounded(largest), peak, state, b2)
        middle = (len(largest) + (largest == 0).sum()) // 2  # Frozen leaves do not count.
        typical = jnp.sort(factors[0] * largest)[middle]
        now = _Shared(decay, b2, eps, max_ratio, 1 / momentum_correction, 1 / nu_correction, typical)
        options = [(nesterov, jnp.result_type(leaf)) for leaf in jax.tree.leaves(updates if params is None else params)]
        leaves, _measured = layers.map_layers(_update_leaf, whole, leaves, factors, [now], options)
        directions, mu, nu, nu_max = (jax.tree.unflatten(structure, part) for part in leaves)
        step = jnp.asarray(optax.safe_increment(state.step))
        return directions, ScaleByRunningMaxState(step, mu, nu, nu_max, mu_correction, nu_correction)

    return optax.GradientTransformationExtraArgs(init, update)
