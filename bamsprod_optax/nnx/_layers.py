"""Binary layers for Flax NNX. Flax's classes create the variables, and `forward` computes."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import PaddingLike, PrecisionLike, PromoteDtypeFn
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from bamsprod_optax._model import geometry
from bamsprod_optax._model.forward import check_packed, check_pad_value, forward
from bamsprod_optax._quant.encoding import Quantizer, check_quantizer, comparable_by_value, outputs_last
from bamsprod_optax._quant.packed import Shape, vmap_axes
from bamsprod_optax._quant.quantizers import ste_sign
from bamsprod_optax.nnx._activations import KernelScale

_KERNEL_INIT = nnx.initializers.lecun_normal()
# Flax 0.11 never lets an attribute that has held a module hold a function, so functions have other names.
_FUNCTIONS = {"kernel_quantizer": "kernel_function", "input_quantizer": "input_function"}

Sharding = NamedSharding | PartitionSpec | None


class Binary(nnx.Module):
    """What turns one of Flax's layers into a binary one."""

    _flax_layer: ClassVar[type]
    _geometry_class: ClassVar[type]

    keep_dtype = False
    _observer = None  # `diagnose` sets it on its own copy.

    def _adopt(self, kernel_quantizer: Quantizer | None, input_quantizer: Quantizer | None, keep_dtype: bool) -> None:
        self.binary_kernel = self.kernel
        del self.kernel
        self.kernel_quantizer, self.input_quantizer, self.keep_dtype = kernel_quantizer, input_quantizer, keep_dtype

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FUNCTIONS:
            check_quantizer(name, value)
            for old in {name, _FUNCTIONS[name]} & vars(self).keys():
                delattr(self, old)
            if not isinstance(value, nnx.Module):
                name, value = _FUNCTIONS[name], comparable_by_value(value)
            elif name == "kernel_quantizer" and isinstance(value, KernelScale) and not hasattr(value, "log_scale"):
                value.log_scale = nnx.Param(self._initial_log_scale(value))
        elif name == "kernel" and "binary_kernel" in vars(self):
            name = "binary_kernel"
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if (alias := (_FUNCTIONS | {"kernel": "binary_kernel"}).get(name)) in vars(self):
            return vars(self)[alias]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _geometry(self) -> geometry.Geometry:
        return self._geometry_class(self)

    def _kernel_shape(self) -> Shape:
        """Of one kernel, even while the layer holds a stack."""
        return tuple(self.kernel_shape)

    def _stack_shape(self) -> Shape:
        """The leading axes on which `vmap` stacked this layer."""
        shape, own = self.binary_kernel[...].shape, self._kernel_shape()
        if shape[len(shape) - len(own) :] != own:
            raise ValueError(
                f"Kernels of {own} are stacked as {shape}, so a quantizer's variables have no clear place. "
                "Stack the layers on the first axis, or set their quantizers inside the `vmap` that makes them."
            )
        return shape[: len(shape) - len(own)]

    def _initial_log_scale(self, quantizer: KernelScale) -> jax.Array:
        layout, stack = self._geometry(), tuple(range(len(self._stack_shape())))

        def initial(kernel: jax.Array) -> jax.Array:
            return quantizer._initial(outputs_last(kernel, layout.contracted, layout.as_matrix))

        return vmap_axes(initial, stack, stack)(self.binary_kernel[...])

    def _multiply(self, inputs: jax.Array, geometry: geometry.Geometry, out_sharding: Sharding) -> jax.Array:
        kernel, dtype = self.binary_kernel[...], getattr(self, "preferred_element_type", None)
        check_packed(kernel, self.kernel_quantizer)
        y = forward(
            geometry,
            inputs,
            kernel,
            None if self.bias is None else self.bias[...],
            kernel_quantizer=self.kernel_quantizer,
            input_quantizer=self.input_quantizer,
            promote=lambda *arrays: self.promote_dtype(arrays, dtype=self.dtype),
            options=dict(precision=self.precision, preferred_element_type=dtype, out_sharding=out_sharding),
            keep_dtype=self.keep_dtype,
        )
        return self._observer(self, inputs, kernel, y) if self._observer else y

    def __call__(self, inputs: jax.Array, out_sharding: Sharding = None) -> jax.Array:
        return self._multiply(inputs, self._geometry(), out_sharding)


class BinaryLinear(Binary, nnx.Linear):
    """`nnx.Linear` with a quantized kernel and input. The latent weights are named `binary_kernel`.

    It takes every argument of `nnx.Linear`, and these. When both quantizers declare an `Encoding`, as
    the library's do, the sums are exact and come back as float32, whatever `dtype` the operands have.

    Args:
        kernel_quantizer: Applied to the latent weights. `None` leaves them real.
        input_quantizer: Applied to the input. Pass `None` in a first layer.
        keep_dtype: Round the result to the dtype that `nnx.Linear` would return.
        **newer: The arguments that later releases of Flax add, such as `kernel_metadata`.

    Examples:
        >>> layer = BinaryLinear(3, 1, kernel_init=nnx.initializers.constant(0.2), rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([0.7, 4.0, -0.1])))
        [1.]
    """

    _flax_layer, _geometry_class = nnx.Linear, geometry.Dense

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        kernel_quantizer: Quantizer | None = ste_sign,
        input_quantizer: Quantizer | None = ste_sign,
        keep_dtype: bool = False,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = _KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        dot_general: Callable[..., jax.Array] = lax.dot_general,
        promote_dtype: PromoteDtypeFn = promote_dtype,
        rngs: nnx.Rngs,
        **newer: Any,
    ):
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            dot_general=dot_general,
            promote_dtype=promote_dtype,
            rngs=rngs,
            **newer,
        )
        self._adopt(kernel_quantizer, input_quantizer, keep_dtype)

    def _kernel_shape(self) -> Shape:
        return self.in_features, self.out_features


