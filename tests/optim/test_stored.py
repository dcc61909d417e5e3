"""Optimizer states that a release wrote must open in every later one."""

import pickle

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax._optim import masks
from tests.fixtures.make_earlier_rules import earlier_chains
from tests.helpers import FIXTURES, assert_close, assert_equal, problem, row, trajectory

PARAMS, GRADS = problem()
SAVED_AT = 21
OPTIMIZERS = {
    "bamsprod": optax.chain(bo.bamsprod(0.3), bo.track_flips()),
    "bop": bo.bop(0.01, 0.1, 0.05),
    "bop2": bo.bop2(0.01, 0.1, 0.05),
    "stacked": bo.bamsprod(0.3, stacked={"layer": 1}),
    "auto_bamsprod": bo.auto_bamsprod(50),
    "anytime_bamsprod": bo.auto_bamsprod(mu_dtype="bfloat16"),
    "banded_adam": optax.chain(bo.with_band(optax.scale_by_adam(), 0.3), optax.scale(-0.3)),
}
SUCCESSORS = {"auto_muon": bo.auto_bamsprod(50), "anytime": bo.auto_bamsprod()} | OPTIMIZERS
EARLIER_RULES = "auto_muon", "anytime", "auto_bamsprod", "anytime_bamsprod"  # before version 10


def restore(version, target=None):
    with ocp.StandardCheckpointer() as checkpointer:
        path = FIXTURES / version / "optimizers"
        shapes = checkpointer.metadata(path).item_metadata.tree
        return checkpointer.restore(path, target or jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))


def last_kernel(name, params, state):
    return trajectory(SUCCESSORS[name], params, row(GRADS, slice(SAVED_AT, None)), state)[0]["layer"]["binary_kernel"][
        -1
    ]


def on_cpu(test):
    """The fixtures were written on a CPU, and another device rounds otherwise."""
    return jax.default_device(jax.devices("cpu")[0])(test)


@pytest.mark.parametrize("version", ["v1", "v3", "v6", "v10"])
@on_cpu
def test_optimizer_state_resumes(version):
    expected = np.load(FIXTURES / version / "expected.npz")
    names = [name for name in expected if name in OPTIMIZERS and (version == "v10" or name not in EARLIER_RULES)]
    fresh = jax.device_put({name: (PARAMS, SUCCESSORS[name].init(PARAMS)) for name in names}, jax.devices("cpu")[0])
    stored = jax.device_get(restore(version))
    for name, (params, state) in restore(version, stored | fresh).items():
        if name in names:
            assert_equal(bo.migrate_state(stored[name][1], fresh[name][1]), state)
            assert_close(last_kernel(name, params, state), expected[name], 1e-4)


def test_pickled_optimizer_states_resume():
    expected = np.load(FIXTURES / "v1" / "expected.npz")
    for name, (params, state) in pickle.loads((FIXTURES / "v1" / "optimizers.pickle").read_bytes()).items():
        assert_close(last_kernel(name, params, state), expected[name], 1e-4)


@pytest.mark.parametrize(
    ("version", "name"), [("v3", "auto_muon"), ("v3", "anytime"), *(("v6", n) for n in EARLIER_RULES)]
)
def test_an_earlier_rule_goes_on_where_it_would_have_gone(version, name):
    params, stored = jax.device_get(restore(version)[name])
    state = bo.migrate_state(stored, SUCCESSORS[name].init(PARAMS))
    assert optax.tree.get(state, "count") == SAVED_AT and optax.tree.get(state, "estimate") == 1
    if "anytime" in name:
        assert_equal(bo.averaged_params(state, params), stored[-1]["average"])
    start, expected = params["layer"]["binary_kernel"], np.load(FIXTURES / version / "expected.npz")[name]
    ours, theirs = (np.ravel(end - start) for end in (last_kernel(name, params, state), expected))
    assert np.corrcoef(ours, theirs)[0, 1] > 0.85 and 0.5 < np.linalg.norm(ours) / np.linalg.norm(theirs) < 2


def test_the_moments_return_to_the_gradients_units():
    state = bo.migrate_state(restore("v6")["auto_bamsprod"][1], OPTIMIZERS["auto_bamsprod"].init(PARAMS))
    history = np.float64(GRADS["layer"]["binary_kernel"][:SAVED_AT])
    for field, decay, power in (("mu", 0.8, 1), ("nu", 0.99, 2)):
        expected = np.tensordot((1 - decay) * decay ** np.arange(SAVED_AT)[::-1], history**power, 1)
        found = np.float64(optax.tree.get(state, field)["layer"]["binary_kernel"])
        assert np.linalg.norm(found - expected) < 0.15 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", ["nnx", "muon", "wrapped"])
def test_pickles_of_the_earlier_rules_migrate_inside_other_optimizers(name):
    stored = pickle.loads((FIXTURES / "v6_pickles" / "optimizers.pickle").read_bytes())[name]
    tx, params, options = earlier_chains(bo.auto_bamsprod, bo.auto_bamsprod)[name]
    like = nnx.Optimizer(params, tx, wrt=nnx.Param).opt_state if name == "nnx" else tx.init(params)
    state = bo.migrate_state(stored, like, **options)
    assert jax.tree.structure(state) == jax.tree.structure(like)
    old, new = (masks.by_name(tree) for tree in (stored, state))
    for field in ("count", "average", "acc_grads", "history", "estimate"):
        before, after = ([x for key, x in sorted(tree.items()) if field in key.split("/")] for tree in (old, new))
        assert_equal([0, *after], [0, *([1] if field == "estimate" else before)])
    assert all(np.any(x) for key, x in new.items() if key.endswith(("/rate", "/size")) or "/nu_max/" in key)


def test_a_state_that_does_not_fit_is_refused():
    stored = restore("v6")["anytime_bamsprod"][1]
    with pytest.raises(ValueError, match="holds 'average/bias', which this optimizer lacks"):
        bo.migrate_state(stored, bo.auto_bamsprod(50).init(PARAMS))
    with pytest.raises(ValueError, match="has no 'average/bias' of shape .3,"):
        bo.migrate_state(stored, bo.auto_bamsprod().init(PARAMS | {"bias": np.zeros(3, np.float32)}))
