"""The soft start and the classifier's norm, which runs from before them must not get."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._tasks.supervised import recipes, task, train, trained
from tests.helpers import run


@pytest.fixture
def hardness(monkeypatch):
    """Makes `resnet20` tiny, and gives the hardness of each validation that was soft."""

    def build(shape, classes, rngs, head_norm=True):
        layer = bnn.BinaryConv(shape[2], 4, (3, 3), rngs=rngs)
        return nnx.Sequential(layer, *recipes._head(4, classes, rngs, head_norm))

    monkeypatch.setitem(recipes.RECIPES, "resnet20", recipes.RECIPES["resnet20"]._replace(build=build, augment=()))
    with mock.patch.object(task, "soften", wraps=task.soften) as soften:
        yield lambda: [call.args[1] for call in soften.call_args_list if isinstance(call.args[1], float)]


def trained_layers(folder, *flags):
    run("train", "--recipe", "resnet20", "--optimizer", "adam", "--steps", 4, "--out", folder, *flags)
    return trained.load(folder).model.body.layers


@pytest.mark.slow
def test_a_new_run_starts_soft_and_stores_a_1_bit_model(hardness, tmp_path, monkeypatch):
    conv, _, norm, _ = trained_layers(tmp_path / "soft")
    assert hardness() == [pytest.approx(2 / (0.95 * 4))] and isinstance(norm, nnx.BatchNorm)
    assert not isinstance(conv.kernel_quantizer, bnn.SoftStart)
    monkeypatch.setitem(recipes.RECIPES, "resnet20", recipes.RECIPES["resnet20"]._replace(soft_start=False))
    assert not np.allclose(conv.kernel[...], trained_layers(tmp_path / "hard")[0].kernel[...])


@pytest.mark.slow
def test_an_earlier_run_keeps_its_model_when_it_goes_on(hardness, tmp_path):
    describe, old = train.describe, tmp_path / "old"
    with mock.patch.object(train, "describe", lambda *given: dataclasses.replace(describe(*given), recipe_version=1)):
        trained_layers(old)
    assert len(trained_layers(old, "--steps", 8)) == len(trained_layers(tmp_path / "new", "--init", old)) == 3
    assert hardness() == []
