"""Runs whose gradients change, that start pretrained or at odd scales, with `auto_bamsprod` at its defaults."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from sklearn.datasets import load_digits

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, final, normal, step_with, trajectory

PIXELS, LABELS = map(jnp.asarray, load_digits(return_X_y=True))
PIXELS, EVERY_ROW = PIXELS / 8 - 1, jnp.ones(len(LABELS))
FRESH = {
    "first": {"binary_kernel": normal(0, 64, 64) / 8, "bias": np.zeros(64, np.float32)},
    "second": {"binary_kernel": normal(1, 64, 64) / 8, "bias": np.zeros(64, np.float32)},
    "head": normal(2, 64, 10) / 8,
}


def logits(params, x, quantizer=bo.scaled_sign):
    for layer in (params["first"], params["second"]):
        x = jax.nn.relu(x @ quantizer(layer["binary_kernel"]) + layer["bias"])
    return x @ params["head"]


def fit(tx, params, steps, odds=lambda step: EVERY_ROW, model=logits, seed=0):
    """Trains on digits, each drawn with its odds."""

    def step(carry, index):
        key, chances = jax.random.fold_in(jax.random.key(seed), index), odds(index)
        rows = jax.random.choice(key, len(LABELS), (32,), p=chances / chances.sum())
        loss = lambda p: optax.softmax_cross_entropy_with_integer_labels(model(p, PIXELS[rows]), LABELS[rows]).mean()  # noqa: E731
        return step_with(tx)(*carry, jax.grad(loss)(carry[0])), None

    return jax.lax.scan(step, (params, tx.init(params)), jnp.arange(steps))[0][0]


def accuracy(params, rows=None, model=logits):
    return (model(params, PIXELS).argmax(-1) == LABELS).mean(where=rows)


def adam(steps, rate=0.01):
    return optax.chain(optax.adam(optax.cosine_decay_schedule(rate, steps)), bo.project_latent_weights())


@functools.cache
def converged():
    return fit(adam(1500), FRESH, 1500)


@pytest.mark.parametrize("start", [300, 5000])
def test_steps_recover_within_hundreds_of_steps(start):
    params, time = {"binary_kernel": normal(0, 8, 8) / 3, "bias": np.zeros(64, np.float32)}, np.arange(start + 900)
    spells = [(1, 0), (1e-6, 400), (8, 900), (0.1, 900), (30, 20), (1e30, 1)]  # The factor, and how long it lasts.
    sizes = np.float32([np.where((time >= start) & (time < start + steps), factor, 1) for factor, steps in spells])
    tx = bo.auto_bamsprod(100_000)

    def late_steps(sizes):
        grads = jax.tree.map(lambda w: (normal(1, len(time), *w.shape).T * sizes).T, params)
        state = optax.tree.set(tx.init(params), estimate=jnp.float32(1))
        history, _ = trajectory(tx, params, grads, state)
        return jax.tree.map(lambda w: jnp.abs(jnp.diff(w[-100:], axis=0)).mean(), history)

    for usual, *others in jax.vmap(late_steps)(sizes).values():
        assert min(others) > 0.65 * usual and max(others) < 1.3 * usual


@pytest.mark.parametrize(
    "odds",
    [lambda step: 1.0 * ((LABELS < 5) | (step > 1000)), lambda _: jnp.where(LABELS < 5, 1, 0.004)],
    ids=["late", "rare"],
)
def test_late_and_rare_classes_are_learnt_as_under_adam(odds):
    def mean_accuracy(tx):
        return jax.vmap(lambda seed: accuracy(fit(tx, FRESH, 2000, odds, seed=seed), LABELS >= 5))(jnp.arange(4)).mean()

    assert mean_accuracy(bo.auto_bamsprod(2000)) > max(mean_accuracy(adam(2000)) - 0.02, 0.6)


def test_a_converged_model_keeps_what_it_knew():
    def after_tuning(part):
        return accuracy(
            fit(bo.auto_bamsprod(300), start, 300, lambda _: 1.0 * (jnp.arange(len(LABELS)) // 100 == part))
        )

    assert accuracy(start := converged()) > 0.999
    kept = jax.vmap(after_tuning)(jnp.arange(8))
    assert kept.mean() > 0.96 and kept.min() > 0.9


def test_a_float_model_recovers_from_being_binarized():
    start = fit(adam(600), FRESH, 600, model=functools.partial(logits, quantizer=lambda w: w))
    assert accuracy(start) < 0.95 and accuracy(fit(bo.auto_bamsprod(200), start, 200)) > 0.98


@pytest.mark.filterwarnings("ignore:No parameter is marked binary")
def test_an_adapter_trains_alone():
    def model(adapter, x):
        x = jnp.roll(x, 1, 1)
        return logits(base, x + x @ adapter["a"] @ adapter["b"])

    base, adapter = converged(), {"a": normal(0, 64, 16) / 8, "b": np.zeros((16, 64), np.float32)}
    assert accuracy(adapter, model=model) < 0.7
    assert accuracy(fit(bo.auto_bamsprod(400), adapter, 400, model=model), model=model) > 0.96


@pytest.mark.parametrize("shape", [(16, 4), (16,)])
@pytest.mark.parametrize("scale", [1e-3, 1, 100])
def test_full_precision_weights_train_at_any_scale(scale, shape):
    params, tx = {"w": scale * normal(0, *shape), "binary_kernel": normal(1, 4, 4) / 2}, bo.auto_bamsprod(500)

    def loss(params):
        return jnp.mean((params["w"] / scale - normal(2, *shape)) ** 2)

    step = lambda carry, _: (step_with(tx)(*carry, jax.grad(loss)(carry[0])), None)  # noqa: E731
    assert loss(jax.lax.scan(step, (params, tx.init(params)), length=500)[0][0]) < 0.01


@pytest.mark.parametrize("tx", [bo.auto_bamsprod(50), bo.bamsprod(0.1)])
def test_pruned_weights_stay(tx):
    kept = normal(0, 48, 40) > 0
    found = final(
        tx,
        dict.fromkeys(("binary_kernel", "kernel"), normal(1, 48, 40) / 7 * kept),
        {name: (normal(2, 50, 48, 40) + 1) * kept for name in ("binary_kernel", "kernel")},
    )
    for weights in found.values():
        assert_equal(weights != 0, kept)


@pytest.mark.parametrize("tx", [bo.auto_bamsprod(500), bo.bamsprod(0.02)])
def test_a_bias_whose_gradient_is_rounding_error_stays(tx):
    def model(params, x):
        sums = x @ bo.scaled_sign(params["first"]["binary_kernel"]) + params["first"]["bias"]
        return jax.nn.relu(jax.nn.standardize(sums, 0)) @ params["head"]

    found = fit(tx, {name: FRESH[name] for name in ("first", "head")}, 500, model=model)
    assert accuracy(found, model=model) > 0.95 and 0 < np.abs(found["first"]["bias"]).max() < 0.05


def test_a_layer_with_small_gradients_is_not_taken_for_rounding_error():
    params = {name: {"binary_kernel": normal(0, 8, 8) / 3} for name in "abc"}
    grads = {
        name: {"binary_kernel": normal(1, 9, 8, 8) * np.float32(size)}
        for name, size in zip("abc", (1e-4, 1, 1e9), strict=True)
    }
    moved = jax.tree.map(lambda a, b: np.abs(a - b).mean(), final(bo.bamsprod(0.01), params, grads), params)
    assert moved["a"]["binary_kernel"] > 0.8 * moved["b"]["binary_kernel"] > 0


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("tx", [bo.bamsprod(0.01, weight_decay=0.5), bo.auto_bamsprod(99, weight_decay=0.5)])
def test_weight_decay_shrinks_a_learned_scale(tx, api):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return bln.BinaryDense(4, kernel_quantizer=bln.LearnedScale(parent=None))(x)

    layer = bnn.BinaryLinear(64, 4, kernel_quantizer=bnn.LearnedScale(), rngs=nnx.Rngs(0))
    params = nnx.state(layer) if api == "nnx" else Net().init(jax.random.key(0), PIXELS[:1])
    found = final(tx, params, jax.tree.map(lambda w: np.zeros((20, *w.shape), np.float32), params))
    ((before, after),) = (
        pair for pair in zip(*map(jax.tree.leaves, (params, found)), strict=True) if pair[0].max() < -1
    )
    assert (after < before).all()


def test_a_schedule_gives_only_the_shape():
    low, high = (optax.warmup_cosine_decay_schedule(0, peak, 30, 300) for peak in (2.0**-10, 1.0))
    low, high = (fit(bo.auto_bamsprod(schedule=schedule), FRESH, 300) for schedule in (low, high))
    assert_close(low, high)
    assert accuracy(low) > 0.97


@pytest.mark.parametrize("inner", [optax.adam(0.04), bo.bamsprod(0.04)], ids=["adam", "bamsprod"])
def test_the_finder_suits_another_optimizer_to_fresh_and_converged_weights(inner):
    def with_decay(tx):
        return optax.chain(
            tx, optax.scale_by_schedule(optax.cosine_decay_schedule(1, 300)), bo.project_latent_weights()
        )

    found, few_rows = with_decay(bo.find_learning_rate(inner, 120)), lambda _: 1.0 * (jnp.arange(len(LABELS)) < 100)
    assert accuracy(fit(found, FRESH, 300)) > 0.97
    assert (
        accuracy(fit(found, converged(), 300, few_rows))
        > 0.92
        > accuracy(fit(with_decay(inner), converged(), 300, few_rows))
    )
