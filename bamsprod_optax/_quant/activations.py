"""The maths of the modules that have variables: ReActNet's activations (arXiv:2003.03488), and the soft start."""

import jax
import jax.numpy as jnp

from bamsprod_optax._quant import groups
from bamsprod_optax._quant.encoding import SIGN, Encoding, Quantizer, encoding_of, factor

INITIAL_SLOPE = 0.25
NO_SCHEDULED_SIGN = "The model has no `ScheduledSign`. Pass one as a layer's `input_quantizer` or `kernel_quantizer`."
NO_SOFT_START = "The model has no `SoftStart`. Pass one as a layer's `kernel_quantizer`."
HARDNESS = "binary_hardness"  # the name of `SoftStart`'s variable
LATENT_SHARE = 0.1  # the hardness up to which the latent weights are mixed in


class SoftStartModule:
    """Marks a Flax module that equals its `quantizer` once its hardness reaches 1."""

    quantizer: Quantizer


def _ramps(x: jax.Array, width: jax.Array, encoding: Encoding) -> tuple[jax.Array, jax.Array]:
    """Returns the levels of `x`, and the same staircase with a ramp in place of each step."""
    if encoding.levels == "sign":
        return jnp.where(x < 0, -1, 1).astype(x.dtype), jnp.clip(x / width, -1, 1)
    halves = (jnp.clip((2 * x - edge) / width, -1, 1) for edge in (-1, 1))
    return jnp.clip(jnp.round(x), -1, 1), sum(halves, jnp.zeros_like(x)) / 2


def soft_start(w: jax.Array, hardness: jax.Array, quantizer: Quantizer) -> jax.Array:
    """`quantizer(w)` with its steps widened into ramps, which narrow as the hardness rises."""
    if (encoding := encoding_of(quantizer)) is None or hasattr(quantizer, "sow"):
        raise TypeError(
            f"`quantizer` is {quantizer!r}. Pass a function that declares an `Encoding`, as `ste_sign` does."
        )
    hard, axes = quantizer(w), tuple(range(w.ndim - (w.ndim > 1)))
    scale, w = factor(quantizer, w, axes).scale, w.astype(jnp.promote_types(w.dtype, jnp.float32))
    if scale is not None and encoding.group_size:
        scale = groups.repeat(scale, axes, w)
    tiny, hardness = jnp.finfo(w.dtype).tiny, jnp.clip(hardness, 0, 1).astype(w.dtype)
    x = w / jnp.maximum(jnp.abs(w).mean() if scale is None else scale.astype(w.dtype), tiny)
    levels, ramps = _ramps(x, jnp.maximum(2 * (1 - hardness), tiny), encoding)
    ramps = ramps * jnp.sqrt(jnp.square(levels).mean() / jnp.maximum(jnp.square(ramps).mean(), tiny))
    # A pretrained model starts as exactly itself.
    soft = ramps + jnp.maximum(1 - hardness / LATENT_SHARE, 0) * (x - ramps)
    change = jnp.where(hardness < 1, (soft - levels) * (1 if scale is None else scale.astype(w.dtype)), 0)
    return hard + jax.lax.stop_gradient(change.astype(hard.dtype))


def _per_channel(vector: jax.Array, x: jax.Array) -> jax.Array:
    if vector.shape != x.shape[-1:]:
        raise ValueError(f"The input has {x.shape[-1]} channels, not {len(vector)}. Set `num_features` to match.")
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def rsign(x: jax.Array, threshold: jax.Array, sign: Quantizer) -> jax.Array:
    if encoding_of(sign) != SIGN:
        raise TypeError(f"`sign` is {sign!r}. Pass a declared sign, such as `approx_sign`.")
    return factor(sign, x - _per_channel(threshold, x), axes=()).levels  # It checks a user's declaration.


def rprelu(x: jax.Array, threshold: jax.Array, slope: jax.Array, shift: jax.Array) -> jax.Array:
    x = x - _per_channel(threshold, x)
    return jnp.where(x > 0, x, _per_channel(slope, x) * x) + _per_channel(shift, x)
