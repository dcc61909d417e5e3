"""What a TPU would round or do slowly, as far as a CPU can show it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax._kernels.operations import Dot
from bamsprod_optax._optim import layers
from bamsprod_optax.training._tasks.losses import cross_entropy
from bamsprod_optax.training._tasks.supervised import augment, trained
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES, with_real_head
from tests.helpers import FIXTURES, assert_close, normal


def lowered(function, *arguments):
    with jax.default_matmul_precision(None):
        return jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module()


@pytest.mark.parametrize("backend", ["tpu", "cpu"])
def test_a_few_real_rows_export_although_only_the_latent_product_rounds(backend, tmp_path, monkeypatch):
    exact = Dot.__call__

    def rounding(self, x, kernel, **options):
        x = x if jax.default_matmul_precision.value == "highest" else jax.lax.reduce_precision(x, 8, 7)
        return exact(self, x, kernel, **options)

    monkeypatch.setattr(Dot, "__call__", rounding)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    layer, x = bnn.BinaryLinear(96, 7, input_quantizer=None, rngs=nnx.Rngs(0)), normal(0, 2, 96)
    with jax.default_matmul_precision(None):
        assert np.abs(layer(x) - bnn.pack_weights(layer)(x)).max() > 1e-3
        for name in ("model.safetensors", "model.stablehlo"):
            bnn.export(layer, tmp_path / name, x)


def test_a_tables_model_and_a_regressions_head_keep_float32():
    def products(model, x):
        model.eval()
        return re.findall(r"stablehlo.dot_general.*", lowered(lambda x: model(x), x))

    model, description, _ = trained.load(FIXTURES / "v12" / "run")
    found = products(model, description.sample(2))
    assert len(found) == 4 and all("HIGHEST" in product for product in found)
    head = products(with_real_head(RECIPES["small"].build, (4, 4, 1), 1, nnx.Rngs(0)), normal(0, 2, 4, 4, 1))[-1]
    assert "HIGHEST" in head and "-> tensor<2x1xf32>" in head


def test_augmentation_the_loss_and_a_vectors_sample_gather_nothing():
    def work(images, logits):
        changed = augment.apply(tuple(augment.AUGMENTATIONS), jax.random.key(0), images)
        return changed, jax.grad(lambda x: cross_entropy(x, jnp.arange(4)).sum())(logits), layers.sample(logits[0])

    text = lowered(work, normal(0, 4, 8, 8, 3), normal(1, 4, 10))
    assert not re.search("stablehlo.(gather|scatter|dynamic_slice)", text)
    assert all("HIGHEST" in product for product in re.findall(r"stablehlo.dot_general.*", text))


def test_the_cross_entropy_is_optaxs():
    logits, labels = np.where(np.arange(5) == 4, -np.inf, 30 * normal(0, 2, 3, 5)), np.arange(6).reshape(2, 3) % 4
    ours, optaxs = (
        jax.value_and_grad(lambda x, loss=loss: loss(x, labels).mean())(jnp.asarray(logits))
        for loss in (cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    )
    assert_close(ours, optaxs)
