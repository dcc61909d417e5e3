"""Spikes, stacks and pretrained weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, final, normal, row, trajectory
from tests.optim import reference

LARGEST = float(np.finfo(np.float32).max)
EVERY = {
    "bamsprod": bo.bamsprod(0.01),
    "auto_bamsprod": bo.auto_bamsprod(),
    "bop": bo.bop(0.01),
    "bop2": bo.bop2(0.01),
}
every = pytest.mark.parametrize("tx", EVERY.values(), ids=EVERY)


def kernel(values):
    return {"binary_kernel": values}


@pytest.mark.slow
def test_outliers_do_not_lift_the_level():
    calm = normal(0, 70, 16, 16)
    spiked = np.tile(calm, (6, 1, 1, 1))
    for run, (step, where, size) in enumerate(
        [(5, (0, 0), 1e3), (0, (0, 0), 1e4), (5, (0, 0), 1e19), (5, (0, 0), LARGEST), (40, (3,), 1e6)], 1
    ):
        spiked[(run, step, *where)] = size
    params = kernel(0.02 * normal(1, 16, 16))
    history, state = jax.vmap(lambda grads: trajectory(bo.bamsprod(0.01), params, kernel(grads)))(spiked)
    level = state[0].band.level[:, 0]
    # A spike is scaled down to 10 times the largest usual gradient, and that much of it counts.
    assert_close(level[1:5] / level[0], np.ones(4), 0.1)
    assert level[5] < 1.5 * level[0]
    expected = list(reference.bamsprod(params["binary_kernel"], np.float64(spiked[2]), 0.01, band_rate=0.08))
    assert_close(history["binary_kernel"][2], np.array(expected))


@pytest.mark.slow
def test_outliers_are_found_at_every_scale():
    random = np.random.default_rng(0)
    grads = np.float32(2 ** (np.arange(-30.0, 30, 0.25)[:, None] + random.uniform(-12, 12, (240, 40))))
    grads[:, :4], grads[:, 4:8] = 0, grads[:, 4:8] * 16
    params = kernel(np.float32(random.uniform(-1, 1, grads.shape)))
    _, state = trajectory(bo.bamsprod(0.01, b2=0.0, stacked=1), params, kernel(grads[None]))
    peak = np.float64(grads) ** 2
    usual = 2 ** np.ceil(np.log2(np.sort(peak)[:, [-1 - 36 // 8]]))
    np.testing.assert_allclose(state[0].band.level, np.where(peak <= 64 * usual, peak, 0).mean(1), 1e-5)


@every
@pytest.mark.slow
def test_no_finite_gradient_gives_nan(tx):
    grads = np.tile(normal(0, 40, 4, 4), (4, 1, 1, 1))
    grads[0, 0, 0, 0], grads[1, 3], grads[2], grads[3, ::2] = LARGEST, 1e20, grads[2] * 1e-30, LARGEST
    grads[3, 1::2] = -LARGEST
    params = kernel(normal(1, 4, 4) / 4) | {"bias": np.zeros(4, np.float32)}

    def run(grads):
        history, state = trajectory(tx, params, kernel(grads) | {"bias": grads[:, 0]})
        return history, bo.metrics(row(history, -1), state), state

    *finite, state = jax.vmap(run)(grads)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(finite))
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(state))


@pytest.mark.slow
def test_auto_bamsprod_forgets_a_spike():
    grads = normal(0, 600, 16, 16) - 0.3 * np.sign(normal(2, 16, 16))
    grads[5, 0, 0] = 1e12
    weights = final(bo.auto_bamsprod(600), kernel(0.02 * normal(1, 16, 16)), kernel(np.float32(grads)))["binary_kernel"]
    assert np.mean(np.sign(weights) == np.sign(normal(2, 16, 16))) > 0.95


def model_of(stack, head):
    return {"blocks": stack, "head": kernel(head)}


STACK = model_of(
    kernel(0.1 * normal(0, 2, 8, 4) * np.float32([[[1]], [[8]]])) | {"bias": normal(1, 2, 4)}, normal(2, 4, 3)
)
STACK_GRADS = jax.tree.map(lambda p: normal(3, 70, *p.shape), STACK)
STACK_GRADS["blocks"]["binary_kernel"][:, 1] /= 100


@pytest.mark.parametrize(
    "make",
    [lambda **o: bo.bamsprod(0.3, **o), lambda **o: bo.auto_bamsprod(100, **o)],
)
@pytest.mark.slow
def test_stacked_layers_train_and_report_as_separate_ones(make):
    def apart(tree, axis):
        return tree | {
            "blocks": [jax.tree.map(lambda x, i=i: np.take(np.array(x), i, axis), tree["blocks"]) for i in range(2)]
        }

    def run(params, grads, **options):
        history, state = trajectory(optax.chain(make(**options), bo.track_flips()), params, grads)
        return row(history, -1), jax.jit(lambda *both: bo.metrics(*both, **options))(row(history, -1), state)

    weights, found = run(STACK, STACK_GRADS, stacked={"blocks": 1})
    expected, separate = run(apart(STACK, 0), apart(STACK_GRADS, 1))
    assert_close(apart(weights, 0), expected, 1e-4)
    assert_close({key.replace("[", "/").replace("]", ""): value for key, value in found.items()}, separate, 1e-4, 1e-3)
    mixed = final(make(), STACK, STACK_GRADS)["blocks"]["binary_kernel"]
    assert np.abs(mixed - weights["blocks"]["binary_kernel"]).max() > 0.05


def test_ways_to_give_stacked():
    def layers(params, stacked):
        return optax.tree.get(bo.bamsprod(0.1, stacked=stacked).init(params), "binary").tolist()

    assert layers(STACK, lambda params: {"blocks": 1, "head": 0}) == [0, 2, 1]
    assert layers(STACK["blocks"], 1) == [0, 2]
    assert layers(kernel(np.ones((2, 3, 4, 5), np.float32)), 2) == [6]


@pytest.mark.parametrize(
    ("stacked", "message"),
    [(1, "'head/binary_kernel'.*no such stack"), ({"blocks": 3}, "no such stack"), ({"block": 1}, "names 'block'")]
    + [({"blocks": -1}, "no such stack"), (1.0, "must hold Python ints")],
)
def test_stacked_that_does_not_fit(stacked, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bo.bamsprod(0.1, stacked=stacked).init(STACK)


def test_a_state_of_other_stacking_is_refused_and_the_cure_works():
    tx, state = bo.bamsprod(0.1, stacked={"blocks": 1}), bo.bamsprod(0.1).init(STACK)
    for call in (lambda: tx.update(STACK, state, STACK), lambda: bo.metrics(STACK, tx.init(STACK))):
        with pytest.raises(ValueError, match="Pass the `stacked=` that made the state"):
            call()
    cured = bo.migrate_state(state, tx.init(STACK))
    assert_equal(*(jax.jit(tx.update)(STACK, each, STACK)[0] for each in (cured, tx.init(STACK))))


@pytest.mark.parametrize("tx", [*EVERY.values(), optax.chain(optax.adam(0.1), bo.project_latent_weights())])
@pytest.mark.slow
def test_a_step_with_no_gradient_changes_no_weight(tx):
    params = kernel([3 * normal(0, 16, 8), np.float32([0, 0.2, -7])])
    assert_equal(final(tx, params, jax.tree.map(lambda p: np.zeros((2, *p.shape), p.dtype), params)), params)


@pytest.mark.parametrize(
    "tx",
    [
        bo.bamsprod(0.1),
        bo.auto_bamsprod(),
        bo.bop(0.1, 0.1),
        optax.chain(optax.adam(0.1), bo.project_latent_weights()),
    ],
)
@pytest.mark.slow
def test_weights_that_start_where_the_sign_has_no_gradient_still_learn(tx):
    target, params = np.sign(normal(0, 16, 8)), kernel(np.clip(1.5 * normal(1, 16, 8), -2, 2))

    def step(carry, key):
        noisy = jax.random.normal(key, target.shape) - target
        grads = jax.grad(lambda p: jnp.sum(bo.ste_sign(p["binary_kernel"]) * noisy))(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, tx.init(params)), jax.random.split(jax.random.key(0), 1500))
    assert np.mean(np.sign(params["binary_kernel"]) == target) > 0.9  # A quarter start wrong, with no gradient.


def test_pretrained_weights_move_by_a_step_and_only_inward():
    tx, params = bo.bamsprod(0.01), kernel(np.float32([3, 3, -3, -3]))
    assert_close(final(tx, params, kernel(np.float32([[1, -1, 1, -1]]))), kernel(np.array([2.99, 3, -3, -2.99])))


@pytest.mark.parametrize("make", [bo.bop, bo.bop2])
@pytest.mark.slow
def test_bop_flips_a_ternary_kernel_and_keeps_its_zeros_and_scale(make):
    layer = bnn.BinaryLinear(16, 8, kernel_quantizer=bo.ternary, input_quantizer=None, use_bias=False, rngs=nnx.Rngs(0))
    before = layer(jnp.eye(16))
    nnx.Optimizer(layer, make(0.01, 0.5), wrt=nnx.Param).update(layer, nnx.grad(lambda m: m(jnp.eye(16)).sum())(layer))
    assert_close(layer(jnp.eye(16)), -np.abs(before))


def test_bop_flips_a_zero():
    assert final(bo.bop(0.01), kernel(np.zeros(2, np.float32)), kernel(np.float32([[1, -1]])))["binary_kernel"][0] < 0
