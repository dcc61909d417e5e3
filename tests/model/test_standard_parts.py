"""The parts of XNOR-Net, XNOR-Net++, LSQ, DoReFa-Net, Bi-Real Net and ReActNet, against their papers' formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.deploy.exported import Conv, Dense, example, expected
from tests.helpers import assert_close, assert_equal, normal, signs, step_with

X, IMAGES, KEY = normal(0, 6, 40), normal(1, 3, 5, 6, 4), jax.random.key(0)


def convolve(images, kernel, border=0):
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=border)
    return np.einsum("nyxcij,ijco->nyxo", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2)), kernel)


def every_form(layer, x):
    """The outputs on latent and on packed weights."""
    return [layer(x), bnn.pack_weights(layer)(x), bnn.freeze(layer, x)(x)]


@pytest.mark.slow
def test_a_learned_scale_and_its_gradients():
    layer, weights = Dense(40, 3, kernel_quantizer=bnn.LearnedScale()), normal(2, 6, 3)
    w = np.asarray(layer.kernel[...])
    assert_close(jnp.exp(layer.kernel_quantizer.log_scale[...]), np.abs(w).mean(0))
    alpha, sums = np.float32([0.5, 2, 3]), signs(X) @ signs(w)
    layer.kernel_quantizer.log_scale[...] = jnp.log(alpha)
    assert_close(every_form(layer, X), [sums * alpha] * 3)
    grads = nnx.grad(lambda layer: (layer(X) * weights).sum())(layer)
    assert_close(grads["kernel_quantizer"]["log_scale"], alpha * (sums * weights).sum(0), 1e-4)
    assert_close(grads["binary_kernel"], signs(X).T @ weights * alpha, 1e-4)


@pytest.mark.parametrize("per_channel", [False, True])
def test_lsq_and_its_gradients(per_channel):
    layer, weights = Dense(40, 3, kernel_quantizer=bnn.LSQ(per_channel), input_quantizer=None), normal(2, 6, 3)
    w, axis = np.asarray(layer.kernel[...]), 0 if per_channel else None
    step = 2 * np.abs(w).mean(axis)
    levels, inside, by_value = np.round(np.clip(w / step, -1, 1)), np.abs(w / step) < 1, X.T @ weights
    assert set(levels.flat) == {-1, 0, 1} and not inside.all()
    assert_close(every_form(layer, X), [X @ levels * step] * 3)
    grads = nnx.grad(lambda layer: (layer(X) * weights).sum())(layer)
    by_step = (by_value * (levels - inside * w / step)).sum(axis) / np.sqrt(40 if per_channel else 120)
    assert_close(grads["kernel_quantizer"]["log_scale"], step * by_step)
    assert_close(grads["binary_kernel"], by_value * inside, 1e-4)
    assert not bnn.diagnose(layer, normal(0, 64, 40))


@pytest.mark.parametrize("name", ["LearnedScale", "LSQ"])
@pytest.mark.slow
def test_linens_learned_scales_equal_nnxs(name, tmp_path):
    linen, layer = bln.BinaryConv(5, (3, 3), kernel_quantizer=getattr(bln, name)()), Conv(4, 5, (3, 3))
    variables = linen.init(KEY, IMAGES)
    layer.kernel[...] = variables["params"]["binary_kernel"]
    layer.kernel_quantizer = getattr(bnn, name)()
    assert_close(nnx.to_pure_dict(nnx.state(layer)), variables["params"])
    bln.export(linen, variables, path := tmp_path / "net.safetensors", IMAGES)
    found = linen.apply(bln.pack_weights(linen, variables, IMAGES), IMAGES), bnn.load(path, layer)(IMAGES)
    assert_close(found, [layer(IMAGES)] * 2)
    assert sorted(safetensors.numpy.load_file(path)) == ["bias", "bits", "scale"]


class OwnScale(nnx.Module):
    def __init__(self):
        self.alpha = nnx.Param(jnp.array([-0.5, 0, 2]))

    def __call__(self, w):
        return self.alpha[...] * bo.ste_sign(w)


class OwnLinenScale(nn.Module):
    @nn.compact
    def __call__(self, w):
        return self.param("alpha", nn.initializers.normal(1), w.shape[-1:]) * bo.ste_sign(w)


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantizer",
    [
        bnn.LearnedScale(),
        bnn.LSQ(),
        bnn.SoftStart(bo.scaled_sign),
        bo.scaled_sign,
        functools.partial(bo.scaled_sign, group_size=8),
    ],
)
def test_a_kernel_of_zeros_trains(quantizer):
    x, tx = normal(0, 64, 32), bo.bamsprod(optax.cosine_decay_schedule(0.01, 300))
    options = dict(kernel_quantizer=quantizer, input_quantizer=None, kernel_init=nn.initializers.zeros)
    graph, params, rest = nnx.split(bnn.BinaryLinear(32, 8, **options, rngs=nnx.Rngs(0)), nnx.Param, ...)
    target = x @ signs(normal(1, 32, 8)) / 6

    def step(carry, _):
        loss, grads = jax.value_and_grad(lambda p: jnp.square(nnx.merge(graph, p, rest)(x) - target).mean())(carry[0])
        return step_with(tx)(*carry, grads), loss

    assert jax.lax.scan(step, (params, tx.init(params)), length=300)[1][-1] < 0.1 * target.var()


def test_a_pruned_output_keeps_a_scale_near_zero():
    layer = nnx.Linear(40, 2, rngs=nnx.Rngs(0))
    layer.kernel[...] *= np.array([0, 1])
    sizes = np.abs(bnn.binarize(layer, kernel_quantizer=bnn.LearnedScale(), input_quantizer=None)(X)).max(0)
    assert sizes[0] < 1e-3 < sizes[1]


def test_a_users_module_packs_in_nnx(tmp_path):
    layer = Dense(40, 3, kernel_quantizer=OwnScale())
    bnn.export(layer, path := tmp_path / "net.safetensors", X)
    loaded = bnn.load(path, nnx.eval_shape(lambda: Dense(40, 3, kernel_quantizer=OwnScale())))
    assert_close([*every_form(layer, X), loaded(X)], [signs(X) @ signs(layer.kernel[...]) * [-0.5, 0, 2]] * 4)
    layer.kernel_quantizer.alpha = nnx.Param(jnp.asarray(normal(0, 40, 3)))
    with pytest.raises(ValueError, match="bits cannot hold it"):
        bnn.pack_weights(layer)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_users_module_packs_in_a_linen_stack(axis):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + bln.BinaryDense(40, kernel_quantizer=OwnLinenScale())(x), None

    model = nn.scan(Block, variable_axes={"params": axis}, split_rngs={"params": True}, length=3)()
    variables = model.init(KEY, X, None)
    packed = bln.pack_weights(model, variables, X, None)
    assert isinstance(packed["params"]["BinaryDense_0"]["binary_kernel"], bo.PackedArray)
    assert_close(model.apply(packed, X, None)[0], model.apply(variables, X, None)[0], 1e-4)


def own_thirds(x):
    return x + jax.lax.stop_gradient(jnp.round(3 * jnp.clip(x, 0, 1)) / 3 - x)


own_thirds.encoding = bo.Encoding("uint2")


@pytest.mark.parametrize(
    ("quantizer", "highest"),
    [*((functools.partial(bo.dorefa, bits=bits), 2**bits - 1) for bits in (1, 2, 4)), (own_thirds, 3)],
)
@pytest.mark.parametrize("border", [0, 1])
@pytest.mark.slow
def test_dorefa(quantizer, highest, border):
    conv, dense = (
        Conv(4, 5, (3, 3), input_quantizer=quantizer, pad_value=border),
        Dense(40, 3, input_quantizer=quantizer),
    )
    images, x = (np.round(highest * np.clip(x, 0, 1)) / highest for x in (IMAGES, X))
    assert_close(every_form(conv, IMAGES), [convolve(images, signs(conv.kernel[...]), border)] * 3)
    assert_close(every_form(dense, X), [x @ signs(dense.kernel[...])] * 3)


@pytest.mark.parametrize(("quantizer", "low"), [(bo.dorefa, 0), (bo.ste_heaviside, -1)])
@pytest.mark.slow
def test_gradients_of_unsigned_inputs(quantizer, low):
    layer, inside = Dense(40, 1, input_quantizer=quantizer), (low <= X) & (X <= 1)
    assert_close(jax.grad(lambda x: layer(x).sum())(X), inside * signs(layer.kernel[...]).T)
    assert np.isnan(quantizer(np.nan))


def test_zeros_and_ones():
    layer = Dense(40, 3, input_quantizer=bo.ste_heaviside)
    assert_equal(every_form(layer, np.round(X)), [(np.round(X) > 0) @ signs(layer.kernel[...])] * 3)


@pytest.mark.parametrize("kernel_quantizer", [bo.ste_sign, lambda w: bo.ste_sign(w)])
@pytest.mark.slow
def test_xnor_nets_input_scale(kernel_quantizer):
    options = dict(input_quantizer=bo.xnor_sign, kernel_quantizer=kernel_quantizer)
    conv, dense = Conv(4, 5, (3, 3), **options), Dense(40, 3, **options)
    k = convolve(np.abs(IMAGES).mean(-1, keepdims=True), np.full((3, 3, 1, 1), 1 / 9))
    assert_close(every_form(conv, IMAGES), [convolve(signs(IMAGES), signs(conv.kernel[...])) * k] * 3)
    assert_close(every_form(dense, X), [signs(X) @ signs(dense.kernel[...]) * np.abs(X).mean(1, keepdims=True)] * 3)


@pytest.mark.parametrize("border", [0, -1])
@pytest.mark.parametrize("per_channel", [False, True])
def test_an_inputs_scale_is_its_own_images(per_channel, border):
    quantizer = functools.partial(bo.scaled_sign, per_channel=per_channel)
    conv = Conv(4, 5, (3, 3), input_quantizer=quantizer, pad_value=border)
    scaled = signs(IMAGES) * np.abs(IMAGES).mean((1, 2) if per_channel else (1, 2, 3), keepdims=True)
    assert_close(every_form(conv, IMAGES), [convolve(scaled, signs(conv.kernel[...]), border)] * 3)


@pytest.mark.parametrize("quantizer", [bo.scaled_sign, bo.ternary, functools.partial(bo.scaled_sign, group_size=8)])
@pytest.mark.slow
def test_an_inputs_scale_is_its_own_tokens(quantizer):
    layer, tokens = Dense(40, 3, input_quantizer=quantizer), X.reshape(2, 3, 40)
    alone = np.stack([quantizer(token) for token in X]) @ signs(layer.kernel[...])
    assert_close(every_form(layer, tokens), [alone.reshape(2, 3, 3)] * 3)


def test_refusals():
    with pytest.raises(ValueError, match="Pass an int from 1 to 4"):
        Dense(4, 2, input_quantizer=functools.partial(bo.dorefa, bits=5))
    for quantizer in (bo.dorefa, bo.ste_heaviside, bo.xnor_sign):
        with pytest.raises(TypeError, match="for an `input_quantizer`"):
            Dense(4, 2, kernel_quantizer=quantizer)
    with pytest.raises(ValueError, match="Leave `per_channel` out"):
        Dense(40, 2, input_quantizer=functools.partial(bo.scaled_sign, per_channel=True))(X)
    with pytest.raises(TypeError, match="Pass it as a `kernel_quantizer`"):
        Dense(40, 2, input_quantizer=bnn.LSQ())(X)
    with pytest.raises(ValueError, match="projection=True"):
        bnn.BiRealBlock(4, 6, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    ("options", "row"),
    [
        (dict(input_quantizer=bo.ste_heaviside), (120, 0, 120, 0, 16)),
        (dict(input_quantizer=bo.dorefa), (120, 0, 0, 120, 16)),
        (dict(input_quantizer=bo.xnor_sign), (120, 0, 120, 0, 16)),
        (dict(kernel_quantizer=bnn.LearnedScale()), (120, 3, 120, 0, 16 + 12)),
        (dict(kernel_quantizer=bnn.LSQ()), (120, 1, 120, 0, 32 + 4)),
    ],
)
def test_summary(options, row):
    assert bnn.summary(Dense(40, 3, use_bias=False, **options), X[:1]).total[1:] == row


@pytest.mark.parametrize(("react", "projection"), [(True, False), (False, True)])
@pytest.mark.slow
def test_the_block(react, projection):
    options, x = dict(strides=2, react=react, projection=projection), normal(0, 3, 6, 6, 4)
    linen, block = bln.BiRealBlock(8, **options), bnn.BiRealBlock(4, 8, **options, rngs=nnx.Rngs(0))
    params = jax.tree.map(lambda like: normal(like.size, *like.shape), linen.init(KEY, x, train=True)["params"])
    nnx.update(block, params)

    def norm(y, scale, bias):
        return (y - y.mean((0, 1, 2))) / np.sqrt(y.var((0, 1, 2)) + 1e-5) * scale + bias

    shifted = x - params["conv"]["input_quantizer"]["threshold"] if react else x
    y = norm(convolve(signs(shifted), signs(params["conv"]["binary_kernel"]))[:, 1::2, 1::2], **params["norm"])
    skipped = x.reshape(3, 3, 2, 3, 2, 4).mean((2, 4))
    if react:
        bend = params["activation"]
        y = y + np.tile(skipped, 2) - bend["threshold"]
        y = np.where(y > 0, y, bend["slope"] * y) + bend["shift"]
    else:
        y = y + norm(skipped @ params["shortcut_conv"]["kernel"][0, 0], **params["shortcut_norm"])
    assert_close([block(x), linen.apply({"params": params}, x, train=True, mutable=True)[0]], [y] * 2, 1e-4)


def test_all_the_parts_survive_a_file(tmp_path):
    model, x = example("standard_parts")
    bnn.export(model, path := tmp_path / "net.safetensors", x)
    assert_close(bnn.load(path, nnx.eval_shape(lambda: nnx.clone(model)))(x), expected(model, x), 1e-4)
