"""How each kind of layer lines its input up with its kernel.

NNX and Linen name their layers' attributes alike, so these classes read either.
"""

import abc
import dataclasses
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bamsprod_optax._kernels import operations
from bamsprod_optax._quant.encoding import Axes
from bamsprod_optax._quant.packed import Shape

Multiply = Callable[[operations.Operation, jax.Array], jax.Array]


def as_tuple(value: int | Sequence[int] | np.ndarray) -> tuple[int, ...]:
    return tuple(np.ravel(value).astype(int).tolist())


def spread(values: jax.Array, places: Axes, like: jax.Array) -> jax.Array:
    """Puts the axes of `values` at `places`, which rise, among those of `like`."""
    return lax.expand_dims(values.astype(like.dtype), [axis for axis in range(like.ndim) if axis not in places])


def users_product(layer: Any, name: str) -> operations.Operation | None:
    factory = getattr(layer, f"{name}_cls", None)
    product = factory() if factory else getattr(layer, name, None)
    return None if product is getattr(lax, name, jnp.einsum) else product


class Geometry(abc.ABC):
    """The axes and settings of one layer's product."""

    kind: ClassVar[str]  # its name in a saved file
    as_matrix: ClassVar[bool] = True  # whether a user's quantizer is handed the kernel as (inputs, outputs)
    contracted: Axes  # the kernel's axes that are summed over
    mask: jax.Array | None = None
    pad_value: float = 0.0

    def settings(self) -> dict[str, Any]:
        """The layer's settings, with which a saved file must agree."""
        return {"kind": self.kind}

    def is_plain_dense(self) -> bool:
        """Whether the product is a dense one of JAX's own, and so has no state."""
        return False

    def as_dot(self, x: jax.Array, shape: Shape) -> operations.Dot | None:
        """The product with a kernel of `shape`, if it is one `dot_general`."""
        return None

    @abc.abstractmethod
    def example_axes(self, x: jax.Array) -> Axes:
        """The input's axes that make up one token or one image."""

    @abc.abstractmethod
    def sums(self, x: jax.Array, shape: Shape, multiply: Multiply) -> tuple[jax.Array, Axes]:
        """The product with a kernel of `shape`, and the axes of it that the kernel's other axes became."""


class Contraction(Geometry):
    """A product that is one `lax.dot_general`."""

    kind = "general"

    def __init__(self, contracted: tuple[Axes, Axes], batch: tuple[Axes, Axes] = ((), ()), layer: Any = None):
        self.pairs, self.batch, self.layer = contracted, batch, layer
        self.contracted = tuple(sorted(contracted[1]))

    def input_axes(self, ndim: int) -> Axes:
        """The input's axis for each of `contracted`."""
        return tuple(axis % ndim for _, axis in sorted(zip(*self.pairs[::-1], strict=True)))

    def example_axes(self, x: jax.Array) -> Axes:
        return self.input_axes(x.ndim)

    def is_plain_dense(self) -> bool:
        return not (getattr(self.layer, "dot_general_cls", None) or users_product(self.layer, "dot_general"))

    def as_dot(self, x: jax.Array, shape: Shape) -> operations.Dot:
        function = users_product(self.layer, "dot_general")
        return operations.Dot((self.input_axes(x.ndim), self.contracted), self.batch, function)

    def sums(self, x: jax.Array, shape: Shape, multiply: Multiply) -> tuple[jax.Array, Axes]:
        sums = multiply(self.as_dot(x, shape), x)
        others, batch = [axis for axis in range(len(shape)) if axis not in self.contracted], self.batch[1]
        free = iter(range(sums.ndim - len(others) + len(batch), sums.ndim))
        return sums, tuple(batch.index(axis) if axis in batch else next(free) for axis in others)


class Dense(Contraction):
    kind = "dense"

    def __init__(self, layer: Any):
        super().__init__(((-1,), (0,)), layer=layer)

    def kernel_shape(self, channels: int, features: int) -> Shape:
        return channels, features


