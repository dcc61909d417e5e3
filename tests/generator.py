"""Seeded models, in both APIs, that mix the things that people do with layers.

A model is a few residual blocks. Each draws a core, two quantizers and a wrapper.
"""

import functools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import normal


def idiom(w):
    return w + jax.lax.stop_gradient(jnp.sign(w) * jnp.abs(w).mean() - w)


def declared(w):
    return w + jax.lax.stop_gradient(jnp.where(jnp.abs(w) > 0.1, jnp.sign(w) * jnp.abs(w).max(), 0) - w)


declared.encoding = bo.Encoding("ternary", "tensor")

QUANTIZERS = [bo.ste_sign, bo.ste_sign, bo.scaled_sign, bo.ternary, idiom, declared]
QUANTIZERS += [functools.partial(quantizer, per_channel=True) for quantizer in (bo.scaled_sign, bo.ternary)]
INPUT_QUANTIZERS = [bo.ste_sign, bo.ste_sign, bo.approx_sign, None, None, bo.ternary, bo.scaled_sign]
CORES = "dense", "conv", "transposed", "einsum", "general", "normed", "normed", "branching", "subclass", "tied"
WRAPPERS = "plain", "plain", "twice", "jit", "remat", "scan", "vmap"
DEPTH = 2  # of a stack


class Block(NamedTuple):
    core: str
    wrapper: str
    kernel_quantizer: object
    input_quantizer: object

    @property
    def options(self):
        return dict(kernel_quantizer=self.kernel_quantizer, input_quantizer=self.input_quantizer)

    def multiply_adds(self, width):
        """For one position."""
        products = {"conv": 2, "transposed": 2, "normed": 2, "branching": 2, "tied": 2}.get(self.core, 1)
        return products * width**2 * (DEPTH if self.wrapper in ("twice", "scan", "vmap") else 1)


class Design(NamedTuple):
    width: int
    blocks: tuple[Block, ...]
    stateful: bool
    mesh: str | None
    split_axis: int  # of each kernel
    half: bool  # whether the head computes in bfloat16


def design(seed):
    draw = random.Random(seed)
    blocks = [
        Block(*(draw.choice(options) for options in (CORES, WRAPPERS, QUANTIZERS, INPUT_QUANTIZERS)))
        for _ in range(draw.randint(1, 3))
    ]
    # Linen's `binarize` takes one pair of quantizers for the whole model.
    blocks = [block._replace(**blocks[0].options) if block.core in ("einsum", "general") else block for block in blocks]
    mesh = draw.choice([None, None, "batch", "kernels", "explicit"])
    return Design(
        draw.choice([12, 32, 40, 64]),
        tuple(blocks),
        draw.random() < 0.25,
        mesh,
        draw.choice([-1, -2]),
        draw.random() < 0.2,
    )


def inputs(design, seed, batch, length, extra):
    x = normal(seed, batch, length, design.width)
    return {"x": x, "extra": normal(seed + 1, *x.shape)} if extra else {"x": x}


def wire(core, x, first, second, norm):
    """What a block computes, in either API."""
    if core == "general":
        return first(x).reshape(x.shape)
    if core == "tied":
        return first(x) + second(-x + 0.3)
    if core not in ("normed", "branching"):
        return first(x)
    y = norm(first(x))
    return second(y + 0.1 * y.mean(1, keepdims=True) if core == "branching" and x.shape[1] > 1 else y)


def start(data):
    return data["x"] + data["extra"] if "extra" in data else data["x"]


