import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal, signs, step_with
from tests.models import call

X, KEY = normal(0, 20, 3), jax.random.key(0)


def in_both_apis(name, params):
    """The output and the gradient of its sum, from NNX and from Linen."""
    module, linen = getattr(bnn, name)(3), getattr(bln, name)()
    assert_equal(nnx.state(module), linen.init(KEY, X)["params"])
    nnx.update(module, jax.tree.map(jnp.asarray, params))
    yield module(X), nnx.grad(lambda module: module(X).sum())(module)
    yield linen.apply({"params": params}, X), jax.grad(lambda p: linen.apply({"params": p}, X).sum())(params)


def test_rsign():
    shifted = X - (threshold := normal(1, 3))
    for result in in_both_apis("RSign", {"threshold": threshold}):
        assert_close(result, (signs(shifted), {"threshold": -np.maximum(2 - 2 * np.abs(shifted), 0).sum(0)}))


def test_rprelu():
    gamma, beta, zeta = normal(1, 3, 3)
    expected = np.where(gamma < X, X - gamma + zeta, beta * (X - gamma) + zeta)
    gradients = np.full(3, len(X)), ((gamma >= X) * (X - gamma)).sum(0), -np.where(gamma < X, 1, beta).sum(0)
    for result in in_both_apis("RPReLU", {"threshold": gamma, "slope": beta, "shift": zeta}):
        assert_close(result, (expected, dict(zip(("shift", "slope", "threshold"), gradients, strict=True))))


def test_wrong_width_is_not_broadcast():
    with pytest.raises(ValueError, match="3 channels, not 1"):
        bnn.RSign(1)(X)


def test_sharpness_changes_without_a_recompile():
    layer = bnn.BinaryLinear(3, 1, input_quantizer=bnn.ScheduledSign(), rngs=nnx.Rngs(0))
    linen = bln.BinaryDense(1, input_quantizer=bln.ScheduledSign())
    chex.clear_trace_counter()
    variables = linen.init(KEY, X)

    @nnx.jit
    @chex.assert_max_traces(n=1)
    def slopes(layer, variables):
        return [abs(jax.grad(lambda x, f=f: f(x).sum())(X)) for f in (layer, lambda x: linen.apply(variables, x))]

    for t in (0.1, 1.0, 10.0):
        bnn.set_sharpness(layer, t)
        expected = max(1 / t, 1) * t * (1 - np.tanh(t * X) ** 2)
        assert_close(slopes(layer, bln.set_sharpness(variables, t)), [expected] * 2, 1e-4)


def test_stochastic_sign_is_random_in_training_alone():
    x, sign = jnp.full(10_000, 0.5), bnn.StochasticSign(rngs=nnx.Rngs(0))
    first, second = call(sign, x), call(sign, x)
    linen = bln.StochasticSign().apply({}, x, rngs={"dropout": KEY})
    assert np.any(first != second)
    assert_close([first.mean(), linen.mean()], [0.5, 0.5], 0.03)
    sign.eval()
    assert_equal([sign(x), bln.StochasticSign(True).apply({}, x)], [np.ones(10_000)] * 2)


@pytest.mark.slow
def test_bamsprod_recovers_ternary_weights():
    target, x = np.clip(np.round(normal(1, 16, 4) * 1.5), -1, 1), normal(2, 256, 16)
    layer = bln.BinaryDense(4, use_bias=False, kernel_quantizer=bo.ternary, input_quantizer=None)
    tx, variables = bo.bamsprod(optax.cosine_decay_schedule(0.05, 300)), layer.init(KEY, x)

    def step(_, carry):
        return step_with(tx)(
            *carry, jax.grad(lambda v: jnp.mean((layer.apply(v, x) - 0.5 * x @ target) ** 2))(carry[0])
        )

    variables, _ = jax.lax.fori_loop(0, 300, step, (variables, tx.init(variables)))
    assert np.mean(np.sign(bo.ternary(variables["params"]["binary_kernel"])) == target) > 0.95


def test_a_users_sign_inside_rsign_is_held_to_its_declaration():
    def own(x):
        return 2 * bo.ste_sign(x)

    own.encoding, x = bo.Encoding("sign"), jnp.ones((1, 4))
    layer = bnn.BinaryLinear(4, 2, input_quantizer=bnn.RSign(4, own), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="declares.*but returns other values"):
        layer(x)
    with pytest.raises(ValueError, match="declares.*but returns other values"):
        bln.BinaryDense(2, input_quantizer=bln.RSign(own)).init(KEY, x)
