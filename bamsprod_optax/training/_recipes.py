"""The models that the command line trains."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax import ste_sign

Shape = tuple[int, ...]

# Weights flip, so statistics must follow faster than Flax's default lets them.
Norm = functools.partial(nnx.BatchNorm, momentum=0.9)


def _flatten(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _max_pool(x: jax.Array) -> jax.Array:
    return nnx.max_pool(x, (2, 2), (2, 2), "SAME")


def mlp(shape: Shape, classes: int, rngs: nnx.Rngs, widths: Shape) -> nnx.Module:
    """Every weight and every hidden activation is 1-bit."""
    layers: list[Any] = [_flatten]
    for inputs, outputs in zip((math.prod(shape), *widths), (*widths, classes), strict=True):
        quantizer = ste_sign if len(layers) > 1 else None
        layers.append(bnn.BinaryLinear(inputs, outputs, use_bias=False, input_quantizer=quantizer, rngs=rngs))
        layers.append(Norm(outputs, rngs=rngs))
    return nnx.Sequential(*layers)


def _lift_shadows(x: jax.Array) -> jax.Array:
    """The square root of each value's height above its image's darkest. Rounding keeps the next layer's sums exact."""
    return jnp.round(32 * jnp.sqrt(x - x.min((1, 2, 3), keepdims=True))) / 16


def voting(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """An all-binary MLP. One row of 1-bit weights is a coarse score, so each class takes the mean of several."""
    votes = 8
    return nnx.Sequential(
        _lift_shadows,
        mlp(shape, classes * votes, rngs, (512, 512)),
        lambda x: x.reshape(x.shape[0], classes, votes).mean(2),
    )


def conv(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """1-bit except the first and the last layer. Pooling comes before each norm, so that the norm can fold."""
    binary_conv = functools.partial(bnn.BinaryConv, kernel_size=(3, 3), use_bias=False, pad_value=-1, rngs=rngs)
    positions = math.ceil(shape[0] / 4) * math.ceil(shape[1] / 4)
    return nnx.Sequential(
        nnx.Conv(shape[2], 64, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(64, rngs=rngs),
        binary_conv(64, 64),
        _max_pool,
        Norm(64, rngs=rngs),
        binary_conv(64, 128),
        Norm(128, rngs=rngs),
        _flatten,
        bnn.BinaryLinear(positions * 128, 256, use_bias=False, rngs=rngs),
        Norm(256, rngs=rngs),
        nnx.Linear(256, classes, rngs=rngs),
    )


class Residual(nnx.Module):
    """Bi-Real's block, a real shortcut around every binary convolution, with ReActNet's activations."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.stride = outputs // inputs
        self.conv = bnn.BinaryConv(
            inputs, outputs, (3, 3), self.stride, use_bias=False, input_quantizer=bnn.RSign(inputs), rngs=rngs
        )
        self.norm, self.activation = Norm(outputs, rngs=rngs), bnn.RPReLU(outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        shortcut = x
        if self.stride > 1:
            window = (self.stride, self.stride)
            shortcut = jnp.concatenate([nnx.avg_pool(x, window, window, "SAME")] * self.stride, -1)
        return self.activation(self.norm(self.conv(x)) + shortcut)


def _average(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


def bireal(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Conv(shape[2], 32, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(32, rngs=rngs),
        *(Residual(inputs, outputs, rngs) for inputs, outputs in ((32, 32), (32, 64), (64, 64), (64, 128))),
        _average,
        nnx.Linear(128, classes, rngs=rngs),
    )


def deep(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """1-bit except the first and the last layer. It has no max-pooling, whose gradient is slow on a CPU."""
    widths, features = (32, 32, 32, 64, 64, 64, 128, 128), math.ceil(shape[0] / 8) * math.ceil(shape[1] / 8) * 128
    return nnx.Sequential(
        nnx.Conv(shape[2], 32, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(32, rngs=rngs),
        *(Residual(inputs, outputs, rngs) for inputs, outputs in itertools.pairwise(widths)),
        _flatten,
        bnn.BinaryLinear(features, 256, use_bias=False, input_quantizer=bnn.RSign(features), rngs=rngs),
        Norm(256, rngs=rngs),
        bnn.RPReLU(256),
        nnx.Linear(256, classes, rngs=rngs),
    )


class Recipe(NamedTuple):
    build: Callable[[Shape, int, nnx.Rngs], nnx.Module]
    steps: int
    batch_size: int
    needs_images: bool = False
    augment: tuple[str, ...] = ()


RECIPES = {
    "small": Recipe(functools.partial(mlp, widths=(256, 256)), 2500, 64),
    "mlp": Recipe(functools.partial(mlp, widths=(1024, 1024)), 5000, 256),
    "voting": Recipe(voting, 7000, 512, needs_images=True, augment=("shift", "erase")),
    "conv": Recipe(conv, 8000, 64, needs_images=True),
    "bireal": Recipe(bireal, 4000, 64, needs_images=True),
    "deep": Recipe(deep, 20000, 64, needs_images=True, augment=("flip", "shift")),
}
