import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.core import freeze
from flax.training.train_state import TrainState

import bamsprod_optax as bo
from tests.helpers import assert_close, assert_equal, final, problem, row, step_with, trajectory

PARAMS, GRADS = problem()
STEPS = [row(GRADS, index) for index in range(40)]


def auto_bamsprod(learning_rate, binary=None):
    return bo.auto_bamsprod(rate_factor=learning_rate, binary=binary)


@pytest.fixture(params=[auto_bamsprod, bo.bamsprod, bo.bop, bo.bop2])
def factory(request):
    return request.param


@pytest.fixture
def tx(factory):
    return factory(0.3)


@pytest.fixture
def expected(tx):
    return final(tx, PARAMS, GRADS)


@pytest.mark.slow
def test_chain(tx):
    clipped = jax.tree.map(lambda g: np.clip(g, -0.5, 0.5), GRADS)
    assert_close(final(optax.chain(optax.clip(0.5), tx), PARAMS, GRADS), final(tx, PARAMS, clipped))


def kernel_alone(tx):
    return final(tx, *({"layer": tree["layer"]} for tree in (PARAMS, GRADS)))


@pytest.mark.slow
def test_partition(tx):
    result = final(optax.partition({True: tx, False: optax.sgd(0.1)}, bo.binary_mask), PARAMS, GRADS)
    assert_close(result, {"bias": PARAMS["bias"] - 0.1 * GRADS["bias"].sum(0)} | kernel_alone(tx))


@pytest.mark.slow
def test_masked_with_a_mask_of_the_whole_tree(factory, tx):
    mask = bo.binary_mask(PARAMS)
    result = final(optax.masked(factory(0.3, binary=mask), mask), PARAMS, GRADS)
    assert_close(result, {"bias": PARAMS["bias"] + GRADS["bias"].sum(0)} | kernel_alone(tx), 1e-4)


@pytest.mark.slow
def test_inject_hyperparams(factory, expected):
    injected = optax.inject_hyperparams(factory)(123.0)
    state = optax.tree.set(injected.init(PARAMS), learning_rate=jnp.float32(0.3))
    assert_close(row(trajectory(injected, PARAMS, GRADS, state)[0], -1), expected, 2e-3)


@pytest.mark.slow
def test_multi_steps(tx):
    means = jax.tree.map(lambda g: g.reshape(20, 2, *g.shape[1:]).mean(1), GRADS)
    assert_close(final(optax.MultiSteps(tx, 2), PARAMS, GRADS), final(tx, PARAMS, means), 1e-4)


@pytest.mark.slow
def test_apply_if_finite(tx, expected):
    poisoned = jax.tree.map(lambda g: np.insert(g, 7, np.nan, 0), GRADS)
    assert_close(final(optax.apply_if_finite(tx, 3), PARAMS, poisoned), expected)


@pytest.mark.slow
def test_lookahead():
    tx, params = bo.bamsprod(0.3), optax.LookaheadParams.init_synced(PARAMS)
    history, _ = trajectory(optax.lookahead(tx, 5, 0.5), params, GRADS)
    fifth = row(trajectory(tx, PARAMS, GRADS)[0], 4)
    assert_close(row(history.slow, 4), jax.tree.map(lambda a, b: (a + b) / 2, PARAMS, fifth))
    assert np.abs(history.slow["layer"]["binary_kernel"]).max() <= 1


def test_map_params_reaches_the_moments_alone(tx, factory):
    marked = optax.tree.map_params(tx, lambda _: "moment", tx.init(PARAMS))
    assert sum(isinstance(leaf, str) for leaf in jax.tree.leaves(marked)) == 2 * {
        bo.bop: 2,
        bo.bop2: 2,
        auto_bamsprod: 4,
    }.get(factory, 3)


@pytest.mark.slow
def test_tree_get_finds_one_count_and_tree_set_moves_the_schedule(tx):
    state = trajectory(tx, PARAMS, GRADS)[1]
    assert optax.tree.get(state, "count") == 40 and optax.tree.get(state, "mu").keys() == PARAMS.keys()
    stopping = bo.bamsprod(lambda count: jnp.where(count < 7, 0.1, 0.0))
    updates, _ = jax.jit(stopping.update)(STEPS[0], optax.tree.set(stopping.init(PARAMS), count=jnp.int32(7)), PARAMS)
    assert not updates["bias"].any()


