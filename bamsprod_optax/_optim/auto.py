"""Optimizers for a whole model that take no learning rate."""

import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from bamsprod_optax._optim import masks, stacks
from bamsprod_optax._optim.averaging import track_average
from bamsprod_optax._optim.decay import add_weight_decay
from bamsprod_optax._optim.muon import scale_by_binary_muon, scale_by_muon_schedule
from bamsprod_optax._optim.normalization import normalize_gradients
from bamsprod_optax._optim.orthogonal import orthogonalize
from bamsprod_optax._optim.rates import scale_by_layer_rates
from bamsprod_optax._optim.rounding import with_dithering
from bamsprod_optax._optim.running_max import scale_by_running_max
from bamsprod_optax._optim.schedule import check_total_steps, scale_by_auto_schedule


def _orthogonal_share(total_steps: int | None) -> optax.Schedule:
    """The orthogonal factor's share of a step. It helps most early in a run, so it starts at 1 and falls."""
    if total_steps is None:
        return lambda step: 0.5 + 0.5 / (1 + step / 300)
    return lambda step: jnp.maximum(1 - step / total_steps, 0)


def auto_bamsprod(
    total_steps: int | None = None,
    *,
    schedule: optax.Schedule | None = None,
    weight_decay: float = 0.0,
    mask: masks.Mask = None,
    mu_dtype: DTypeLike | None = None,
    rate_factor: float = 1.0,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains a whole model, binary and real leaves alike, with no learning rate to tune.

    The running maximum and the projection are BAMSProd's (Liu et al., arXiv:2009.13799). The blend with an orthogonal
    factor, the rates and the schedule are ours, and there is no band.

    Args:
        total_steps: The number of updates. The rate falls to 0 there. To train on, resume the state under a larger
            number. With neither this nor `schedule`, stop at any step and evaluate `averaged_params`.
        schedule: Your own schedule in place of `total_steps`. It multiplies every rate, so its peak should be near 1.
        weight_decay: Decoupled decay, multiplied by each layer's rate as in `optax.adamw`.
        mask: Which leaves decay: a tree of bools, or a function that returns one. By default, all.
        mu_dtype: The dtype in which the momentum is stored. `jnp.bfloat16` leaves 6 bytes of state a parameter.
        rate_factor: Multiplies every rate. Lower it to stay near pretrained weights.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: For layers that `scan` or `vmap` stacks, how many leading axes count them: a tree of ints such as
            `{"blocks": 1}`, a function that returns one, or an int if every binary kernel is stacked. Each layer
            then steps exactly as it would alone. A stack also trains without it.

    Examples:
        >>> params = {"binary_kernel": jnp.array([[0.2, -0.1], [0.1, 0.2]])}
        >>> target = jnp.array([[-1.0, 1.0], [1.0, -1.0]])
        >>> loss = lambda p: jnp.sum((ste_sign(p["binary_kernel"]) - target) ** 2)
        >>> tx = auto_bamsprod(total_steps=20)
        >>> state = tx.init(params)
        >>> for _ in range(20):
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(loss(params))
        0.0
    """
    check_total_steps(total_steps)
    links = optax.chain(
        normalize_gradients(binary=binary, stacked=stacked),
        scale_by_running_max(b1=0.8, b2=0.99, nesterov=True, mu_dtype=mu_dtype, nu_dtype=jnp.bfloat16),
        orthogonalize(_orthogonal_share(total_steps), max_burst=1.4, binary=binary, stacked=stacked),
        add_weight_decay(weight_decay, mask),
        scale_by_auto_schedule(total_steps, schedule=schedule, rate_factor=rate_factor),
        scale_by_layer_rates(binary_rate=0.14, kernel_rate=3.0, vector_rate=0.04, binary=binary, stacked=stacked),
        *([track_average()] if total_steps is None and schedule is None else []),
    )
    return with_dithering(links)


def auto_muon(
    total_steps: int | None = None,
    *,
    rate_factor: float = 1.0,
    binary: masks.Mask = None,
    stacked: stacks.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Muon's direction for binary kernels, with no learning rate. We recommend `auto_bamsprod` over it.

    Its arguments mean what they do there. It loses to Adam on recurrent models, and a run that is made longer
    jumps to the longer run's rate.

    Examples:
        >>> params = {"binary_kernel": jnp.full((2, 2), 0.1)}
        >>> tx = auto_muon(total_steps=20)
        >>> bool((tx.update(params, tx.init(params), params)[0]["binary_kernel"] < 0).all())
        True
    """
    links = optax.chain(
        scale_by_binary_muon(binary=binary, stacked=stacked),
        scale_by_muon_schedule(total_steps, rate_factor),
        scale_by_layer_rates(binary=binary, stacked=stacked),
        *([track_average()] if total_steps is None else []),
    )
    return with_dithering(links)
