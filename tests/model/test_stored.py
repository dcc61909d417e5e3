"""Layers that a release pickled still run."""

import pickle

import flax
import jax

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from tests.helpers import FIXTURES, assert_close

V1 = FIXTURES / "v1"


def test_pickled_layers_run():
    # Flax 0.12 stores a module otherwise, and cannot read its own older pickles.
    path = V1 / f"layers-flax-{'0.11.2' if flax.__version__.startswith('0.11.') else '0.12.12'}.pickle"
    stored = pickle.loads(path.read_bytes())
    x, (model, y), (linen, variables, linen_y) = stored["x"], stored["nnx"], stored["linen"]
    assert_close([model(x), bnn.freeze(model, x)(x), linen.apply(variables, x)], [y, y, linen_y], 1e-4)
    model.layers[-1].input_quantizer = bo.ste_sign  # The same values.
    assert_close(jax.jit(lambda model: model(x))(model), y, 1e-4)
