"""The maths of the modules that have variables: ReActNet's activations, learned scales, and the soft start."""

import math

import jax
import jax.numpy as jnp

from bamsprod_optax._quant import groups
from bamsprod_optax._quant.encoding import SIGN, Encoding, Quantizer, encoding_of, factor, is_module, with_gradient

INITIAL_SLOPE = 0.25
NO_SCHEDULED_SIGN = "The model has no `ScheduledSign`. Pass one as a layer's `input_quantizer` or `kernel_quantizer`."
NO_SOFT_START = "The model has no `SoftStart`. Pass one as a layer's `kernel_quantizer`."
HARDNESS = "binary_hardness"  # the name of `SoftStart`'s variable
LATENT_SHARE = 0.1  # the hardness up to which the latent weights are mixed in
_LEAST_SCALE = 1e-5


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
    if (encoding := encoding_of(quantizer)) is None or is_module(quantizer):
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


class LSQModule:
    """Marks a Flax module that computes `lsq`."""

    per_channel: bool

    @property
    def encoding(self) -> Encoding:
        return Encoding("ternary", "output" if self.per_channel else "tensor")


def log_mean_magnitude(w: jax.Array, per_channel: bool) -> jax.Array:
    """Where a learned scale starts. It is stored as a logarithm, so that it stays positive and moves by ratios.

    From next to 0 that would take too many steps, so a kernel of zeros counts as one that LeCun's initializer made.
    """
    magnitude = jnp.abs(w.astype(jnp.promote_types(w.dtype, jnp.float32)))
    lecun = math.sqrt(2 / math.pi / max(math.prod(w.shape[:-1]), 1))
    magnitude = jnp.where(magnitude.mean() < _LEAST_SCALE, lecun, magnitude)
    return jnp.log(magnitude.mean(tuple(range(w.ndim - 1)) if per_channel else None).clip(_LEAST_SCALE))


def initial_log_step(w: jax.Array, per_channel: bool) -> jax.Array:
    """LSQ's `2 * mean(|w|) / sqrt(Q)`, where the highest level `Q` is 1."""
    return log_mean_magnitude(w, per_channel) + math.log(2)


def learned_scale(w: jax.Array, log_scale: jax.Array, sign: Quantizer) -> jax.Array:
    return _checked_sign(sign, w) * _per_channel(jnp.exp(log_scale), w)


def lsq(w: jax.Array, log_step: jax.Array) -> jax.Array:
    step = jnp.exp(log_step)
    step = with_gradient(step, step, math.sqrt(step.size / max(w.size, 1)))  # The paper's gradient scale.
    step = _per_channel(step, w) if step.ndim else step
    ratio = w / step
    return with_gradient(ratio, jnp.clip(jnp.round(ratio), -1, 1), jnp.abs(ratio) < 1) * step


def _per_channel(vector: jax.Array, x: jax.Array) -> jax.Array:
    if vector.shape != x.shape[-1:]:
        raise ValueError(f"The input has {x.shape[-1]} channels, not {len(vector)}. Set `num_features` to match.")
    return jax.lax.broadcast_to_rank(vector, x.ndim)


def _checked_sign(sign: Quantizer, x: jax.Array) -> jax.Array:
    if encoding_of(sign) != SIGN:
        raise TypeError(f"`sign` is {sign!r}. Pass a declared sign, such as `approx_sign`.")
    return factor(sign, x, axes=()).levels  # It checks a user's declaration.


def rsign(x: jax.Array, threshold: jax.Array, sign: Quantizer) -> jax.Array:
    return _checked_sign(sign, x - _per_channel(threshold, x))


def rprelu(x: jax.Array, threshold: jax.Array, slope: jax.Array, shift: jax.Array) -> jax.Array:
    x = x - _per_channel(threshold, x)
    return jnp.where(x > 0, x, _per_channel(slope, x) * x) + _per_channel(shift, x)
