"""Simulated CPU devices are run. TPU and CUDA are only lowered."""

import functools
import json
import math
import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._optim import masks
from bamsprod_optax.training._loop import State, make_step
from benchmarks._models import classifier_loss
from tests.helpers import assert_close, final, normal, problem, row, step_with, trajectory
from tests.models import IMAGES, Net, net

PARAMS, GRADS = problem()
TX = optax.chain(bo.bamsprod(0.3), bo.track_flips())
both = pytest.mark.parametrize(
    "tx",
    [TX, optax.chain(bo.auto_bamsprod(40), bo.track_flips())],
    ids=["bamsprod", "auto"],
)


def mesh_of(kind):
    return jax.make_mesh((8,), ("d",), axis_types=(kind,), devices=jax.devices("cpu"))


def assert_same_run(found, expected):
    """The finder's `gain` is a sum that nearly cancels, so it shows another order of rounding more than the rest."""
    gains = [optax.tree.get(result[1], "gain", 0.0) for result in (found, expected)]
    assert_close(*gains, 2e-3)
    others = ([leaf for name, leaf in masks.by_name(x).items() if not name.endswith("gain")] for x in (found, expected))
    assert_close(*others, 1e-4, 1e-4)


def placed(tree, mesh, kernel_spec):
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, kernel_spec if x.ndim == 2 else P())), tree)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")])
@both
def test_sharded_by_parameter(tx, kind, spec):
    def run(place):
        params, step = place(PARAMS), jax.jit(step_with(tx))
        state = tx.init(params)
        for index in range(40):
            params, state = jax.block_until_ready(step(params, state, place(row(GRADS, index))))
        return params, state, jax.jit(bo.metrics)(params, state)

    expected, mesh = run(jax.device_put), mesh_of(kind)
    with jax.set_mesh(mesh):
        params, state, _ = result = run(lambda tree: placed(tree, mesh, spec))
    assert_same_run(result, expected)
    like_kernel = [leaf for leaf in jax.tree.leaves((params, state)) if leaf.ndim == 2]
    assert len(like_kernel) == len([leaf for leaf in jax.tree.leaves(expected[:2]) if leaf.ndim == 2]) >= 4
    assert all(leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2) for leaf in like_kernel)


@pytest.mark.parametrize(
    ("kind", "weights", "moments"),
    [(AxisType.Auto, P(), P("d")), (AxisType.Explicit, P(), P("d")), (AxisType.Explicit, P(None, "d"), P())],
)
@pytest.mark.parametrize("tx", [TX, bo.auto_bamsprod(), bo.bop2(0.1, 0.1)], ids=["bamsprod", "auto", "bop2"])
def test_state_sharded_unlike_the_weights_and_through_orbax(tx, kind, weights, moments, tmp_path):
    mesh, grads = mesh_of(kind), row(GRADS, 0)
    expected = jax.jit(step_with(tx))(PARAMS, tx.init(PARAMS), grads)
    state = placed(tx.init(PARAMS), mesh, moments)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", state)
    with jax.set_mesh(mesh):
        result = jax.jit(step_with(tx))(placed(PARAMS, mesh, weights), state, placed(grads, mesh, weights))
        found = jax.jit(bo.metrics)(*result)
    assert_close((result, found), (expected, jax.jit(bo.metrics)(*expected)), 1e-4, 1e-4)


@pytest.mark.parametrize("make", [lambda **options: bo.bamsprod(0.3, **options), bo.auto_bamsprod])
@pytest.mark.slow
def test_a_stack_sharded_by_layer(make):
    tx, mesh = make(stacked=1), mesh_of(AxisType.Explicit)
    params, grads = ({"binary_kernel": normal(seed, 8, 4, 6) / 4} for seed in range(2))

    def run(params, grads):
        result = jax.jit(step_with(tx))(params, tx.init(params), grads)
        return result, jax.jit(lambda *both: bo.metrics(*both, stacked=1))(*result)

    expected = run(params, grads)
    with jax.set_mesh(mesh):
        assert_close(run(*jax.device_put((params, grads), NamedSharding(mesh, P("d")))), expected, 1e-4, 1e-4)


def in_shard_map(tx, spec, grads=GRADS):
    """The parameters, state and metrics after all the steps."""
    specs = {"bias": P(), "layer": {"binary_kernel": spec}}
    states = optax.tree.map_params(tx, lambda _, s: s, tx.init(PARAMS), specs, transform_non_params=lambda _: P())

    def run(params, state, grads):
        history, state = trajectory(tx, params, grads, state)
        return row(history, -1), state, bo.metrics(row(history, -1), state)

    inputs = specs, states, jax.tree.map(lambda spec: P(None, *spec), specs)
    mapped = jax.shard_map(run, mesh=mesh_of(AxisType.Auto), in_specs=inputs, out_specs=(specs, states, P()))
    return [jax.jit(function)(PARAMS, tx.init(PARAMS), grads) for function in (mapped, run)]


