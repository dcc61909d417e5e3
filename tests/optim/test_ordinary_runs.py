"""Runs whose gradients change, that start pretrained or at odd scales, with `auto_bamsprod` at its defaults."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from benchmarks import probes
from benchmarks.probes import FRESH, PIXELS, accuracy, adam, converged, fit, logits
from tests.helpers import assert_close, assert_equal, final, normal

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("start", [300, 5000])
def test_steps_recover_within_hundreds_of_steps(start):
    ratios = probes.recovery(bo.auto_bamsprod, start)
    assert ratios.min() > 0.6 and ratios.max() < 1.3


@pytest.mark.parametrize("odds", [lambda step: step > 1000, lambda _: 0.02], ids=["late", "rare"])
def test_late_and_rare_classes_are_learnt_as_under_adam(odds):
    assert probes.rare_accuracy(bo.auto_bamsprod, odds) > max(probes.rare_accuracy(adam, odds) - 0.02, 0.85)


def test_a_converged_model_keeps_what_it_knew():
    kept = probes.kept_accuracy(bo.auto_bamsprod, 102)
    assert accuracy(converged()) > 0.999 and kept.mean() > 0.975 and np.quantile(kept, 0.1) > 0.96


def test_a_float_model_recovers_from_being_binarized():
    start = fit(adam, FRESH, 600, model=functools.partial(logits, quantizer=lambda w: w))
    assert accuracy(start) < 0.95 and accuracy(fit(bo.auto_bamsprod, start, 200)) > 0.98


@pytest.mark.filterwarnings("ignore:No parameter is marked binary")
def test_an_adapter_trains_alone():
    def model(adapter, x):
        x = jnp.roll(x, 1, 1)
        return logits(base, x + x @ adapter["a"] @ adapter["b"])

    base, adapter = converged(), {"a": normal(0, 64, 16) / 8, "b": np.zeros((16, 64), np.float32)}
    assert accuracy(adapter, model=model) < 0.7
    assert accuracy(fit(bo.auto_bamsprod, adapter, 400, model=model), model=model) > 0.96


@pytest.mark.parametrize("shape", [(16, 4), (16,)])
@pytest.mark.parametrize("scale", [100, 1e-3])
def test_full_precision_weights_train_at_any_scale(scale, shape):
    assert probes.relative_error(bo.auto_bamsprod, scale, shape) < 0.005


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


@pytest.mark.parametrize("make", [bo.auto_bamsprod, lambda _: bo.bamsprod(0.02)])
def test_a_bias_whose_gradient_is_rounding_error_stays(make):
    assert 0 < probes.bias_drift(make) < 0.1  # Full steps take it past 1.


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
    low, high = (fit(lambda _, s=schedule: bo.auto_bamsprod(schedule=s), FRESH, 300) for schedule in (low, high))
    assert_close(low, high)
    assert accuracy(low) > 0.97


@pytest.mark.parametrize("inner", [optax.adam(0.04), bo.bamsprod(0.04)], ids=["adam", "bamsprod"])
def test_the_finder_suits_another_optimizer_to_fresh_and_converged_weights(inner):
    def with_decay(tx):
        return lambda steps: optax.chain(
            tx, optax.scale_by_schedule(optax.cosine_decay_schedule(1, steps)), bo.project_latent_weights()
        )

    found = with_decay(bo.find_learning_rate(inner))
    assert accuracy(fit(found, FRESH, 400)) > 0.97
    assert probes.kept_accuracy(found).mean() > 0.95 > probes.kept_accuracy(with_decay(inner)).mean()
