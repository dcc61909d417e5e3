"""The band that closes around the second moment. docs/algorithm.md has the equations."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import band_statistics, layers, masks
from bamsprod_optax._optim.moments import EPS, clip, denominator, moment_dtype, value_at
from bamsprod_optax._optim.projection import is_outside_window
from bamsprod_optax._optim.running_max import ScaleByRunningMaxState, scale_by_running_max

BAND_RATE = 0.08
MIN_LEARNING_RATE = 1e-3
# Sums over a kernel cost several optimizer steps on a CPU, and their values drift slowly.
REFRESH_PERIOD = 32

Edges = Callable[[jax.Array, jax.Array], tuple[ArrayLike, ArrayLike]]


class Band(NamedTuple):
    """The `band` in an optimizer's state: one entry per leaf of the parameters, in flattening order.

    A `stacked` leaf has one for each of its layers, except in `binary`, which then counts those layers.
    """

    binary: jax.Array
    level: jax.Array  # mean of `v_hat` without its outliers, the unit of the edges
    error: jax.Array  # relative quantization error
    closure: jax.Array  # accumulated error
    lower: jax.Array
    upper: jax.Array


class WithBandState(NamedTuple):
    """The state of `with_band`."""

    direction: optax.OptState
    own_moments: ScaleByRunningMaxState | None  # without `mu`; `None` if the direction has a running maximum
    band: Band

    @property
    def moments(self) -> Any:
        """The `ScaleByRunningMaxState` that the band reads."""
        return self.own_moments or self.direction


def band_edges(
    closure: jax.Array, learning_rate: jax.Array, min_learning_rate: float = MIN_LEARNING_RATE
) -> tuple[jax.Array, jax.Array]:
    """Our lower and upper edge of the band, in units of a layer's mean second moment.

    Args:
        closure: Each layer's accumulated quantization error. At 0 the band is open.
        learning_rate: The current rate.
        min_learning_rate: The band does not slow a typical weight below this rate.

    Examples:
        >>> [f"{edge:.2f}" for edge in band_edges(jnp.array(2.0), jnp.array(0.01))]
        ['4.00', '4.25']
    """
    tightness = closure**2
    # Without a ceiling the steps can become summable, and weights stop short of the optimum.
    ceiling = jnp.maximum(learning_rate / jnp.asarray(min_learning_rate, float), 1) ** 2
    lower = jnp.minimum(tightness, ceiling)
    return lower, lower + 1 / tightness


def _open_band(flags: list[bool], stacks: list[layers.Shape]) -> Band:
    counts = [flag * math.prod(stack) for flag, stack in zip(flags, stacks, strict=True)]
    binary = jnp.array(counts or [0], jnp.int32 if any(stacks) else bool)
    # Separate buffers: one array cannot be donated twice.
    return Band(binary, *(layers.zeros(stacks) + value for value in (0, 0, 0, 0, jnp.inf)))


def _rescale(step: jax.Array, peak: jax.Array, weights: jax.Array, *numbers: ArrayLike) -> layers.Results:
    """Changes the second moment that divides `step` from `peak / correction` to that value clipped into the band."""
    dtype = moment_dtype(weights)
    step, peak, level, lower, upper, correction, eps = (jnp.asarray(x, dtype) for x in (step, peak, *numbers))
    v_hat = peak * (1 / correction)
    m_hat = step * denominator(v_hat, eps)
    # The edges can be stale, and a burst of gradient must not outrun the learning rate.
    upper = jnp.where(upper > m_hat * m_hat, upper, m_hat * m_hat)
    step = m_hat / denominator(clip(v_hat, lower, upper), eps)
    return [jnp.where(is_outside_window(weights, peak) & (level > 0), weights, step)], ()


def with_band(
    direction: optax.GradientTransformation,
    learning_rate: optax.ScalarOrSchedule,
    *,
    band_rate: optax.ScalarOrSchedule = BAND_RATE,
    edges: Edges = band_edges,
    eps: float = EPS,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Puts BAMSProd's band on any direction: multiplies each binary leaf's by `sqrt(v_hat / clip(v_hat, *edges))`.

    `v_hat` is the running maximum of the gradient's second moment. If `direction` is `scale_by_running_max`, the band
    reads that one's, and the result is BAMSProd's direction. Otherwise it keeps one, in 8 bytes a parameter.

    Args:
        direction: A transformation of gradients that has not yet applied a rate, such as `optax.scale_by_adam()`.
        learning_rate: The rate that a later transformation applies. It only sets how fast the band closes.
        band_rate: How fast the band closes, or a schedule. 0 leaves it open.
        edges: A function of the closure and the learning rate, such as `band_edges`.
        eps: Added to both roots.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: How many leading axes of a kernel count layers; see `bamsprod`.

    Examples:
        >>> tx = with_band(optax.scale_by_adam(), 0.01, edges=lambda closure, rate: (1.0, 1.0))
        >>> params = {"binary_kernel": jnp.array([0.5, -0.5])}
        >>> updates, _ = tx.update({"binary_kernel": jnp.array([1.0, 7.0])}, tx.init(params), params)
        >>> [f"{x:.2f}" for x in updates["binary_kernel"]]
        ['0.20', '1.00']
    """
    _checks.in_range("learning_rate", learning_rate, 0)
    _checks.in_range("band_rate", band_rate, 0)
    _checks.in_range("eps", eps, 0)
    inner, tracker = optax.with_extra_args_support(direction), scale_by_running_max(b1=0.0)

    def init(params: optax.Params) -> WithBandState:
        flags, stacks = layers.of(params, binary, stacked, only_binary=True)
        masks.check_binary_leaves(params, binary)
        masks.warn_if_mangled(flags, binary, injected=isinstance(eps, jax.Array))
        state = inner.init(params)
        own = None if isinstance(state, ScaleByRunningMaxState) else tracker.init(params)._replace(mu=None)
        return WithBandState(state, own, _open_band(flags, stacks))

    def close(state: WithBandState, weights: list[jax.Array], flags: list[bool], stacks: list[layers.Shape]) -> Band:
        """The band for this step, from a state whose moments are already updated."""
        band, moments, count = state.band, state.moments, state.moments.step - 1
        due, last = count % REFRESH_PERIOD == 0, jnp.stack([band.level, band.error], 1)
        arguments = [weights, jax.tree.leaves(moments.nu_max)], [moments.nu_correction], layers.only(flags)
        level, error = layers.measure_if(due, last, band_statistics.measure, stacks, *arguments).T
        rate, speed = (jnp.asarray(value_at(each, count), float) for each in (learning_rate, band_rate))
        closure = band.closure + speed * rate * error
        lower, upper = edges(closure, rate)
        return Band(band.binary, level, error, closure, level * lower, jnp.where(level > 0, level * upper, jnp.inf))

    def update(
        updates: optax.Updates, state: WithBandState, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, WithBandState]:
        _checks.needs_params(params, "with_band")
        own = state.own_moments
        if own is not None:
            own = tracker.update(updates, own._replace(mu=updates), params)[1]._replace(mu=None)
        updates, inner_state = inner.update(updates, state.direction, params, **extra)
        state = WithBandState(inner_state, own, state.band)
        flags, stacks = layers.of(params, binary, stacked, only_binary=True)
        if not any(flags):
            return updates, state
        (steps, structure), weights = jax.tree.flatten(updates), jax.tree.leaves(params)
        band, moments = close(state, weights, flags, stacks), state.moments
        arrays, edges = [steps, jax.tree.leaves(moments.nu_max), weights], [band.level, band.lower, band.upper]
        steps = layers.map_layers(_rescale, stacks, arrays, edges, [moments.nu_correction, eps], layers.only(flags))[0][
            0
        ]
        return jax.tree.unflatten(structure, steps), state._replace(band=band)

    return optax.GradientTransformationExtraArgs(init, update)
