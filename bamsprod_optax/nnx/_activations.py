"""Quantizers and activations that have variables of their own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._quant import activations
from bamsprod_optax._quant.encoding import Encoding, Quantizer, SignModule, comparable_by_value
from bamsprod_optax._quant.quantizers import approx_sign, ste_sign, stochastic_sign, tanh_sign


class RSign(nnx.Module, SignModule):
    """ReActNet's sign with a learned threshold per channel: `sign(x - threshold)`.

    Args:
        num_features: The size of the input's last axis.
        sign: One of the library's signs, which decides the gradient.

    Examples:
        >>> layer = BinaryLinear(2, 3, input_quantizer=RSign(2), rngs=nnx.Rngs(0))
        >>> layer.input_quantizer.threshold[...] = jnp.array([0.0, 0.5])
        >>> print(layer.input_quantizer(jnp.array([0.25, 0.25])))
        [ 1. -1.]
    """

    shifted = True

    def __init__(self, num_features: int, sign: Quantizer = approx_sign):
        self.threshold = nnx.Param(jnp.zeros(num_features, jnp.float32))
        self.sign = comparable_by_value(sign)

    def __call__(self, x: jax.Array) -> jax.Array:
        return activations.rsign(x, self.threshold[...], self.sign)


class RPReLU(nnx.Module):
    """ReActNet's shifted PReLU: `prelu(x - threshold, slope) + shift`, each learned per channel.

    Examples:
        >>> print(RPReLU(2)(jnp.array([-4.0, 4.0])))
        [-1.  4.]
    """

    def __init__(self, num_features: int):
        self.threshold = nnx.Param(jnp.zeros(num_features, jnp.float32))
        self.slope = nnx.Param(jnp.full(num_features, activations.INITIAL_SLOPE, jnp.float32))
        self.shift = nnx.Param(jnp.zeros(num_features, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return activations.rprelu(x, self.threshold[...], self.slope[...], self.shift[...])


class KernelScale(nnx.Module):
    """A kernel quantizer whose parameter, `log_scale`, is made from the kernel of the first layer that takes it."""

    log_scale: nnx.Param

    def _initial(self, w: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _log_scale(self) -> jax.Array:
        if not hasattr(self, "log_scale"):
            raise TypeError(f"`{type(self).__name__}` takes its size from a kernel. Pass it as a `kernel_quantizer`.")
        return self.log_scale[...]


class LearnedScale(KernelScale):
    """XNOR-Net++'s kernel, `alpha * sign(w)`, with a learned `alpha` for each output (arXiv:1909.13863).

    We start `alpha` at the output's `mean(|w|)`, and learn its logarithm, `log_scale`.

    Args:
        sign: One of the library's signs, which decides the gradient.

    Examples:
        >>> init = nnx.initializers.constant(0.5)
        >>> layer = BinaryLinear(4, 2, kernel_quantizer=LearnedScale(), kernel_init=init, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.ones(4)))
        [2. 2.]
    """

    encoding = Encoding("sign", "output")

    def __init__(self, sign: Quantizer = ste_sign):
        self.sign = comparable_by_value(sign)

    def _initial(self, w: jax.Array) -> jax.Array:
        return activations.log_mean_magnitude(w, per_channel=True)

    def __call__(self, w: jax.Array) -> jax.Array:
        return activations.learned_scale(w, self._log_scale(), self.sign)


class LSQ(KernelScale, activations.LSQModule):
    """Learned Step Size Quantization with ternary levels: `s * round(clip(w / s, -1, 1))` (arXiv:1902.08153).

    The gradients and the first `s` are the paper's. We learn its logarithm, `log_scale`.

    Args:
        per_channel: One `s` for each output, not one for the kernel.

    Examples:
        >>> pack_weights(BinaryLinear(64, 8, kernel_quantizer=LSQ(), rngs=nnx.Rngs(0))).kernel[...]
        PackedArray(float32[64, 8], ternary, 160 bytes)
    """

    def __init__(self, per_channel: bool = False):
        self.per_channel = per_channel

    def _initial(self, w: jax.Array) -> jax.Array:
        return activations.initial_log_step(w, self.per_channel)

    def __call__(self, w: jax.Array) -> jax.Array:
        return activations.lsq(w, self._log_scale())


class ScheduledSign(nnx.Module, SignModule):
    """IR-Net's `tanh_sign`, with its sharpness in a variable that `set_sharpness` changes.

    Examples:
        >>> sign = ScheduledSign()
        >>> set_sharpness(sign, 10.0)
        >>> print(jax.grad(sign)(0.0))
        10.0
    """

    def __init__(self, sharpness: float = 0.1):
        _checks.in_range("sharpness", sharpness, 0, open_low=True)
        self.sharpness = nnx.Variable(jnp.array(sharpness, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return tanh_sign(x, self.sharpness[...])


def set_sharpness(model: nnx.Module, sharpness: ArrayLike) -> None:
    """Sets every `ScheduledSign` in `model`, inside or outside `jit`, without a recompile.

    IR-Net's schedule is `optax.exponential_decay(0.1, total_steps, 100)`.
    """
    _checks.in_range("sharpness", sharpness, 0, open_low=True)
    signs = [node for _, node in nnx.iter_graph(model) if isinstance(node, ScheduledSign)]
    if not signs:
        raise ValueError(activations.NO_SCHEDULED_SIGN)
    for sign in signs:
        sign.sharpness[...] = jnp.full(sign.sharpness[...].shape, sharpness, jnp.float32)


class SoftStart(nnx.Module, activations.SoftStartModule):
    """A kernel quantizer that `set_hardness` moves from the latent weights, at 0, to `quantizer(w)`, at 1.

    It starts at 1. In between, each of the quantizer's steps is a ramp that narrows. The gradient is always
    `quantizer`'s. For an unscaled sign, the soft end is `w / mean(|w|)`.

    Examples:
        >>> soft = SoftStart()
        >>> set_hardness(soft, 0.5)
        >>> print(soft(jnp.array([0.25, -0.75])).round(2))
        [ 0.63 -1.26]
    """

    def __init__(self, quantizer: Quantizer = ste_sign):
        self.quantizer = comparable_by_value(quantizer)
        self.binary_hardness = nnx.Variable(jnp.ones((), jnp.float32))

    def __call__(self, w: jax.Array) -> jax.Array:
        return activations.soft_start(w, self.binary_hardness[...], self.quantizer)


def set_hardness(model: nnx.Module, hardness: ArrayLike) -> None:
    """Sets every `SoftStart` in `model`, inside or outside `jit`, without a recompile. Above 1 counts as 1.

    We use `step / (0.95 * total_steps)`.
    """
    _checks.in_range("hardness", hardness, 0)
    found = [node for _, node in nnx.iter_graph(model) if isinstance(node, SoftStart)]
    if not found:
        raise ValueError(activations.NO_SOFT_START)
    for soft in found:
        soft.binary_hardness[...] = jnp.full(soft.binary_hardness[...].shape, hardness, jnp.float32)


class StochasticSign(nnx.Module, SignModule):
    """`stochastic_sign` in training, and `ste_sign` after `model.eval()`. It draws from the `dropout` stream.

    Examples:
        >>> sign = StochasticSign(rngs=nnx.Rngs(0))
        >>> sign.eval()
        >>> print(sign(jnp.array([-0.01, 0.01])))
        [-1.  1.]
    """

    def __init__(self, *, deterministic: bool = False, rngs: nnx.Rngs):
        self.deterministic = deterministic
        self.rngs = rngs["dropout"].fork()

    def set_view(self, deterministic: bool | None = None) -> None:
        if deterministic is not None:
            self.deterministic = deterministic

    def __call__(self, x: jax.Array) -> jax.Array:
        return ste_sign(x) if self.deterministic else stochastic_sign(x, self.rngs())
