import functools

import chex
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

W, X = 0.7 * normal(0, 8, 8), normal(1, 32, 8)


def halfway(levels, ramps, scale):
    return ramps * np.sqrt(np.mean(levels**2) / np.mean(ramps**2)) * scale


MEAN, GROUPS = np.abs(W).mean(), np.abs(W).reshape(2, 4, 8).mean(1).repeat(4, 0)


@pytest.mark.parametrize(
    ("quantizer", "soft", "half"),
    [
        (bo.ste_sign, W / MEAN, halfway(signs(W), np.clip(W / MEAN, -1, 1), 1)),
        (bo.scaled_sign, W, halfway(signs(W), np.clip(W / MEAN, -1, 1), MEAN)),
        (
            functools.partial(bo.ternary, group_size=4),
            W,
            halfway(np.round(W / GROUPS).clip(-1, 1), np.clip(W / GROUPS, -1, 1), GROUPS),
        ),
    ],
)
@pytest.mark.slow
def test_values_and_gradient(quantizer, soft, half):
    module, hard = bnn.SoftStart(quantizer), np.asarray(quantizer(W))
    assert_equal(module(W), hard)
    for hardness, expected in ((0, soft), (0.5, half), (0.9999, hard), (1.4, hard)):
        bnn.set_hardness(module, hardness)
        assert_close(module(W), expected, 1e-4)
        assert_close(*(jax.grad(lambda w, f=f: f(w).sum())(W) for f in (module, quantizer)))


class Stack(nnx.Module):
    def __init__(self):
        def layer(key):
            return bnn.BinaryLinear(8, 8, kernel_quantizer=bnn.SoftStart(bo.ternary), rngs=nnx.Rngs(key))

        self.layers = nnx.vmap(layer)(jax.random.split(jax.random.key(0), 2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


def test_a_scanned_nnx_model_hardens_without_a_recompile_and_packs_only_when_hard(tmp_path):
    chex.clear_trace_counter()

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def run(model, hardness):
        bnn.set_hardness(model, hardness)
        return model(X)

    model = Stack()
    first, second = np.asarray(model.layers.kernel[...])
    assert_close(run(model, 0.0), signs(signs(X) @ first) @ second)
    with pytest.raises(ValueError, match="still soft"):
        bnn.freeze(model)
    hard = run(model, 1.0)
    assert np.abs(hard - signs(signs(X) @ first) @ second).max() > 0.1
    bnn.export(model, tmp_path / "model.safetensors", X)
    sums = signs(X) @ np.sign(bo.ternary(first))
    exact, untied = signs(sums) @ np.asarray(bo.ternary(second)), sums.all(1)
    assert_close([bnn.pack_weights(model)(X), bnn.load(tmp_path / "model.safetensors", Stack())(X)], [exact, exact])
    assert untied.sum() > 4  # In the other rows, the order of training's float sums decides a sign.
    assert_close(hard[untied], exact[untied])


@pytest.mark.slow
def test_linen():
    model = nn.Sequential(
        [bln.BinaryDense(8, kernel_quantizer=bln.SoftStart()), nn.BatchNorm(True), bln.BinaryDense(2)]
    )
    variables = model.init(jax.random.key(0), X)
    chex.clear_trace_counter()
    run = jax.jit(chex.assert_max_traces(lambda v, hardness: model.apply(bln.set_hardness(v, hardness), X), n=1))
    assert np.abs(run(variables, 0.0) - run(variables, 1.0)).max() > 1
    assert_close(bln.freeze(model, variables, X)(X), run(variables, 1.0))
    assert {finding.kind for finding in bln.diagnose(model, variables, X)} == {"stale_batch_stats"}
    with pytest.raises(ValueError, match="still soft"):
        bln.freeze(model, bln.set_hardness(variables, 0.9), X)


def test_binarize():
    model = bnn.binarize(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), kernel_quantizer=bnn.SoftStart(bo.scaled_sign))
    bnn.set_hardness(model, 0)
    assert_close(model(X), nnx.Linear(8, 8, rngs=nnx.Rngs(0))(signs(X)))


def test_bad_input():
    with pytest.raises(ValueError, match="no `SoftStart`"):
        bnn.set_hardness(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), 1)
    with pytest.raises(ValueError, match="no `SoftStart`"):
        bln.set_hardness({"params": {}}, 1)
    with pytest.raises(ValueError, match="`hardness` is -1"):
        bnn.set_hardness(bnn.SoftStart(), -1)
    with pytest.raises(TypeError, match="declares an `Encoding`"):
        bnn.SoftStart(jnp.sign)(W)
