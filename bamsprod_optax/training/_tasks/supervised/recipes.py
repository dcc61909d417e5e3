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


def mlp(shape: Shape, classes: int, rngs: nnx.Rngs, widths: Shape, input_quantizer: Any = None) -> nnx.Module:
    """An MLP in which every weight and every hidden activation is 1-bit."""
    layers: list[Any] = [_flatten]
    for inputs, outputs in zip((math.prod(shape), *widths), (*widths, classes), strict=True):
        quantizer = ste_sign if len(layers) > 1 else input_quantizer
        layers.append(bnn.BinaryLinear(inputs, outputs, use_bias=False, input_quantizer=quantizer, rngs=rngs))
        layers.append(Norm(outputs, rngs=rngs))
    return nnx.Sequential(*layers)


class InputScale(nnx.Module):
    """A learned factor for each input. 1-bit weights alone cannot ignore one."""

    def __init__(self, features: int):
        self.scale = nnx.Param(jnp.ones(features))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.scale[...][None]


def table(shape: Shape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    """An MLP with 1-bit hidden weights, ReLUs and a full-precision head."""
    layers: list[Any] = [InputScale(shape[0])]
    for inputs, width in itertools.pairwise((shape[0], 128, 64)):
        binary = bnn.BinaryLinear(inputs, width, use_bias=False, input_quantizer=None, rngs=rngs)
        layers += [binary, Norm(width, rngs=rngs), nnx.relu]
    return nnx.Sequential(*layers, nnx.Linear(64, outputs, kernel_init=nnx.initializers.zeros, rngs=rngs))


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


def conv(shape: Shape, classes: int, rngs: nnx.Rngs, width: int = 64) -> nnx.Module:
    """A conv net, 1-bit except its first and last layer. Pooling comes before each norm, so that the norm can fold."""
    binary_conv = functools.partial(bnn.BinaryConv, kernel_size=(3, 3), use_bias=False, pad_value=-1, rngs=rngs)
    positions = math.ceil(shape[0] / 4) * math.ceil(shape[1] / 4)
    return nnx.Sequential(
        nnx.Conv(shape[2], width, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(width, rngs=rngs),
        binary_conv(width, width),
        _max_pool,
        Norm(width, rngs=rngs),
        binary_conv(width, 2 * width),
        Norm(2 * width, rngs=rngs),
        _flatten,
        bnn.BinaryLinear(positions * 2 * width, 256, use_bias=False, rngs=rngs),
        Norm(256, rngs=rngs),
        nnx.Linear(256, classes, rngs=rngs),
    )


def _blocks(widths: Shape, rngs: nnx.Rngs) -> list[nnx.Module]:
    """A block from each width to the next. Where the width doubles, the picture halves."""
    return [bnn.BiRealBlock(a, b, strides=b // a, rngs=rngs) for a, b in itertools.pairwise(widths)]


def _average(x: jax.Array) -> jax.Array:
    return x.mean((1, 2))


def _head(features: int, classes: int, rngs: nnx.Rngs, norm: bool) -> list[Any]:
    norms = [Norm(features, rngs=rngs)] if norm else []
    return [_average, *norms, nnx.Linear(features, classes, rngs=rngs)]


def bireal(shape: Shape, classes: int, rngs: nnx.Rngs, head_norm: bool = True) -> nnx.Module:
    return nnx.Sequential(
        nnx.Conv(shape[2], 32, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(32, rngs=rngs),
        *_blocks((32, 32, 64, 64, 128), rngs),
        *_head(128, classes, rngs, head_norm),
    )


def deep(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """A residual net, 1-bit except its first and last layer. It avoids max-pooling, which trains slowly on a CPU."""
    widths, features = (32, 32, 32, 64, 64, 64, 128, 128), math.ceil(shape[0] / 8) * math.ceil(shape[1] / 8) * 128
    return nnx.Sequential(
        nnx.Conv(shape[2], 32, (4, 4), 2, use_bias=False, rngs=rngs),
        Norm(32, rngs=rngs),
        *_blocks(widths, rngs),
        _flatten,
        bnn.BinaryLinear(features, 256, use_bias=False, input_quantizer=bnn.RSign(features), rngs=rngs),
        Norm(256, rngs=rngs),
        bnn.RPReLU(256),
        nnx.Linear(256, classes, rngs=rngs),
    )


def resnet20(shape: Shape, classes: int, rngs: nnx.Rngs, stem_stride: int = 1, head_norm: bool = True) -> nnx.Module:
    """He et al.'s ResNet-20 for CIFAR-10, 1-bit except its first and last layer, with ReActNet's blocks."""
    return nnx.Sequential(
        nnx.Conv(shape[2], 16, (3, 3), stem_stride, use_bias=False, rngs=rngs),
        Norm(16, rngs=rngs),
        *_blocks((16,) * 7 + (32,) * 6 + (64,) * 6, rngs),
        *_head(64, classes, rngs, head_norm),
    )


def conv1d(shape: Shape, classes: int, rngs: nnx.Rngs) -> nnx.Module:
    """Convolutions along time, which halve it until it is short. 1-bit except the first and the last layer."""
    length, channels, width = shape[0], math.prod(shape[1:]), 32
    layers: list[Any] = [lambda x: x.reshape(*x.shape[:2], channels)]
    layers += [nnx.Conv(channels, width, 5, use_bias=False, rngs=rngs), Norm(width, rngs=rngs)]
    while length > 4 or width < 64:
        stride = 2 if length > 4 else 1
        layers += [bnn.BinaryConv(width, 64, 5, stride, use_bias=False, rngs=rngs), Norm(64, rngs=rngs)]
        length, width = math.ceil(length / stride), 64
    return nnx.Sequential(*layers, _flatten, nnx.relu, nnx.Linear(length * width, classes, rngs=rngs))


def with_real_head(build: Callable[..., nnx.Module], shape: Shape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
    """A recipe for regression. One row of 1-bit weights gives only a few values, so a real layer mixes many rows."""
    features = 64
    body = build(shape, features, rngs)
    return nnx.Sequential(body, nnx.Linear(features, outputs, precision="highest", rngs=rngs))  # type: ignore[arg-type]


class Recipe(NamedTuple):
    build: Callable[..., nnx.Module]  # from the shape of one input, the number of outputs and an `nnx.Rngs`
    steps: int
    batch_size: int
    takes: str = "any"
    augment: tuple[str, ...] = ()
    most_epochs: float = math.inf
    soft_start: bool = False

    def steps_for(self, examples: int) -> int:
        """The default length of a run, which for little data is shorter. It is a multiple of 100."""
        return min(self.steps, 100 * math.ceil(min(max(self.most_epochs * examples / self.batch_size, 500), 1e9) / 100))


RECIPES = {
    "small": Recipe(functools.partial(mlp, widths=(256, 256)), 2500, 64, most_epochs=40),
    "mlp": Recipe(functools.partial(mlp, widths=(1024, 1024)), 5000, 256),
    "table": Recipe(table, 1500, 256, takes="tables"),
    "conv1d": Recipe(conv1d, 2500, 64, takes="windows", most_epochs=40),
    "voting": Recipe(voting, 7000, 512, takes="pictures", augment=("shift", "erase")),
    "conv": Recipe(conv, 8000, 64, takes="pictures"),
    "bireal": Recipe(bireal, 4000, 64, takes="pictures"),
    "deep": Recipe(deep, 20000, 64, takes="pictures", augment=("flip", "shift")),
    "resnet20": Recipe(resnet20, 78200, 128, takes="pictures", augment=("flip", "crop"), soft_start=True),
}
