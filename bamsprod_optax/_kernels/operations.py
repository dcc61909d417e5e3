"""JAX's products and convolutions with their settings, as hashable objects that `jit` can take as static."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._quant.encoding import Axes

Operation = Callable[..., jax.Array]  # (x, kernel, *, precision, ...)
Padding = tuple[tuple[int, int], ...]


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

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        padding, dilation, last = self.padding, self.input_dilation, x.ndim - 1
        if self.pad_value:
            if max(dilation) > 1:
                holes = [(0, 0, 0), *((0, 0, step - 1) for step in dilation), (0, 0, 0)]
                x = lax.pad(x, jnp.zeros((), x.dtype), holes)
            border = [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)]
            x = lax.pad(x, jnp.asarray(self.pad_value, x.dtype), border)
            padding, dilation = ((0, 0),) * len(padding), (1,) * len(padding)
        image = (0, last, *range(1, last))
        return (self.function or lax.conv_general_dilated)(
            x,
            kernel,
            self.strides,
            padding,
            lhs_dilation=dilation,
            rhs_dilation=self.kernel_dilation,
            dimension_numbers=lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image),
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

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        settings = self.strides, self.padding, self.kernel_dilation
        return lax.conv_transpose(x, kernel, *settings, transpose_kernel=self.transpose_kernel, **options)
