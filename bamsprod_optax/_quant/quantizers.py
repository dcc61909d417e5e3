"""Signs with surrogate gradients, the scaled quantizers for kernels, and 8 bits for inputs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from bamsprod_optax import _checks
from bamsprod_optax._quant import groups
from bamsprod_optax._quant.encoding import INT8, SIGN, Axes, Encoding, Factors, declares, with_gradient

# Labels the input of a sign in a jaxpr, where `freeze` looks for it.
SIGN_INPUT = "bamsprod_sign_input"


def as_float(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def promote_rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Promotes `x` to at least `dtype`, and keeps its rounding. On a GPU, XLA skips a cast down and back up."""
    wide = x.astype(jnp.promote_types(x.dtype, dtype))
    if wide.dtype == x.dtype or x.dtype not in (jnp.bfloat16, jnp.float16):
        return wide
    return jax.lax.reduce_precision(wide, jnp.finfo(wide.dtype).nexp, jnp.finfo(x.dtype).nmant)


def plus_minus(x: jax.Array, positive: jax.Array) -> jax.Array:
    """±1 in the dtype of `x`. NaN passes, so that divergence shows."""
    one = jnp.ones((), x.dtype)
    return jnp.where(jnp.isnan(x), x, jnp.where(positive, one, -one))


def _sign(x: ArrayLike, slope: Callable[[jax.Array], jax.Array]) -> jax.Array:
    named = checkpoint_name(as_float(x), SIGN_INPUT)
    return with_gradient(named, plus_minus(named, named >= 0), slope(widen(named)))


@declares(SIGN)
def ste_sign(x: ArrayLike, clip: float | None = 1.0) -> jax.Array:
    """The sign, with a straight-through gradient of 1 where `|x| <= clip` (everywhere for `None`).

    As for every sign here, ±0 gives +1 and NaN stays NaN.

    Examples:
        >>> x = jnp.array([-2.0, -0.0, 1.0])
        >>> print(ste_sign(x), jax.vmap(jax.grad(ste_sign))(x))
        [-1.  1.  1.] [0. 1. 1.]
    """
    if clip is None or (isinstance(clip, float) and clip == jnp.inf):
        return _sign(x, jnp.ones_like)
    _checks.in_range("clip", clip, 0, open_low=True)
    return _sign(x, lambda x: jnp.abs(x) <= clip)


@declares(SIGN)
def approx_sign(x: ArrayLike) -> jax.Array:
    """The sign, with Bi-Real Net's gradient `2 * (1 - |x|)` inside [-1, 1].

    Examples:
        >>> print(jax.grad(approx_sign)(0.25))
        1.5
    """
    return _sign(x, lambda x: 2 * jnp.maximum(1 - jnp.abs(x), 0))


@declares(SIGN)
def swish_sign(x: ArrayLike, beta: float = 5.0) -> jax.Array:
    """The sign, with the SwishSign gradient `beta * (2 - u * tanh(u / 2)) / (1 + cosh(u))`, `u = beta * x`.

    Examples:
        >>> print(jax.grad(swish_sign)(0.0))
        5.0
    """
    _checks.in_range("beta", beta, 0, open_low=True)

    def slope(x: jax.Array) -> jax.Array:
        u = jnp.clip(beta * x, -80, 80)  # Beyond this `cosh` overflows, and the slope is 0.
        return beta * (2 - u * jnp.tanh(u / 2)) / (1 + jnp.cosh(u))

    return _sign(x, slope)


@declares(SIGN)
def tanh_sign(x: ArrayLike, sharpness: ArrayLike = 1.0) -> jax.Array:
    """The sign, with IR-Net's gradient `max(1, t) * (1 - tanh(t * x)**2)`, `t = sharpness`.

    `sharpness` may be traced, so it can follow a schedule without a recompile.

    Examples:
        >>> print(jax.grad(tanh_sign)(0.0, 0.1), jax.grad(tanh_sign)(0.0, 10.0))
        1.0 10.0
    """
    _checks.in_range("sharpness", sharpness, 0, open_low=True)
    return _sign(x, lambda x: jnp.maximum(sharpness, 1) * (1 - jnp.tanh(sharpness * x) ** 2))


@declares(SIGN)
def stochastic_sign(x: ArrayLike, key: jax.Array) -> jax.Array:
    """+1 with probability `clip((x + 1) / 2, 0, 1)`, else -1, with the gradient of `ste_sign`.

    Examples:
        >>> print(stochastic_sign(jnp.array([-1.0, 1.0]), jax.random.key(0)))
        [-1.  1.]
    """
    x = as_float(x)
    wide = widen(x)
    noise = jax.random.uniform(key, x.shape, wide.dtype, -1, 1)
    return with_gradient(x, plus_minus(x, wide > noise), jnp.abs(x) <= 1)


