"""The optimizer for a whole model that takes no learning rate."""

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax._optim import layers, masks
from bamsprod_optax._optim.averaging import track_average
from bamsprod_optax._optim.decay import add_weight_decay
from bamsprod_optax._optim.finder import find_learning_rate
from bamsprod_optax._optim.orthogonal import orthogonalize
from bamsprod_optax._optim.projection import project_latent_weights
from bamsprod_optax._optim.rates import scale_by_layer_rates
from bamsprod_optax._optim.rounding import with_dithering
from bamsprod_optax._optim.running_max import scale_by_running_max
from bamsprod_optax._optim.schedule import scale_by_auto_schedule


def _mixing_weight(step: ArrayLike) -> ArrayLike:
    """The orthogonal factor's part of a step. It helps most early in a run, so it falls from 1 toward a half."""
    return 0.5 + 0.5 / (1 + step / 300)


def auto_bamsprod(
    total_steps: int | None = None,
    *,
    schedule: optax.Schedule | None = None,
    weight_decay: float = 0.0,
    mask: masks.Mask = None,
    mu_dtype: DTypeLike | None = None,
    rate_factor: float = 1.0,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """Trains a whole model, fresh or pretrained, at a learning rate that it finds.

    It keeps the projection of BAMSProd (Liu et al., arXiv:2009.13799), and its running maximum in a form that forgets.
    The rest is ours, and there is no band.

    Args:
        total_steps: The number of updates. The rate falls to 0 there. To train on, resume the state under a larger
            number. With neither this nor `schedule`, stop at any step and evaluate `averaged_params`.
        schedule: Your own schedule in place of `total_steps`. It gives only the shape, so its peak plays no part.
        weight_decay: Decoupled decay, multiplied by each layer's rate as in `optax.adamw`.
        mask: Which leaves decay: a tree of bools, or a function that returns one. By default, all.
        mu_dtype: The dtype in which the momentum is stored. `jnp.bfloat16` leaves 6 bytes of state a parameter.
        rate_factor: Multiplies the rate that is found.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: For layers that `scan` or `vmap` stacks, how many leading axes count them: a tree of ints such as
            `{"blocks": 1}`, a function that returns one, or an int if every binary kernel is stacked. They then step
            exactly as separate layers would. A stack also trains without it.

    Examples:
        >>> params = {"binary_kernel": jnp.array([[0.2, -0.1], [0.1, 0.2]])}
        >>> target = jnp.array([[-1.0, 1.0], [1.0, -1.0]])
        >>> loss = lambda p: jnp.sum((ste_sign(p["binary_kernel"]) - target) ** 2)
        >>> tx = auto_bamsprod(total_steps=50)
        >>> state = tx.init(params)
        >>> for _ in range(50):
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(loss(params))
        0.0
    """
    longest_step = optax.chain(
        scale_by_running_max(b1=0.8, b2=0.99, max_ratio=3.0, nesterov=True, mu_dtype=mu_dtype, nu_dtype=jnp.bfloat16),
        orthogonalize(_mixing_weight, binary=binary, stacked=stacked),
        add_weight_decay(weight_decay, mask),
        scale_by_layer_rates(box=None, binary=binary, stacked=stacked),
    )
    return with_dithering(
        optax.chain(
            find_learning_rate(longest_step, binary=binary, stacked=stacked),
            scale_by_auto_schedule(total_steps, schedule=schedule, rate_factor=rate_factor, warm_up=False),
            project_latent_weights(binary, relative_bound=2.0, stacked=stacked),
            *([track_average()] if total_steps is None and schedule is None else []),
        )
    )