class General(Contraction):
    def __init__(self, layer: Any):
        axis, batch = as_tuple(layer.axis), as_tuple(getattr(layer, "batch_dims", [*getattr(layer, "batch_axis", ())]))
        if sorted(batch) != list(range(len(batch))):
            raise ValueError(f"The batch axes are {batch}, but must be the input's first axes.")
        leading = tuple(range(len(batch)))
        super().__init__((axis, tuple(range(len(batch), len(batch) + len(axis)))), (leading, leading), layer)

    def input_axes(self, ndim: int) -> Axes:
        return tuple(sorted(super().input_axes(ndim)))  # Flax ignores their order.


class Einsum(Geometry):
    kind = "einsum"

    def __init__(self, layer: Any, equation: str, rank: int):
        self.layer, self.equation, self.rank = layer, equation.replace(" ", ""), rank
        if self.equation.count(",") != 1 or "->" not in self.equation:
            raise ValueError(f"{equation!r} must name two operands and the output, as in 'bd,df->bf'.")
        _, kernel, output = self._letters(0)
        self.contracted = tuple(axis for axis, letter in enumerate(kernel) if letter not in output)

    def is_plain_dense(self) -> bool:
        return not users_product(self.layer, "einsum_op")

    def _letters(self, ndim: int) -> tuple[str, str, str]:
        """The axis letters of the input, the kernel and the output, with each ellipsis spelled out."""
        x, kernel, output = self.equation.replace("->", ",").split(",")
        spare = "".join(letter for letter in string.ascii_letters if letter not in self.equation)
        counts = [max(rank - len(term) + 3, 0) * ("..." in term) for term, rank in ((x, ndim), (kernel, self.rank))]
        x, kernel, output = (
            term.replace("...", spare[len(spare) - count :])
            for term, count in zip((x, kernel, output), (*counts, max(counts)), strict=True)
        )
        return x, kernel, output

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"contracted": list(self.contracted)}

    def bias_shape(self, shape: Shape) -> Shape:
        _, kernel, output = self._letters(0)
        return tuple(shape[kernel.index(letter)] for letter in output if letter in kernel)

    def example_axes(self, x: jax.Array) -> Axes:
        ours, _, output = self._letters(x.ndim)
        return tuple(axis for axis, letter in enumerate(ours) if letter not in output)

    def as_dot(self, x: jax.Array, shape: Shape) -> operations.Dot | None:
        ours, kernel, output = self._letters(x.ndim)
        summed = [letter for letter in kernel if letter not in output]
        free = "".join(letter for letter in ours + kernel if letter not in summed)
        pairs = tuple(map(ours.find, summed)), self.contracted
        is_dot = free == output and len(ours) == x.ndim and all(ours.count(c) == kernel.count(c) == 1 for c in summed)
        is_dot = is_dot and all(x.shape[a] == shape[b] for a, b in zip(*pairs, strict=True))
        return operations.Dot(pairs) if is_dot and not users_product(self.layer, "einsum_op") else None

    def sums(self, x: jax.Array, shape: Shape, multiply: Multiply) -> tuple[jax.Array, Axes]:
        _, kernel, output = self._letters(x.ndim)
        operation = self.as_dot(x, shape) or operations.Einsum(self.equation, users_product(self.layer, "einsum_op"))
        return multiply(operation, x), tuple(output.index(letter) for letter in kernel if letter in output)


