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
from tests.models import IMAGES, Scanned, Wired, call, filled, linen_net, net


def folded(frozen):
    return sorted(name.removesuffix("/threshold") for name in frozen.arrays if name.endswith("/threshold"))


@pytest.mark.slow
def test_both_apis_freeze_to_the_same_arrays_and_outputs():
    model, (linen, variables) = net(), linen_net()
    frozen, other = bnn.freeze(model, IMAGES), bln.freeze(linen, variables, IMAGES, train=False)
    expected = call(model, IMAGES)
    assert len(np.unique(expected, axis=0)) > 32
    assert folded(frozen) == ["norm1", "norm2"]
    assert_equal(frozen.arrays, other.arrays)
    outputs = [frozen(IMAGES), other(IMAGES), bnn.freeze(model)(IMAGES), jax.jit(lambda f: f(IMAGES))(frozen)]
    assert_close(outputs, [expected] * 4)


def test_holds_one_bit_per_weight():
    frozen = bnn.freeze(bnn.BinaryLinear(33, 64, use_bias=False, rngs=nnx.Rngs(0)))
    assert [leaf.nbytes for leaf in jax.tree.leaves(frozen)] == [33 * 64 // 8]


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.slow
def test_a_kernel_large_enough_to_be_looped_over_and_padded(rows):
    layer, x = bnn.BinaryLinear(4200, 256, rngs=nnx.Rngs(0)), normal(0, rows, 4200)
    assert_equal(bnn.freeze(layer)(x), signs(x) @ signs(layer.kernel[...]))


def test_leftover_rows_that_fill_whole_words():
    layer, x = bnn.BinaryLinear(35, 64, use_bias=False, rngs=nnx.Rngs(0)), normal(0, 3, 35)
    assert_equal(bnn.freeze(layer)(x), signs(x) @ signs(layer.kernel[...]))


@pytest.mark.slow
def test_a_threshold_agrees_on_every_possible_sum():
    rngs, n = nnx.Rngs(0), 40
    layer = bnn.BinaryLinear(n, 9, kernel_init=nn.initializers.ones, rngs=rngs)
    norm = nnx.BatchNorm(9, use_running_average=True, rngs=rngs)
    norm.scale[...] = scale = jnp.array([1, -1, 0, 0, 0, 2, -2, 1e-3, -1e-3])
    norm.bias[...] = bias = jnp.array([0, 0, 1, -1, 0, 5, 5, 9, -9.0])
    norm.mean[...] = mean = jnp.array([4, 4, 0, 0, 0, -7.5, 40, 0, 0])
    x = signs(np.arange(n + 1)[:, None] - np.arange(n) - 0.5)
    frozen = bnn.freeze(nnx.Sequential(layer, norm, bo.ste_sign), x)
    assert frozen.arrays["layers/1/threshold"].dtype == jnp.int32
    assert_equal(frozen(x), signs((x.sum(1, keepdims=True) - mean) * scale + bias))


@pytest.mark.parametrize(
    "wiring",
    [
        lambda layer, norm, x: norm(layer(x)),
        lambda layer, norm, x: bo.ste_sign(y := norm(layer(x))) + y,
        lambda layer, norm, x: bo.ste_sign(norm(y := layer(x))) + y,
        lambda layer, norm, x: bo.ste_sign(norm(layer(x) + x)),
        lambda layer, norm, x: bo.ste_sign(norm(layer(x)) - 0.2),
        lambda layer, norm, x: bo.ste_sign(norm(layer(x))) + norm(x),
        lambda layer, norm, x: layer(norm(layer(x))),
    ],
)
def test_does_not_fold_where_more_than_the_sign_is_read(wiring):
    model, x = Wired(wiring), normal(0, 50, 8)
    nnx.update(model, filled(nnx.state(model)))
    model.eval()
    frozen = bnn.freeze(model, x)
    assert not folded(frozen)
    assert_close(frozen(x), call(model, x))


class LinenStep(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + bln.BinaryDense(8, kernel_quantizer=bo.scaled_sign)(x), None


@pytest.mark.slow
def test_layers_stacked_by_scan():
    model, x = Scanned(8), normal(0, 5, 8)
    assert_close(bnn.freeze(model, x)(x), call(model, x))
    assert bnn.summary(model, x[:1]).total.binary_macs == 3 * 64
    linen = nn.scan(LinenStep, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    variables = linen.init(jax.random.key(0), x, None)
    assert_close(bln.freeze(linen, variables, x, None)(x, None), linen.apply(variables, x, None))


def test_a_subclass_keeps_its_own_call():
    class Doubled(bnn.BinaryLinear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    layer, x = Doubled(8, 3, rngs=nnx.Rngs(0)), normal(0, 4, 8)
    assert_equal(bnn.freeze(layer, x)(x), 2 * signs(x) @ signs(layer.kernel[...]))


def test_refuses_what_bits_cannot_hold():
    def layer(**options):
        return bnn.BinaryLinear(4, 4, **options, rngs=nnx.Rngs(0))

    with pytest.raises(ValueError, match="no layer with a quantized kernel"):
        bnn.freeze(layer(kernel_quantizer=None))
    with pytest.raises(ValueError, match="bits cannot hold it"):
        bnn.freeze(layer(kernel_quantizer=jnp.tanh))
    with pytest.raises(ValueError, match="training diverged"):
        bnn.freeze(layer(kernel_init=nn.initializers.constant(np.nan)))
    with pytest.raises(TypeError, match="For Linen"):
        bnn.freeze(bln.BinaryDense(3))
