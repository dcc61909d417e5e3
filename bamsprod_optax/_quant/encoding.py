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

from bamsprod_optax._quant import groups

Quantizer = Callable[[jax.Array], jax.Array]
Axes = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., jax.Array])

# The highest level of each unsigned encoding. Its values are the levels divided by that.
UNSIGNED: dict[str | None, int] = {f"uint{bits}": 2**bits - 1 for bits in range(1, 5)}
_FOR_KERNELS = {(levels, scale) for levels in ("sign", "ternary") for scale in (None, "tensor", "output", "group")}
_FOR_INPUTS = {("int8", "token"), ("sign", "window"), *((levels, None) for levels in UNSIGNED)}


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What a quantizer returns. Set it as the `encoding` attribute of your function or module.

    A declared quantizer gets exact sums and the packed products. Values that break the declaration
    raise an error, or become NaN under `jit`.

    Attributes:
        levels: `"sign"` for -1 and 1, or `"ternary"` for -1, 0 and 1. A layer's inputs may also be `"int8"`, the
            integers from -127 to 127, or `"uint1"` to `"uint4"`, which are 2 to 16 evenly spaced values from 0 to 1.
        scale: What the levels are multiplied by: nothing, one number for the `"tensor"`, one for each `"output"`,
            which is the last axis, or one for each `"group"` of an output's inputs. `"int8"` goes with `"token"`: each
            vector along the last axis has the scale `max(|values|) / 127`. Signs of inputs may have `"window"`: each
            such vector has a scale, and a convolution averages those under its window, as XNOR-Net does.
        group_size: The inputs in a group.

    Examples:
        >>> def halves(w):
        ...     return w + jax.lax.stop_gradient(jnp.where(w < 0, -0.5, 0.5) - w)
        >>> halves.encoding = Encoding("sign", scale="tensor")
        >>> print(binary_dot(jnp.ones(3), jnp.array([[0.1], [0.2], [0.3]]), kernel_quantizer=halves))
        [1.5]
    """

    levels: Literal["sign", "ternary", "int8", "uint1", "uint2", "uint3", "uint4"]
    scale: Literal["tensor", "output", "group", "token", "window"] | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if (self.levels, self.scale) not in _FOR_KERNELS | _FOR_INPUTS or (self.group_size and self.scale != "group"):
            raise ValueError(
                f"{self} is unknown. `levels` is 'sign' or 'ternary', with the `scale` 'tensor', 'output', None, or "
                "'group' and a `group_size`. For inputs there are also 'sign' with 'window', 'int8' with 'token', and "
                "'uint1' to 'uint4' with None."
            )
        if self.scale == "group":
            groups.check_size(self.group_size)


SIGN, INT8, WINDOW = Encoding("sign"), Encoding("int8", "token"), Encoding("sign", "window")


class Factors(NamedTuple):
    """Quantized values, as whole levels times a scale."""

    levels: jax.Array
    scale: jax.Array | None  # as many axes as `levels`; for groups, in their coarse shape


class SignModule:
    """Marks a Flax module whose outputs are ±1."""

    encoding = SIGN
    shifted = False  # whether it changes sign anywhere but at 0


@jax.custom_jvp
def with_gradient(x: jax.Array, value: jax.Array, slope: ArrayLike) -> jax.Array:
    """Returns `value`, with the derivative `slope` in `x`. The `stop_gradient` idiom would round `value`."""
    return value


@with_gradient.defjvp
def _with_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    x, value, slope = primals
    return with_gradient(x, value, slope), tangents[0] * jnp.asarray(slope, x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PureModule:
    """A Flax quantizer module as a function of its variables, so that packing can run it outside its model."""

    apply: Callable[[list[Any], jax.Array], jax.Array] = dataclasses.field(metadata={"static": True}, repr=False)
    encoding: Encoding | None = dataclasses.field(metadata={"static": True})
    variables: list[Any] = dataclasses.field(default_factory=list, repr=False)

    def __call__(self, w: jax.Array) -> jax.Array:
        return self.apply(self.variables, w)


@dataclasses.dataclass(frozen=True)
class _Bound:
    """A `functools.partial` that compares by value. Pickles hold this name."""

    func: Callable[..., jax.Array]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.func(x, **dict(self.options))


def comparable_by_value(quantizer: Any) -> Any:
    """Makes a `functools.partial` compare by value, so that equal models share compiled code."""
    function, options = _unbind(quantizer)
    if function is not quantizer and all(isinstance(value, int | float | None) for value in options.values()):
        return _Bound(function, tuple(sorted(options.items())))
    return quantizer


def _unbind(quantizer: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a `functools.partial`'s function and keywords, unless the partial has an `encoding` of its own."""
    if isinstance(quantizer, functools.partial) and not quantizer.args and not hasattr(quantizer, "encoding"):
        return quantizer.func, quantizer.keywords
    return (quantizer.func, dict(quantizer.options)) if isinstance(quantizer, _Bound) else (quantizer, {})


