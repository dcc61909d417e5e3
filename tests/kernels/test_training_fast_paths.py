"""The fast paths of a training step give the plain product's values and derivatives, and leave a mark in the code."""

import functools
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax._src.ad_checkpoint import saved_residuals

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from bamsprod_optax._kernels.latent import BARRIERS_HOLD
from tests.helpers import normal

with_barriers = pytest.mark.skipif(not BARRIERS_HOLD, reason="this JAX drops barriers")


def sign(x):
    clipped = jnp.clip(x, -1, 1)
    return lax.stop_gradient(jnp.where(x >= 0, 1.0, -1.0)) + (clipped - lax.stop_gradient(clipped))


def pair(shape, outputs, window, stride=1, groups=1, pad_value=0, mask=None):
    """Our convolution and JAX's, as functions of the input and the kernel, and one of each."""
    pads, kernel = [(size // 2, size // 2) for size in window], normal(1, *window, shape[-1] // groups, outputs)
    mask = mask and np.float32(normal(2, *kernel.shape) > 0)
    layer = bln.BinaryConv(outputs, window, stride, pads, 1, 1, groups, False, mask, pad_value=pad_value)
    layout = ("NWC", "WIO", "NWC") if len(window) == 1 else ("NHWC", "HWIO", "NHWC")

    def plain(x, kernel):
        padded = jnp.pad(sign(x), [(0, 0), *pads, (0, 0)], constant_values=pad_value)
        levels, strides = sign(kernel) * (1 if mask is None else mask), [stride] * len(window)
        return lax.conv_general_dilated(padded, levels, strides, "VALID", None, None, layout, groups)

    return lambda x, kernel: layer.apply({"params": {"binary_kernel": kernel}}, x), plain, normal(0, *shape), kernel


def dense():
    return bo.binary_dot, lambda x, kernel: sign(x) @ sign(kernel), normal(0, 2, 256, 260), normal(1, 260, 256)


CASES = {
    "narrow": lambda: pair((8, 32, 32, 24), 24, (3, 3)),
    "strided, with a border of ones": lambda: pair((8, 32, 32, 40), 48, (3, 3), 2, pad_value=1),
    "1-D and masked": lambda: pair((8, 256, 64), 64, (5,), mask=True),
    "dense": dense,
    "depthwise": lambda: pair((2, 5, 5, 3), 6, (3, 3), 2, groups=3, pad_value=-1),
    "wide groups": lambda: pair((2, 6, 8), 6, (3,), groups=2),
    "narrow groups": lambda: pair((2, 6, 8), 12, (3,), groups=4),
}


def pulled_back(function, x, kernel):
    y, backward = jax.vjp(function, x, kernel)
    return y, *backward(jnp.sin(y))


def assert_same(transform, ours, plain, *arrays):
    found, wanted = (jax.jit(functools.partial(transform, function))(*arrays) for function in (ours, plain))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def lowered(function, *arrays, platform="cpu"):
    return jax.export.export(jax.jit(function), platforms=[platform])(*arrays).mlir_module()


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    ours, plain, *arrays = CASES[name]()
    assert_same(pulled_back, ours, plain, *arrays)
    text, is_grouped = lowered(functools.partial(pulled_back, ours), *arrays), name.endswith(("groups", "depthwise"))
    assert ("popcnt" in text) == (BARRIERS_HOLD and not is_grouped)
    assert set(re.findall(r"_group_count = (\d+)", text)) <= {"1"}
    # Only this layout is fast inside a loop.
    assert set(re.findall(r"dim_numbers = (\S+ .*?\])[,;]", text)) <= {
        "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]",
        "[b, 0, f]x[0, i, o]->[b, 0, f]",
    }
    assert ("dim_numbers = " in text) == (name not in ("dense", "depthwise", "narrow groups"))


def test_inference_and_accelerators_keep_the_float_product():
    ours, _, *arrays = CASES["narrow"]()
    assert "popcnt" not in lowered(ours, *arrays) + lowered(lambda *a: pulled_back(ours, *a), *arrays, platform="tpu")


@pytest.mark.slow
def test_other_transformations():
    def transformed(function, x, kernel):
        def gradient_size(kernel):
            return jnp.square(jax.grad(lambda x: jnp.square(jax.checkpoint(function)(x, kernel)).mean())(x)).sum()

        pushed = jax.vmap(lambda k: jax.jvp(function, (x, k), (x, kernel)))(jnp.stack([kernel, -kernel]))
        return pushed, jax.grad(gradient_size)(kernel)

    assert_same(transformed, *CASES["1-D and masked"]())


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_batch(axis_type):
    ours, plain, x, kernel = pair((8, 256, 64), 64, (5,))
    wanted = jax.jit(functools.partial(pulled_back, plain))(x, kernel)
    types = (getattr(jax.sharding.AxisType, axis_type),)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=types, devices=jax.devices("cpu")[:2])):
        found = jax.jit(functools.partial(pulled_back, ours))(jax.device_put(x, jax.P("batch")), kernel)
    assert found[0].sharding.spec[0] == "batch"
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def test_a_nan_reaches_the_sums():
    ours, _, x, kernel = CASES["narrow"]()
    sums, bad_x, bad_kernel = jax.jit(functools.partial(pulled_back, ours)), x.copy(), kernel.copy()
    bad_x[3, 5, 5, 0] = bad_kernel[1, 1, 0, 2] = np.nan
    assert np.isnan(sums(bad_x, kernel)[0]).any((1, 2, 3)).tolist() == [index == 3 for index in range(8)]
    assert np.isnan(sums(x, bad_kernel)[0][..., 2]).all()


