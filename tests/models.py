"""One small network as a user might write it, in both APIs, with awkward batch norms."""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import normal

IMAGES = np.round(normal(0, 64, 6, 6, 1) * 8) / 8


class Net(nnx.Module):
    def __init__(self, hidden=33, strides=1):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.conv = bnn.BinaryConv(32, 8, (3, 3), strides, pad_value=1, kernel_quantizer=bo.scaled_sign, rngs=rngs)
        self.norm1 = nnx.BatchNorm(8, rngs=rngs)
        self.dense = bnn.BinaryLinear(72, hidden, rngs=rngs)
        self.norm2 = nnx.BatchNorm(hidden, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = bnn.BinaryLinear(hidden, 4, kernel_quantizer=bo.ternary, rngs=rngs)

    def __call__(self, x):
        x = self.norm1(nnx.max_pool(self.conv(self.stem(x)), (2, 2), (2, 2)))
        return self.head(self.dropout(self.norm2(self.dense(x.reshape(x.shape[0], -1)))))


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(32, (3, 3), name="stem")(x)
        x = bln.BinaryConv(8, (3, 3), pad_value=1, kernel_quantizer=bo.scaled_sign, name="conv")(x)
        x = nn.BatchNorm(not train, name="norm1")(nn.max_pool(x, (2, 2), (2, 2)))
        x = nn.BatchNorm(name="norm2")(bln.BinaryDense(33, name="dense")(x.reshape(x.shape[0], -1)), not train)
        return bln.BinaryDense(4, kernel_quantizer=bo.ternary, name="head")(nn.Dropout(0.1)(x, not train))


def filled(tree):
    """Weights that depend on their names alone. Scales are negative, zero and positive."""

    def fill(path, like):
        layer, name = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value").split("/")[-2:]
        values = np.round(normal(zlib.crc32(f"{layer}/{name}".encode()), *like.shape) * 32) / 64
        if name == "scale":
            values[:2] = 0
        return jnp.asarray(np.abs(values) * 20 + 1 if name == "var" else values)

    return jax.tree.map_with_path(fill, tree)


def net():
    model = Net()
    nnx.update(model, filled(nnx.state(model, (nnx.Param, nnx.BatchStat))))
    model.eval()
    return model


def linen_net():
    model = LinenNet()
    return model, filled(jax.eval_shape(lambda: model.init(jax.random.key(0), IMAGES, False)))


@nnx.jit
def call(model, *inputs):
    return model(*inputs)


class Wired(nnx.Module):
    def __init__(self, wiring):
        self.layer, self.norm = bnn.BinaryLinear(8, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        self.wiring = wiring

    def __call__(self, x):
        return self.wiring(self.layer, self.norm, x)


class Scanned(nnx.Module):
    def __init__(self, width=40, quantizer=bo.scaled_sign):
        def build(key):
            return bnn.BinaryLinear(width, width, kernel_quantizer=quantizer, rngs=nnx.Rngs(key))

        self.layers = nnx.vmap(build)(jax.random.split(jax.random.key(0), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: x + layer(x), out_axes=nnx.Carry)(x, self.layers)


def _half(rngs):
    norm = nnx.BatchNorm(8, dtype=jnp.bfloat16, rngs=rngs)
    return nnx.Sequential(bnn.BinaryLinear(40, 8, kernel_quantizer=bo.scaled_sign, rngs=rngs), norm, bo.ste_sign)


def _odd(rngs):
    per_channel = functools.partial(bo.ternary, per_channel=True)
    return nnx.Sequential(
        bnn.BinaryConvTranspose(40, 6, (3,), transpose_kernel=True, kernel_quantizer=per_channel, rngs=rngs),
        bnn.BinaryConv(6, 6, (3,), feature_group_count=6, input_quantizer=bnn.RSign(6), rngs=rngs),
        bnn.BinaryLinear(6, 5, kernel_quantizer=lambda w: 0.5 * bo.ste_sign(w), input_quantizer=bo.ternary, rngs=rngs),
    )


def _attention(rngs):
    attention = nnx.MultiHeadAttention(2, 40, decode=False, rngs=rngs)
    return bnn.binarize(attention, kernel_quantizer=bo.ternary, input_quantizer=None)


VARIETY = {"stack": lambda rngs: Scanned(), "half": _half, "odd": _odd, "attention": _attention}


def varied(name):
    """Models whose saved files hold what `Net`'s does not, and an input."""
    model = nnx.Sequential(VARIETY[name](nnx.Rngs(0)))
    nnx.update(model, filled(nnx.state(model, (nnx.Param, nnx.BatchStat))))
    model.eval()
    return model, np.round(normal(0, 4, 3, 40) * 8) / 8
