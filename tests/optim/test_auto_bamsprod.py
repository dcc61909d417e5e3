"""The rule of `auto_bamsprod` and its transformations, against NumPy and Optax."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import bamsprod_optax as bo
from tests.helpers import assert_close, assert_equal, final, normal, problem, row, step_with, trajectory
from tests.optim import reference

SHAPES = {
    "conv": {"binary_kernel": (3, 3, 4, 12)},
    "wide": {"binary_kernel": (80, 130)},
    "tall": {"binary_kernel": (130, 80)},
    "table": {"embedding": (40, 16)},
    "vocabulary": {"embedding": (140, 8)},
    "head": {"kernel": (100, 10), "bias": (10,)},
}
PARAMS = jax.tree.map(lambda shape: 0.1 * normal(0, *shape), SHAPES, is_leaf=lambda x: isinstance(x, tuple))
GRADS = jax.tree.map(lambda p: normal(1, 60, *p.shape) + 0.3 * np.sign(normal(4, *p.shape)), PARAMS)
GRADS["table"]["embedding"][:, 10:] *= normal(2, 60, 30, 1) > 1
GRADS["conv"]["binary_kernel"] = np.float32(np.where(normal(3, 60, 3, 3, 4, 12) > 2.3, 50, -1))  # rare large gradients


def kernel(values):
    return {"binary_kernel": values}


def update(tx, gradients, params=None):
    params = gradients if params is None else params
    return jax.jit(tx.update)(gradients, tx.init(params), params)[0]


@pytest.mark.parametrize(("total", "decay"), [(50, 0.0), (9000, 0.1), (None, 0.0)])
def test_agrees_with_numpy(total, decay):
    history, _ = trajectory(bo.auto_bamsprod(total, weight_decay=decay), PARAMS, GRADS)
    weights, grads, flags = map(jax.tree.leaves, (PARAMS, GRADS, bo.binary_mask(PARAMS)))
    expected = zip(*reference.auto_bamsprod(weights, grads, total, flags, decay), strict=True)
    assert_close(jax.tree.leaves(history), list(map(np.array, expected)), 5e-3)


def test_the_finder_agrees_with_numpy():
    grads = jax.tree.map(lambda g: ((g.T + 0.6) * np.float32([1, 1, 1, 1, 1e6, 1, 0.1] + [1] * 53)).T, GRADS)
    history, _ = trajectory(bo.find_learning_rate(optax.sign_sgd(0.1)), PARAMS, grads)
    weights, finder, factors = list(map(np.float64, jax.tree.leaves(PARAMS))), reference.Finder(), []
    for now in zip(*map(np.float64, jax.tree.leaves(grads)), strict=True):
        factors.append(f := finder(now, weights, steps := [-0.1 * np.sign(g) for g in now]))
        flags = jax.tree.leaves(bo.binary_mask(PARAMS))
        weights = [w + f * max(f, 0.25) ** b * step for w, step, b in zip(weights, steps, flags, strict=True)]
    growth = np.exp(np.diff(np.log(factors)))
    assert growth.max() == pytest.approx(1.5) and ((growth > 1) & (growth < 1.4)).any()
    assert_close(jax.tree.leaves(row(history, -1)), weights, 1e-3)


@pytest.mark.slow
def test_a_few_entries_of_a_large_table_do_not_set_the_rate():
    """One row, which the sample hits, has a steady gradient. The kernel's is noise that outweighs it."""
    params = {"binary_kernel": np.zeros((64, 64), np.float32), "table": np.zeros((20_000, 8), np.float32)}
    table = jnp.zeros((20_000, 8)).at[0].set(1)

    def step(carry, noise):
        grads = {"binary_kernel": noise + 30 * carry[0]["binary_kernel"], "table": table}
        return step_with(tx)(*carry, grads), None

    tx = bo.find_learning_rate(optax.adam(0.1))
    state = jax.lax.scan(step, (params, tx.init(params)), normal(0, 100, 64, 64))[0][1]
    assert optax.tree.get(state, "estimate") < 0.2


@pytest.mark.slow
def test_many_equal_leaves_step_as_each_does_alone():
    params = [kernel(normal(seed, 6, 4) / (seed + 3)) | {"bias": normal(seed, 4)} for seed in range(27)]
    grads = [jax.tree.map(lambda p, s=seed: normal(s, 5, *p.shape) * 1.1**s, leaf) for seed, leaf in enumerate(params)]
    tx = optax.chain(bo.scale_by_running_max(), bo.orthogonalize(), bo.scale_by_layer_rates())
    alone = jax.jit(lambda params, grads: final(tx, params, grads))
    assert_close(final(tx, params, grads), list(map(alone, params, grads)), 1e-4)


