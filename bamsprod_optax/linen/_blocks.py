"""The residual block of Bi-Real Net and ReActNet."""

import functools

import jax
from flax import linen as nn

from bamsprod_optax._model import shortcut
from bamsprod_optax._quant.encoding import Quantizer
from bamsprod_optax._quant.quantizers import approx_sign, ste_sign
from bamsprod_optax.linen._activations import RPReLU, RSign
from bamsprod_optax.linen._layers import BinaryConv


class BiRealBlock(nn.Module):
    """As `bamsprod_optax.nnx.BiRealBlock`. Its call takes `train`, which selects the batch's own statistics.

    Examples:
        >>> block, x = BiRealBlock(32, strides=2), jnp.ones((4, 8, 8, 16))
        >>> block.init_with_output(jax.random.key(0), x, train=False)[0].shape
        (4, 4, 4, 32)
    """

    features: int
    kernel_size: int = 3
    strides: int = 1
    react: bool = True
    projection: bool = False
    kernel_quantizer: Quantizer | None = ste_sign
    scale_init: nn.initializers.Initializer = shortcut.SCALE_INIT

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shortcut.check_widths(x.shape[-1], self.features, self.projection)
        if self.is_initializing() or not train:
            return self._apply(x, train)
        return shortcut.checkpointed(nn.remat, lambda block, x: block._apply(x, train), self, x)

    @nn.nowrap
    def _apply(self, x: jax.Array, train: bool) -> jax.Array:
        norm = functools.partial(nn.BatchNorm, use_running_average=not train, momentum=shortcut.NORM_MOMENTUM)
        conv = BinaryConv(
            self.features,
            (self.kernel_size, self.kernel_size),
            self.strides,
            use_bias=False,
            kernel_quantizer=self.kernel_quantizer,
            input_quantizer=RSign(parent=None) if self.react else approx_sign,
            name="conv",
        )
        skipped = shortcut.pooled(x, self.strides)
        if self.projection and (self.strides > 1 or x.shape[-1] != self.features):
            skipped = nn.Conv(self.features, (1, 1), use_bias=False, name="shortcut_conv")(skipped)
            skipped = norm(name="shortcut_norm")(skipped)
        y = norm(scale_init=self.scale_init, name="norm")(conv(x)) + shortcut.repeated(skipped, self.features)
        return RPReLU(name="activation")(y) if self.react else y
