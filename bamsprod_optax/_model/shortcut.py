"""What the Bi-Real blocks of both Flax APIs share: the real shortcut, and what is kept for the gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._kernels.latent import BARRIERS_HOLD, SUMS

# Weights flip, so a norm's statistics must follow faster than Flax's default lets them.
NORM_MOMENTUM = 0.9
# A new block then adds little to its shortcut, and a deep stack learns sooner.
SCALE_INIT = jax.nn.initializers.constant(0.25)


def check_widths(in_features: int, out_features: int, projection: bool) -> None:
    if not projection and out_features % in_features:
        raise ValueError(
            f"A shortcut without weights repeats its channels, so out_features ({out_features}) must be a multiple of "
            f"in_features ({in_features}). Pass projection=True for a real 1x1 convolution."
        )


def _is_kept(primitive: Any, *_: Any, **params: Any) -> bool:
    return primitive in (lax.conv_general_dilated_p, lax.reduce_sum_p) or params.get("name") == SUMS


def checkpointed(remat: Callable, apply: Callable[[Any, jax.Array], jax.Array], block: Any, x: jax.Array) -> jax.Array:
    """`apply(block, x)`, which keeps only `x`, sums and batch statistics for the gradient. `remat` is Flax's."""
    if not BARRIERS_HOLD:
        return apply(block, x)
    # Without the barrier, XLA adds up all earlier shortcuts again in each later block.
    return lax.optimization_barrier(remat(apply, policy=_is_kept)(block, x))


def pooled(x: jax.Array, stride: int) -> jax.Array:
    """The mean of each `stride` by `stride` window of (..., height, width, channels)."""
    window = *[1] * (x.ndim - 3), stride, stride, 1
    return x if stride == 1 else lax.reduce_window(x, 0.0, lax.add, window, window, "SAME") / stride**2


def repeated(x: jax.Array, features: int) -> jax.Array:
    """`x` with its channels repeated until there are `features`."""
    return x if x.shape[-1] == features else jnp.concatenate([x] * (features // x.shape[-1]), -1)
