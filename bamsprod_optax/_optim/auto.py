"""One optimizer for a whole model, with no learning rate."""

import jax
import jax.numpy as jnp
import optax

from bamsprod_optax import _checks
from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.averaging import track_average
from bamsprod_optax._optim.muon import scale_by_binary_muon
from bamsprod_optax._optim.rates import scale_by_layer_rates

LONG_RUN = 4000  # Steps beyond which the peak rate falls.


def _schedule(total_steps: int | None, rate_factor: float) -> optax.Schedule:
    def share(count: jax.Array) -> jax.Array:
        t = jnp.asarray(count, float)
        if total_steps is None:
            return rate_factor * jnp.minimum((t + 1) / 50, 1) * (1 + t / 100) ** -0.3
        total = jnp.asarray(total_steps, float)
        peak = rate_factor * jnp.minimum(jnp.sqrt(LONG_RUN / total), 1)
        return peak * jnp.clip(jnp.minimum((t + 1) / (0.05 * total), (total - t) / (0.95 * total)), 0, 1)

    return share  # type: ignore[return-value]


def auto_muon(
    total_steps: int | None = None,
    *,
    rate_factor: float = 1.0,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains a whole model, binary and real leaves alike, with no learning rate to tune.

    This is our own rule, not BAMSProd's: `scale_by_binary_muon`, a schedule, and `scale_by_layer_rates`.

    Args:
        total_steps: The number of updates. The rate falls to 0 there, and stays at 0. With `None`, stop at any
            step and evaluate `averaged_params(opt_state, params)`.
        rate_factor: Multiplies every rate. Lower it to stay near pretrained weights.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: For layers that `scan` or `vmap` stacks, how many leading axes count them: a tree of ints such as
            `{"blocks": 1}`, a function that returns one, or an int if every binary kernel is stacked.

    Examples:
        >>> params = {"binary_kernel": jnp.array([[0.2, -0.1], [0.1, 0.2]])}
        >>> target = jnp.array([[-1.0, 1.0], [1.0, -1.0]])
        >>> loss = lambda p: jnp.sum((ste_sign(p["binary_kernel"]) - target) ** 2)
        >>> tx = auto_muon(total_steps=20)
        >>> state = tx.init(params)
        >>> for _ in range(20):
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(loss(params))
        0.0
    """
    if total_steps is not None:
        if not isinstance(total_steps, jax.core.Tracer) and jnp.result_type(total_steps).kind not in "iu":
            raise TypeError(f"`total_steps` is {total_steps}, but must be an int. `auto_muon` takes no learning rate.")
        _checks.in_range("total_steps", total_steps, 1)
    _checks.in_range("rate_factor", rate_factor, 0)
    return optax.chain(
        scale_by_binary_muon(binary=binary, stacked=stacked),
        optax.scale_by_learning_rate(_schedule(total_steps, rate_factor)),
        scale_by_layer_rates(binary=binary, stacked=stacked),
        *([track_average()] if total_steps is None else []),
    )