@pytest.mark.slow
def test_many_equal_leaves_are_compiled_together():
    def count(leaves, operation):
        params, tx = [kernel(jnp.ones((4, 4)))] * leaves, bo.auto_bamsprod(10)
        return jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text().count(f" {operation}(")

    assert 0 < count(24, "sqrt") < 2 * count(1, "sqrt")


def test_even_two_equal_matrices_share_their_products():
    def products(leaves):
        updates, tx = [jnp.ones((4, 4))] * leaves, bo.orthogonalize()
        return set(re.findall(r"dot_general.*-> (.*)", jax.jit(tx.update).lower(updates, tx.init(updates)).as_text()))

    assert all(shape.startswith("tensor<2x") for shape in products(2)) and products(2) != products(1)


def test_the_running_maximum_is_optaxs_amsgrad_while_the_second_moment_rises():
    params, grads = np.zeros(8, np.float32), np.float32(normal(0, 8) * 1.2 ** np.arange(20)[:, None])
    assert_close(final(bo.scale_by_running_max(), params, grads), final(optax.scale_by_amsgrad(), params, grads), 1e-3)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (2, 3, 4, 8)])
def test_orthogonalize_evens_out_singular_values_and_keeps_the_norm(shape):
    u = normal(0, *shape) + 1
    found = update(bo.orthogonalize(), kernel(u), kernel(u * 0))["binary_kernel"]
    before, after = (np.linalg.svd(np.reshape(x, (-1, shape[-1])), compute_uv=False) for x in (u, found))
    assert before[0] / before[-1] > 5 and after[0] / after[-1] < 2
    assert_close(np.linalg.norm(after), np.linalg.norm(before), 1e-3)
    assert_close(update(bo.orthogonalize(0.0), kernel(u), kernel(u * 0)), kernel(u))


def test_a_vocabularys_table_is_orthogonalized_only_on_request_and_a_stack_is_no_table():
    u = {"table": normal(0, 200, 8) + 1, "binary_kernel": normal(0, 200, 8) + 1, "stack": normal(0, 25, 8, 8) + 1}
    usual, every = (update(bo.orthogonalize(mask=mask, stacked={"stack": 1}), u) for mask in (None, True))
    assert_close(usual, every | {"table": u["table"]})
    assert all(np.abs(every[name] - u[name]).max() > 0.5 for name in u)


def test_the_orthogonal_factor_fades_while_large_entries_carry_the_update():
    u = 0.1 * normal(0, 8, 8)
    u[0, 0] = 2
    history, _ = trajectory(bo.orthogonalize(0.5, max_burst=1.4), kernel(u * 0), kernel(np.tile(u, (30, 1, 1))))
    bursts = np.sum(u**4) / np.sum(u**2) * (1 - 0.98 ** np.arange(30))
    weights = 0.5 * np.clip((1.4 - bursts) / 0.35, 0, 1)
    assert weights[0] == 0.5 and weights[-1] == 0
    assert_close(history, kernel(np.cumsum([reference.blend(u, weight) for weight in weights], 0)), 1e-3)


def test_a_vanishing_update_stays_finite_and_small():
    sizes = np.float32(10.0 ** -np.arange(0, 45, 0.25))[:, None, None]
    found = update(bo.orthogonalize(stacked=1), kernel(sizes * normal(0, 8, 8)))["binary_kernel"]
    assert (np.abs(found) <= 10 * sizes).all() and (np.abs(found[:40]).max((1, 2)) > sizes[:40].ravel()).all()


@pytest.mark.slow
def test_the_band_on_the_running_maximum_is_bamsprod():
    params, grads = problem()
    banded = bo.with_band(bo.scale_by_running_max(), 0.3)
    tx = optax.chain(banded, optax.scale_by_learning_rate(0.3), bo.project_latent_weights(), bo.track_flips())
    history, state = trajectory(tx, params, grads)
    leaf = params["layer"]["binary_kernel"], np.float64(grads["layer"]["binary_kernel"])
    assert_close(
        history["layer"]["binary_kernel"], np.array(list(reference.bamsprod(*leaf, 0.3, band_rate=0.08))), 1e-4
    )
    assert state[0].own_moments is None and bo.metrics(row(history, -1), state)["layer/band_binds"] > 0


def test_the_band_on_another_direction_and_with_other_edges():
    g = np.float32([1, 2, 10, 0.1])
    tx = bo.with_band(optax.scale_by_sign(), 0.01, edges=lambda closure, rate: (0.1, 2.0))
    clipped = np.clip(g**2, 0.1 * np.mean(g**2), np.maximum(2 * np.mean(g**2), g**2))
    assert_close(
        update(tx, kernel(g) | {"bias": g}, kernel(g / 20) | {"bias": g}), kernel(g / clipped**0.5) | {"bias": g / g}
    )


