"""The time and the scratch memory of a 1-bit training step, beside Brevitas, plain PyTorch and float Flax.

Pin it to one core. Each call adds the cases of one `--mode` to the results.
"""

import argparse
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import lm
from bamsprod_optax import nnx as bnn
from bamsprod_optax._model import shortcut
from bamsprod_optax.training import _devices
from bamsprod_optax.training._loop import State, make_step
from bamsprod_optax.training._tasks.supervised import recipes
from benchmarks._machine import RESULTS, describe
from benchmarks._models import as_float, classifier_loss
from benchmarks._timing import milliseconds, record, stepper
from benchmarks.cifar import _peer, _training
from benchmarks.study.rivals import clipped

PICTURES, WIDTHS, LOOPED = (64, 32, 32, 3), (16,) * 7 + (32,) * 6 + (64,) * 6, 2
ADAM = clipped(optax.adam(0.01))


def _batch(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    return np.random.RandomState(0).normal(size=shape).astype(np.float32), np.arange(shape[0], dtype=np.int32) % 10


def _nnx_step(model: nnx.Module, tx: optax.GradientTransformation = ADAM) -> tuple[Callable, State]:
    graph, params, stats = nnx.split(nnx.clone(model), nnx.Param, ...)
    state = jax.tree.map(jnp.copy, State(params, stats, tx.init(params)))
    return make_step(functools.partial(classifier_loss, graph), tx), state


class LinenResNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.BatchNorm(False, momentum=0.9)(nn.Conv(16, (3, 3), use_bias=False)(x))
        for inputs, width in itertools.pairwise(WIDTHS):
            x = bln.BiRealBlock(width, strides=width // inputs)(x, train=True)
        return nn.Dense(10)(nn.BatchNorm(False, momentum=0.9)(x.mean((1, 2))))


def _linen_step() -> tuple[Callable, State]:
    def loss(params, stats, pictures, labels):
        logits, stats = LinenResNet().apply(stats | {"params": params}, pictures, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), stats

    stats = jax.jit(LinenResNet().init)(jax.random.key(0), jnp.ones(PICTURES))
    params = stats.pop("params")
    return make_step(loss, ADAM), State(params, stats, ADAM.init(params))


class FloatBlock(nnx.Module):
    """The leanest float block with the same convolution and shortcut: one ReLU, in place of the sign and RPReLU."""

    def __init__(self, block: bnn.BiRealBlock):
        self.conv, self.norm, self.strides = as_float(nnx.Sequential(block.conv)).layers[-1], block.norm, block.strides

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.norm(self.conv(x))
        return nnx.relu(y + shortcut.repeated(shortcut.pooled(x, self.strides), y.shape[-1]))


def _resnet() -> nnx.Sequential:
    return recipes.resnet20(PICTURES[1:], 10, nnx.Rngs(0))


def _resnet_steps() -> dict[str, tuple[Callable, State]]:
    in_float = (FloatBlock(layer) if isinstance(layer, bnn.BiRealBlock) else layer for layer in _resnet().layers)
    step, state = _nnx_step(_resnet())

    def looped(state: State, *batch: jax.Array) -> tuple[State]:
        return (jax.lax.fori_loop(0, LOOPED, lambda _, state: step(state, *batch)[0], state),)

    return {
        "NNX": (step, state),
        "Linen": _linen_step(),
        "NNX, auto_bamsprod": _nnx_step(_resnet(), bo.auto_bamsprod(10_000)),
        "NNX, soft start": _nnx_step(_training.with_soft_start(_resnet())),
        "NNX, in fori_loop": (jax.jit(looped), jax.tree.map(jnp.copy, state)),
        "float Flax": _nnx_step(nnx.Sequential(*in_float)),
    }


def _megabytes(compiled: jax.stages.Compiled) -> float:
    return round(compiled.memory_analysis().temp_size_in_bytes / 1e6, 1)


def _measured(steps: dict[str, tuple[Callable, State]], batch: tuple, **peers: Callable) -> dict:
    compiled = {name: step.lower(state, *batch).compile() for name, (step, state) in steps.items()}
    steppers = {name: stepper(compiled[name], (state,), *batch) for name, (_, state) in steps.items()}
    times = milliseconds(steppers | peers, 1, rounds=9)
    times = {name: time / (LOOPED if "loop" in name else 1) for name, time in times.items()}
    return {"ms": times, "MB": {name: _megabytes(each) for name, each in compiled.items()}}


def _first_logits(pictures: np.ndarray) -> np.ndarray:
    """In float64. In float32, rounding decides some sign, and each wrong sign changes more in the next block."""
    graph, state = nnx.split(_resnet())
    with jax.enable_x64(True):
        state, pictures = jax.tree.map(lambda x: np.array(x, float), (state, pictures))
        return np.array(jax.jit(lambda state, x: nnx.merge(graph, state)(x))(state, pictures))


def resnet(python: str) -> dict:
    pictures, labels = batch = _batch(PICTURES)
    with _peer.in_torch(python, _resnet(), pictures=pictures, labels=labels) as ask:
        peers, ours = ("Brevitas", "PyTorch"), _first_logits(pictures[:4])
        for name in peers:
            np.testing.assert_allclose(ask("logits", name), ours, atol=1e-5, err_msg=f"{name} has another net")
        steps = {name: functools.partial(ask, "step", name) for name in peers}
        return _measured(_resnet_steps(), batch, **steps) | {"peers": ask("versions")}


def _convolutions(shape: tuple[int, ...], window: tuple[int, ...], groups: int = 1, pool: bool = False) -> tuple:
    def build(is_binary: bool) -> nnx.Module:
        layers, width, rngs = [], shape[-1], nnx.Rngs(0)
        for _ in range(2 if pool else 4):
            conv = (bnn.BinaryConv if is_binary else nnx.Conv)(
                width, width, window, feature_group_count=groups, use_bias=False, rngs=rngs
            )
            layers += [*[nnx.relu] * (not is_binary), conv, *[recipes._max_pool] * pool, recipes.Norm(width, rngs=rngs)]
        return nnx.Sequential(*layers, lambda x: x.mean(range(1, x.ndim - 1)), nnx.Linear(width, 10, rngs=rngs))

    return build, shape


class EncoderLayer(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        up, down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)
        self.mlp = nnx.Sequential(nnx.LayerNorm(width, rngs=rngs), up, nnx.gelu, down)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


def _encoder(is_binary: bool) -> nnx.Module:
    rngs = nnx.Rngs(0)
    body = nnx.Sequential(*(EncoderLayer(256, rngs) for _ in range(4)))
    body = bnn.binarize(body, jnp.ones((1, 8, 256))) if is_binary else body
    return nnx.Sequential(nnx.Linear(8, 256, rngs=rngs), body, lambda x: x.mean(1), nnx.Linear(256, 10, rngs=rngs))


def _llama(is_binary: bool) -> nnx.Module:
    model = lm.Llama(lm.Config(vocab_size=256, weights="binary" if is_binary else "float"), rngs=nnx.Rngs(0))
    return nnx.Sequential(lambda x: (50 * abs(x)).astype(int) % 256, model, lambda logits: logits.mean(1))


def _mlp(is_binary: bool) -> nnx.Module:
    model = recipes.RECIPES["mlp"].build((784,), 10, nnx.Rngs(0))
    return model if is_binary else as_float(model)


MODELS = {
    "the `mlp` recipe": (_mlp, (256, 784)),
    "3x3, 24 channels": _convolutions((64, 16, 16, 24), (3, 3)),
    "3x3, 128 channels": _convolutions((64, 8, 8, 128), (3, 3)),
    "3x3, 64 channels, max-pooled": _convolutions((64, 16, 16, 64), (3, 3), pool=True),
    "3x3, 64 channels in 4 groups": _convolutions((64, 16, 16, 64), (3, 3), 4),
    "3x3, 64 channels, depthwise": _convolutions((64, 16, 16, 64), (3, 3), 64),
    "1-D, 64 channels": _convolutions((64, 128, 64), (5,)),
    "encoder, 1-bit inputs": (_encoder, (8, 128, 8)),
    "`lm.Llama`, 8-bit inputs": (_llama, (8, 128)),
}


def _pair(name: str) -> tuple[dict, tuple]:
    build, shape = MODELS[name]
    return {"1-bit": _nnx_step(build(True)), "float": _nnx_step(build(False))}, _batch(shape)


def on_h100(steps: dict[str, tuple[Callable, State]], batch: tuple) -> dict:
    from benchmarks._gpu import compiled_for

    return {name: _megabytes(compiled_for("H100", step, state, *batch)) for name, (step, state) in steps.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", help=_peer.PYTHON_HELP)
    parser.add_argument("--mode", choices=("trainer", "plain", "h100"), default="trainer", help="see the docs")
    parser.add_argument("--results", type=Path, default=RESULTS / "training_step.json")
    args = parser.parse_args()
    if args.mode == "h100":
        cases = {"h100: resnet20": lambda: on_h100(_resnet_steps(), _batch(PICTURES))}
        cases |= {f"h100: {name}": lambda name=name: on_h100(*_pair(name)) for name in MODELS}
    elif not args.torch_python:
        parser.error("pass --torch-python")
    else:
        cases = {f"{args.mode}: resnet20": functools.partial(resnet, args.torch_python)}
    if args.mode == "trainer":
        _devices.share_one_heap()
        _devices.keep_freed_memory()
        os.environ |= _peer.KEEP_FREED_MEMORY
        cases |= {f"trainer: {name}": lambda name=name: _measured(*_pair(name)) for name in MODELS}
    record(args.results, describe(), cases)
