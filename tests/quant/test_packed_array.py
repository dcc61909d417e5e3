"""`PackedArray`, `binary_dot` and `Encoding`, without Flax."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bamsprod_optax as bo
from tests.generator import declared, idiom
from tests.helpers import assert_close, assert_equal, normal, signs

quantize = bo.PackedArray.quantize


def ternary(w, axis=None):
    scale = np.abs(w).mean(axis, keepdims=True) + 1e-5
    return scale * np.clip(np.round(w / scale), -1, 1)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 3), (0,)), ((5, 33), (1,)), ((3, 32, 2), (0, 1)), ((4, 5, 9), (0, 2)), ((3, 4), ())]
)
def test_unpacks_to_the_quantized_values(shape, axis):
    w = normal(0, *shape)
    packed = quantize(w, functools.partial(bo.ternary, per_channel=True), axis)
    assert (packed.shape, packed.dtype, packed.encoding) == (shape, np.float32, bo.Encoding("ternary", "output"))
    assert_close([quantize(w, axis=axis).unpack(), packed.unpack()], [signs(w), ternary(w, axis)])


def test_words_run_down_each_column():
    w = normal(0, 64, 3)
    assert_equal(quantize(w).words, [np.packbits(w.T >= 0, 1, "little").copy().view("<u4").T])


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(
    ("input_quantizer", "numpy"), [(bo.ste_sign, signs), (None, np.array), (bo.ternary, lambda x: ternary(x, (0, 2)))]
)
def test_any_axes_against_einsum(input_quantizer, numpy, rows):
    x, w = normal(0, 9, rows, 4), normal(1, 4, 3, 9)
    dot = functools.partial(
        bo.binary_dot, x, dimension_numbers=(((0, 2), (2, 0)), ((), ())), input_quantizer=input_quantizer
    )
    outputs = dot(w, kernel_quantizer=bo.ternary), dot(quantize(w, bo.ternary, (0, 2)))
    assert_close(outputs, [np.einsum("arb,boa->ro", numpy(x), ternary(w))] * 2, 1e-4)


def test_batch_axes_keep_their_own_scales():
    x, w, quantizer = normal(0, 2, 5, 32), normal(1, 3, 2, 32), functools.partial(bo.ternary, per_channel=True)
    y = bo.binary_dot(x, quantize(w, quantizer, 2), ((2, 2), (0, 1)))
    assert_close(y, np.einsum("erd,oed->ero", signs(x), ternary(w, 2)), 1e-4)


def test_a_stack_is_sliced_like_an_array():
    w, x = normal(0, 3, 40, 40), normal(1, 2, 40)
    stack, expected = jax.vmap(lambda w: quantize(w, bo.ternary))(w), x
    for layer in w:
        expected = expected + expected @ ternary(layer) / 8
    y, _ = jax.lax.scan(lambda x, layer: (x + bo.binary_dot(x, layer, input_quantizer=None) / 8, None), x, stack)
    assert stack.shape == w.shape
    assert_close([y, stack.unpack()[1]], [expected, ternary(w[1])], 1e-4)
    with pytest.raises(ValueError, match="is a stack"):
        bo.binary_dot(x, stack)


@pytest.mark.parametrize("input_quantizer", [bo.approx_sign, None])
def test_the_input_still_gets_its_gradient(input_quantizer):
    x, w = normal(0, 2, 64), normal(1, 64, 3)
    gradient = jax.grad(lambda x: bo.binary_dot(x, quantize(w), input_quantizer=input_quantizer).sum())(x)
    slope = np.maximum(2 - 2 * np.abs(x), 0) if input_quantizer else np.ones_like(x)
    assert_close(gradient, slope * signs(w).sum(1))


def test_an_equinox_model():
    class Layer(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            return bo.binary_dot(x, self.weight, ((0, 1), ((), ())))

    layer, x = Layer(jnp.asarray(normal(0, 5, 48))), normal(1, 6, 48)
    packed = pickle.loads(pickle.dumps(quantize(layer.weight, axis=1)))
    y = eqx.filter_jit(jax.vmap(eqx.tree_at(lambda layer: layer.weight, layer, packed)))(x)
    assert_equal(y, signs(x) @ signs(layer.weight).T)


@pytest.mark.parametrize(
    "use",
    [np.asarray, jnp.asarray, bo.ste_sign, lambda k: k.T, lambda k: k[0], lambda k: 2 * k, lambda k: jnp.ones(32) @ k],
)
def test_it_cannot_pass_for_latent_weights(use):
    with pytest.raises(TypeError, match="latent weights are gone"):
        use(quantize(normal(0, 32, 2)))


def test_damaged_leaves_and_other_axes_are_refused():
    w, x = normal(0, 32, 32), normal(1, 32)
    with pytest.raises(TypeError, match="were changed to bfloat16"):
        bo.binary_dot(x, jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), quantize(w)))
    with pytest.raises(ValueError, match="packed for sums over"):
        bo.binary_dot(x, quantize(w, functools.partial(bo.scaled_sign, per_channel=True), 1))
    assert_equal(bo.binary_dot(x, quantize(w, axis=1)), signs(x) @ signs(w))


@pytest.mark.parametrize(
    ("quantizer", "levels"), [(idiom, "sign"), (lambda w: bo.ternary(w), "ternary"), (declared, "ternary")]
)
def test_a_users_quantizer(quantizer, levels):
    w = normal(0, 40, 6) * np.float32([1, 0.3, 5, 1, 1, 1])
    packed = quantize(w, quantizer)
    assert packed.encoding.levels == levels
    assert_close(packed.unpack(), quantizer(w))


@pytest.mark.slow
def test_a_declaration_changes_neither_values_nor_gradients():
    def learned(w):  # Here a gradient flows through the scale too.
        return bo.ste_sign(w) * jnp.abs(w).mean(0)

    def results(quantizer):
        return jax.value_and_grad(lambda w: (bo.binary_dot(x, w, kernel_quantizer=quantizer) ** 2).mean())(w)

    x, w = normal(0, 4, 8), normal(1, 8, 3) * np.float32([1, 0, 2])
    expected, learned.encoding = results(learned), bo.Encoding("sign", "output")
    assert_close(results(learned), expected, 1e-4)
    assert_close(quantize(w, learned).unpack(), learned(w))


def test_a_false_declaration_is_never_silent():
    def halved(x):
        return bo.ste_sign(x) / 2

    halved.encoding, x, w = bo.Encoding("sign"), normal(0, 32), normal(1, 32, 2)
    for options in ({"kernel_quantizer": halved}, {"input_quantizer": halved}):
        with pytest.raises(ValueError, match="returns other values"):
            bo.binary_dot(x, w, **options)
    assert np.isnan(jax.jit(functools.partial(bo.binary_dot, input_quantizer=halved))(x, quantize(w))).all()
    with pytest.raises(ValueError, match="bits cannot hold it"):
        quantize(w, halved)
    with pytest.raises(ValueError, match="is unknown"):
        bo.Encoding("binary")


def test_a_wrapper_does_not_inherit_a_declaration():
    halved = functools.wraps(bo.ste_sign)(lambda x: bo.ste_sign(x) / 2)
    assert bo.binary_dot(jnp.ones(32), quantize(jnp.ones((32, 1))), input_quantizer=halved) == 16
    with pytest.raises(ValueError, match="declares no encoding"):
        jax.jit(lambda w: quantize(w, halved))(jnp.ones((32, 1)))
