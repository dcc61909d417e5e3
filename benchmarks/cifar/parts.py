"""Tries the usual parts of a 1-bit ResNet on validation data, on a shortened ResNet-20. Finished runs are skipped."""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised.recipes import Norm
from benchmarks._machine import RESULTS
from benchmarks.cifar import _training

STEPS, RATES = 1000, {"auto_bamsprod": 1.0, "adam": 0.01}
_ALL = "norm gains soft"
RUNS = [
    *(("auto_bamsprod", parts) for parts in ("", "norm gains", _ALL)),
    *(("auto_bamsprod", f"{_ALL} {part}") for part in ("deviation", "balance", "maxout")),
    *(("adam", parts) for parts in ("", "norm gains", _ALL)),
]


class ScaledRSign(bnn.RSign):
    """As ReCU, divides by each picture's deviation, so that the gradient's window follows the input's size."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x * jax.lax.rsqrt(x.var((1, 2, 3), keepdims=True) + 1e-5))


class BalancedSoftStart(bnn.SoftStart):
    """As IR-Net, centres each output's weights before their sign."""

    def __call__(self, w: jax.Array) -> jax.Array:
        return super().__call__(w - w.mean((0, 1, 2), keepdims=True))


class Maxout(bnn.RPReLU):
    """As AdaBin, learns the slope on both sides. Its learned levels amount to a threshold, which `RSign` has."""

    def __init__(self, features: int):
        super().__init__(features)
        self.gain = nnx.Param(jnp.ones(features))

    def __call__(self, x: jax.Array) -> jax.Array:
        return super().__call__(x) + (self.gain[...] - 1) * jax.nn.relu(x - self.threshold[...])


def _block(parts: list[str], inputs: int, width: int, rngs: nnx.Rngs) -> nnx.Module:
    quantizer = BalancedSoftStart() if "balance" in parts else bnn.SoftStart() if "soft" in parts else bo.ste_sign
    block = bnn.BiRealBlock(inputs, width, strides=width // inputs, kernel_quantizer=quantizer, rngs=rngs)
    block.norm.scale[...] = jnp.full(width, 0.25 if "gains" in parts else 1.0, jnp.float32)
    if "deviation" in parts:
        block.conv.input_quantizer = ScaledRSign(inputs)
    if "maxout" in parts:
        block.activation = Maxout(width)
    return block


@functools.cache
def builder(names: str) -> _training.Build:
    def build(seed: int) -> nnx.Module:
        parts, rngs = names.split(), nnx.Rngs(seed)
        layers = [nnx.Conv(3, 16, (3, 3), 2, use_bias=False, rngs=rngs), Norm(16, rngs=rngs)]
        layers += [_block(parts, *pair, rngs) for pair in itertools.pairwise((16,) * 7 + (32,) * 6 + (64,) * 6)]
        layers += [lambda x: x.mean((1, 2)), *[Norm(64, rngs=rngs)] * ("norm" in parts)]
        return nnx.Sequential(*layers, nnx.Linear(64, 10, rngs=rngs))

    return build


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=_training.DATA_HELP)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--results", type=Path, default=RESULTS / "cifar_parts.jsonl")
    arguments = parser.parse_args()
    data = _training.splits(arguments.data)[:2]
    for seed, (optimizer, parts) in itertools.product(arguments.seeds, RUNS):
        run = functools.partial(_training.train, data, builder(parts), optimizer, RATES[optimizer], seed, STEPS)
        _training.recorded(arguments.results, {"optimizer": optimizer, "parts": parts, "seed": seed}, run)
