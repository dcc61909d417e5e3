"""Packed models on simulated devices, against the trained model on one."""

import contextlib
import functools
import importlib.util

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from benchmarks import _toolchains
from tests.helpers import assert_close, normal
from tests.models import call, filled

PER_CHANNEL = functools.partial(bo.ternary, per_channel=True)
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def mesh_of(kind):
    return jax.make_mesh((4,), ("d",), axis_types=(kind,), devices=jax.devices("cpu")[:4])


def dense(inputs, **options):
    return bnn.BinaryLinear(inputs, 8, use_bias=False, **options, rngs=nnx.Rngs(0))


def split(model, mesh, spec):
    def place(x):
        return jax.device_put(x, NamedSharding(mesh, spec if x.ndim == len(spec) else P()))

    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map(place, state))


@KINDS
@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")])
@pytest.mark.parametrize(
    ("inputs", "options"), [(128, {}), (40, dict(kernel_quantizer=bo.ternary, input_quantizer=None))]
)
@pytest.mark.slow
def test_a_kernel_split_on_either_axis(kind, spec, inputs, options, tmp_path):
    layer, x, mesh = dense(inputs, **options), normal(0, 4, inputs), mesh_of(kind)
    expected = layer(x)
    with jax.set_mesh(mesh):
        sharded = split(layer, mesh, spec)
        packed, trained = bnn.pack_weights(sharded), call(sharded, x)
        bnn.export(sharded, tmp_path / "layer.safetensors", x)
        outputs = call(packed, x), bnn.freeze(sharded)(x), bnn.load(tmp_path / "layer.safetensors", sharded)(x)
        assert {jax.typeof(y).sharding.spec for y in outputs} == {jax.typeof(trained).sharding.spec}
    (words, *_), whole = packed.kernel[...].words, (inputs, spec[0]) == (40, "d")  # Two words do not split four ways.
    assert words.sharding.is_equivalent_to(NamedSharding(mesh, P() if whole else spec), 2)
    assert_close([*outputs, bnn.load(tmp_path / "layer.safetensors", layer)(x)], [expected] * 4, 1e-4)


@KINDS
@pytest.mark.slow
def test_arrays_on_a_mesh_that_is_not_the_current_one(kind):
    norm, x, mesh = nnx.BatchNorm(8, use_running_average=True, rngs=nnx.Rngs(0)), normal(0, 8, 64), mesh_of(kind)
    layer = nnx.Sequential(dense(64, kernel_quantizer=PER_CHANNEL), norm, bo.ste_sign)
    assert "layers/1/threshold" in bnn.freeze(split(layer, mesh, P(None, "d")), x).arrays
    sharded = split(layer, mesh, P(None, "d"))
    outputs = call(bnn.pack_weights(sharded), x), bnn.freeze(sharded, x)(x)
    assert_close([*outputs, bnn.freeze(layer)(jax.device_put(x, NamedSharding(mesh, P("d"))))], [layer(x)] * 3, 1e-4)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.slow
def test_a_folded_conv_split_on_each_axis(axis):
    rngs, mesh = nnx.Rngs(0), mesh_of(AxisType.Auto)
    model = nnx.Sequential(bnn.BinaryConv(32, 8, (4, 4), rngs=rngs), nnx.BatchNorm(8, rngs=rngs), bo.ste_sign)
    nnx.update(model, filled(nnx.state(model)))
    model.eval()
    x, spec = normal(0, 2, 5, 5, 32), P(*("d" if index == axis else None for index in range(4)))
    expected = model(x)
    with jax.set_mesh(mesh):
        frozen = bnn.freeze(split(model, mesh, spec), x)
        assert "layers/1/threshold" in frozen.arrays
        assert_close(frozen(x), expected)


@pytest.mark.slow
def test_diagnosing_an_ensemble_of_convs_on_an_explicit_mesh():
    def build(key):
        return bnn.BinaryConv(4, 4, (2,), rngs=nnx.Rngs(key))

    class Ensemble(nnx.Module):
        def __init__(self):
            self.members = nnx.vmap(build)(jax.random.split(jax.random.key(0), 2))

        def __call__(self, x):
            return nnx.vmap(lambda member, x: member(x), in_axes=(0, None))(self.members, x)

    model, mesh = Ensemble(), mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = jax.device_put(np.abs(normal(0, 32, 3, 4)), NamedSharding(mesh, P("d")))
        assert [finding[:2] for finding in bnn.diagnose(model, x)] == [
            ("constant_sign", f"members[{i}]") for i in (0, 1)
        ]


def in_parts(layer, x, how):
    graph, state = nnx.split(layer)
    kernel, inputs, outputs = {
        "batch": (P(), P("d"), P("d")),
        "outputs": (P(None, "d"), P(), P(None, "d")),
        "inputs": (P("d"), P(None, "d"), P()),
    }[how]

    def run(state, x):
        y = nnx.merge(graph, state)(x)
        return jax.lax.psum(y, "d") if how == "inputs" else y

    return jax.jit(jax.shard_map(run, mesh=mesh_of(AxisType.Auto), in_specs=(kernel, inputs), out_specs=outputs))(
        state, x
    )