def _mean_magnitude(w: jax.Array, axes: Axes, per_channel: bool, group_size: int | None) -> jax.Array:
    size = jnp.abs(jax.lax.stop_gradient(w))
    if group_size is not None:
        groups.check_size(group_size)
        return groups.reduce(jnp.mean, size, axes, group_size)
    if w.size == 0:
        return jnp.zeros((1,) * w.ndim, w.dtype)
    return jnp.mean(size, axes if per_channel else None, keepdims=True)


def _scaled_sign_factors(w: jax.Array, axes: Axes, per_channel: bool = False, group_size: int | None = None) -> Factors:
    return Factors(ste_sign(w), _mean_magnitude(as_float(w), axes, per_channel, group_size))


def _ternary_factors(w: jax.Array, axes: Axes, per_channel: bool = False, group_size: int | None = None) -> Factors:
    wide = widen(as_float(w))
    scale = _mean_magnitude(wide, axes, per_channel, group_size) + 1e-5
    ratio = wide / (groups.repeat(scale, axes, wide) if group_size else scale)
    return Factors(with_gradient(ratio, jnp.clip(jnp.round(ratio), -1, 1), 1.0), scale)


def with_nonzero_scale(levels: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same product, with levels of 0 in place of a scale of 0, which would stop the gradient for good."""
    return jnp.where(scale == 0, levels - jax.lax.stop_gradient(levels), levels), jnp.where(scale == 0, 1, scale)


def _scaled(factors: Callable[..., Factors], w: ArrayLike, per_channel: bool, group_size: int | None) -> jax.Array:
    w = as_float(w)
    axes = tuple(range(w.ndim - (w.ndim > 1)))  # A vector is one output's weights.
    levels, scale = factors(w, axes, per_channel, group_size)
    assert scale is not None
    levels, scale = with_nonzero_scale(levels, groups.repeat(scale, axes, w) if group_size else scale)
    return (levels * scale).astype(w.dtype)


@declares(Encoding("sign", "tensor"), _scaled_sign_factors)
def scaled_sign(w: ArrayLike, per_channel: bool = False, group_size: int | None = None) -> jax.Array:
    """The paper's `alpha * sign(w)`, with `alpha = mean(|w|)`. No gradient flows through `alpha`.

    Args:
        w: A kernel, with output channels on the last axis.
        per_channel: One `alpha` per output channel, not one per tensor.
        group_size: One `alpha` for every so many inputs of each output. GGUF's `Q1_0` has one for 128.

    Examples:
        >>> print(scaled_sign(jnp.array([0.25, -0.75])))
        [ 0.5 -0.5]
    """
    return _scaled(_scaled_sign_factors, w, per_channel, group_size)


@declares(Encoding("ternary", "tensor"), _ternary_factors)
def ternary(w: ArrayLike, per_channel: bool = False, group_size: int | None = None) -> jax.Array:
    """BitNet b1.58's weights, `s * clip(round(w / s), -1, 1)` with `s = mean(|w|) + 1e-5`. The gradient is 1.

    Args:
        w: A kernel, with output channels on the last axis.
        per_channel: One `s` per output channel, not one per tensor.
        group_size: One `s` for every so many inputs of each output. GGUF's `TQ2_0` has one for 256.

    Examples:
        >>> print(ternary(jnp.array([0.1, -0.5, 0.9])).round(3))
        [ 0.  -0.5  0.5]
    """
    return _scaled(_ternary_factors, w, per_channel, group_size)


def _int8_factors(x: jax.Array, axes: Axes) -> Factors:
    wide = widen(as_float(x))
    top = jnp.abs(jax.lax.stop_gradient(wide)).max(axes, keepdims=True, initial=1e-5)
    ratio = wide * (127 / top)
    return Factors(with_gradient(ratio, jnp.round(ratio), 1.0), top / 127)


@declares(INT8, _int8_factors)
def int8_per_token(x: ArrayLike) -> jax.Array:
    """BitNet b1.58's activations, `round(127 * x / m) * m / 127` with `m = max(|x|, 1e-5)`. The gradient is 1.

    The maximum is over the last axis. As a dense layer's `input_quantizer`, it is over all the summed axes.

    Examples:
        >>> print(*(f"{value:.2f}" for value in int8_per_token(jnp.array([0.3, -1.6, 127.0]))))
        0.00 -2.00 127.00
    """
    x = as_float(x)
    levels, scale = _int8_factors(x, tuple(range(x.ndim))[-1:])
    return (levels * scale).astype(x.dtype)  # type: ignore[operator]