def check_quantizer(name: str, quantizer: object) -> None:
    if isinstance(quantizer, type) or not (quantizer is None or callable(quantizer)):
        raise TypeError(f"`{name}` is {quantizer!r}. Pass a function such as `ste_sign`, a module, or None.")
    encoding = encoding_of(quantizer)
    if name != "input_quantizer" and encoding and (encoding.levels, encoding.scale) in _FOR_INPUTS:
        raise TypeError(f"`{name}` gives {encoding}, which is for an `input_quantizer`. Pass `ternary` or a sign.")


def declares(encoding: Encoding, factors: Callable[..., Factors] | None = None) -> Callable[[Function], Function]:
    """Sets the encoding of a built-in quantizer, whose values are trusted. `factors` gives its levels and scale."""

    def declare(function: Function) -> Function:
        def unscaled(x: jax.Array, axes: Axes, **options: Any) -> Factors:
            return Factors(function(x, **options), None)

        vars(function).update(encoding=encoding, _factors=factors or unscaled)
        return function

    return declare


def _unwrapped_attribute(function: object, name: str) -> Any:
    """An attribute of `function`, unless `functools.wraps` copied it there: a wrapper may return other values."""
    value = getattr(function, name, None)
    return None if value is getattr(getattr(function, "__wrapped__", None), name, None) else value


def unsigned_levels(bits: int) -> Any:
    if f"uint{bits}" not in UNSIGNED:
        raise ValueError(f"`bits` is {bits!r}. Pass an int from 1 to 4. For 8 bits, use `int8_per_token`.")
    return f"uint{bits}"


def is_module(quantizer: object) -> bool:
    """Whether `quantizer` is an NNX or a Linen module."""
    return hasattr(quantizer, "sow")


def is_built_in_function(quantizer: Quantizer | None) -> bool:
    return _unwrapped_attribute(_unbind(quantizer)[0], "_factors") is not None


def encoding_of(quantizer: Quantizer | None) -> Encoding | None:
    """The encoding that a quantizer declares, given its `per_channel`, `group_size` and `bits` keywords."""
    function, options = _unbind(quantizer)
    encoding = _unwrapped_attribute(function, "encoding")
    if not isinstance(encoding, Encoding):
        return None
    if encoding.levels in UNSIGNED and "bits" in options:
        return Encoding(unsigned_levels(options["bits"]))
    if encoding.scale == "tensor" and options.get("group_size") is not None:
        return Encoding(encoding.levels, "group", options["group_size"])
    return Encoding(encoding.levels, "output") if encoding.scale and options.get("per_channel") else encoding


def unsigned_scale(highest: int, like: jax.Array) -> jax.Array | None:
    """The step between unsigned levels, with as many axes as `like`."""
    return None if highest == 1 else jnp.full((1,) * like.ndim, 1 / highest, jnp.promote_types(like.dtype, jnp.float32))