class Windowed(Geometry):
    """A convolution or a transposed one."""

    as_matrix = False

    def __init__(self, layer: Any):
        self.layer, self.mask, self.window = layer, layer.mask, as_tuple(layer.kernel_size)
        self.strides, self.input_dilation, self.kernel_dilation = (
            as_tuple(np.broadcast_to(getattr(layer, name, None) or 1, len(self.window)))
            for name in ("strides", "input_dilation", "kernel_dilation")
        )
        self.padding: Any = layer.padding
        if not isinstance(self.padding, str):
            pads = self.padding if np.iterable(self.padding) else [self.padding] * len(self.window)
            self.padding = tuple(as_tuple(np.broadcast_to(pad, 2)) for pad in pads)
        self.groups, self.pad_value = getattr(layer, "feature_group_count", 1), float(getattr(layer, "pad_value", 0))
        self.transpose_kernel = getattr(layer, "transpose_kernel", False)
        self.contracted = (*range(len(self.window)), len(self.window) + self.transpose_kernel)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            **{name: list(getattr(self, name)) for name in ("strides", "input_dilation", "kernel_dilation")},
            "padding": self.padding if isinstance(self.padding, str) else list(map(list, self.padding)),
            "pad_value": self.pad_value,
            "feature_group_count": self.groups,
            "transpose_kernel": self.transpose_kernel,
        }

    def kernel_shape(self, channels: int, features: int) -> Shape:
        pair = channels // self.groups, features
        return (*self.window, *(pair[::-1] if self.transpose_kernel else pair))

    def example_axes(self, x: jax.Array) -> Axes:
        return tuple(range(x.ndim))[-len(self.window) - 1 :]

    def window_means(self, x: jax.Array) -> jax.Array:
        """The mean of a one-channel image under each window, with zeros beyond its border."""
        box = jnp.full((*self.window, 1, 1), 1 / math.prod(self.window), x.dtype)

        def multiply(operation: operations.Operation, images: jax.Array) -> jax.Array:
            if isinstance(operation, operations.Convolution):
                operation = dataclasses.replace(operation, groups=1, pad_value=0.0, function=None)
            return operation(images, box, precision=lax.Precision.HIGHEST)

        return self.sums(x, box.shape, multiply)[0]

    @abc.abstractmethod
    def _convolve(self, images: jax.Array, multiply: Multiply) -> jax.Array: ...

    def sums(self, x: jax.Array, shape: Shape, multiply: Multiply) -> tuple[jax.Array, Axes]:
        batch, image = x.shape[: -len(self.window) - 1], x.shape[-len(self.window) - 1 :]
        if x.ndim <= len(self.window):
            raise ValueError(f"The input is {x.shape}, but needs {len(self.window)} spatial axes and then channels.")
        sums = self._convolve(x.reshape(math.prod(batch), *image), multiply)
        return sums.reshape(*batch, *sums.shape[1:]), (x.ndim - 1,)


class Conv(Windowed):
    kind = "conv"

    def _convolve(self, images: jax.Array, multiply: Multiply) -> jax.Array:
        padding = self.padding
        reach = [(size - 1) * gap + 1 for size, gap in zip(self.window, self.kernel_dilation, strict=True)]
        if padding in ("CIRCULAR", "REFLECT"):
            border = [(0, 0), *(((size - 1) // 2, size // 2) for size in reach), (0, 0)]
            images = jnp.pad(images, border, "wrap" if padding == "CIRCULAR" else "reflect")
            padding = ((0, 0),) * len(reach)
        elif padding == "CAUSAL":
            if len(reach) != 1:
                raise ValueError("Causal padding needs a kernel with one spatial axis. Pass the padding as numbers.")
            padding = ((reach[0] - 1, 0),)
        elif isinstance(padding, str):
            if max(self.input_dilation) > 1:
                raise ValueError(f"Padding {padding!r} is undefined with `input_dilation`. Pass it as numbers.")
            padding = tuple(lax.padtype_to_pads(images.shape[1:-1], reach, self.strides, padding))
        settings = self.strides, padding, self.input_dilation, self.kernel_dilation, self.groups, self.pad_value
        return multiply(operations.Convolution(*settings, users_product(self.layer, "conv_general_dilated")), images)


class ConvTranspose(Windowed):
    kind = "conv_transpose"

    def _convolve(self, images: jax.Array, multiply: Multiply) -> jax.Array:
        circular = self.padding == "CIRCULAR"
        settings = self.strides, "VALID" if circular else self.padding, self.kernel_dilation, self.transpose_kernel
        sums = multiply(operations.TransposedConvolution(*settings), images)
        for axis, stride in enumerate(self.strides if circular else (), 1):
            # What overhangs the middle period wraps around it. An odd overhang leans as it does in Flax.
            period, length = images.shape[axis] * stride, sums.shape[axis]
            before = -((length - period + self.transpose_kernel) // 2) % period
            pads = [(0, 0)] * sums.ndim
            pads[axis] = before, -(before + length) % period
            sums = jnp.pad(sums, pads)
            sums = sums.reshape(*sums.shape[:axis], sums.shape[axis] // period, period, *sums.shape[axis + 1 :])
            sums = sums.sum(axis)
        return sums
