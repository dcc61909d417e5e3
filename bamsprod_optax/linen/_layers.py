"""Binary layers for Flax Linen. They declare the parameters that Flax's would, and `forward` computes."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from bamsprod_optax._model import geometry
from bamsprod_optax._model.forward import Kernel, check_packed, check_pad_value, forward
from bamsprod_optax._optim.masks import BINARY_KERNEL
from bamsprod_optax._quant.encoding import Quantizer, check_quantizer, comparable_by_value
from bamsprod_optax._quant.packed import Shape, is_packed
from bamsprod_optax._quant.quantizers import ste_sign


def _reshaped(init: nn.initializers.Initializer, flat: Shape) -> nn.initializers.Initializer:
    """Initialises as if the shape were `flat`, which decides the fan-in."""

    def reshaping(key: jax.Array, shape: Shape, dtype: DTypeLike) -> jax.Array:
        return jax.tree.map(lambda values: values.reshape(shape), init(key, flat, dtype))

    return reshaping  # type: ignore[return-value]


class Binary(nn.Module):
    """What turns one of Flax's layers into a binary one."""

    _flax_layer: ClassVar[type]
    _geometry_class: ClassVar[type]

    kernel_quantizer: Quantizer | None = ste_sign
    input_quantizer: Quantizer | None = ste_sign

    def __post_init__(self) -> None:
        for name in ("kernel_quantizer", "input_quantizer"):
            check_quantizer(name, getattr(self, name))
            object.__setattr__(self, name, comparable_by_value(getattr(self, name)))
        check_pad_value(getattr(self, "pad_value", 0))
        super().__post_init__()

    @nn.nowrap
    def _parameters(
        self, shape: Shape, bias_shape: Shape, flat: Shape | None = None
    ) -> tuple[Kernel, jax.Array | None]:
        kernel_init, bias_init = self.kernel_init, self.bias_init
        if flat:
            kernel_init, bias_init = _reshaped(kernel_init, flat), _reshaped(bias_init, (math.prod(bias_shape),))
        # `param` would compare the shapes of a packed kernel's leaves with the latent shape.
        kernel = next(filter(is_packed, jax.tree.leaves(self.get_variable("params", BINARY_KERNEL), is_packed)), None)
        if kernel is None:
            kernel = self.param(BINARY_KERNEL, kernel_init, shape, self.param_dtype)
        elif kernel.shape != shape:
            raise ValueError(
                f"The packed kernel of {'/'.join(self.path)!r} is {kernel.shape}, but the layer and its input need "
                f"{shape}. Use the variables of this model."
            )
        check_packed(kernel, self.kernel_quantizer)
        return kernel, self.param("bias", bias_init, bias_shape, self.param_dtype) if self.use_bias else None

    def _multiply(self, geometry: geometry.Geometry, x: jax.Array, kernel: Kernel, bias: jax.Array | None) -> jax.Array:
        """A method of its own, so that an interceptor can see what the layer holds."""
        return forward(
            geometry,
            x,
            kernel,
            bias,
            kernel_quantizer=self.kernel_quantizer,
            input_quantizer=self.input_quantizer,
            promote=functools.partial(self.promote_dtype, dtype=self.dtype),
            options=dict(
                precision=self.precision, preferred_element_type=getattr(self, "preferred_element_type", None)
            ),
            keep_dtype=self.keep_dtype,
        )

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        layout = self._geometry_class(self)
        shape = layout.kernel_shape(jnp.shape(inputs)[-1], self.features)
        return self._multiply(layout, inputs, *self._parameters(shape, (self.features,)))


class BinaryDense(Binary, nn.Dense):
    """`nn.Dense` with a quantized kernel and input. The latent weights are named `binary_kernel`.

    It takes every argument of `nn.Dense`, and these. When both quantizers declare an `Encoding`, as
    the library's do, the sums are exact and come back as float32, whatever `dtype` the operands have.

    Attributes:
        kernel_quantizer: Applied to the latent weights. `None` leaves them real.
        input_quantizer: Applied to the input. Pass `None` in a first layer.
        keep_dtype: Round the result to the dtype that `nn.Dense` would return.

    Examples:
        >>> params = {"binary_kernel": jnp.full((3, 1), 0.2)}
        >>> print(BinaryDense(1, use_bias=False).apply({"params": params}, jnp.array([0.7, 4.0, -0.1])))
        [1.]
    """

    _flax_layer, _geometry_class = nn.Dense, geometry.Dense

    keep_dtype: bool = False


class BinaryDenseGeneral(Binary, nn.DenseGeneral):
    """What `binarize` makes of `nn.DenseGeneral`, as in attention's projections."""

    _flax_layer, _geometry_class = nn.DenseGeneral, geometry.General

    keep_dtype: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        layout, features = geometry.General(self), geometry.as_tuple(self.features)
        batch = inputs.shape[: len(self.batch_dims)]
        shape = *batch, *(inputs.shape[axis] for axis in layout.input_axes(inputs.ndim))
        flat = math.prod(shape), math.prod(features)
        return self._multiply(layout, inputs, *self._parameters(shape + features, batch + features, flat))


class BinaryEinsum(Binary, nn.Einsum):
    """What `binarize` makes of `nn.Einsum`."""

    _flax_layer = nn.Einsum

    keep_dtype: bool = False

    @nn.compact
    def __call__(self, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
        shape = tuple(self.shape)
        layout = geometry.Einsum(self, nn.merge_param("einsum_str", self.einsum_str, einsum_str), len(shape))
        return self._multiply(layout, inputs, *self._parameters(shape, layout.bias_shape(shape)))


class BinaryConv(Binary, nn.Conv):
    """`nn.Conv` with a quantized kernel and input. It takes the quantizers as `BinaryDense` does.

    Attributes:
        pad_value: What the border is padded with, after the input is quantized. With 0 the border
            is not binary. Circular and reflecting padding do not use it.

    Examples:
        >>> layer = BinaryConv(1, (3,), pad_value=-1, kernel_init=nn.initializers.ones)
        >>> print(layer.init_with_output(jax.random.key(0), jnp.ones((4, 1)))[0][:, 0])
        [1. 3. 3. 1.]
    """

    _flax_layer, _geometry_class = nn.Conv, geometry.Conv

    pad_value: float = 0.0
    keep_dtype: bool = False


class BinaryConvTranspose(Binary, nn.ConvTranspose):
    """`nn.ConvTranspose` with a quantized kernel and input. It takes the quantizers as `BinaryDense` does."""

    _flax_layer, _geometry_class = nn.ConvTranspose, geometry.ConvTranspose

    keep_dtype: bool = False


BINARY_FORMS: dict[type, type[Binary]] = {
    form._flax_layer: form for form in (BinaryDense, BinaryDenseGeneral, BinaryEinsum, BinaryConv, BinaryConvTranspose)
}
