import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bamsprod_optax as bo
from tests.helpers import assert_close, assert_equal, problem, row, trajectory


@pytest.mark.slow
def test_a_run_with_no_end_is_averaged():
    history, state = trajectory(bo.auto_bamsprod(), *problem(60))
    # Unrolled, the running average weighs step t by t (t + 1) ... (t + 9).
    weights = np.prod(np.arange(1.0, 61)[:, None] + np.arange(10), 1)
    expected = jax.tree.map(lambda steps: np.average(steps, 0, weights), history)
    assert_close(bo.averaged_params(state, row(history, -1)), expected, 1e-4)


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
            bo.averaged_params(bo.auto_bamsprod(total).init(params), given)
