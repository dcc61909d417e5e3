"""Low-bit quantizers for a layer's inputs, other than plain signs."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._quant.encoding import (
    UNSIGNED,
    WINDOW,
    Axes,
    Encoding,
    Factors,
    declares,
    unsigned_levels,
    unsigned_scale,
    with_gradient,
)
from bamsprod_optax._quant.quantizers import as_float, ste_sign, widen


def _values(factors: Factors, like: jax.Array) -> jax.Array:
    return (factors.levels if factors.scale is None else factors.levels * factors.scale).astype(like.dtype)


@declares(Encoding("uint1"))
def ste_heaviside(x: ArrayLike, clip: float = 1.0) -> jax.Array:
    """1 where `x > 0` and otherwise 0, with a straight-through gradient of 1 where `|x| <= clip`.

    Unlike a sign, it may follow a ReLU.

    Examples:
        >>> print(ste_heaviside(jnp.array([-2.0, 0.0, 0.5])))
        [0. 0. 1.]
    """
    _checks.in_range("clip", clip, 0, open_low=True)
    x = as_float(x)
    step = jnp.where(x > 0, jnp.ones((), x.dtype), jnp.zeros((), x.dtype))
    return with_gradient(x, jnp.where(jnp.isnan(x), x, step), jnp.abs(x) <= clip)


def _dorefa_factors(x: jax.Array, axes: Axes, bits: int = 2) -> Factors:
    wide, highest = widen(as_float(x)), UNSIGNED[unsigned_levels(bits)]
    levels = jnp.round(jnp.clip(wide, 0, 1) * highest)
    return Factors(with_gradient(wide, levels, ((wide >= 0) & (wide <= 1)) * highest), unsigned_scale(highest, wide))


@declares(Encoding("uint2"), _dorefa_factors)
def dorefa(x: ArrayLike, bits: int = 2) -> jax.Array:
    """DoReFa-Net's activations, `round(n * clip(x, 0, 1)) / n` with `n = 2**bits - 1`. The gradient is 1 in [0, 1].

    The paper is Zhou et al., arXiv:1606.06160. `bits` is from 1 to 4.

    Examples:
        >>> print(dorefa(jnp.array([-1.0, 0.3, 0.6, 2.0])) * 3)
        [0. 1. 2. 3.]
    """
    x = as_float(x)
    return _values(_dorefa_factors(x, (), bits), x)


def _xnor_factors(x: jax.Array, axes: Axes) -> Factors:
    return Factors(ste_sign(x), jnp.abs(jax.lax.stop_gradient(widen(as_float(x)))).mean(axes, keepdims=True))


@declares(WINDOW, _xnor_factors)
def xnor_sign(x: ArrayLike) -> jax.Array:
    """XNOR-Net's inputs, `mean(|x|) * sign(x)` along the last axis. No gradient flows through the mean.

    As a convolution's `input_quantizer`, the scale of each output pixel is the mean of those under its window. That is
    the matrix `K` of Rastegari et al., arXiv:1603.05279.

    Examples:
        >>> print(xnor_sign(jnp.array([[0.25, -0.75], [3.0, 1.0]])))
        [[ 0.5 -0.5]
         [ 2.   2. ]]
    """
    x = as_float(x)
    return _values(_xnor_factors(x, tuple(range(x.ndim))[-1:]), x)
