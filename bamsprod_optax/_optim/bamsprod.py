"""BAMSProd as one call for a whole model."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._optim import layers, masks, transforms
from bamsprod_optax._optim.band import BAND_RATE, MIN_LEARNING_RATE
from bamsprod_optax._optim.decay import add_weight_decay
from bamsprod_optax._optim.moments import EPS, value_at
from bamsprod_optax._optim.projection import project
from bamsprod_optax._optim.rounding import with_dithering


class _HiddenFields(tuple):
    """Field names that `in` does not find, and so neither does `optax.tree.get`."""

    def __contains__(self, _: object) -> bool:
        return False


class ScaleByScheduleState(optax.ScaleByScheduleState):
    """Checkpoints hold this copy of the step count. `optax.tree.get` must not see it, or it finds two."""

    __slots__ = ()
    _fields = _HiddenFields(optax.ScaleByScheduleState._fields)


def _decay_and_scale(
    binary_rate: optax.ScalarOrSchedule,
    real_rate: optax.ScalarOrSchedule,
    weight_decay: float,
    mask: masks.Mask,
    binary: masks.Mask,
) -> optax.GradientTransformation:
    """Decoupled decay, then each leaf's learning rate.

    Optax's own transformations change their state with their arguments. With this one, a checkpoint
    written under a constant rate also opens under a schedule.
    """
    decay = add_weight_decay(weight_decay, mask)

    def init(params: optax.Params) -> optax.ScaleByScheduleState:
        decay.init(params)
        return ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(
        updates: optax.Updates, state: optax.ScaleByScheduleState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.ScaleByScheduleState]:
        rates = {
            True: value_at(binary_rate, state.count),
            False: value_at(real_rate, state.count),
        }

        def scale(step: jax.Array, is_binary: bool) -> jax.Array:
            return -jnp.asarray(rates[is_binary], step.dtype) * step

        updates, _ = decay.update(updates, optax.EmptyState(), params)
        updates = jax.tree.map(scale, updates, masks.binary_mask(params, binary))
        return updates, state._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformation(init, update)


def _projection(binary: masks.Mask) -> optax.GradientTransformation:
    """`project_latent_weights`, without its pass for weights outside the window. The band returns those."""

    def shorten(updates: optax.Updates, params: optax.Params | None) -> optax.Updates:
        (steps, structure), (flags, stacks) = jax.tree.flatten(updates), layers.of(params, binary, None)
        arrays = layers.map_layers(project, stacks, [steps, jax.tree.leaves(params)], (), [1.0], layers.only(flags))[0]
        return jax.tree.unflatten(structure, arrays[0])

    return optax.stateless(shorten)


def bamsprod(
    learning_rate: optax.ScalarOrSchedule,
    b1: optax.ScalarOrSchedule = 0.9,
    b2: float = 0.999,
    eps: float = EPS,
    *,
    real_learning_rate: optax.ScalarOrSchedule | None = None,
    band_rate: optax.ScalarOrSchedule = BAND_RATE,
    min_learning_rate: float = MIN_LEARNING_RATE,
    weight_decay: float = 0.0,
    mask: masks.Mask = None,
    mu_dtype: DTypeLike | None = None,
    binary: masks.Mask = None,
    stacked: layers.Stacked = None,
) -> optax.GradientTransformationExtraArgs:
    """BAMSProd (Liu et al., arXiv:2009.13799), for a model that mixes binary and real parameters.

    A binary leaf takes the step `w = clip(w - lr * m / (sqrt(clip(v_hat, lower, upper)) + eps), -1, 1)`,
    where `v_hat` is AMSGrad's second moment and the band `[lower, upper]` closes as quantization error
    accumulates. Every other leaf takes a plain AMSGrad step and is never clipped.

    Args:
        learning_rate: A rate or a schedule. 0.01 is a good start.
        b1: Decay of the first moment, or a schedule.
        b2: Decay of the second moment.
        eps: Added to the denominator.
        real_learning_rate: A separate rate for the full-precision parameters. They have no band to protect them,
            so set it when `learning_rate` is high.
        band_rate: How fast the band closes, or a schedule. 0 leaves it open.
        min_learning_rate: The band does not slow a typical weight below this rate.
        weight_decay: Decoupled decay, multiplied by the learning rate as in `optax.adamw`.
        mask: Which leaves decay: a tree of bools, or a function that returns one. By default, all.
        mu_dtype: The dtype in which the first moment is stored.
        binary: Which leaves are binary; see `binary_mask`.
        stacked: For kernels that `scan` or `vmap` stacks, how many leading axes count layers, so that each layer
            gets its own band: an int, a tree of ints such as `{"blocks": 1}`, or a function that returns one.

    Examples:
        >>> params = {"binary_kernel": jnp.array([0.5, -0.25]), "bias": jnp.array(0.0)}
        >>> loss = lambda p: (ste_sign(p["binary_kernel"]) @ jnp.array([1.0, -1.0]) + p["bias"] + 2) ** 2
        >>> tx = bamsprod(0.1)
        >>> state = tx.init(params)
        >>> for _ in range(8):
        ...     updates, state = tx.update(jax.grad(loss)(params), state, params)
        ...     params = optax.apply_updates(params, updates)
        >>> print(ste_sign(params["binary_kernel"]))
        [-1.  1.]
    """
    if real_learning_rate is None:
        real_learning_rate = learning_rate
    scale = transforms.scale_by_bamsprod(
        b1,
        b2,
        eps,
        learning_rate=learning_rate,
        band_rate=band_rate,
        min_learning_rate=min_learning_rate,
        mu_dtype=mu_dtype,
        binary=binary,
        stacked=stacked,
    )
    _checks.in_range("real_learning_rate", real_learning_rate, 0)
    chain = optax.chain(
        scale,
        _decay_and_scale(learning_rate, real_learning_rate, weight_decay, mask, binary),
        _projection(binary),
    )

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, **extra: Any
    ) -> tuple[optax.Updates, optax.OptState]:
        banded, copy, empty = state  # `optax.tree.set` reaches only the first count.
        return chain.update(updates, (banded, copy._replace(count=banded.count), empty), params, **extra)

    return with_dithering(optax.GradientTransformationExtraArgs(chain.init, update))
