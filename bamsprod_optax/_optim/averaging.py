"""A running average of the parameters, for a run that has no set end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks
from bamsprod_optax._optim.metrics import states
from bamsprod_optax._optim.moments import zero_moments


class TrackAverageState(NamedTuple):
    """The state of `track_average`."""

    samples: jax.Array
    average: optax.Params


def track_average(power: float = 10.0) -> optax.GradientTransformationExtraArgs:
    """Averages the parameters for `averaged_params`, and changes no update. Chain it after the transformations that do.

    Args:
        power: Step `t` weighs about `t**power`, so the average covers about the last `1 / power` of any run.
    """
    _checks.in_range("power", power, 0)

    def init(params: optax.Params) -> TrackAverageState:
        return TrackAverageState(jnp.zeros((), jnp.int32), zero_moments(params))

    def update(
        updates: optax.Updates, state: TrackAverageState, params: optax.Params | None = None, **_: object
    ) -> tuple[optax.Updates, TrackAverageState]:
        _checks.needs_params(params, "track_average")
        samples = jnp.asarray(optax.safe_increment(state.samples))

        def blend(mean: jax.Array, weights: jax.Array) -> jax.Array:
            fraction = jnp.asarray((power + 1) / (samples.astype(mean.dtype) + power), mean.dtype)
            return mean + fraction * (weights.astype(mean.dtype) - mean)

        latest = optax.apply_updates(params, updates)  # type: ignore[arg-type]
        return updates, TrackAverageState(samples, jax.tree.map(blend, state.average, latest))

    return optax.GradientTransformationExtraArgs(init, update)


def averaged_params(opt_state: optax.OptState, params: optax.Params) -> optax.Params:
    """The parameters to evaluate or save, after `auto_bamsprod()` or `track_average`. Train on with `params`.

    Batch statistics belong to `params`, so call `reestimate_batch_stats` on the averaged model.

    Args:
        opt_state: The optimizer's state; for an `nnx.Optimizer`, its `opt_state`.
        params: The current parameters. Leaves that have no average, as under `optax.partition`, are kept.

    Examples:
        >>> tx, params = optax.chain(optax.sgd(1.0), track_average(power=0)), jnp.array(0.0)
        >>> state = tx.init(params)
        >>> for _ in range(3):
        ...     updates, state = tx.update(jnp.array(-1.0), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(params, averaged_params(state, params))
        3.0 2.0
    """
    if not (found := states(opt_state, TrackAverageState)):
        raise ValueError("The state holds no average. With `total_steps`, the parameters themselves are the result.")
    leaves = masks.by_name(params)
    for state in found:
        for name, mean in masks.by_name(state.average).items():
            if name not in leaves:
                raise ValueError(f"The state averages {name!r}, which `params` lacks. Pass what the optimizer trains.")
            leaves[name] = jnp.where(state.samples[...] > 0, mean.astype(jnp.result_type(leaves[name])), leaves[name])
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values())
