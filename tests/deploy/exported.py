"""Models for the C and ONNX exporters, each with the shape of one input. Widths avoid whole words on purpose."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._deploy.c import source
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from benchmarks import _toolchains
from tests import generator
from tests.helpers import normal
from tests.models import Scanned


def seeded(cls):
    return lambda *args, **kwargs: cls(*args, **kwargs, rngs=nnx.Rngs(0))


Dense, Conv, Norm, Real, RealConv = map(seeded, (bnn.BinaryLinear, bnn.BinaryConv, nnx.BatchNorm, nnx.Linear, nnx.Conv))


def flatten(x):
    return x.reshape(x.shape[0], -1)


def max_pool(x):
    return nnx.max_pool(x, (3, 2), (2, 2), "SAME")


class Wiring(nnx.Module):
    def __init__(self, wire, *layers):
        self.wire = wire
        for index, layer in enumerate(layers):
            setattr(self, f"layer{index}", layer)
        self.count = len(layers)

    def __call__(self, x):
        return self.wire(x, *(getattr(self, f"layer{index}") for index in range(self.count)))


def declared_sign(x):
    return x + jax.lax.stop_gradient(jnp.where(x > 0.3, 1.0, -1.0) - x)


declared_sign.encoding = bo.Encoding("sign")


def dense():
    """1,100 inputs overflow a byte of counts."""
    return nnx.Sequential(
        Dense(150, 1100, input_quantizer=None),
        Norm(1100),
        Dense(1100, 70, kernel_quantizer=bo.scaled_sign),
        Norm(70),
        Dense(70, 33, kernel_quantizer=bo.ternary, input_quantizer=bnn.RSign(70)),
        jnp.tanh,
        Dense(33, 40, kernel_quantizer=functools.partial(bo.ternary, per_channel=True), input_quantizer=None),
        Real(40, 35),
    )


def convolutions():
    return nnx.Sequential(
        RealConv(3, 40, (3, 2), (1, 2)),
        Norm(40),
        Conv(40, 130, (3, 3)),
        max_pool,
        Norm(130),
        Conv(130, 12, (3, 3), pad_value=1, kernel_quantizer=bo.ternary),
        Norm(12),
        Conv(12, 32, (2, 3), kernel_dilation=(2, 1), pad_value=-1),
        Norm(32),
        Conv(32, 7, (1, 1), (2, 1)),
        Norm(7),
        flatten,
        Dense(42, 5),
    )


def windows():
    """Windows of 9, 27, 15, 261, 36 and 31 words, on more positions than AVX-512 gathers at once."""
    return nnx.Sequential(
        Conv(5, 70, (3, 3)),
        Conv(70, 20, (3, 3), (2, 2), kernel_quantizer=bo.ternary),
        Conv(20, 900, (5, 3), (3, 3), pad_value=1),
        Conv(900, 17, (3, 3)),
        Conv(17, 990, (6, 6)),
        Dense(990, 3),
    )


def shortcuts():
    def wire(x, stem, conv, norm, bend, side, head):
        x = stem(x)
        y = bend(norm(conv(x)) + x)
        y = jnp.concatenate([nnx.avg_pool(y, (3, 3), (2, 2), "SAME"), max_pool(x), side(y[:, ::2, ::2])], -1)
        return head(y.mean((1, 2)))

    stem, side = Conv(2, 20, (3, 3), input_quantizer=None, pad_value=0.5), Conv(20, 9, (3, 3), input_quantizer=None)
    conv = Conv(20, 20, (3, 3), input_quantizer=bnn.RSign(20))
    return Wiring(wire, stem, conv, Norm(20), bnn.RPReLU(20), side, Real(49, 3))


def activations():
    functions = (
        nnx.relu,
        nnx.relu6,
        nnx.leaky_relu,
        nnx.sigmoid,
        nnx.silu,
        nnx.gelu,
        nnx.elu,
        nnx.hard_tanh,
        nnx.softmax,
    )
    functions += nnx.log_softmax, jnp.abs, jnp.sign, jnp.floor, jnp.ceil, jnp.round, bo.ste_sign, bo.swish_sign
    functions += functools.partial(nnx.gelu, approximate=False), lambda x: (1 + x**2) ** -2 + jnp.abs(x) ** 0.3
    functions += (lambda x: x.max(1, keepdims=True) * np.full((1, 9), 2, np.float32),)
    functions += (lambda x: jnp.where((x > 1) | ~(x >= -1) & (x != 2), x, 1 - x) * jnp.where(x < 0, x <= -1, x == 1),)

    def wire(x, norm, layer):
        return jnp.stack([norm(x), layer(x), *(function(x) for function in functions)], 1)

    return Wiring(wire, nnx.LayerNorm(9, rngs=nnx.Rngs(0)), Dense(9, 9))


def moves():
    def wire(x, first, second):
        a, b = jnp.split(x, [2], 2)
        a = jnp.pad(a[:, ::-1].swapaxes(1, 2), ((0, 0), (1, 2), (0, 0)), constant_values=2)
        y = second(first(b.swapaxes(1, 2)).reshape(-1, 3, 8)).reshape(x.shape[0], 3, 3, 6)
        return flatten(y).max(1, keepdims=True) + jnp.tile(flatten(a), 2) + x[:, 1, -1, None] + x.min((1, 2))[:, None]

    return Wiring(wire, Dense(4, 24), Dense(8, 6))


def sequences():
    return nnx.Sequential(
        Conv(6, 12, (3,), padding="CAUSAL"),
        Conv(12, 12, (3,), feature_group_count=12),
        lambda x: nnx.max_pool(x + 0.3, (2,), (2,)),
        Conv(12, 8, (3,), padding="CIRCULAR", feature_group_count=2),
        Norm(8),
        bnn.BinaryConvTranspose(8, 5, (3,), (2,), rngs=nnx.Rngs(0)),
        bnn.binarize(nnx.Einsum("btd,fd->bft", (7, 5), (7,), rngs=nnx.Rngs(0)), input_quantizer=declared_sign),
    )


def wrapped(wrapper):
    return Wiring(lambda x, block: block(x, False), generator.NnxBlock(generator.Block("normed", wrapper, *SIGNS), 40))


def recurrent():
    cell = bnn.binarize(nnx.GRUCell(5, 12, rngs=nnx.Rngs(0)), input_quantizer=None, kernel_quantizer=bo.scaled_sign)
    run = nnx.scan(lambda state, x, cell: cell(state, x), in_axes=(nnx.Carry, 1, None), out_axes=(nnx.Carry, 1))
    return Wiring(lambda x, cell: run(jnp.zeros((x.shape[0], 12)), x, cell)[1], cell)


def half():
    options = dict(dtype=jnp.bfloat16)
    first = Dense(40, 33, input_quantizer=None, kernel_quantizer=bo.scaled_sign, **options)
    return nnx.Sequential(
        first, Norm(33, **options), Dense(33, 20, **options), Norm(20, **options), Real(20, 4, **options)
    )


def standard_parts():
    """XNOR-Net++, DoReFa-Net and Bi-Real Net in one."""
    return nnx.Sequential(
        Conv(3, 20, (3, 3), kernel_quantizer=bnn.LearnedScale(), input_quantizer=bo.xnor_sign),
        Norm(20),
        Conv(20, 33, (3, 3), kernel_quantizer=bnn.LSQ(), input_quantizer=bo.ste_heaviside),
        Norm(33),
        Conv(33, 8, (2, 2), input_quantizer=functools.partial(bo.dorefa, bits=3)),
        bnn.BiRealBlock(8, 12, strides=2, react=False, projection=True, rngs=nnx.Rngs(0)),
        Conv(12, 12, (1, 1), kernel_quantizer=bnn.LSQ(per_channel=True), input_quantizer=bo.scaled_sign),
        flatten,
        Dense(108, 40, input_quantizer=bo.xnor_sign),
        Norm(40),
        Dense(40, 40, input_quantizer=bo.ste_heaviside),
        Norm(40),
        Dense(40, 5, input_quantizer=bo.dorefa),
    )


def recipe(name):
    return RECIPES[name].build((9, 8, 1), 3, nnx.Rngs(0))


SIGNS = bo.ste_sign, bo.ste_sign
MODELS = {
    "dense": (dense, (150,)),
    "convolutions": (convolutions, (7, 9, 3)),
    "windows": (windows, (12, 13, 5)),
    "shortcuts": (shortcuts, (5, 6, 2)),
    "activations": (activations, (9,)),
    "moves": (moves, (4, 5)),
    "sequences": (sequences, (10, 6)),
    "scanned": (Scanned, (40,)),
    **{name: (functools.partial(wrapped, name), (2, 40)) for name in ("remat", "vmap", "twice")},
    "recurrent": (recurrent, (3, 5)),
    "standard_parts": (standard_parts, (6, 5, 3)),
    "bfloat16": (half, (40,)),
    **{name: (functools.partial(recipe, name), (9, 8, 1)) for name in ("voting", "bireal")},
}


def example(name):
    """The model, with scales of either sign, and 37 inputs: more than two blocks of examples."""
    build, shape = MODELS[name]
    model = nnx.eval_shape(build)
    nnx.update(model, generator.randomised(nnx.state(model, (nnx.Param, nnx.BatchStat)), 1))
    model.eval()
    return model, np.round(normal(2, 37, *shape) * 8) / 8


def expected(model, x):
    """In full precision on any device, and rounded after every operation as bfloat16 is."""
    graph, state = nnx.split(model)
    run = jax.jit(lambda state, x: nnx.merge(graph, state)(x), compiler_options={"xla_allow_excess_precision": False})
    with jax.default_matmul_precision("highest"):
        y = np.float32(run(state, x))
    assert len(np.unique(y, axis=0)) > len(x) // 2
    return y


def predict(path, x, outputs, compiler="gcc -O1"):
    """The outputs of an exported C file."""
    function = getattr(_toolchains.library(path.resolve(), compiler), f"{source.prefix(path)}_predict")
    return _toolchains.bound(function, x, outputs)()
