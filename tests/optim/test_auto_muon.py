import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bamsprod_optax as bo
from benchmarks.counterexamples import PROBLEMS, play
from tests.helpers import assert_close, assert_equal, final, normal, problem, row, trajectory
from tests.optim import reference

SHAPES = {
    "conv": {"binary_kernel": (3, 3, 4, 12)},
    "wide": {"binary_kernel": (4, 2, 8)},
    "table": {"embedding": (10, 16)},
    "head": {"kernel": (100, 10), "bias": (10,)},
}
PARAMS = jax.tree.map(lambda shape: 0.2 * normal(0, *shape), SHAPES, is_leaf=lambda x: isinstance(x, tuple))
GRADS = jax.tree.map(lambda p: normal(1, 60, *p.shape) + 0.3, PARAMS)


@pytest.mark.parametrize("total", [50, 9000, None])
def test_agrees_with_numpy(total):
    history, state = trajectory(bo.auto_muon(total), PARAMS, GRADS)
    result = row(history, -1) if total else bo.averaged_params(state, row(history, -1))
    table, head = (
        reference.real_rate(w, np.sign(w), 2, 0.02) for w in (PARAMS["table"]["embedding"], PARAMS["head"]["kernel"])
    )
    for (layer, name), options in {
        ("conv", "binary_kernel"): dict(matrix=(36, 12)),
        ("wide", "binary_kernel"): dict(matrix=(8, 8)),
        ("table", "embedding"): dict(rate=table),
        ("head", "kernel"): dict(rate=head),
        ("head", "bias"): dict(rate=0.02),
    }.items():
        steps = np.array(
            list(reference.auto_muon(np.float64(PARAMS[layer][name]), GRADS[layer][name], total, **options))
        )
        assert_close(history[layer][name], steps, 1e-4)
        # Unrolled, the running average weighs step t by t (t + 1) ... (t + 9).
        weights = np.prod(np.arange(1.0, 61)[:, None] + np.arange(10), 1)
        assert_close(result[layer][name], steps[-1] if total else np.average(steps, 0, weights), 1e-4)


@pytest.mark.parametrize("shape", [(600, 620), (620, 600)])
def test_a_large_kernel_is_orthogonalized_in_blocks(shape):
    params, tx = {"binary_kernel": normal(0, *shape)}, bo.scale_by_binary_muon(0.0)
    found = jax.jit(tx.update)(params, tx.init(params), params)[0]["binary_kernel"]
    parts = np.split(np.float64(params["binary_kernel"]), 3, np.argmin(shape))
    blocks = np.concatenate(list(map(reference.orthogonal, parts)), np.argmin(shape))
    assert_close(found, blocks * (620 / 3) ** 0.5 / 2, 1e-3)


def test_links_chain_into_the_whole():
    schedule = optax.join_schedules([optax.linear_schedule(0.2, 1, 4), optax.linear_schedule(1, 0, 95)], [5])
    parts = optax.chain(bo.scale_by_binary_muon(), optax.scale_by_learning_rate(schedule), bo.scale_by_layer_rates())
    assert_close(final(parts, PARAMS, GRADS), final(bo.auto_muon(100), PARAMS, GRADS))


def test_the_scale_of_the_loss_changes_nothing():
    tx = bo.auto_muon(60)
    assert_close(final(tx, PARAMS, jax.tree.map(lambda g: g * 1e6, GRADS)), final(tx, PARAMS, GRADS), 1e-4)


@pytest.mark.parametrize(("total", "size"), [(10, 8), (None, 12)])
def test_bytes_of_state(total, size):
    state = jax.eval_shape(bo.auto_muon(total).init, {"binary_kernel": jnp.zeros((100, 100))})
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) // 10_000 == size


@pytest.mark.parametrize(("value", "message"), [(0.01, "takes no learning rate"), (0, "must lie in")])
def test_total_steps_that_is_no_count(value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bo.auto_muon(value)


def test_the_average_of_an_nnx_model_under_partition():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    # Flax 0.11 cannot hold a masked leaf inside a variable, so the labels replace whole variables.
    labels = lambda p: nnx.map_state(lambda path, _: path[-1], p)  # noqa: E731
    tx = optax.partition({"kernel": optax.chain(optax.sgd(1.0), bo.track_average(0)), "bias": optax.sgd(1.0)}, labels)
    optimizer, start = nnx.Optimizer(model, tx, wrt=nnx.Param), np.array(model.kernel[...])
    assert_equal(bo.averaged_params(optimizer.opt_state, nnx.state(model)), nnx.state(model))
    for _ in range(3):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    nnx.update(model, bo.averaged_params(optimizer.opt_state, nnx.state(model)))
    assert_close(nnx.state(model), {"kernel": start - 2, "bias": np.full(2, -3)})


def test_an_average_that_is_missing_or_of_other_parameters_is_refused():
    params, _ = problem()
    for total, given, message in ((5, params, "holds no average"), (None, {"params": params}, "`params` lacks")):
        with pytest.raises(ValueError, match=message):
            bo.averaged_params(bo.auto_muon(total).init(params), given)


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_converges_where_adam_does_not(name, size):
    steps = 1_000_000
    annealed, _, regret = play(bo.auto_muon(steps), PROBLEMS[name], size, steps)
    last, state, _ = play(bo.auto_muon(), PROBLEMS[name], size, steps)
    assert annealed.max() < 0 and bo.averaged_params(state, {"binary_kernel": last})["binary_kernel"].max() < 0
    assert regret[-1] < regret[steps // 10]


def test_an_orthogonalized_kernel_does_not_escape_a_counterexample():
    """The limit that docs/auto.md states."""
    task = PROBLEMS["Reddi et al."]
    grads = jax.vmap(lambda t: task.gradient(t, 64).reshape(8, 8))(jnp.arange(20_000))
    weights = final(bo.auto_muon(20_000), {"binary_kernel": jnp.ones((8, 8))}, {"binary_kernel": grads})
    assert np.mean(weights["binary_kernel"] > 0) > 0.5