@pytest.mark.parametrize(
    ("tx", "spec"),
    [(TX, P("d")), (TX, P(None, "d")), (bo.bop2(0.1, 0.1), P("d")), (bo.auto_bamsprod(), P())]
    + [(optax.chain(optax.adam(0.1), bo.project_latent_weights()), P("d"))],
)
@pytest.mark.slow
def test_inside_shard_map(tx, spec):
    assert_same_run(*in_shard_map(tx, spec))


@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
def test_orthogonalize_inside_shard_map_takes_each_shard_for_a_kernel(spec):
    tx, axis = bo.orthogonalize(max_burst=None), len(spec) - 1
    found = in_shard_map(tx, spec)[0][0]["layer"]["binary_kernel"]
    shards = ({"binary_kernel": np.split(t["layer"]["binary_kernel"], 8, axis - 2)} for t in (PARAMS, GRADS))
    assert_close(found, np.concatenate(final(tx, *shards)["binary_kernel"], axis), 1e-4, 1e-5)
    (split, *_), (whole, *_) = in_shard_map(bo.auto_bamsprod(40), spec)
    moved = [np.ravel(end["layer"]["binary_kernel"] - PARAMS["layer"]["binary_kernel"]) for end in (split, whole)]
    assert np.corrcoef(moved)[0, 1] > 0.8 and 0.5 < np.divide(*np.linalg.norm(moved, axis=1)) < 2


@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
@pytest.mark.slow
def test_inside_shard_map_the_finder_samples_the_whole_kernel(spec):
    tx, steady = bo.find_learning_rate(optax.adam(0.3)), jax.tree.map(np.abs, GRADS)
    split, whole = (optax.tree.get(result[1], "gain") for result in in_shard_map(tx, spec, steady))
    assert whole > 0 and 0.8 < split / whole < 1.25


@pytest.mark.parametrize("spec", [P(("a", "b"), None), P("a", "b"), P(None, "b")])
def test_devices_exchange_only_scalars(spec):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(AxisType.Auto,) * 2, devices=jax.devices("cpu"))
    params = placed({"binary_kernel": jnp.ones((128, 256))}, mesh, spec)
    text = jax.jit(step_with(TX)).lower(params, TX.init(params), params).compile().as_text()
    results = re.findall(r"= (.*?) (?:all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\(", text)
    sizes = [math.prod(json.loads(shape)) for result in results for shape in re.findall(r"\[[\d,]*\]", result)]
    assert 0 < len(sizes) <= (5 + 4 + 2) * 2  # Sums, counts and maxima, over each mesh axis.
    assert max(sizes) <= 8  # One partial sum from each device.


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_sharded_by_data(kind):
    graph, params = nnx.split(bnn.BinaryLinear(16, 8, kernel_quantizer=bo.scaled_sign, rngs=nnx.Rngs(0)))

    @jax.jit
    def step(params, state, x, y):
        return step_with(TX)(params, state, jax.grad(lambda p: jnp.mean((nnx.merge(graph, p)(x) - y) ** 2))(params))

    def run(params, batch):
        carry = params, TX.init(params)
        for _ in range(40):
            carry = jax.block_until_ready(step(*carry, *batch))
        return carry[0]

    batch, mesh = (normal(0, 64, 16), normal(1, 64, 8)), mesh_of(kind)
    expected = run(params, batch)
    with jax.set_mesh(mesh):
        assert_close(run(placed(params, mesh, P()), placed(batch, mesh, P("d"))), expected, 1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_frozen_model_takes_a_sharded_batch(kind):
    frozen, mesh = bnn.freeze(net(), IMAGES), mesh_of(kind)
    expected = frozen(IMAGES)
    with jax.set_mesh(mesh):
        assert_close(frozen(jax.device_put(IMAGES, NamedSharding(mesh, P("d")))), expected)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("rate", [0.01, None])
def test_training_step_and_frozen_model_lower(platform, rate):
    def lowered(function, *arguments):
        return jax.export.export(function, platforms=[platform])(*arguments).mlir_module()

    graph, params, stats = nnx.split(Net(), nnx.Param, ...)
    tx = optax.chain(bo.bamsprod(rate) if rate else bo.auto_bamsprod(10), bo.track_flips())
    step, frozen = make_step(functools.partial(classifier_loss, graph), tx), bnn.freeze(net(), IMAGES)
    step = lowered(step, State(params, stats, tx.init(params)), IMAGES, np.zeros(64, np.int32))
    inference = lowered(jax.jit(lambda frozen, x: frozen(x)), frozen, IMAGES[:1])
    assert "stablehlo.convolution" in step and "stablehlo.popcnt" in inference
    assert "custom_call" not in inference
    # The stem, and the binary conv, which only a CPU computes on bits.
    assert inference.count("stablehlo.convolution") == 2


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_sums_accumulate_in_float32_whatever_the_default(platform):
    layer = bnn.BinaryLinear(257, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    with jax.default_matmul_precision("BF16_BF16_BF16"):
        text = jax.export.export(jax.jit(lambda x: layer(x)), platforms=[platform])(normal(0, 8, 257)).mlir_module()
    (product,) = re.findall(r"stablehlo.dot_general.*", text)
    assert f"x{'bf16' if platform == 'tpu' else 'f16'}>) -> tensor<8x2xf32>" in product and "algorithm" not in product