@pytest.mark.parametrize(
    ("how", "inputs", "options"),
    [
        ("batch", 4200, dict(kernel_quantizer=bo.ternary)),
        ("batch", 72, dict(input_quantizer=None)),
        ("outputs", 72, dict(kernel_quantizer=PER_CHANNEL, input_quantizer=None)),
        ("inputs", 256, {}),
    ],
)
@pytest.mark.slow
def test_shard_map(how, inputs, options):
    layer, x = dense(inputs, **options), normal(0, 4, inputs)
    assert_close([in_parts(form, x, how) for form in (layer, bnn.pack_weights(layer))], [layer(x)] * 2, 1e-4)


def test_shard_map_is_refused_where_each_part_had_its_own_scale():
    layer, x = dense(64, kernel_quantizer=bo.ternary), normal(0, 4, 64)
    assert not np.allclose(in_parts(layer, x, "outputs"), layer(x), atol=1e-3)
    with pytest.raises(ValueError, match="each part has its own scale"):
        in_parts(bnn.pack_weights(layer), x, "outputs")


@pytest.mark.slow
def test_a_frozen_model_inside_shard_map():
    rngs, x = nnx.Rngs(0), normal(0, 8, 32)
    model = nnx.Sequential(dense(32), nnx.BatchNorm(8, use_running_average=True, rngs=rngs), dense(8))
    run = jax.shard_map(
        lambda frozen, x: frozen(x), mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("d")), out_specs=P("d")
    )
    assert_close(jax.jit(run)(bnn.freeze(model, x), x), model(x))


@pytest.mark.parametrize("names", [("d", None), (None, "d")])
def test_sharding_annotations_fit_the_packed_kernel(names):
    mesh, x, init = mesh_of(AxisType.Auto), normal(0, 4, 256), nn.initializers.normal()
    with jax.set_mesh(mesh):
        layer = dense(256, kernel_quantizer=bo.ternary, kernel_init=nnx.with_partitioning(init, names))
        graph, state = nnx.split(bnn.pack_weights(layer))
        shardings = nnx.get_named_sharding(state, mesh)
        assert_close(call(nnx.merge(graph, jax.device_put(state, shardings)), x), call(layer, x), 1e-4)

        linen = bln.BinaryDense(8, kernel_quantizer=bo.ternary, kernel_init=nn.with_partitioning(init, names))
        variables = jax.jit(linen.init)(jax.random.key(0), x)
        packed = bln.pack_weights(linen, variables, x)
        assert packed["params"]["binary_kernel"].names == (None, names[1])
        placed = jax.device_put(packed, nn.get_sharding(packed, mesh))
        assert_close(jax.jit(linen.apply)(placed, x), jax.jit(linen.apply)(variables, x), 1e-4)


class Constrained(nnx.Module):
    def __init__(self, constrain):
        self.layer, self.constrain = dense(64), constrain

    def __call__(self, x):
        return self.constrain(self.layer(x), P(None, "d"))


@KINDS
@pytest.mark.parametrize("suffix", ["stablehlo", "c", "onnx"][: 2 + bool(importlib.util.find_spec("onnxruntime"))])
@pytest.mark.slow
def test_a_file_exported_under_a_mesh_runs_on_one_device(kind, suffix, tmp_path):
    model = Constrained(jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard)
    x, path, mesh = normal(0, 8, 64), tmp_path / f"model.{suffix}", mesh_of(kind)
    with jax.set_mesh(mesh):
        bnn.export(split(model, mesh, P(None, "d")), path, x)
    if suffix == "onnx":
        session = importlib.import_module("onnxruntime").InferenceSession(path)
        (y,) = session.run(None, {session.get_inputs()[0].name: x[:3]})
    elif suffix == "c":
        y = _toolchains.bound(_toolchains.library(path, "cc").model_predict, x[:3], model.layer.out_features)()
    else:
        y = jax.export.deserialize(bytearray(path.read_bytes())).call(x[:3])
    assert_close(y, model.layer(x[:3]))


@pytest.mark.parametrize("current", [True, False])
def test_a_model_that_holds_its_mesh(current, tmp_path):
    mesh, x = mesh_of(AxisType.Auto), jnp.asarray(normal(0, 8, 64))
    model = Constrained(lambda y, spec: jax.lax.with_sharding_constraint(y, NamedSharding(mesh, spec)))
    with jax.set_mesh(mesh) if current else contextlib.nullcontext():
        bnn.export(model, tmp_path / "model.safetensors", x)
        assert_close(bnn.load(tmp_path / "model.safetensors", model)(x), model.layer(x))
        with pytest.raises(ValueError, match="holds a mesh of 4 devices"):
            bnn.export(model, tmp_path / "model.stablehlo", x)
