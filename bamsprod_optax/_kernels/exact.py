"""Ordinary products as comparable values, and how to make their sums exact."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bamsprod_optax._quant.encoding import Axes, with_slope

Operation = Callable[..., jax.Array]  # (x, kernel, *, precision, ...)
Padding = tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True)
class Dot:
    contracted: tuple[Axes, Axes]  # of the input and of the kernel
    batch: tuple[Axes, Axes] = ((), ())
    function: Operation | None = None  # the user's own

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        return (self.function or lax.dot_general)(x, kernel, (self.contracted, self.batch), **options)


@dataclasses.dataclass(frozen=True)
class Einsum:
    """For an equation that is not one `Dot`."""

    equation: str
    function: Operation | None = None

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        return (self.function or jnp.einsum)(self.equation, x, kernel, **options)


@dataclasses.dataclass(frozen=True)
class Convolution:
    """Channels come last, and the border holds `pad_value`."""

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
    strides: tuple[int, ...]
    padding: Padding | str
    kernel_dilation: tuple[int, ...]
    transpose_kernel: bool

    def __call__(self, x: jax.Array, kernel: jax.Array, **options: Any) -> jax.Array:
        settings = self.strides, self.padding, self.kernel_dilation
        return lax.conv_transpose(x, kernel, *settings, transpose_kernel=self.transpose_kernel, **options)


def exactly(operation: Operation, x: jax.Array, kernel: jax.Array, options: dict[str, Any], whole: bool) -> jax.Array:
    """Accumulates in float32, whatever the dtype and precision. Those still govern the gradient."""
    dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32

    @jax.custom_jvp
    def sums(x: jax.Array, kernel: jax.Array) -> jax.Array:
        # Whole levels, up to 127, survive bfloat16 and TF32 passes. Naming the precision overrides a global
        # preset that would also accumulate in them.
        precision = lax.Precision.DEFAULT if whole else lax.Precision.HIGHEST
        return operation(x, kernel, **options | dict(precision=precision, preferred_element_type=dtype))

    @sums.defjvp
    def sums_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (dx, dkernel) = primals, tangents
        return sums(x, kernel), (operation(dx, kernel, **options) + operation(x, dkernel, **options)).astype(dtype)

    return sums(x, kernel)


def rounded(sums: jax.Array) -> jax.Array:
    """Removes the error that a GPU's FFT or Winograd convolution leaves in whole sums."""
    return with_slope(sums, jnp.round(sums), 1.0)
