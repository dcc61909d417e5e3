"""Quantizers and activations that have variables of their own."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.typing import VariableDict
from jax.typing import ArrayLike

from bamsprod_optax import _checks
from bamsprod_optax._quant import activations
from bamsprod_optax._quant.encoding import Encoding, Quantizer, SignModule
from bamsprod_optax._quant.quantizers import approx_sign, ste_sign, stochastic_sign, tanh_sign

_COLLECTION = "sharpness"


class RSign(nn.Module, SignModule):
    """ReActNet's sign with a learned threshold per channel: `sign(x - threshold)`.

    Attributes:
        sign: One of the library's signs, which decides the gradient.
    """

    shifted = True

    sign: Quantizer = approx_sign

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return activations.rsign(
            x, self.param("threshold", nn.initializers.zeros, x.shape[-1:], jnp.float32), self.sign
        )


class RPReLU(nn.Module):
    """ReActNet's shifted PReLU: `prelu(x - threshold, slope) + shift`, each learned per channel."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        starts = {"threshold": 0.0, "slope": activations.INITIAL_SLOPE, "shift": 0.0}
        params = {
            name: self.param(name, nn.initializers.constant(start), x.shape[-1:], jnp.float32)
            for name, start in starts.items()
        }
        return activations.rprelu(x, **params)


class LearnedScale(nn.Module):
    """As `bamsprod_optax.nnx.LearnedScale`: XNOR-Net++'s kernel, with a learned scale for each output."""

    encoding = Encoding("sign", "output")

    sign: Quantizer = ste_sign

    @nn.compact
    def __call__(self, w: jax.Array) -> jax.Array:
        log_scale = self.param("log_scale", lambda _: activations.log_mean_magnitude(w, per_channel=True))
        return activations.learned_scale(w, log_scale, self.sign)


class LSQ(nn.Module, activations.LSQModule):
    """As `bamsprod_optax.nnx.LSQ`: ternary levels times a learned step."""

    per_channel: bool = False

    @nn.compact
    def __call__(self, w: jax.Array) -> jax.Array:
        return activations.lsq(w, self.param("log_scale", lambda _: activations.initial_log_step(w, self.per_channel)))


class ScheduledSign(nn.Module, SignModule):
    """IR-Net's `tanh_sign`, with its sharpness in the collection `"sharpness"`, which `set_sharpness` changes.

    Examples:
        >>> variables = set_sharpness(ScheduledSign().init(jax.random.key(0), 0.0), 10.0)
        >>> print(jax.grad(lambda x: ScheduledSign().apply(variables, x))(0.0))
        10.0
    """

    sharpness: float = 0.1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return tanh_sign(x, self.variable(_COLLECTION, "sharpness", jnp.array, self.sharpness, jnp.float32).value)


def set_sharpness(variables: VariableDict, sharpness: ArrayLike) -> dict[str, Any]:
    """`variables`, with every `ScheduledSign` set to `sharpness`. It causes no recompile."""
    _checks.in_range("sharpness", sharpness, 0, open_low=True)
    if _COLLECTION not in variables:
        raise ValueError(activations.NO_SCHEDULED_SIGN)
    return {**variables, _COLLECTION: jax.tree.map(lambda old: jnp.full_like(old, sharpness), variables[_COLLECTION])}


class SoftStart(nn.Module, activations.SoftStartModule):
    """A kernel quantizer that `set_hardness` moves from the latent weights, at 0, to `quantizer(w)`, at 1.

    It starts at 1, in the collection `"hardness"`. In between, each of the quantizer's steps is a ramp that narrows.
    The gradient is always `quantizer`'s. For an unscaled sign, the soft end is `w / mean(|w|)`.

    Examples:
        >>> w = jnp.array([0.25, -0.75])
        >>> print(SoftStart().apply(set_hardness(SoftStart().init(jax.random.key(0), w), 0.5), w).round(2))
        [ 0.63 -1.26]
    """

    quantizer: Quantizer = ste_sign

    @nn.compact
    def __call__(self, w: jax.Array) -> jax.Array:
        hardness = self.variable("hardness", activations.HARDNESS, jnp.ones, (), jnp.float32)
        return activations.soft_start(w, hardness.value, self.quantizer)


def set_hardness(variables: VariableDict, hardness: ArrayLike) -> dict[str, Any]:
    """`variables`, with every `SoftStart` set to `hardness`. It causes no recompile. Above 1 counts as 1.

    We use `step / (0.95 * total_steps)`.
    """
    _checks.in_range("hardness", hardness, 0)
    if "hardness" not in variables:
        raise ValueError(activations.NO_SOFT_START)
    return {**variables, "hardness": jax.tree.map(lambda old: jnp.full_like(old, hardness), variables["hardness"])}


class StochasticSign(nn.Module, SignModule):
    """`stochastic_sign`, drawing from the `dropout` stream, or `ste_sign` when `deterministic`."""

    deterministic: bool = False

    def __call__(self, x: jax.Array) -> jax.Array:
        return ste_sign(x) if self.deterministic else stochastic_sign(x, self.make_rng("dropout"))
