import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bamsprod_optax as bo
from tests.helpers import assert_equal, final, finish, problem, row, start

PARAMS, GRADS = problem()
ALL = [
    bo.bamsprod(0.1),
    bo.scale_by_bamsprod(learning_rate=0.1),
    bo.project_latent_weights(),
    bo.bop(0.1),
    bo.bop2(0.1),
    bo.track_flips(),
    bo.scale_by_layer_rates(),
    bo.auto_bamsprod(),
    bo.with_band(optax.scale_by_adam(), 0.1),
]


@pytest.mark.parametrize("tx", [*ALL, bo.find_learning_rate(optax.sgd(1.0))])
def test_update_needs_params(tx):
    with pytest.raises(ValueError, match=r"Call `update\(grads, state, params\)`"):
        tx.update(row(GRADS, 0), tx.init(PARAMS))


@pytest.mark.parametrize("tx", ALL)
def test_warns_when_no_leaf_is_binary(tx):
    with pytest.warns(UserWarning, match="pass `binary=`"):
        tx.init({"kernel": jnp.ones(3)})


@pytest.mark.parametrize(
    ("factory", "name", "value"),
    [
        (bo.bamsprod, "learning_rate", -1),
        (bo.bamsprod, "learning_rate", np.nan),
        (bo.bamsprod, "learning_rate", lambda step: -1.0),
        (bo.bamsprod, "real_learning_rate", np.inf),
        (bo.bamsprod, "b1", 1.0),
        (bo.bamsprod, "b2", -0.1),
        (bo.bamsprod, "eps", -1e-8),
        (bo.bamsprod, "band_rate", -1),
        (bo.bamsprod, "min_learning_rate", 0),
        (bo.bamsprod, "weight_decay", -1),
        (bo.bamsprod, "mu_dtype", jnp.int8),
        (bo.bop, "adaptivity_rate", 2),
        (bo.bop, "threshold", -1),
        (bo.bop2, "variance_rate", 0),
    ],
)
def test_hyperparameter_out_of_range(factory, name, value):
    with pytest.raises(ValueError, match=f"`{name}` is .* must"):
        factory(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize("argument", ["binary", "mask"])
@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"bias": False}, "no entry for the parameter 'layer/binary_kernel'"),
        ({"bias": False, "layer": True, "head": True}, "names 'head'"),
        ({"bias": 0, "layer": 1}, "must hold Python bools"),
    ],
)
def test_mask_that_does_not_fit(argument, mask, message):
    with pytest.raises((ValueError, TypeError), match=f"`{argument}`.*{message}"):
        bo.bamsprod(0.1, **{argument: mask}).init(PARAMS)


def test_ways_to_mark_leaves():
    by_name = {"bias": False, "layer": {"binary_kernel": True}}
    for binary in (None, {"bias": False, "layer": True}, lambda p: jax.tree.map(lambda x: x.ndim == 2, p)):
        assert bo.binary_mask(PARAMS, binary) == by_name
    assert bo.binary_mask({"not_binary_kernel": 1.0, "binary_kernel": [1.0]}) == {
        "not_binary_kernel": False,
        "binary_kernel": [True],
    }


@pytest.mark.parametrize(
    "mask",
    [bo.binary_mask, lambda p: jax.tree.map(lambda _: True, p), lambda p: jax.tree.map(lambda x: x.ndim == 2, p)],
)
@pytest.mark.filterwarnings("error")
def test_a_mask_mangled_by_inject_hyperparams_never_passes_in_silence(mask):
    static = optax.inject_hyperparams(bo.bamsprod, static_args="binary")(0.1, binary=mask)
    with pytest.raises((TypeError, UserWarning), match="static_args|No parameter is marked"):
        final(optax.inject_hyperparams(bo.bamsprod)(0.1, binary=mask), PARAMS, GRADS)
    np.testing.assert_allclose(
        *(final(tx, PARAMS, GRADS)["bias"] for tx in (static, bo.bamsprod(0.1, binary=mask))), atol=1e-3
    )


def test_a_decay_rounded_to_one_is_refused():
    params = {"a": jnp.ones(2, jnp.bfloat16), "binary_kernel": jnp.ones(2)}
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        optax.inject_hyperparams(bo.bamsprod, hyperparam_dtype=jnp.bfloat16)(0.1).init(params)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.int8])
@pytest.mark.parametrize("tx", [*ALL[:3], bo.auto_bamsprod()])
def test_half_precision_latent_weights(tx, dtype):
    with pytest.raises(TypeError, match="'a/binary_kernel'.*round away.*param_dtype"):
        tx.init({"a": {"binary_kernel": jnp.ones(3, dtype)}})


@pytest.mark.parametrize(
    "tx", [bo.bamsprod(0.1), bo.bamsprod(0.1, eps=0.0), bo.bop(0.1), bo.bop2(0.1), bo.auto_bamsprod()]
)
@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_degenerate_kernels_stay_finite(tx, gradient):
    kernels = [jnp.zeros((0, 3)), jnp.float32(0.5), jnp.zeros((4, 4)), jnp.ones(4), jnp.linspace(-1, 1, 5)]
    params = {"binary_kernel": kernels, "half": jnp.ones(2, jnp.float16)}
    result = final(tx, params, jax.tree.map(lambda p: jnp.full((40, *p.shape), gradient, p.dtype), params))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    if not gradient:
        assert_equal(jax.tree.map(bo.ste_sign, result), jax.tree.map(bo.ste_sign, params))


@pytest.mark.parametrize("tx", [bo.bamsprod(0.1), bo.bop(0.1), bo.bop2(0.1), bo.auto_bamsprod()])
def test_a_nan_gradient_is_not_hidden(tx):
    assert np.isnan(final(tx, PARAMS, jax.tree.map(lambda g: g * np.nan, GRADS))["layer"]["binary_kernel"]).all()


@pytest.mark.slow
def test_the_optimizer_does_not_import_flax():
    code = "import sys, bamsprod_optax; print(sorted({'flax', 'jax', 'safetensors'} & sys.modules.keys()))"
    assert finish(start("-c", code)).strip() == "['jax']"
