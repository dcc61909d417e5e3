"""Packed, frozen and loaded models against the trained one. `GENERATED_MODELS=200 pytest` tries more of them."""

import contextlib
import functools
import os

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests import generator
from tests.helpers import assert_close

SEEDS = range(int(os.environ.get("GENERATED_MODELS", 4)))


@nnx.jit
def nnx_call(model, data):
    return model(data, train=False)


class Nnx:
    def __init__(self, design, seed, place):
        self.model = generator.nnx_model(design, seed)
        nnx.update(self.model, place(nnx.state(self.model, nnx.Param)))
        self.tools, self.arguments = bnn, (self.model,)

    def packed(self, sample):
        packed = bnn.pack_weights(self.model)
        assert type(packed) is generator.NnxModel
        return functools.partial(nnx_call, packed), nnx.state(packed)

    def reestimated(self, batch):
        bnn.reestimate_batch_stats(self.model, [batch], train=False)
        return self.arguments

    def __call__(self, data):
        return nnx_call(self.model, data)


class Linen:
    def __init__(self, design, seed, place):
        self.model, variables = generator.linen_model(design, seed)
        self.variables = variables | {"params": place(variables["params"])}
        self.tools, self.arguments = bln, (self.model, self.variables)
        self.apply = jax.jit(functools.partial(self.model.apply, train=False, mutable="cache"))

    def run(self, variables, data):
        outputs, state = self.apply(variables, data)
        variables |= state
        return outputs

    def packed(self, sample):
        packed = bln.pack_weights(self.model, self.variables, sample, train=False)
        return functools.partial(self.run, packed), packed

    def reestimated(self, batch):
        return self.model, bln.reestimate_batch_stats(*self.arguments, [batch], train=False)

    def __call__(self, data):
        return self.run(self.variables, data)


@pytest.fixture(params=[(seed, api) for seed in SEEDS for api in (Nnx, Linen)], ids=lambda p: f"{p[0]}-{p[1].__name__}")
def generated(request):
    """A design, its model, and a source of inputs, under the design's mesh."""
    seed, api = request.param
    design = generator.design(seed)
    kind = AxisType.Explicit if design.mesh == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,), devices=jax.devices("cpu")[:2])

    def split(x):
        spec = [None] * x.ndim
        if design.mesh == "kernels" and x.ndim > 1 and x.shape[design.split_axis] % 2 == 0:
            spec[design.split_axis] = "d"
        return jax.device_put(x, NamedSharding(mesh, P(*spec))) if design.mesh else x

    def data(*shape):
        data = generator.inputs(design, seed, *shape)
        return jax.device_put(data, NamedSharding(mesh, P("d"))) if design.mesh in ("batch", "explicit") else data

    model = api(design, seed, functools.partial(jax.tree.map, split))
    with jax.set_mesh(mesh) if design.mesh else contextlib.nullcontext():
        yield design, model, data


def test_packed_frozen_and_loaded(generated, tmp_path):
    def same(actual, expected):
        chex.assert_trees_all_equal_dtypes(actual, expected)
        assert np.ptp(np.asarray(expected[1])) > 1
        assert_close(actual, expected, 1e-4, 1e-4)

    design, model, data = generated
    sample, other = data(2, 1, False), data(4, 3, True)
    packed, tree = model.packed(sample)
    named = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, bo.PackedArray))
    kernels = [leaf for path, leaf in named if "binary_kernel" in jax.tree_util.keystr(path)]
    assert len(kernels) > len(design.blocks) and all(isinstance(leaf, bo.PackedArray) for leaf in kernels)
    expected = [model(sample), model(other)]
    same(packed(sample), expected[0])
    same(packed(other), expected[1])

    total = model.tools.summary(*model.arguments, sample, train=False).total
    by_hand = sum(block.multiply_adds(design.width) for block in design.blocks) + 4 * design.width
    assert total.binary_macs + total.real_macs == 2 * by_hand

    if design.stateful:
        with pytest.raises(ValueError, match="keeps state in 'memory.*pack_weights"):
            model.tools.freeze(*model.arguments, sample, train=False)
        return
    frozen = model.tools.freeze(*model.arguments, sample, train=False)
    same(frozen(other), expected[1])
    frozen.save(tmp_path / "model.safetensors")
    loaded = model.tools.load(tmp_path / "model.safetensors", *model.arguments, sample, train=False)
    same(loaded(sample), expected[0])


@pytest.mark.slow
def test_reestimated_and_diagnosed(generated):
    _, model, data = generated
    batch = data(32, 1, False)
    arguments = model.reestimated(batch)
    found = model.tools.diagnose(*arguments, batch, train=False)
    assert "stale_batch_stats" not in [finding.kind for finding in found] and "measured" not in found.unchecked
    broken = jax.tree.map(lambda x: x * np.nan, batch)
    assert [finding.kind for finding in model.tools.diagnose(*arguments, broken, train=False)] == ["nan"]
