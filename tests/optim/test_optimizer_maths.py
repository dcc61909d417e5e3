import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bamsprod_optax as bo
from benchmarks.counterexamples import MORE_PROBLEMS, PROBLEMS, play
from tests.helpers import assert_close, assert_equal, final, problem, row, signs, trajectory
from tests.optim import reference

PARAMS, GRADS = problem(400)
W, G = (np.float64(tree["layer"]["binary_kernel"]) for tree in (PARAMS, GRADS))
BIAS, BIAS_G = np.float64(PARAMS["bias"]), np.float64(GRADS["bias"])


def kernel_history(tx):
    return trajectory(tx, PARAMS, GRADS)[0]["layer"]["binary_kernel"]


@pytest.mark.parametrize(
    ("lr", "ours", "theirs"),
    [
        (0.1, {}, {"band_rate": 0.08}),
        (0.3, {"band_rate": 1.0, "min_learning_rate": 0.1}, {"band_rate": 1.0, "min_lr": 0.1}),
        (0.05, {"band_rate": 0.5, "weight_decay": 0.1}, {"band_rate": 0.5, "decay": 0.1}),
        (
            optax.cosine_decay_schedule(0.2, 400),
            schedules := {"b1": optax.linear_schedule(0.9, 0.3, 300), "band_rate": optax.linear_schedule(0, 1, 200)},
            schedules,
        ),
    ],
    ids=["defaults", "ceiling", "decay", "schedules"],
)
def test_agrees_with_numpy_while_the_band_matters(lr, ours, theirs):
    expected = np.array(list(reference.bamsprod(W, G, lr, **theirs)))
    assert_close(kernel_history(bo.bamsprod(lr, **ours)), expected, 2e-4)
    without_band = np.array(list(reference.bamsprod(W, G, lr, **theirs | {"band_rate": 0})))
    assert np.abs(expected - without_band).max() > 0.1


def test_agrees_with_numpy_to_rounding_in_float64():
    with jax.enable_x64() if hasattr(jax, "enable_x64") else jax.experimental.enable_x64():
        history, _ = trajectory(bo.bamsprod(0.1, band_rate=0.3), {"binary_kernel": W}, {"binary_kernel": G})
        assert_close(
            history["binary_kernel"], np.array(list(reference.bamsprod(W, G, 0.1, band_rate=0.3, float32=False))), 1e-11
        )


def test_real_leaves_get_amsgrad_at_their_own_rate_and_no_clipping():
    history, _ = trajectory(bo.bamsprod(0.5, real_learning_rate=0.02), PARAMS, GRADS)
    assert_close(history["bias"], np.array(list(reference.amsgrad(BIAS, BIAS_G, 0.02))), 1e-4)
    assert np.abs(history["bias"]).max() > 1


def test_is_amsgrad_with_no_binary_leaf():
    with pytest.warns(UserWarning, match="No parameter is marked binary"):
        history = kernel_history(bo.bamsprod(0.02, b2=0.9, binary=False))
    assert_close(history, np.array(list(reference.amsgrad(W, G, 0.02, b2=0.9))), 1e-4)


def test_decay_follows_its_mask():
    result = final(bo.bamsprod(0.02, band_rate=0, weight_decay=0.5, mask={"bias": True, "layer": False}), PARAMS, GRADS)
    assert_close(result["bias"], list(reference.amsgrad(BIAS, BIAS_G, 0.02, decay=0.5))[-1], 1e-4)
    assert_close(result["layer"]["binary_kernel"], list(reference.bamsprod(W, G, 0.02, band_rate=0))[-1], 1e-4)


@pytest.mark.slow
def test_parts_chain_into_the_whole():
    parts = optax.chain(
        bo.scale_by_bamsprod(learning_rate=0.1), optax.scale_by_learning_rate(0.1), bo.project_latent_weights()
    )
    assert_close(final(parts, PARAMS, GRADS), final(bo.bamsprod(0.1), PARAMS, GRADS))


def test_the_scale_of_the_loss_changes_nothing():
    tx = bo.bamsprod(0.1, eps=0.0)
    assert_close(final(tx, PARAMS, jax.tree.map(lambda g: g * 1024, GRADS)), final(tx, PARAMS, GRADS))


@pytest.mark.parametrize("lr", [0.01, 1.0, 100.0])
def test_weights_never_leave_the_box(lr):
    assert np.abs(kernel_history(bo.bamsprod(lr))).max() == 1


@pytest.mark.parametrize(("dtype", "size"), [(None, 12), (jnp.bfloat16, 10)])
def test_bytes_of_state(dtype, size):
    def state_bytes(count):
        state = bo.bamsprod(0.1, mu_dtype=dtype).init({"binary_kernel": jnp.zeros(count)})
        return sum(leaf.nbytes for leaf in jax.tree.leaves(state))

    assert state_bytes(1100) - state_bytes(100) == 1000 * size
    assert state_bytes(0) < 64


@pytest.mark.slow
def test_a_bfloat16_first_moment_stays_close():
    assert_close(
        final(bo.bamsprod(0.01, mu_dtype=jnp.bfloat16), PARAMS, GRADS), final(bo.bamsprod(0.01), PARAMS, GRADS), 0.02
    )


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (bo.bop(0.01, 0.05, 0.1), dict(gamma=0.05, threshold=0.1)),
        (bo.bop2(0.01, 0.05, 0.2, 0.02), dict(gamma=0.05, threshold=0.2, sigma=0.02)),
    ],
    ids=["bop", "bop2"],
)
def test_bop_flips_as_numpy_does_and_leaves_the_rest_to_adam(tx, options):
    history, _ = trajectory(tx, {**PARAMS, "layer": {"binary_kernel": signs(W)}}, GRADS)
    expected = np.array(list(reference.bop(signs(W), G, **options)))
    assert np.count_nonzero(np.diff(expected, axis=0)) > 100
    assert_equal(history["layer"]["binary_kernel"], expected)
    assert_close(row(history["bias"], -1), final(optax.adam(0.01), PARAMS, GRADS)["bias"], 1e-4)


@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_converges_where_adam_does_not(name, size):
    task, steps = PROBLEMS[name], 1_000_000

    def rate(step):
        return 2 / jnp.sqrt(step + 1.0)

    adam = optax.chain(optax.adam(rate, task.b1, task.b2), bo.project_latent_weights())
    wrong, _, stuck = play(adam, task, size, steps)
    right, state, regret = play(bo.bamsprod(rate, task.b1, task.b2), task, size, steps)
    assert wrong.min() > 0 > right.max()
    assert regret[-1] < regret[steps // 10] and regret[-1] < stuck[-1] / 2
    assert (bo.metrics({"binary_kernel": right}, state)["binary_kernel/band_lower"] > 0) == (size > 1)


@pytest.mark.parametrize("shape", [(64,), (8, 8)], ids=["vector", "kernel"])
@pytest.mark.parametrize("name", [*PROBLEMS, *MORE_PROBLEMS])
@pytest.mark.slow
def test_auto_bamsprod_converges_where_adam_does_not(name, shape):
    steps, factor = 100_000, 8 if name == "Reddi et al." else 1  # Its mean gradient is 1% of a small one.
    weights, _, regret = play(
        bo.auto_bamsprod(steps, rate_factor=factor), (PROBLEMS | MORE_PROBLEMS)[name], shape, steps
    )
    assert weights.max() < 0 and regret[-1] < regret[steps // 2]  # The rate may still be rising before that.
