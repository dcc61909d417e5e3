"""Each finding, on a network trained on digits and broken in that one way."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from sklearn.datasets import load_digits

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import normal
from tests.models import Wired

X, Y = load_digits(return_X_y=True)
X = np.float32(X / 8 - 0.6)
ROWS = np.random.RandomState(0).randint(len(X), size=(150, 64))
SAMPLE = X[ROWS[:4].ravel()]


class Model(nnx.Module):
    def __init__(self, between=lambda x: x, momentum=0.9):
        rngs = nnx.Rngs(0)
        self.first = bnn.BinaryLinear(64, 64, use_bias=False, input_quantizer=None, rngs=rngs)
        self.second = bnn.BinaryLinear(64, 10, use_bias=False, rngs=rngs)
        self.norm1, self.norm2 = (nnx.BatchNorm(width, momentum=momentum, rngs=rngs) for width in (64, 10))
        self.between = between

    def __call__(self, x):
        return self.norm2(self.second(self.between(self.norm1(self.first(x)))))


def findings(model, tx=None):
    tx = tx or bo.bamsprod(optax.cosine_decay_schedule(0.01, 150))
    optimizer = nnx.Optimizer(model, optax.chain(tx, bo.track_flips()), wrt=nnx.Param)

    @nnx.scan(in_axes=(nnx.Carry, 0, 0), out_axes=nnx.Carry)
    def train(carry, x, y):
        model, optimizer = carry
        optimizer.update(
            model, nnx.grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(model)
        )
        return carry

    train((model, optimizer), X[ROWS], Y[ROWS])
    return bnn.diagnose(model, SAMPLE, opt_state=optimizer)


def kinds(diagnosis):
    return {(finding.kind, finding.layer) for finding in diagnosis}


@pytest.mark.slow
def test_a_healthy_network_gets_none():
    assert repr(findings(Model())) == "No problem found."


BOTH, NORMS = ("first", "second"), ("norm1", "norm2")


@pytest.mark.parametrize(
    ("options", "tx", "expected", "cure"),
    [
        ({}, bo.bamsprod(1e-7), {"frozen": BOTH}, "Raise the learning rate"),
        (  # Running statistics cannot follow weights that thrash.
            {},
            bo.bamsprod(2.0, real_learning_rate=0.01, band_rate=0),
            {"thrashing": BOTH, "stale_batch_stats": ["norm1"]},
            "Lower the learning rate",
        ),
        (  # This rate also inflates the scales of `norm1`.
            {},
            optax.adam(0.3),
            {"weights_outside_window": BOTH, "activations_outside_window": ["second"]},
            "project_latent_weights",
        ),
        (
            {},
            bo.bamsprod(0.01, binary=lambda p: {k: k == "first" for k in p}),
            {"treated_as_real": ["second"]},
            "binary=",
        ),
        (  # The input of `norm2` is constant, so no gradient passes it, and any lag would be many standard deviations.
            {"between": nnx.relu, "momentum": 0.5},
            None,
            {"constant_sign": ["second"], "frozen": ["second"]},
            "ReLU",
        ),
        ({"between": lambda x: 30 * x}, None, {"activations_outside_window": ["second"]}, "batch norm before"),
        ({"momentum": 0.9999}, None, {"stale_batch_stats": NORMS}, "reestimate_batch_stats"),
        ({"between": jax.numpy.sqrt}, None, {"nan": BOTH + NORMS}, "Restore a checkpoint"),
    ],
)
def test_a_broken_network_gets_these_findings_and_no_others(options, tx, expected, cure):
    found = findings(Model(**options), tx)
    assert kinds(found) == {(kind, layer) for kind, layers in expected.items() for layer in layers}
    assert str(found[0]).startswith(f"{found[0].layer}: ") and cure in found[0].message


def test_the_cure_for_stale_statistics_works():
    model = Model()
    assert kinds(bnn.diagnose(model, SAMPLE)) == {("stale_batch_stats", "norm1"), ("stale_batch_stats", "norm2")}
    bnn.reestimate_batch_stats(model, X)
    assert repr(bnn.diagnose(model, SAMPLE)).startswith("No problem found.\nFlips were not checked")


def test_nan_in_the_data_names_the_first_layer():
    assert kinds(bnn.diagnose(Model(), SAMPLE * np.nan)) == {("nan", "first")}


def test_linen():
    model = nn.Sequential([bln.BinaryDense(16, input_quantizer=None), nn.relu, bln.BinaryDense(10)])
    variables = model.init(jax.random.key(0), SAMPLE)
    state = bo.bamsprod(0.01, binary={"layers_0": False, "layers_2": True}).init(variables["params"])
    expected = {("treated_as_real", "layers_0"), ("constant_sign", "layers_2")}
    assert kinds(bln.diagnose(model, variables, SAMPLE, opt_state=state)) == expected


def test_too_few_examples():
    with pytest.raises(ValueError, match="at least 32"):
        bnn.diagnose(Model(), SAMPLE[:8])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = bln.BinaryDense(64, name="dense")(x + self.param("shift", nn.initializers.zeros, ()))
        return nn.BatchNorm(True, name="norm")(x), None


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
@pytest.mark.slow
def test_one_faulty_layer_in_a_scanned_stack(lift):
    model = nn.scan(lift(Block), variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True}, length=3)()
    variables = model.init(jax.random.key(0), SAMPLE, None)
    assert kinds(bln.diagnose(model, variables, SAMPLE, None)) == {
        ("stale_batch_stats", f"norm[{i}]") for i in range(3)
    }
    variables["params"]["shift"] = np.float32([0, 0, 100])
    variables = bln.reestimate_batch_stats(model, variables, [(SAMPLE, None)])
    assert kinds(bln.diagnose(model, variables, SAMPLE, None)) == {("constant_sign", "dense[2]")}


@pytest.mark.parametrize("spare", [0, 1])
@pytest.mark.slow
def test_a_schedule_that_ended_before_the_run(spare):
    found = kinds(findings(Model(), bo.auto_bamsprod(len(ROWS) - spare)))
    assert (("schedule_ended", "") in found) == bool(spare)


@pytest.mark.parametrize(
    "make", [functools.partial(bo.bamsprod, 0.1), functools.partial(bo.with_band, optax.identity(), 0.1)]
)
def test_the_optimizer_of_a_scanned_stack(make):
    model = nn.scan(Block, variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True}, length=3)()
    variables = bln.reestimate_batch_stats(model, model.init(jax.random.key(0), SAMPLE, None), [(SAMPLE, None)])
    params = variables["params"]

    def found(state, variables=variables):
        return kinds(bln.diagnose(model, variables, SAMPLE, None, opt_state=state))

    assert found(make().init(params)) == {("wrong_stacking", "dense")}
    flips = bo.track_flips().init(params)
    flips.history["dense"]["binary_kernel"] = np.full((3, 64, 64), 1 << 15, np.uint16) * np.uint16(
        [[[1]], [[0]], [[1]]]
    )
    assert found((make(stacked=1).init(params), flips._replace(count=np.array(50)))) == {("frozen", "dense[1]")}
    params["dense"]["binary_kernel"] = params["dense"]["binary_kernel"].at[2, 0, 0].set(np.nan)
    assert found(None) == {("nan", "dense[2]")}


def test_a_layer_mapped_over_examples_is_judged_on_all_of_them():
    def mapped(before):
        return Wired(
            lambda layer, norm, x: nnx.vmap(lambda layer, row: layer(row), in_axes=(None, 0))(layer, before(x))
        )

    x = normal(0, 64, 8)
    assert kinds(bnn.diagnose(mapped(lambda x: x), x)) == set()
    assert kinds(bnn.diagnose(mapped(abs), x)) == {("constant_sign", "layer")}


def test_a_packed_model_is_refused():
    with pytest.raises(ValueError, match="latent weights.*Pass the trained model"):
        bnn.diagnose(bnn.pack_weights(Model()), SAMPLE)