class BinaryLinearGeneral(Binary, nnx.LinearGeneral):
    """What `binarize` makes of `nnx.LinearGeneral`, as in attention's projections."""

    _flax_layer, _geometry_class = nnx.LinearGeneral, geometry.General

    def _kernel_shape(self) -> Shape:
        return *self.batch_axis.values(), *self.in_features, *self.out_features


class BinaryEinsum(Binary, nnx.Einsum):
    """What `binarize` makes of `nnx.Einsum`."""

    _flax_layer = nnx.Einsum

    def _geometry(self, einsum_str: str | None = None) -> geometry.Geometry:
        return geometry.Einsum(self, einsum_str or self.einsum_str, len(self.kernel_shape))

    def __call__(  # type: ignore[override]
        self, inputs: jax.Array, einsum_str: str | None = None, out_sharding: Sharding = None
    ) -> jax.Array:
        return self._multiply(inputs, self._geometry(einsum_str), out_sharding)


class BinaryConv(Binary, nnx.Conv):
    """`nnx.Conv` with a quantized kernel and input. It takes the quantizers as `BinaryLinear` does.

    Args:
        pad_value: What the border is padded with, after the input is quantized. With 0 the border
            is not binary. Circular and reflecting padding do not use it.

    Examples:
        >>> ones = nnx.initializers.ones
        >>> layer = BinaryConv(1, 1, (3,), pad_value=-1, kernel_init=ones, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.ones((4, 1)))[:, 0])
        [1. 3. 3. 1.]
    """

    _flax_layer, _geometry_class = nnx.Conv, geometry.Conv
    pad_value = 0.0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        kernel_quantizer: Quantizer | None = ste_sign,
        input_quantizer: Quantizer | None = ste_sign,
        keep_dtype: bool = False,
        pad_value: float = 0.0,
        padding: PaddingLike = "SAME",
        input_dilation: int | Sequence[int] | None = 1,
        kernel_dilation: int | Sequence[int] | None = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = _KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        conv_general_dilated: Callable[..., jax.Array] = lax.conv_general_dilated,
        promote_dtype: PromoteDtypeFn = promote_dtype,
        rngs: nnx.Rngs,
        **newer: Any,
    ):
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padding,
            input_dilation=input_dilation,
            kernel_dilation=kernel_dilation,
            feature_group_count=feature_group_count,
            use_bias=use_bias,
            mask=mask,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            conv_general_dilated=conv_general_dilated,
            promote_dtype=promote_dtype,
            rngs=rngs,
            **newer,
        )
        check_pad_value(pad_value)
        self.pad_value = pad_value
        self._adopt(kernel_quantizer, input_quantizer, keep_dtype)


class BinaryConvTranspose(Binary, nnx.ConvTranspose):
    """`nnx.ConvTranspose` with a quantized kernel and input. It takes the quantizers as `BinaryLinear` does.

    Examples:
        >>> layer = BinaryConvTranspose(2, 5, (3,), strides=(2,), rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((1, 4, 2))).shape
        (1, 8, 5)
    """

    _flax_layer, _geometry_class = nnx.ConvTranspose, geometry.ConvTranspose

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = None,
        *,
        kernel_quantizer: Quantizer | None = ste_sign,
        input_quantizer: Quantizer | None = ste_sign,
        keep_dtype: bool = False,
        padding: PaddingLike = "SAME",
        kernel_dilation: int | Sequence[int] | None = None,
        use_bias: bool = True,
        mask: jax.Array | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = _KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
        transpose_kernel: bool = False,
        promote_dtype: PromoteDtypeFn = promote_dtype,
        rngs: nnx.Rngs,
        **newer: Any,
    ):
        super().__init__(
            in_features,
            out_features,
            kernel_size,
            strides,
            padding=padding,
            kernel_dilation=kernel_dilation,
            use_bias=use_bias,
            mask=mask,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            kernel_init=kernel_init,
            bias_init=bias_init,
            transpose_kernel=transpose_kernel,
            promote_dtype=promote_dtype,
            rngs=rngs,
            **newer,
        )
        self._adopt(kernel_quantizer, input_quantizer, keep_dtype)


BINARY_FORMS: dict[type, type[Binary]] = {
    form._flax_layer: form
    for form in (BinaryLinear, BinaryLinearGeneral, BinaryEinsum, BinaryConv, BinaryConvTranspose)
}