def test_the_gradient_keeps_a_precision_that_was_set_inside_jit():
    layer = bln.BinaryConv(2, (3,), input_quantizer=None)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x := jnp.ones((1, 4, 2)))

    @jax.jit
    def loss(variables):
        with jax.default_matmul_precision("highest"):
            return layer.apply(variables, x).sum()

    assert set(re.findall(r"precision (\w+)>", lowered(jax.grad(loss), variables, platform="tpu"))) == {"HIGHEST"}


def kept(function, *arguments):
    """The large arrays that the gradient keeps, beside its arguments."""
    found = saved_residuals(function, *arguments)
    return [like.str_short() for like, source in found if like.size > 1000 and "argument" not in source]


def test_a_large_dense_layer_keeps_nothing_quantized():
    layer = functools.partial(bo.binary_dot, kernel_quantizer=bo.ternary, input_quantizer=bo.int8_per_token)
    assert kept(layer, *dense()[2:]) == []


@with_barriers
@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_block_keeps_only_narrow_sums(api):
    x, linen = normal(0, 4, 8, 8, 8), bln.BiRealBlock(8)
    graph, params, stats = nnx.split(nnx.eval_shape(lambda: bnn.BiRealBlock(8, 8, rngs=nnx.Rngs(0))), nnx.Param, ...)
    variables = (params, stats) if api == "nnx" else jax.eval_shape(lambda: linen.init(jax.random.key(0), x, True))

    def block(variables, x):
        if api == "nnx":
            return nnx.merge(graph, *variables, copy=True)(x)
        return linen.apply(variables, x, True, mutable="batch_stats")[0]

    assert kept(block, variables, x) == ["int16[4,8,8,8]"]


@pytest.mark.slow
def test_a_blocks_gradient_and_statistics_in_a_scan():
    blocks = nnx.vmap(lambda key: bnn.BiRealBlock(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))
    graph, params, stats = nnx.split(blocks, nnx.Param, ...)

    def gradient(call, x):
        def layer(x, variables):
            block = nnx.merge(graph, *variables, copy=True)
            return call(block, x), nnx.state(block, nnx.BatchStat)

        def loss(params):
            y, new_stats = lax.scan(layer, x, (params, stats))
            return jnp.sin(y).sum(), new_stats

        return jax.grad(loss, has_aux=True)(params)

    def by_hand(block, x):
        return block.activation(block.norm(block.conv(x)) + x)

    assert_same(gradient, bnn.BiRealBlock.__call__, by_hand, normal(0, 3, 5, 5, 4))
