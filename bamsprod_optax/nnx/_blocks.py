"""The residual block of Bi-Real Net and ReActNet."""

import functools

import jax
from flax import nnx

from bamsprod_optax._model import shortcut
from bamsprod_optax._quant.encoding import Quantizer
from bamsprod_optax._quant.quantizers import approx_sign, ste_sign
from bamsprod_optax.nnx._activations import RPReLU, RSign
from bamsprod_optax.nnx._layers import BinaryConv


class BiRealBlock(nnx.Module):
    """One binary convolution with a real shortcut around it: `activation(norm(conv(sign(x))) + shortcut(x))`.

    The block is Bi-Real Net's (Liu et al., arXiv:1808.00278). With `react` it is ReActNet's (arXiv:2003.03488).
    In training it keeps only its input and the convolution's sums for the gradient, so it needs no `nnx.remat`.

    Args:
        kernel_size: The side of the square kernel.
        strides: The convolution's stride. The shortcut takes the mean of windows of that size.
        react: Use `RSign` and `RPReLU`. Otherwise the sign is `approx_sign`, and there is no activation.
        projection: Where the shape changes, give the shortcut a real 1x1 convolution and a norm, as Bi-Real Net does.
            Otherwise the shortcut repeats its channels, as ReActNet's does, and has no weights.
        kernel_quantizer: As for `BinaryConv`.
        scale_init: The first gain of the convolution's norm. Ours is 0.25, and the papers' is 1.

    Examples:
        >>> block = BiRealBlock(16, 32, strides=2, rngs=nnx.Rngs(0))
        >>> block(jnp.ones((4, 8, 8, 16))).shape
        (4, 4, 4, 32)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int = 3,
        strides: int = 1,
        *,
        react: bool = True,
        projection: bool = False,
        kernel_quantizer: Quantizer | None = ste_sign,
        scale_init: nnx.Initializer = shortcut.SCALE_INIT,
        rngs: nnx.Rngs,
    ):
        shortcut.check_widths(in_features, out_features, projection)
        norm = functools.partial(nnx.BatchNorm, out_features, momentum=shortcut.NORM_MOMENTUM, rngs=rngs)
        self.strides, self.out_features, self.react = strides, out_features, react
        self.conv = BinaryConv(
            in_features,
            out_features,
            (kernel_size, kernel_size),
            strides,
            use_bias=False,
            kernel_quantizer=kernel_quantizer,
            input_quantizer=RSign(in_features) if react else approx_sign,
            rngs=rngs,
        )
        self.norm = norm(scale_init=scale_init)
        if react:
            self.activation = RPReLU(out_features)
        self.projects = projection and (strides > 1 or in_features != out_features)
        if self.projects:
            self.shortcut_conv = nnx.Conv(in_features, out_features, (1, 1), use_bias=False, rngs=rngs)
            self.shortcut_norm = norm()

    def __call__(self, x: jax.Array) -> jax.Array:
        if getattr(self.norm, "use_running_average", True):
            return self._apply(x)
        return shortcut.checkpointed(nnx.remat, BiRealBlock._apply, self, x)

    def _apply(self, x: jax.Array) -> jax.Array:
        skipped = shortcut.pooled(x, self.strides)
        if self.projects:
            skipped = self.shortcut_norm(self.shortcut_conv(skipped))
        skipped = shortcut.repeated(skipped, self.out_features)
        y = self.norm(self.conv(x)) + skipped
        return self.activation(y) if self.react else y
