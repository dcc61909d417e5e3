"""The learning-rate schedule of `auto_bamsprod`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers

WARM_UP_FRACTION, DECAY_FRACTION = 0.05, 0.7  # of a run of known length
WARM_UP_STEPS, DECAY_STEPS = 50, 300  # of a run of unknown length
LONG_RUN = 4000  # Steps beyond which the peak falls.
_PROBES = np.unique(np.geomspace(1, 2**30, 2000).astype(np.int32)) - 1  # steps that lie 1% apart


class ScaleByAutoScheduleState(NamedTuple):
    """The state of `scale_by_auto_schedule`."""

    count: jax.Array  # type: ignore[assignment]
    factor: jax.Array  # of the last update
    ended: jax.Array  # whether that update came after the schedule had fallen to 0


def _check_total_steps(total_steps: int) -> None:
    if callable(total_steps) or not jnp.issubdtype(jnp.result_type(total_steps), jnp.integer):
        raise TypeError(
            f"`total_steps` is {total_steps}, but must be an int. This optimizer takes no learning rate; "
            "`rate_factor` multiplies the one that it finds."
        )
    _checks.in_range("total_steps", total_steps, 1)


def _peak(schedule: optax.Schedule) -> jax.Array:
    if not callable(schedule):
        raise TypeError(
            f"`schedule` is {schedule}, but must be a function of the step. For a number, use `rate_factor`. Under "
            "`optax.inject_hyperparams`, pass `static_args='schedule'`."
        )
    _checks.in_range("schedule", schedule, 0)
    with jax.ensure_compile_time_eval():
        peak = jnp.nanmax(jnp.asarray(jax.vmap(schedule)(jnp.asarray(_PROBES)), float))
    _checks.in_range("schedule's peak", peak, 0, open_low=True)
    return peak


def _built_in(step: jax.Array, total_steps: int | None) -> tuple[ArrayLike, ArrayLike]:
    """The schedule without its warm-up, and the most by which it may rise in a step."""
    if total_steps is None:
        return (1 + step / DECAY_STEPS) ** -0.5, 1 / WARM_UP_STEPS
    total = jnp.asarray(total_steps, float)
    peak, left = jnp.minimum(jnp.sqrt(LONG_RUN / total), 1), (total - step) / (DECAY_FRACTION * total)
    return peak * jnp.sin(jnp.pi / 2 * jnp.clip(left, 0, 1)) ** 2, peak / (WARM_UP_FRACTION * total)


def _scale(update: jax.Array, factor: jax.Array) -> layers.Results:
    return [factor.astype(update.dtype) * update], ()


def scale_by_auto_schedule(
    total_steps: int | None = None,
    *,
    schedule: optax.Schedule | None = None,
    rate_factor: float = 1.0,
    warm_up: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by minus a schedule, as `optax.scale_by_learning_rate` does.

    The built-in schedule takes at least 5% of `total_steps` to rise, or 50 steps. So a run whose `total_steps` is
    raised goes on from its checkpoint with a warm-up, not with a jump.

    Args:
        total_steps: The number of updates. The schedule is a cosine over the last 70% of them. With `None`, it falls
            as `(1 + step / 300) ** -0.5`.
        schedule: Replaces the built-in schedule. It gives only the shape, since it is divided by its peak.
        rate_factor: Multiplies either schedule.
        warm_up: Whether the built-in schedule starts from 0. After `find_learning_rate` it need not.

    Examples:
        >>> tx = scale_by_auto_schedule(total_steps=100)
        >>> print(f"{tx.update(jnp.array(1.0), tx.init(None))[0]:.2f}")
        -0.20
    """
    if total_steps is not None:
        _check_total_steps(total_steps)
    _checks.in_range("rate_factor", rate_factor, 0)
    if schedule is not None and total_steps is not None:
        raise ValueError("`schedule` replaces the one that `total_steps` sets. Pass only one of them.")
    peak = 1.0 if schedule is None else _peak(schedule)

    def init(params: optax.Params) -> ScaleByAutoScheduleState:
        return ScaleByAutoScheduleState(jnp.zeros((), jnp.int32), jnp.zeros((), float), jnp.zeros((), bool))

    def update(
        updates: optax.Updates, state: ScaleByAutoScheduleState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByAutoScheduleState]:
        if schedule is None:
            factor, rise = (rate_factor * x for x in _built_in(jnp.asarray(state.count, float), total_steps))
            factor = jnp.where((state.count > 0) | warm_up, jnp.minimum(factor, state.factor + rise), factor)
        else:
            factor = rate_factor * jnp.asarray(schedule(state.count), float) / peak
        # A schedule that is still at 0 before its warm-up has not ended.
        ended = (factor == 0) & (state.ended | (state.factor > 0))
        state = ScaleByAutoScheduleState(jnp.asarray(optax.safe_increment(state.count)), factor, ended)
        leaves, structure = jax.tree.flatten(updates)
        (leaves,), _measured = layers.map_layers(_scale, [()] * len(leaves), [leaves], shared=[-factor])
        return jax.tree.unflatten(structure, leaves), state

    return optax.GradientTransformationExtraArgs(init, update)
