"""The learning-rate schedule of the optimizers that take no learning rate."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import batches
from bamsprod_optax._optim.moments import value_at

WARM_UP_SHARE = 0.05  # of a run of known length
WARM_UP_STEPS = 50  # of a run of unknown length
LONG_RUN = 4000  # Steps beyond which the peak falls.


class ScaleByAutoScheduleState(NamedTuple):
    """The state of `scale_by_auto_schedule`."""

    count: jax.Array  # type: ignore[assignment]
    factor: jax.Array  # the schedule's value at the last update
    ended: jax.Array  # whether that update came after the schedule had fallen to 0


class Decay(NamedTuple):
    """How a schedule falls: over the last `share` of a known length, or else as `(1 + step / delay) ** -power`."""

    share: float
    delay: float
    power: float


DECAY = Decay(share=0.6, delay=300, power=0.5)


def check_total_steps(total_steps: int | None) -> None:
    if total_steps is None:
        return
    if callable(total_steps) or not jnp.issubdtype(jnp.result_type(total_steps), jnp.integer):
        raise TypeError(
            f"`total_steps` is {total_steps}, but must be an int. This optimizer takes no learning rate; "
            "`rate_factor` multiplies its own."
        )
    _checks.in_range("total_steps", total_steps, 1)


def _peak_and_warm_up(total_steps: int | None) -> tuple[ArrayLike, ArrayLike]:
    if total_steps is None:
        return 1.0, float(WARM_UP_STEPS)
    total = jnp.asarray(total_steps, float)
    return jnp.minimum(jnp.sqrt(LONG_RUN / total), 1), WARM_UP_SHARE * total


def schedule_factor(count: jax.Array, total_steps: int | None, decay: Decay = DECAY) -> jax.Array:
    """The schedule's value after `count` steps. It ends in a linear decay to 0, or falls slowly with no end."""
    step, (peak, warm_up) = jnp.asarray(count, float), _peak_and_warm_up(total_steps)
    rising = (step + 1) / warm_up
    if total_steps is None:
        return jnp.minimum(rising, 1) * (1 + step / decay.delay) ** -decay.power
    total = jnp.asarray(total_steps, float)
    return jnp.asarray(peak) * jnp.clip(jnp.minimum(rising, (total - step) / (decay.share * total)), 0, 1)


def scale_by_auto_schedule(
    total_steps: int | None = None, *, schedule: optax.Schedule | None = None, rate_factor: float = 1.0
) -> optax.GradientTransformationExtraArgs:
    """Multiplies updates by minus a schedule, as `optax.scale_by_learning_rate` does.

    The built-in schedule never rises faster than in its warm-up. So a run whose `total_steps` is raised goes on
    from its checkpoint with a second warm-up, not with a jump.

    Args:
        total_steps: The number of updates. The schedule rises over the first 5% of them, and falls to 0 over the last
            60%. With `None`, it rises over 50 steps and falls as `(1 + step / 300) ** -0.5`.
        schedule: Replaces the built-in schedule, whose peak is 1.
        rate_factor: Multiplies either schedule.

    Examples:
        >>> tx = scale_by_auto_schedule(total_steps=100)
        >>> print(tx.update(jnp.array(1.0), tx.init(None))[0])
        -0.2
    """
    check_total_steps(total_steps)
    _checks.in_range("rate_factor", rate_factor, 0)
    if schedule is not None:
        if total_steps is not None:
            raise ValueError("`schedule` replaces the one that `total_steps` sets. Pass only one of them.")
        _checks.in_range("schedule", schedule, 0)

    def init(params: optax.Params) -> ScaleByAutoScheduleState:
        return ScaleByAutoScheduleState(jnp.zeros((), jnp.int32), jnp.zeros((), float), jnp.zeros((), bool))

    def update(
        updates: optax.Updates, state: ScaleByAutoScheduleState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, ScaleByAutoScheduleState]:
        if schedule is None:
            peak, warm_up = _peak_and_warm_up(total_steps)
            factor = jnp.minimum(schedule_factor(state.count, total_steps), state.factor + peak / warm_up)
        else:
            factor = jnp.asarray(value_at(schedule, state.count), float)
        # A schedule that is still at 0 before its warm-up has not ended.
        ended = (factor == 0) & (state.ended | (state.factor > 0))
        state = ScaleByAutoScheduleState(jnp.asarray(optax.safe_increment(state.count)), factor, ended)
        (leaves, structure), rate = jax.tree.flatten(updates), -rate_factor * factor
        scaled = batches.map_leaves(lambda u: (rate.astype(jnp.result_type(u)) * u,), [()] * len(leaves), leaves)
        return jax.tree.unflatten(structure, [leaf for (leaf,) in scaled]), state

    return optax.GradientTransformationExtraArgs(init, update)
