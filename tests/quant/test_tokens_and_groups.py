"""8-bit inputs and kernels with a scale per group, against their formulas in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal, signs


def int8(x):
    """Ma et al., 2024, as `transformers` computes it."""
    scale = np.float32(127) / np.maximum(np.abs(x).max(-1, keepdims=True), np.float32(1e-5))
    return np.clip(np.round(x * scale), -128, 127).astype(np.float64) / scale


def quantized(w, name, size=None):
    """For a matrix."""
    blocks = w.reshape(-1, size, w.shape[1]) if size else w.reshape(1, -1, 1)
    scale = np.abs(blocks).mean(1, keepdims=True)
    if name == "scaled_sign":
        return (signs(blocks) * scale).reshape(w.shape)
    return (np.clip(np.round(blocks / (scale + 1e-5)), -1, 1) * (scale + 1e-5)).reshape(w.shape)


def grouped(name, size):
    return functools.partial(getattr(bo, name), group_size=size)


def dot(x, w, quantizer, input_quantizer=bo.int8_per_token):
    return bo.binary_dot(x, w, kernel_quantizer=quantizer, input_quantizer=input_quantizer)


def test_int8_follows_its_formula_with_a_gradient_of_one():
    x = normal(0, 2, 3, 50) * np.float32([0, 1e-7, 1e4])[:, None]
    assert_close(bo.int8_per_token(x), int8(x), 0, 1e-6)
    assert_close(jax.grad(lambda x: bo.int8_per_token(x).sum())(x), np.ones_like(x))
    assert bo.int8_per_token(jnp.bfloat16(x)).dtype == jnp.bfloat16


@pytest.mark.parametrize("name", ["ternary", "scaled_sign"])
def test_groups_follow_their_formula(name):
    w = normal(0, 3, 8, 5)  # The groups cross from one input axis into the next.
    assert_close(grouped(name, 6)(w), quantized(w.reshape(24, 5), name, 6).reshape(w.shape))
    assert_close(grouped(name, 4)(w[0, :, 0]), quantized(w[0, :, :1], name, 4)[:, 0])


@pytest.mark.parametrize(
    ("name", "rows", "inputs", "size"),
    [
        ("ternary", 1, 128, None),
        ("ternary", 17, 70, None),
        ("ternary", 16, 192, 96),
        ("ternary", 17, 128, 64),
        ("scaled_sign", 3, 70, None),
        ("scaled_sign", 17, 64, None),
        ("scaled_sign", 2, 256, 128),
        ("scaled_sign", 1, 48, 16),
    ],
)
@pytest.mark.slow
def test_products(name, rows, inputs, size):
    x, w, quantizer = normal(0, rows, inputs), normal(1, inputs, 7), grouped(name, size)
    x[0], w[:, 0], w[:, 1] = -3, 2, -2  # The largest sums of either sign.
    values, packed = quantized(w, name, size), bo.PackedArray.quantize(w, quantizer)
    assert_close(packed.unpack(), values)

    @jax.jit
    def both(x, w):
        return dot(x, w, quantizer), jax.grad(lambda x: dot(x, w, quantizer).sum())(x)

    for kernel in (w, packed):
        assert_close(both(x, kernel), (int8(x) @ values, np.tile(values.sum(1), (rows, 1))), 1e-4, 1e-5)
    x[-1, 5] = np.nan
    assert np.isnan(both(x, packed)[0]).all(1).tolist() == [False] * (rows - 1) + [True]


@pytest.mark.parametrize("input_quantizer", [bo.ste_sign, None])
@pytest.mark.slow
def test_groups_with_other_inputs(input_quantizer):
    x, w, quantizer = normal(0, 2, 64), normal(1, 64, 3), grouped("ternary", 32)
    expected = (signs(x) if input_quantizer else x) @ quantized(w, "ternary", 32)
    for kernel in (w, bo.PackedArray.quantize(w, quantizer)):
        assert_close(jax.jit(dot, static_argnums=(2, 3))(x, kernel, quantizer, input_quantizer), expected, 1e-4)


@pytest.mark.slow
def test_bfloat16_sums_are_exact():
    layer = bnn.BinaryLinear(1001, 1, input_quantizer=bo.int8_per_token, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.ones((1001, 1))
    x = jnp.full((1, 1001), 127.0)
    assert_equal([layer(x), bnn.pack_weights(layer)(x)], [np.float32([[127127]])] * 2)


class Projections(nn.Module):
    @nn.compact
    def __call__(self, x):
        general = nn.DenseGeneral(5, (-2, -1), use_bias=False, name="general")(x)
        return general, nn.Einsum((5, 4, 16), "bhd,fhd->bf", use_bias=False, name="einsum")(x)


@pytest.mark.slow
def test_a_token_spans_all_summed_axes_in_both_apis(tmp_path):
    x, w = normal(0, 3, 4, 16), normal(1, 4, 16, 5)
    expected = int8(x.reshape(3, 64)) @ quantized(w.reshape(64, 5), "ternary", 32)
    options = dict(kernel_quantizer=grouped("ternary", 32), input_quantizer=bo.int8_per_token)
    layer = nnx.LinearGeneral((4, 16), 5, axis=(-2, -1), rngs=nnx.Rngs(0))
    layer.kernel[...] = w
    layer = bnn.binarize(layer, **options)
    assert_close([layer(x), bnn.pack_weights(layer)(x)], [expected] * 2, 1e-4)
    params = {"general": {"kernel": w}, "einsum": {"kernel": w.transpose(2, 0, 1)}}
    model, variables = bln.binarize(Projections(), {"params": params}, x, **options)
    bln.export(model, variables, tmp_path / "model.safetensors", x)
    loaded = bln.load(tmp_path / "model.safetensors", model, variables, x)
    assert_close([*model.apply(variables, x), *loaded(x)], [expected] * 4, 1e-4)


def test_a_convolution_takes_each_pixel_for_a_token():
    x, w = normal(0, 1, 4, 4, 8), normal(1, 3, 3, 8, 2)
    options = dict(kernel_quantizer=grouped("scaled_sign", 24), input_quantizer=bo.int8_per_token)
    layer = bnn.BinaryConv(8, 2, (3, 3), **options, rngs=nnx.Rngs(0))
    plain = nnx.Conv(8, 2, (3, 3), rngs=nnx.Rngs(0))
    layer.kernel[...], plain.kernel[...] = w, quantized(w.reshape(72, 2), "scaled_sign", 24).reshape(w.shape)
    assert_close([layer(x), bnn.freeze(layer, x)(x)], [plain(np.float32(int8(x)))] * 2, 1e-4)


@pytest.mark.parametrize("suffix", ["c", "onnx"])
@pytest.mark.filterwarnings("error:.*was not checked")
@pytest.mark.slow
def test_exports_pass_their_own_check(tmp_path, suffix):
    pytest.importorskip("onnxruntime")
    options = dict(input_quantizer=bo.int8_per_token, rngs=nnx.Rngs(0))
    layers = [bnn.BinaryLinear(64, 64, kernel_quantizer=grouped("ternary", size), **options) for size in (None, 32)]
    bnn.export(nnx.Sequential(*layers), tmp_path / f"net.{suffix}", normal(0, 4, 64))
    assert (tmp_path / f"net.{suffix}").stat().st_size > 4 * 64 * 64  # Groups are stored as floats.


def test_users_can_declare_both():
    def tokens(x):
        return bo.int8_per_token(x)

    def kernel(w):
        return bo.scaled_sign(w, group_size=32)

    tokens.encoding, kernel.encoding = bo.Encoding("int8", "token"), bo.Encoding("sign", "group", 32)
    x, w = normal(0, 2, 64), normal(1, 64, 3)
    w[:32, 0] = 0
    expected = int8(x) @ quantized(w, "scaled_sign", 32)
    assert_close([dot(x, k, kernel, tokens) for k in (w, bo.PackedArray.quantize(w, kernel))], [expected] * 2, 1e-4)
    kernel.encoding = bo.Encoding("sign", "group", 64)
    with pytest.raises(ValueError, match="returns other values"):
        dot(x, w, kernel)


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")])
def test_groups_on_an_explicit_mesh(spec):
    x, w, quantizer = normal(0, 2, 128), normal(1, 128, 4), grouped("ternary", 64)
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu")[:4])

    @jax.jit
    def product(w):
        inputs = jax.sharding.reshard(x, P(None, spec[0]))
        return bo.binary_dot(inputs, w, kernel_quantizer=quantizer, input_quantizer=bo.int8_per_token, out_sharding=P())

    with jax.set_mesh(mesh):
        split = jax.device_put(w, NamedSharding(mesh, spec))
        results = [product(kernel) for kernel in (split, bo.PackedArray.quantize(split, quantizer))]
    assert_close(results, [int8(x) @ quantized(w, "ternary", 64)] * 2, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: bo.ternary(w, group_size=48), "64 inputs.*divisor"),
        (lambda w: bo.scaled_sign(w, group_size=0), "positive int"),
        (lambda w: dot(w.T, w, bo.int8_per_token), "for an `input_quantizer`"),
        (lambda w: bo.PackedArray.quantize(w, bo.int8_per_token), "for an `input_quantizer`"),
        (lambda w: dot(w, bo.PackedArray.quantize(w[:4], grouped("ternary", 2), 1), None), "scale per group"),
        (lambda w: bo.Encoding("sign", "group"), "positive int"),
        (lambda w: bo.Encoding("int8"), "unknown"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(normal(0, 64, 4))