def split_values(values: jax.Array, x: jax.Array, encoding: Encoding, axes: Axes) -> Factors:
    """Splits `values`, the quantized `x`, into levels and a scale. A value that breaks `encoding` gives NaN."""
    values = values.astype(jnp.result_type(values, float))
    magnitude, scale = jnp.abs(jax.lax.stop_gradient(values)), None
    # `x + stop_gradient(q - x)` misses `q` by a rounding error of `x`.
    tolerance = (
        2 * float(jnp.finfo(values.dtype).eps) * (magnitude + jnp.abs(jax.lax.stop_gradient(x)).astype(magnitude.dtype))
    )
    unit = jnp.ones((), magnitude.dtype)

    def largest(array: jax.Array) -> jax.Array:
        """The maximum over the elements that share a scale."""
        if encoding.group_size:
            return groups.repeat(groups.reduce(jnp.max, array, axes, encoding.group_size), axes, array)
        return array.max(None if encoding.scale == "tensor" else axes, keepdims=True, initial=-np.inf)

    if highest := UNSIGNED.get(encoding.levels):
        levels = jnp.clip(jnp.round(values * highest), 0, highest)
        levels = jnp.where(jnp.abs(levels / highest - values) <= tolerance, levels, np.nan)
        return Factors(with_gradient(values, levels, highest), unsigned_scale(highest, values))
    if encoding.scale:
        top, tolerance = largest(magnitude), largest(tolerance)
        least = -largest(-jnp.where(magnitude > top / 2, magnitude, top))
        # A scale of 0 would stop the gradient, so there the levels are 0 instead.
        unit = jnp.where(top > 0, top / 127 if encoding == INT8 else least + (top - least) / 2, 1)
        scale = groups.reduce(jnp.max, unit, axes, encoding.group_size) if encoding.group_size else unit
    levels = jnp.round(values / unit) if encoding == INT8 else jnp.where(magnitude > unit / 2, jnp.sign(values), 0)
    fits = jnp.abs(levels * unit - values) <= tolerance
    if encoding.levels == "sign":
        fits &= (levels != 0) | (top == 0) if encoding.scale else levels != 0
    return Factors(with_gradient(values, jnp.where(fits, levels, np.nan), 1 / unit), scale)


def outputs_last(w: jax.Array, axes: Axes, as_matrix: bool) -> jax.Array:
    """A kernel that is summed over `axes`, as a quantizer is given it."""
    moved = jnp.moveaxis(w, axes, range(len(axes)))
    matrix = math.prod(moved.shape[: len(axes)]), math.prod(moved.shape[len(axes) :])
    return moved.reshape(matrix) if as_matrix else moved


def _quantize_kernel(quantizer: Quantizer, w: jax.Array, axes: Axes, as_matrix: bool) -> jax.Array:
    """Applies a user's kernel quantizer, which expects the outputs on the last axis."""
    shape = [w.shape[axis] for axis in (*axes, *(axis for axis in range(w.ndim) if axis not in axes))]
    return jnp.moveaxis(quantizer(outputs_last(w, axes, as_matrix)).reshape(shape), range(len(axes)), axes)


def _quantize_tokens(quantizer: Quantizer, x: jax.Array, axes: Axes) -> jax.Array:
    """Applies a user's input quantizer, which expects each token's features on the last axis."""
    last = tuple(range(-len(axes), 0))
    moved = jnp.moveaxis(x, axes, last)
    values = quantizer(moved.reshape(*moved.shape[: last[0]], math.prod(moved.shape[last[0] :])))
    return jnp.moveaxis(values.reshape(moved.shape), last, axes)


def factor(quantizer: Quantizer | None, x: jax.Array, axes: Axes, as_matrix: bool = False) -> Factors:
    """`quantizer(x)` as levels and a scale. Scaling after a product keeps its sums whole.

    A scale per output or token is shared along `axes`. The levels of an undeclared quantizer are its values.
    """
    if quantizer is None:
        return Factors(x, None)
    (function, options), encoding = _unbind(quantizer), encoding_of(quantizer)
    if factors := _unwrapped_attribute(function, "_factors"):
        return factors(x, axes, **options)
    by_token = encoding in (INT8, WINDOW)
    values = _quantize_tokens(quantizer, x, axes) if by_token else _quantize_kernel(quantizer, x, axes, as_matrix)
    # A user's subclass of a sign module may return anything.
    is_built_in = isinstance(function, SignModule) and type(function).__call__.__module__.startswith("bamsprod_optax.")
    if encoding is None or is_built_in:
        return Factors(values, None)
    levels, scale = split_values(values, x, encoding, axes)
    broken = jnp.isnan(levels).any() & jnp.isfinite(x).all()
    if not isinstance(broken, jax.core.Tracer) and broken:
        raise ValueError(f"{function} declares {encoding}, but returns other values. Correct or remove its `encoding`.")
    return Factors(levels, scale)
