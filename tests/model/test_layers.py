"""Binary layers against Flax's float layers on NumPy's signs, in both APIs, trained and frozen."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal, signs
from tests.models import call

CLASSES = {
    "dense": (nn.Dense, bln.BinaryDense, bnn.BinaryLinear),
    "conv": (nn.Conv, bln.BinaryConv, bnn.BinaryConv),
    "transpose": (nn.ConvTranspose, bln.BinaryConvTranspose, bnn.BinaryConvTranspose),
}
CASES = [
    ("dense", (3, 1), {}),
    ("dense", (31,), {}),
    ("dense", (2, 3, 33), {}),
    ("dense", (1, 4200), {}),
    ("dense", (0, 64), {}),
    ("conv", (2, 9, 32), dict(kernel_size=(3,), padding="CAUSAL", kernel_dilation=2)),
    ("conv", (9, 3), dict(kernel_size=4, padding="CIRCULAR")),
    ("conv", (2, 6, 7, 32), dict(kernel_size=(3, 2), strides=2)),
    ("conv", (2, 6, 7, 64), dict(kernel_size=(2, 3), padding="VALID", kernel_dilation=(1, 2))),
    ("conv", (2, 6, 7, 32), dict(kernel_size=(3, 3), padding="REFLECT")),
    ("conv", (2, 6, 7, 32), dict(kernel_size=(2, 2), padding=[(2, -1), 1])),
    ("conv", (2, 5, 5, 4), dict(kernel_size=(3, 3), feature_group_count=2)),
    ("conv", (2, 5, 5, 6), dict(kernel_size=(3, 3), feature_group_count=6)),
    ("conv", (2, 5, 32), dict(kernel_size=(3,), input_dilation=2, padding=1)),
    ("conv", (2, 5, 32), dict(kernel_size=(3,), mask=np.float32(normal(5, 3, 32, 6) > 0))),
    ("conv", (2, 2, 3, 4, 3, 32), dict(kernel_size=(2, 2, 2))),
    ("transpose", (2, 4, 5, 3), dict(kernel_size=(3, 2), strides=(2, 2))),
    ("transpose", (2, 5, 3), dict(kernel_size=(3,), strides=(2,), padding="VALID", transpose_kernel=True)),
    ("transpose", (2, 5, 3), dict(kernel_size=(3,), padding="CIRCULAR")),
    ("transpose", (2, 3, 2, 3), dict(kernel_size=(4, 7), strides=(3, 2), padding="CIRCULAR")),
    ("transpose", (2, 3, 2, 3), dict(kernel_size=(4, 7), strides=(3, 2), padding="CIRCULAR", transpose_kernel=True)),
]


def both_apis(kind, x, **options):
    """A Linen layer, its variables, and an NNX layer with the same weights."""
    _, linen_class, nnx_class = CLASSES[kind]
    linen = linen_class(6, **options)
    shapes = jax.eval_shape(linen.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda like: np.round(normal(1, *like.shape) * 64) / 64, shapes)
    layer = nnx_class(x.shape[-1], 6, **options, kernel_init=nn.initializers.zeros, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.tree.map(jnp.asarray, variables["params"]))
    return linen, variables, layer


def value_and_gradients(function, params, x):
    def loss(params, x):
        y = function(params, x)
        return (y * np.sign(normal(2, *y.shape))).sum(), y

    gradients, y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
    return y, *jax.tree.leaves(gradients)


@pytest.mark.parametrize(("kind", "shape", "options"), CASES)
@pytest.mark.slow
def test_is_flaxs_layer_on_signs(kind, shape, options):
    x = normal(0, *shape)
    linen, variables, layer = both_apis(kind, x, **options)
    w, bias = variables["params"]["binary_kernel"], variables["params"]["bias"]
    plain = CLASSES[kind][0](6, **options)
    y, d_bias, d_w, d_x = value_and_gradients(plain.apply, {"params": {"bias": bias, "kernel": signs(w)}}, signs(x))
    expected = y, d_bias, d_w * (np.abs(w) <= 1), d_x * (np.abs(x) <= 1)
    graph, state, rest = nnx.split(layer, nnx.Param, ...)
    assert_equal(value_and_gradients(linen.apply, variables, x), expected)
    assert_equal(value_and_gradients(lambda state, x: nnx.merge(graph, state, rest)(x), state, x), expected)
    assert_equal(bnn.freeze(layer)(x), y)


@pytest.mark.parametrize("pad_value", [1, -1, 0.5, -2])
@pytest.mark.parametrize(
    ("options", "pads", "channels"),
    [
        (dict(padding="SAME", strides=2), (0, 1), 32),
        (dict(padding="CAUSAL", kernel_dilation=2), (4, 0), 32),
        (dict(padding=2, feature_group_count=2), (2, 2), 4),
    ],
)
def test_pad_value_surrounds_the_signs(pad_value, options, pads, channels):
    x = normal(0, 2, 8, channels)
    linen, variables, layer = both_apis("conv", x, kernel_size=(3,), pad_value=pad_value, use_bias=False, **options)
    padded = np.pad(signs(x), [(0, 0), pads, (0, 0)], constant_values=pad_value)
    plain = nn.Conv(6, (3,), use_bias=False, **options | {"padding": "VALID"})
    expected = plain.apply({"params": {"kernel": signs(variables["params"]["binary_kernel"])}}, padded)
    assert_equal([call(layer, x), bln.freeze(linen, variables, x)(x)], [expected] * 2)


def _per_channel(w):
    return signs(w) * np.abs(w).mean(0)


def _ternary(w):
    scale = np.abs(w).mean() + 1e-5
    return scale * np.clip(np.round(w / scale), -1, 1)


@pytest.mark.parametrize(("input_quantizer", "rows"), [(bo.approx_sign, 7), (None, 1), (None, 7)])
@pytest.mark.parametrize(
    ("kernel_quantizer", "numpy"),
    [
        (bo.ste_sign, signs),
        (functools.partial(bo.scaled_sign, per_channel=True), _per_channel),
        (bo.ternary, _ternary),
        (lambda w: 0.3 * bo.ste_sign(w), lambda w: 0.3 * signs(w)),
    ],
)
def test_quantizers_and_real_inputs(kernel_quantizer, numpy, input_quantizer, rows):
    x = normal(0, rows, 100)
    linen, variables, layer = both_apis("dense", x, kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer)
    params = variables["params"]
    expected = (signs(x) if input_quantizer else x) @ numpy(params["binary_kernel"]) + params["bias"]
    assert_close([call(layer, x), bln.freeze(linen, variables, x)(x)], [expected] * 2, 1e-4)


@pytest.mark.parametrize("precision", ["default", "bfloat16", "BF16_BF16_BF16"])
@pytest.mark.parametrize(
    ("kind", "options"), [("dense", {}), ("conv", {"kernel_size": (1,)}), ("transpose", {"kernel_size": (1,)})]
)
def test_257_ones_sum_to_257_in_bfloat16(kind, options, precision):
    layer = CLASSES[kind][2](257, 1, **options, dtype=jnp.bfloat16, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    x = jnp.ones((1, 1, 257), jnp.bfloat16)
    with jax.default_matmul_precision(precision):
        assert call(layer, x).item() == bnn.freeze(layer)(x).item() == 257


@pytest.mark.parametrize("kernel_quantizer", [bo.ste_sign, bo.scaled_sign, bo.ternary])
@pytest.mark.parametrize("input_quantizer", [bo.ternary, bo.scaled_sign, bo.xnor_sign])
def test_scaled_levels_sum_exactly_too(kernel_quantizer, input_quantizer):
    options = dict(kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer, dtype=jnp.bfloat16)
    layer = bnn.BinaryLinear(257, 1, **options, kernel_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    x = jnp.ones((1, 257), jnp.bfloat16)
    assert_close([call(layer, x).item(), call(bnn.pack_weights(layer), x).item()], [257, 257], 0.01)  # `ternary`'s 1e-5


def test_the_sign_is_taken_before_the_cast():
    tiny = nn.initializers.constant(-1e-10)
    layer = bnn.BinaryLinear(1, 1, dtype=jnp.float16, kernel_init=tiny, rngs=nnx.Rngs(0))
    assert layer(jnp.ones(1)).item() == -1


@pytest.mark.parametrize(
    ("kernel_quantizer", "input_quantizer", "given"),
    [
        (bo.ternary, bo.int8_per_token, jnp.float16),
        (functools.partial(bo.ternary, group_size=32), bo.int8_per_token, jnp.float32),
        (bo.scaled_sign, bo.ste_sign, jnp.float32),
        (bo.ternary, None, jnp.float32),
    ],
)
def test_small_gradients_survive_float16(kernel_quantizer, input_quantizer, given):
    """The gradient is that of a plain product of the quantized operands, however small their scales are."""
    x, slope = jnp.asarray(normal(0, 64, 64), given), 2e-6 * normal(1, 64, 256)
    options = dict(kernel_quantizer=kernel_quantizer, input_quantizer=input_quantizer, dtype=jnp.float16)
    layer = bnn.BinaryLinear(64, 256, **options, kernel_init=nn.initializers.normal(0.03), rngs=nnx.Rngs(0))

    @jax.jit
    def gradients(layer, packed, x):
        def plain(kernel, x):
            return jnp.vdot((input_quantizer or jnp.asarray)(x) @ kernel_quantizer(kernel), slope)

        by_layer, by_input = jax.grad(lambda layer, x: jnp.vdot(layer(x), slope), (0, 1))(layer, x)
        ours = by_layer.binary_kernel[...], by_input, jax.grad(lambda x: jnp.vdot(packed(x), slope))(x)
        by_kernel, by_input = jax.grad(plain, (0, 1))(layer.kernel[...], x.astype(jnp.float32))
        return ours, (by_kernel, by_input, by_input)

    assert jax.eval_shape(lambda: layer(x)).dtype == (jnp.float32 if input_quantizer else jnp.float16)
    for actual, expected in zip(*gradients(layer, bnn.pack_weights(layer), x), strict=True):
        assert np.linalg.norm(np.float32(actual) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("kind", "options"), [("dense", {}), ("conv", {"kernel_size": (1,)})])
def test_nan_survives_freezing(kind, options):
    x = normal(0, 2, 1, 64)
    x[1, 0, 5] = np.nan
    layer = both_apis(kind, x, **options)[2]
    for y in (call(layer, x), bnn.freeze(layer)(x)):
        assert np.isnan(y).all((1, 2)).tolist() == [False, True]


def test_equal_quantizers_share_compiled_code():
    def build(cls, *arguments, **options):
        return cls(*arguments, input_quantizer=functools.partial(bo.ste_sign, clip=2.0), **options)

    first, second = (nnx.graphdef(build(bnn.BinaryLinear, 2, 2, rngs=nnx.Rngs(0))) for _ in range(2))
    assert first == second
    assert build(bln.BinaryDense, 2) == build(bln.BinaryDense, 2)


@pytest.mark.slow
def test_starts_from_flaxs_initial_weights():
    x, key = jnp.ones((1, 5, 3)), jax.random.key(0)
    flaxs = nn.Conv(4, (2,)).init(key, x)["params"]
    assert_equal(bln.BinaryConv(4, (2,)).init(key, x)["params"], {"binary_kernel": flaxs.pop("kernel"), **flaxs})
    assert_equal(bnn.BinaryLinear(3, 4, rngs=nnx.Rngs(0)).kernel, nnx.Linear(3, 4, rngs=nnx.Rngs(0)).kernel)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_quantizer": "ste_sign"}, "Pass a function"),
        ({"kernel_quantizer": bnn.RSign}, "Pass a function"),
        ({"pad_value": np.nan}, "finite number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bnn.BinaryConv(2, 2, (3,), **options, rngs=nnx.Rngs(0))
    with pytest.raises((TypeError, ValueError), match=message):
        bln.BinaryConv(2, (3,), **options)