def test_no_leaves_at_all(tx, tmp_path):
    updates, state = tx.update({}, tx.init({}), {})
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", tx.init({}))
    assert updates == {} and bo.metrics({}, restored).keys() <= {"found_factor", "rate_factor"}
    assert optax.tree.get(restored, "count") == 1


def test_flax_serialization(tx):
    state = trajectory(tx, PARAMS, GRADS)[1]
    assert_equal(serialization.from_bytes(tx.init(PARAMS), serialization.to_bytes(state)), state)


@pytest.mark.slow
def test_jit_traces_once_and_donates(tx, expected):
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(step_with(tx), n=1), donate_argnums=(0, 1))
    params = jax.tree.map(jnp.array, PARAMS)
    first = state = tx.init(params)
    for grads in STEPS:
        params, state = step(params, state, grads)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(first) if leaf.shape == (16, 8))
    assert_close(params, expected)


@pytest.mark.slow
def test_vmap_over_seeds_and_hyperparameters():
    def run(rate, band_rate, b1, data):
        return final(bo.bamsprod(rate, b1, band_rate=band_rate), *data)

    settings = [(0.01, 0.0, 0.9, problem(seed=1)), (0.3, 0.5, 0.5, problem(seed=2))]
    together = jax.vmap(run)(*jax.tree.map(lambda *parts: jnp.array(parts), *settings))
    for index, setting in enumerate(settings):
        assert_close(row(together, index), run(*setting), 1e-4)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_eval_shape_shows_stable_dtypes_under_strict_promotion(tx, dtype):
    params = {**PARAMS, "bias": jnp.zeros(8, dtype)}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(tx.init, params)
        after = jax.eval_shape(tx.update, params, state, params)
    assert after == (jax.eval_shape(lambda: params), state)


@pytest.mark.slow
def test_unknown_keywords_are_accepted(tx):
    state = tx.init(PARAMS)
    assert_equal(tx.update(STEPS[0], state, PARAMS, value=1.0)[0], tx.update(STEPS[0], state, PARAMS)[0])


@pytest.mark.slow
def test_frozen_dict(tx, expected):
    assert_equal(final(tx, freeze(PARAMS), freeze(GRADS)), expected)


class Holder(nnx.Module):
    def __init__(self, values):
        for name, value in values.items():
            setattr(self, name, Holder(value) if isinstance(value, dict) else nnx.Param(jnp.array(value)))


@pytest.mark.parametrize("binary", [None, bo.binary_mask(PARAMS), lambda p: jax.tree.map(lambda x: x.ndim > 1, p)])
@pytest.mark.slow
def test_nnx_optimizer(factory, expected, binary):
    model = Holder(PARAMS)
    optimizer = nnx.Optimizer(model, factory(0.3, binary=binary), wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads))
    for grads in STEPS:
        step(model, optimizer, nnx.state(Holder(grads)))
    assert_close(nnx.state(model), expected)


@pytest.mark.slow
def test_linen_train_state(tx, expected):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    state, _ = jax.lax.scan(lambda state, grads: (state.apply_gradients(grads=grads), None), state, GRADS)
    assert_close(state.params, expected)


class Equinox(eqx.Module):
    bias: jax.Array
    binary_kernel: jax.Array
    activation: object = jax.nn.relu

    def __call__(self, x):
        return self.activation(x @ self.binary_kernel + self.bias)


@pytest.mark.parametrize("binary", [None, Equinox(False, True, None)])
@pytest.mark.slow
def test_equinox(factory, expected, binary):
    params, grads = (eqx.filter(Equinox(*jax.tree.leaves(tree)), eqx.is_array) for tree in (PARAMS, GRADS))
    result = final(factory(0.3, binary=binary), params, grads)
    assert_equal({"bias": result.bias, "layer": {"binary_kernel": result.binary_kernel}}, expected)


def test_orbax_resumes_bit_for_bit(tx, tmp_path):
    step = jax.jit(step_with(tx))

    def run(carry, steps):
        for grads in steps:
            carry = step(*carry, grads)
        return carry

    fresh = PARAMS, tx.init(PARAMS)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", run(fresh, STEPS[:21]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", fresh)
    assert_equal(run(restored, STEPS[21:]), run(fresh, STEPS))
