import jax
import numpy as np
import optax
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import assert_close, final, problem, row, trajectory
from tests.models import IMAGES, linen_net, net

PARAMS, GRADS = problem(33)


@pytest.mark.parametrize("tx", [bo.bamsprod(0.3), optax.adam(0.3), bo.bop(0.1, 0.3, 0.2)])
@pytest.mark.slow
def test_flips_and_weights_under_any_optimizer(tx):
    history, state = trajectory(optax.apply_if_finite(optax.chain(tx, bo.track_flips()), 1), PARAMS, GRADS)
    w = np.concatenate([PARAMS["layer"]["binary_kernel"][None], history["layer"]["binary_kernel"]])
    flips, size = np.diff(w >= 0, axis=0), np.abs(w[-1])
    expected = {
        "flip_ratio": flips[-1].mean(),
        "never_flipped": 1 - flips.any(0).mean(),
        "oscillating": (flips[-15:].sum(0) >= 2).mean(),
        "saturated": (size > 0.99999).mean(),
        "quantization_error": size.std() / size.mean(),
    }
    found = jax.jit(bo.metrics)(row(history, -1), state)
    assert expected["oscillating"] > 0
    assert_close({name: found[f"layer/{name}"] for name in expected}, expected)
    assert_close(row(history, -1), final(tx, PARAMS, GRADS))


def test_band():
    history, state = trajectory(bo.bamsprod(0.3, band_rate=0.1), PARAMS, GRADS)
    v_hat, k = np.asarray(state[0].nu_max["layer"]["binary_kernel"]), float(state[0].band.closure[1]) ** 2
    relative, found = v_hat / v_hat.mean(), bo.metrics(row(history, -1), state)
    binds = np.mean((relative < k) | (relative > k + 1 / k))
    assert 0 < binds < 1
    assert_close([found[f"layer/band_{name}"] for name in ("lower", "upper", "binds")], [k, k + 1 / k, binds], 1e-4)


@pytest.mark.slow
def test_with_an_nnx_optimizer():
    model = net()
    optimizer = nnx.Optimizer(model, optax.chain(bo.bamsprod(0.1), bo.track_flips()), wrt=nnx.Param)
    found = jax.jit(bo.metrics)(nnx.state(model, nnx.Param), optimizer.opt_state)
    assert len(found) == 3 * 8
    assert found["conv/never_flipped"] == 1 and found["conv/band_upper"] == np.float32(1e12)


@pytest.mark.slow
def test_summary_by_hand():
    expected = {
        "stem": (0, 9 * 32 + 32, 0, 36 * 9 * 32, 4 * (9 * 32 + 32)),
        "conv": (9 * 32 * 8, 8, 36 * 9 * 32 * 8, 0, 9 * 32),
        "norm1": (0, 16, 0, 0, 8 * 5),
        "dense": (72 * 33, 33, 72 * 33, 0, 300),
        "norm2": (0, 66, 0, 0, 33 * 5),
        "head": (33 * 4, 4, 33 * 4, 0, 2 * 20 + 4 + 16),
    }
    for table in (bnn.summary(net(), IMAGES[:1]), bln.summary(*linen_net(), IMAGES[:1], train=False)):
        assert [(line.layer, line[1:]) for line in table.rows] == list(expected.items())
        assert table.total[1:] == tuple(np.sum(list(expected.values()), 0))


def test_a_layers_name_stays_text_in_a_notebook():
    model = nnx.Sequential()
    setattr(model, "<b>", bnn.BinaryLinear(2, 2, rngs=nnx.Rngs(0)))
    page = bnn.summary(model)._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page
