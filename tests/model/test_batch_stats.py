"""Re-estimated statistics against NumPy's, for norms as people use them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, assert_equal, normal
from tests.models import IMAGES, linen_net, net

X, KEY = normal(0, 40, 3) * 2 + 7, jax.random.key(0)
MASK = normal(1, 40, 1) > 0


def statistics(x):
    return {"mean": x.mean(0), "var": x.var(0)}


class Doubling(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(2 * x, use_running_average=True)


class LinenDoubling(nn.BatchNorm):
    @nn.compact
    def __call__(self, x):
        return super().__call__(2 * x, use_running_average=True)


class Holder(nnx.Module):
    def __init__(self, norm, wiring):
        self.norm, self.wiring = norm, wiring

    def __call__(self, x):
        return self.wiring(self.norm, x)


class LinenHolder(nn.Module):
    build: object
    wiring: object

    @nn.compact
    def __call__(self, x):
        return self.wiring(self.build(name="norm"), x)


USES = {
    "mode as an argument": (lambda norm, x: norm(x, True), X),
    "called twice": (lambda norm, x: (norm(x, True), norm(3 * x[:10], True)), np.concatenate([X, 3 * X[:10]])),
    "masked": (lambda norm, x: norm(x, use_running_average=True, mask=MASK), X[MASK[:, 0]]),
}


def reestimated(api, wiring, cls=None, **options):
    if api == "nnx":
        model = Holder((cls or nnx.BatchNorm)(3, **options, rngs=nnx.Rngs(0)), wiring)
        bnn.reestimate_batch_stats(model, X)
        return nnx.state(model, nnx.BatchStat)["norm"]
    model = LinenHolder(lambda name: (cls or nn.BatchNorm)(**options, name=name), wiring)
    variables = model.init(KEY, X)
    before = model.apply(variables, X)  # It fills any cache of `nn.jit`.
    fresh = bln.reestimate_batch_stats(model, variables, X)
    assert_equal(model.apply(variables, X), before)
    return fresh["batch_stats"]["norm"]


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("use", USES)
def test_however_a_norm_is_called(api, use):
    wiring, inputs = USES[use]
    assert_close(reestimated(api, wiring, axis_name="devices"), statistics(inputs), 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("api", "cls"), [("nnx", Doubling), ("linen", LinenDoubling), ("linen", nn.jit(LinenDoubling))]
)
def test_a_subclass(api, cls):
    assert_close(reestimated(api, lambda norm, x: norm(x), cls), statistics(2 * X), 1e-4)


def test_a_norm_over_the_models_own_named_axis():
    def wiring(norm, x):
        return nnx.vmap(lambda norm, x: norm(x), in_axes=(None, 0), axis_name="batch")(norm, x)

    mapped = nn.vmap(nn.BatchNorm, {"params": None, "batch_stats": None}, {"params": False}, axis_name="batch")
    results = [
        reestimated("nnx", wiring, axis_name="batch"),
        reestimated("linen", lambda norm, x: norm(x), mapped, axis_name="batch", use_running_average=True),
    ]
    assert_close(results, [statistics(X)] * 2, 1e-4)


def test_norms_stacked_by_scan():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return 3 * nn.BatchNorm(True, name="norm")(x) + 1, None

    norms = nnx.vmap(lambda key: nnx.BatchNorm(3, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))
    model = Holder(norms, nnx.scan(lambda norm, x: 3 * norm(x) + 1, in_axes=(0, nnx.Carry), out_axes=nnx.Carry))
    bnn.reestimate_batch_stats(model, X)
    linen = nn.scan(Step, variable_axes={"params": 0, "batch_stats": 0}, split_rngs={"params": True}, length=2)()
    variables = bln.reestimate_batch_stats(linen, linen.init(KEY, X, None), [(X, None)])
    expected = {"norm": {"mean": np.stack([X.mean(0), np.ones(3)]), "var": np.stack([X.var(0), np.full(3, 9)])}}
    assert_close([nnx.state(model, nnx.BatchStat), variables["batch_stats"]], [expected] * 2, 1e-3)


def test_a_dict_is_one_batch_and_an_unused_norm_is_kept():
    model = Holder(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), lambda norm, batch: norm(batch["x"]))
    model.unused = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    bnn.reestimate_batch_stats(model, {"x": X})
    expected = {"norm": statistics(X), "unused": {"mean": np.zeros(3), "var": np.ones(3)}}
    assert_close(nnx.state(model, nnx.BatchStat), expected, 1e-4)


def test_a_norm_that_does_its_own_arithmetic_is_refused():
    with pytest.raises(ValueError, match=r"statistics of \['norm'\] could not be measured"):
        reestimated("nnx", lambda norm, x: (x - norm.mean[...]) / jnp.sqrt(norm.var[...]))


@pytest.mark.slow
def test_reestimated_statistics_are_numpys_over_uneven_batches():
    model, (linen, variables) = net(), linen_net()
    batches = [IMAGES[:10], IMAGES[10:] + 1]
    inputs = np.asarray(nnx.max_pool(model.conv(model.stem(np.concatenate(batches))), (2, 2), (2, 2)))
    bnn.reestimate_batch_stats(model, iter(batches))
    stats = bln.reestimate_batch_stats(linen, variables, iter(batches), train=False)["batch_stats"]
    assert_close(stats["norm1"], statistics(inputs.reshape(-1, 8)), 1e-3, 1e-4)
    assert_close(nnx.state(model, nnx.BatchStat), stats, 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("batches", "message"), [([], "is empty"), (IMAGES[:0], "is empty"), (IMAGES * np.nan, "finite")]
)
def test_bad_batches_change_no_statistics(batches, message):
    model = net()
    with pytest.raises(ValueError, match=message):
        bnn.reestimate_batch_stats(model, batches)
    assert_equal(nnx.state(model, nnx.BatchStat), nnx.state(net(), nnx.BatchStat))