def test_the_direction_must_be_told_the_rate():
    with pytest.raises(TypeError, match="learning_rate"):
        bo.scale_by_bamsprod()


def test_rates_without_their_box_and_a_projection_with_a_bound():
    params, steps = kernel(np.full((16, 4), 0.25, np.float32)), kernel(np.full((16, 4), 100, np.float32))
    assert_close(update(bo.scale_by_layer_rates(), steps, params), kernel(np.full((16, 4), 0.25)))
    assert_close(update(bo.scale_by_layer_rates(box=None), steps, params), kernel(np.full((16, 4), 100 * 0.18 / 4)))
    assert_close(update(bo.project_latent_weights(relative_bound=3), steps, params), kernel(np.full((16, 4), 0.5)))
    assert_close(update(bo.project_latent_weights(bound=0.3), steps, params), kernel(np.full((16, 4), 0.05)))


def test_a_schedule_of_ones_own_and_a_mask():
    params, grads = problem()
    own = bo.auto_bamsprod(schedule=lambda step: 0.003 / jnp.sqrt(1 + step / 300))
    assert_close(final(own, params, grads), final(bo.auto_bamsprod(), params, grads), 1e-4)
    still = jax.tree.map(np.zeros_like, grads)
    found = final(bo.auto_bamsprod(40, weight_decay=0.5, mask=bo.binary_mask), params, still)
    assert_equal(found["bias"], params["bias"])
    assert (np.abs(found["layer"]["binary_kernel"]) < np.abs(params["layer"]["binary_kernel"])).all()


@pytest.mark.slow
def test_rate_factor_multiplies_the_step_and_metrics_show_the_rate():
    params, grads = problem()
    whole, third = (update(bo.auto_bamsprod(40, rate_factor=x), row(grads, 0), params)["bias"] for x in (3, 1))
    assert_close(whole, 3 * third, 1e-7)
    history, state = trajectory(bo.auto_bamsprod(50, rate_factor=0.5), params, jax.tree.map(np.abs, grads))
    found = jax.jit(bo.metrics)(row(history, -1), state)
    assert 0.02 < found["found_factor"] <= 1
    assert_close(found["rate_factor"] / found["found_factor"], 0.5 * optax.cosine_decay_schedule(1, 35)(24))


@pytest.mark.slow
def test_a_run_made_longer_warms_up_again():
    ones, short, long = np.ones(200, np.float32), bo.scale_by_auto_schedule(100), bo.scale_by_auto_schedule(400)
    for done in (90, 100, 130):
        history, state = trajectory(short, 0.0, ones[:done])
        factors = -np.diff(trajectory(long, history[-1], ones, state)[0], prepend=np.array(history[-2:]))
        assert_close(np.diff(factors).max(), 1 / 20, 1e-4)
        assert_close(factors[-1], optax.cosine_decay_schedule(1, 280)(done + 199 - 120), 1e-4)


def test_nothing_moves_after_the_last_step():
    params, grads = problem()
    history, _ = trajectory(bo.auto_bamsprod(30, weight_decay=0.1), params, grads)
    assert_equal(row(history, -1), row(history, 29))


@pytest.mark.parametrize(
    ("options", "size"), [({}, 12), (dict(total_steps=9), 8), (dict(total_steps=9, mu_dtype="bfloat16"), 6)]
)
def test_bytes_of_state(options, size):
    state = jax.eval_shape(bo.auto_bamsprod(**options).init, kernel(jnp.zeros((1000, 1000))))
    assert round(sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / 1e6, 2) == size


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: bo.auto_bamsprod(0.01), "takes no learning rate"),
        (lambda: bo.auto_bamsprod(optax.constant_schedule(0.01)), "takes no learning rate"),
        (lambda: bo.auto_bamsprod(10, schedule=optax.constant_schedule(1)), "only one"),
        (lambda: bo.auto_bamsprod(10, weight_decay=-1), "`weight_decay` is -1"),
        (lambda: bo.auto_bamsprod(schedule=0.01), "must be a function of the step"),
        (lambda: bo.auto_bamsprod(schedule=optax.constant_schedule(0)), "peak` is 0"),
        (lambda: bo.find_learning_rate(optax.adam), "must be a transformation"),
        (lambda: bo.scale_by_running_max(max_ratio=0.5), "`max_ratio` is 0.5"),
        (lambda: bo.orthogonalize(1.5), "`share` is 1.5"),
        (lambda: bo.orthogonalize(block_size=0), "`block_size` is 0"),
        (lambda: bo.project_latent_weights(bound=0), "`bound` is 0"),
        (lambda: bo.scale_by_running_max(nu_dtype=jnp.bfloat16), "rounds away"),
        (lambda: bo.scale_by_running_max(b2=0.9, nu_dtype=jnp.float16), "range of float32"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
