"""JAX's products and convolutions with their settings, as hashable objects that `jit` can take as static."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._quant.encoding import Axes

Operation = Callable[..., jax.Array]  # (x, kernel, *, precision, ...)
Padding = tuple[tuple[int, int], ...]


def channels_last(ndim: int) -> lax.ConvDimensionNumbers:
    """Flax's layout: NHWC for images and HWIO for kernels."""
    last = ndim - 1
    image = (0, last, *range(1, last))
    return lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)


@dataclasses.dataclass(frozen=True)
class Dot:
    """A `lax.dot_general`."""

    contracted: tuple[Axes, Axes]  # of the input and of the kernel
    batch: tuple[Axes, Axes] = ((), ())
    function: Operation | None = None  # the user's replacement for JAX's function

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        return (self.function or lax.dot_general)(x, kernel, (self.contracted, self.batch), **options)


@dataclasses.dataclass(frozen=True)
class Einsum:
    """A `jnp.einsum` whose equation is not a single `Dot`."""

    equation: str
    function: Operation | None = None

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        return (self.function or jnp.einsum)(self.equation, x, kernel, **options)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution with the channels last, whose input is padded with `pad_value`."""

    strides: tuple[int, ...]
    padding: Padding
    input_dilation: tuple[int, ...]
    kernel_dilation: tuple[int, ...]
    groups: int
    pad_value: float
    function: Operation | None = None

    def padded(self, x: jax.Array) -> tuple["Convolution", jax.Array]:
        """The same product as a convolution that neither pads nor dilates its input, and that input."""
        if max(self.input_dilation) > 1:
            holes = [(0, 0, 0), *((0, 0, step - 1) for step in self.input_dilation), (0, 0, 0)]
            x = lax.pad(x, jnp.zeros((), x.dtype), holes)
        border, rank = [(0, 0, 0), *((low, high, 0) for low, high in self.padding), (0, 0, 0)], len(self.padding)
        plain = dataclasses.replace(self, padding=((0, 0),) * rank, input_dilation=(1,) * rank, pad_value=0.0)
        return plain, lax.pad(x, jnp.asarray(self.pad_value, x.dtype), border)

    def taps(self, x: jax.Array, window: Sequence[int]) -> list[jax.Array]:
        """For each position in the kernel's window, the pixels that it multiplies."""
        x, views = self.padded(x)[1], []
        for tap in itertools.product(*map(range, window)):
            view = x
            for axis, (offset, size, gap, step) in enumerate(
                zip(tap, window, self.kernel_dilation, self.strides, strict=True), 1
            ):
                view = lax.slice_in_dim(view, offset * gap, x.shape[axis] - (size - 1 - offset) * gap, step, axis)
            views.append(view)
        return views

    def __call__(
        self, x: jax.Array, kernel: jax.Array, layout: lax.ConvDimensionNumbers | None = None, **options: Any
    ) -> jax.Array:
        conv, x = self.padded(x) if self.pad_value else (self, x)
        return (self.function or lax.conv_general_dilated)(
            x,
            kernel,
            self.strides,
            conv.padding,
            lhs_dilation=conv.input_dilation,
            rhs_dilation=self.kernel_dilation,
            dimension_numbers=layout or channels_last(x.ndim),
            feature_group_count=self.groups,
            **options,
        )


@dataclasses.dataclass(frozen=True)
class TransposedConvolution:
    """A `lax.conv_transpose`."""

    strides: tuple[int, ...]
    padding: Padding | str
    kernel_dilation: tuple[int, ...]
    transpose_kernel: bool

    def __call__(
        self, x: jax.Array, kernel: jax.Array, layout: lax.ConvDimensionNumbers | None = None, **options: Any
    ) -> jax.Array:
        settings = self.strides, self.padding, self.kernel_dilation, layout
        return lax.conv_transpose(x, kernel, *settings, transpose_kernel=self.transpose_kernel, **options)


class Product(NamedTuple):
    """What a layer asks to have multiplied."""

    operation: Operation
    options: tuple[tuple[str, Any], ...]  # the operation's keywords, such as `precision`
    input_levels: str | None  # as in `Encoding`, if the input holds only levels and the kernel's are known
    grouped: bool = False  # whether the kernel's levels come with their scales, which differ along the sum
    has_zeros: bool = True  # whether a level of the kernel may be 0

    @property
    def is_custom(self) -> bool:
        """Whether the user replaced JAX's product with another function."""
        return getattr(self.operation, "function", None) is not None

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.operation, Convolution | TransposedConvolution)

    @property
    def is_whole(self) -> bool:
        """Whether every sum is exactly a whole number."""
        pad_value = float(getattr(self.operation, "pad_value", 0))
        return self.input_levels is not None and not (self.is_custom or self.grouped) and pad_value.is_integer()
