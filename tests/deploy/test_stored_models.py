"""Frozen models and packed weights that a release wrote must open in every later one."""

import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import FIXTURES, assert_close
from tests.models import IMAGES, VARIETY, Net, linen_net, varied

VERSIONS = pytest.mark.parametrize("folder", [FIXTURES / f"v{n}" for n in (1, 2, 3)], ids=lambda folder: folder.name)
# Every version holds the same models, so the first release's outputs serve for all.
LOGITS = np.load(FIXTURES / "v1" / "expected.npz")["logits"]


@VERSIONS
def test_a_frozen_model_opens_in_both_apis(folder):
    path = folder / "model.safetensors"
    for frozen in (bnn.load(path, nnx.eval_shape(Net)), bln.load(path, *linen_net(), IMAGES, train=False)):
        assert_close(frozen(IMAGES), LOGITS)


@VERSIONS
@pytest.mark.parametrize("name", VARIETY)
def test_frozen_models_of_every_kind_open(folder, name):
    model, x = varied(name)
    frozen = bnn.load(folder / f"{name}.safetensors", nnx.eval_shape(lambda: nnx.clone(model)))
    # That model scales its inputs, and the first release's outputs let the scale span the batch.
    assert_close(frozen(x), model(x) if name == "odd" else np.load(FIXTURES / "v1" / "variety.npz")[name], 1e-4)


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_stored_fingerprint_still_refuses_another_model(version):
    class Negated(Net):
        def __call__(self, x):
            return -super().__call__(x)

    with pytest.raises(ValueError, match="outputs differ"):
        bnn.load(FIXTURES / version / "model.safetensors", nnx.eval_shape(Negated))


def test_packed_weights():
    (model, variables), folder = linen_net(), FIXTURES / "v2"
    like = bln.pack_weights(model, jax.tree.map(np.ones_like, variables), IMAGES, train=False)
    with ocp.StandardCheckpointer() as checkpointer:
        trees = [checkpointer.restore(folder / "packed", jax.device_put(like, jax.devices()[0]))]
    trees.append(pickle.loads((folder / "packed.pickle").read_bytes()))
    trees.append(serialization.from_bytes(like, (folder / "packed.msgpack").read_bytes()))
    run = jax.jit(lambda variables: model.apply(variables, IMAGES, train=False))
    assert_close(list(map(run, trees)), [LOGITS] * 3)