class Doubled(bnn.BinaryLinear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class NnxCore(nnx.Module):
    def __init__(self, block, width, rngs):
        self.core, options = block.core, block.options
        if block.core == "einsum":
            self.first = bnn.binarize(nnx.Einsum("btd,fd->btf", (width, width), (width,), rngs=rngs), **options)
        elif block.core == "general":
            self.first = bnn.binarize(nnx.LinearGeneral(width, (4, width // 4), rngs=rngs), **options)
        elif block.core == "conv":
            self.first = bnn.BinaryConv(width, width, (2,), padding="CAUSAL", pad_value=1, **options, rngs=rngs)
        elif block.core == "transposed":
            self.first = bnn.BinaryConvTranspose(width, width, (2,), transpose_kernel=True, **options, rngs=rngs)
        else:
            self.first = (Doubled if block.core == "subclass" else bnn.BinaryLinear)(width, width, **options, rngs=rngs)
        if block.core in ("normed", "branching", "tied"):
            self.second = bnn.BinaryLinear(width, width, rngs=rngs)
        if block.core == "tied":
            self.second.kernel = self.first.kernel
        elif block.core in ("normed", "branching"):
            self.norm = nnx.BatchNorm(width, rngs=rngs)

    def __call__(self, x, train):
        def norm(x):
            return self.norm(x, use_running_average=not train)

        return x + wire(self.core, x, self.first, getattr(self, "second", None), norm) / 8


class NnxBlock(nnx.Module):
    def __init__(self, block, width):
        def build(key):
            return NnxCore(block, width, nnx.Rngs(key))

        self.wrapper, keys = block.wrapper, jax.random.split(jax.random.key(0), DEPTH)
        self.body = nnx.vmap(build)(keys) if block.wrapper in ("scan", "vmap") else build(keys[0])

    def __call__(self, x, train):
        def run(body, x):
            return body(x, train)

        if self.wrapper == "scan":
            return nnx.scan(run, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.body, x)
        if self.wrapper == "vmap":
            return nnx.vmap(run, in_axes=(0, None))(self.body, x).mean(0)
        run = {"jit": nnx.jit, "remat": nnx.remat}.get(self.wrapper, lambda run: run)(run)
        return run(self.body, run(self.body, x) if self.wrapper == "twice" else x)


class NnxModel(nnx.Module):
    def __init__(self, design):
        self.count, rngs = len(design.blocks), nnx.Rngs(0)
        for index, block in enumerate(design.blocks):
            setattr(self, f"block{index}", NnxBlock(block, design.width))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = bnn.BinaryLinear(design.width, 4, dtype=jnp.bfloat16 if design.half else None, rngs=rngs)
        if design.stateful:
            self.memory = nnx.Cache(jnp.zeros(design.width))

    def __call__(self, data, train=True):
        x = start(data)
        if hasattr(self, "memory"):
            self.memory[...] = self.memory[...] / 2 + x.mean((0, 1))
            x = x + self.memory[...]
        for index in range(self.count):
            x = getattr(self, f"block{index}")(x, train)
        return x, self.head(self.dropout(x, deterministic=not train))


class LinenDoubled(bln.BinaryDense):
    @nn.compact
    def __call__(self, x):
        return 2 * super().__call__(x)


class LinenCore(nn.Module):
    block: Block
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        core, options, width = self.block.core, self.block.options, x.shape[-1]
        first = {
            "einsum": lambda: nn.Einsum((width, width), "btd,fd->btf"),
            "general": lambda: nn.DenseGeneral((4, width // 4)),
            "conv": lambda: bln.BinaryConv(width, (2,), padding="CAUSAL", pad_value=1, **options),
            "transposed": lambda: bln.BinaryConvTranspose(width, (2,), transpose_kernel=True, **options),
            "subclass": lambda: LinenDoubled(width, **options),
        }.get(core, lambda: bln.BinaryDense(width, **options))()
        second = first if core == "tied" else bln.BinaryDense(width)
        return x + wire(core, x, first, second, nn.BatchNorm(not self.train)) / 8, None


class LinenModel(nn.Module):
    design: Design

    @nn.compact
    def __call__(self, data, train=True):
        x, stacked = start(data), dict(variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True})
        if self.design.stateful:
            memory = self.variable("cache", "memory", jnp.zeros, x.shape[-1:])
            memory.value = memory.value / 2 + x.mean((0, 1))
            x = x + memory.value
        for block in self.design.blocks:
            if block.wrapper == "scan":  # Large models often stack on the second axis.
                axes = {"params": int(self.design.split_axis == -1), "batch_stats": 0}
                x = nn.scan(LinenCore, **stacked | {"variable_axes": axes}, length=DEPTH)(block, train)(x, None)[0]
            elif block.wrapper == "vmap":
                x = nn.vmap(LinenCore, **stacked, in_axes=None, axis_size=DEPTH)(block, train)(x)[0].mean(0)
            else:
                body = {"jit": nn.jit, "remat": nn.remat}.get(block.wrapper, lambda cls: cls)(LinenCore)(block, train)
                x = body(body(x)[0] if block.wrapper == "twice" else x)[0]
        head = bln.BinaryDense(4, dtype=jnp.bfloat16 if self.design.half else None)
        return x, head(nn.Dropout(0.5)(x, not train))


def randomised(tree, seed):
    """Weights off any grid, so that no sum lands exactly on a sign's edge."""
    draw = np.random.RandomState(seed)

    def fill(path, like):
        values = np.float32(draw.normal(size=like.shape))
        return jnp.asarray(np.abs(values) * 9 + 1 if "'var'" in jax.tree_util.keystr(path) else values / 4)

    return jax.tree.map_with_path(fill, tree)


def nnx_model(design, seed):
    model = NnxModel(design)
    nnx.update(model, randomised(nnx.state(model, (nnx.Param, nnx.BatchStat)), seed))
    return model


def linen_model(design, seed):
    model, data = LinenModel(design), inputs(design, 0, 1, 1, False)
    variables = randomised(jax.eval_shape(lambda: model.init(jax.random.key(0), data, False)), seed)
    if any(block.core in ("einsum", "general") for block in design.blocks):
        return bln.binarize(model, variables, data, train=False, **design.blocks[0].options)
    return model, variables
