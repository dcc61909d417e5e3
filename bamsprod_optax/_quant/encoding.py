"""What a quantizer declares about its values, and how those split into levels and a scale."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Quantizer = Callable[[jax.Array], jax.Array]
Axes = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., jax.Array])


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What a quantizer returns. Set it as the `encoding` attribute of your function or module.

    A declared quantizer gets exact sums and the packed products. Values that break the declaration
    raise an error, or become NaN under `jit`.

    Attributes:
        levels: `"sign"` for -1 and 1, or `"ternary"` for -1, 0 and 1.
        scale: What the levels are multiplied by: nothing, one number for the `"tensor"`, or one for
            each `"output"`, which is the last axis.

    Examples:
        >>> def halves(w):
        ...     return w + jax.lax.stop_gradient(jnp.where(w < 0, -0.5, 0.5) - w)
        >>> halves.encoding = Encoding("sign", scale="tensor")
        >>> print(binary_dot(jnp.ones(3), jnp.array([[0.1], [0.2], [0.3]]), kernel_quantizer=halves))
        [1.5]
    """

    levels: Literal["sign", "ternary"]
    scale: Literal["tensor", "output"] | None = None

    def __post_init__(self) -> None:
        if self.levels not in ("sign", "ternary") or self.scale not in (None, "tensor", "output"):
            raise ValueError(f"{self} is unknown. `levels` is 'sign' or 'ternary'; `scale` 'tensor', 'output' or None.")


SIGN = Encoding("sign")


class Factors(NamedTuple):
    levels: jax.Array
    scale: jax.Array | None  # as many axes as `levels`


class SignModule:
    """Marks a Flax module whose outputs are ±1."""

    encoding = SIGN
    shifted = False  # whether it changes sign anywhere but at 0


@jax.custom_jvp
def with_slope(x: jax.Array, value: jax.Array, slope: ArrayLike) -> jax.Array:
    """`value`, with derivative `slope` in `x`. The `stop_gradient` idiom would round `value`."""
    return value


@with_slope.defjvp
def _with_slope_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x, value, slope = primals
    return with_slope(x, value, slope), tangents[0] * jnp.asarray(slope, x.dtype)


@dataclasses.dataclass(frozen=True)
class _Bound:
    func: Callable[..., jax.Array]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.func(x, **dict(self.options))


def by_value(quantizer: Any) -> Any:
    """Makes a `functools.partial` compare by value, so that equal models share compiled code."""
    function, options = _unbind(quantizer)
    if function is not quantizer and all(isinstance(value, int | float | None) for value in options.values()):
        return _Bound(function, tuple(sorted(options.items())))
    return quantizer


def _unbind(quantizer: Any) -> tuple[Any, dict[str, Any]]:
    """The function inside a `functools.partial` that declares nothing itself, and its options."""
    if isinstance(quantizer, functools.partial) and not quantizer.args and not hasattr(quantizer, "encoding"):
        return quantizer.func, quantizer.keywords
    return (quantizer.func, dict(quantizer.options)) if isinstance(quantizer, _Bound) else (quantizer, {})


def check_quantizer(name: str, quantizer: object) -> None:
    if isinstance(quantizer, type) or not (quantizer is None or callable(quantizer)):
        raise TypeError(f"`{name}` is {quantizer!r}. Pass a function such as `ste_sign`, a module, or None.")


def declares(encoding: Encoding, factors: Callable[..., Factors] | None = None) -> Callable[[Function], Function]:
    """For the library's quantizers, whose values need no check. `factors(x, axes, **options)` splits them."""

    def declare(function: Function) -> Function:
        def unscaled(x: jax.Array, axes: Axes, **options: Any) -> Factors:
            return Factors(function(x, **options), None)

        vars(function).update(encoding=encoding, _factors=factors or unscaled)
        return function

    return declare


def _own(function: object, name: str) -> Any:
    """`functools.wraps` copies attributes to a wrapper, which may well return something else."""
    value = getattr(function, name, None)
    return None if value is getattr(getattr(function, "__wrapped__", None), name, None) else value


def encoding_of(quantizer: Quantizer | None) -> Encoding | None:
    function, options = _unbind(quantizer)
    encoding = _own(function, "encoding")
    if not isinstance(encoding, Encoding):
        return None
    return Encoding(encoding.levels, "output") if encoding.scale and options.get("per_channel") else encoding


def split_values(values: jax.Array, x: jax.Array, encoding: Encoding, axes: Axes) -> Factors:
    """Splits `values`, the quantized `x`. A level is NaN where `encoding` cannot hold the value."""
    values = values.astype(jnp.result_type(values, float))
    size, scale = jnp.abs(jax.lax.stop_gradient(values)), None
    # `x + stop_gradient(q - x)` misses `q` by a rounding error of `x`.
    slack = 2 * float(jnp.finfo(values.dtype).eps) * (size + jnp.abs(jax.lax.stop_gradient(x)).astype(size.dtype))
    unit = jnp.ones((), size.dtype)
    if encoding.scale:
        over = axes if encoding.scale == "output" else None
        top = size.max(over, keepdims=True, initial=0)
        slack = slack.max(over, keepdims=True, initial=0)
        least = jnp.where(size > top / 2, size, top).min(over, keepdims=True, initial=np.inf)
        # A scale of 0 would stop the gradient, so there the levels are 0 instead.
        unit = scale = jnp.where(top > 0, least + (top - least) / 2, 1)
    levels = jnp.where(size > unit / 2, jnp.sign(values), 0)
    fits = jnp.abs(levels * unit - values) <= slack
    if encoding.levels == "sign":
        fits &= (levels != 0) | (top == 0) if encoding.scale else levels != 0
    return Factors(with_slope(values, jnp.where(fits, levels, np.nan), 1 / unit), scale)


def _outputs_last(quantizer: Quantizer, w: jax.Array, axes: Axes, as_matrix: bool) -> jax.Array:
    """A user's quantizer expects the outputs on the last axis."""
    leading = tuple(range(len(axes)))
    moved = jnp.moveaxis(w, axes, leading)
    matrix = math.prod(moved.shape[: len(axes)]), math.prod(moved.shape[len(axes) :])
    values = quantizer(moved.reshape(matrix) if as_matrix else moved)
    return jnp.moveaxis(values.reshape(moved.shape), leading, axes)


def factor(quantizer: Quantizer | None, x: jax.Array, axes: Axes, as_matrix: bool = False) -> Factors:
    """`quantizer(x)` as levels and a scale. Scaling after a product keeps its sums whole.

    A scale per output is shared along `axes`. The levels of an undeclared quantizer are its values.
    """
    if quantizer is None:
        return Factors(x, None)
    (function, options), encoding = _unbind(quantizer), encoding_of(quantizer)
    if factors := _own(function, "_factors"):
        return factors(x, axes, **options)
    values = _outputs_last(quantizer, x, axes, as_matrix)
    # A user's subclass of a sign module may return anything.
    is_ours = isinstance(function, SignModule) and type(function).__call__.__module__.startswith("bamsprod_optax.")
    if encoding is None or is_ours:
        return Factors(values, None)
    levels, scale = split_values(values, x, encoding, axes)
    broken = jnp.isnan(levels).any() & jnp.isfinite(x).all()
    if not isinstance(broken, jax.core.Tracer) and broken:
        raise ValueError(f"{function} declares {encoding}, but returns other values. Correct or remove its `encoding`.")
    return Factors(levels, scale)
