"""Exported ONNX against the JAX model, and what ONNX Runtime makes of it."""

import collections
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from tests.deploy import exported
from tests.deploy.exported import Conv, Dense, Real, Wiring, example, expected
from tests.helpers import assert_close, assert_equal, normal

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
needs_converter = pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the onnx extra")


def load(path):
    """A session, and the operations that are left once it has folded the constants."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path.with_name("loaded.onnx")), 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(path, options)
    return session, collections.Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


# What must be left of each model at run time.
OPERATIONS = {
    "dense": dict(MatMulInteger=2, GreaterOrEqual=2, Gather=0, Slice=0, Where=0, Xor=1),
    "convolutions": dict(MatMulInteger=5, Conv=1, GreaterOrEqual=5, Mul=0, Div=0, Or=5),
    "bireal": dict(MatMulInteger=4, Where=0, Max=4, Mul=10, Sub=2),
    "standard_parts": dict(MatMulInteger=6),
    "scanned": dict(MatMulInteger=3),
    "remat": dict(MatMulInteger=2, GreaterOrEqual=2),
    "bfloat16": dict(MatMulInteger=1),
}


@pytest.mark.parametrize("name", exported.MODELS)
def test_each_kind_of_model(name, tmp_path):
    model, x = example(name)
    bnn.export(model, path := tmp_path / "net.onnx", x[:4])
    onnx.checker.check_model(path, full_check=True)
    (session, operations), y = load(path), expected(model, x)
    assert session.get_modelmeta().producer_name == "bamsprod-optax"  # and not the general converter
    assert {op: operations[op] for op in OPERATIONS.get(name, ())} == OPERATIONS.get(name, {})
    x[1].flat[0] = np.nan
    (found,) = session.run(["output"], {"input": x})
    assert np.isnan(found[1]).all()
    assert_close(np.delete(found, 1, 0), np.delete(y, 1, 0), 1e-4)


@pytest.mark.parametrize(("quantizer", "bits"), [(bo.ste_sign, 1), (bo.ternary, 2)])
@pytest.mark.slow
def test_the_file_stays_packed(quantizer, bits, tmp_path):
    options = dict(use_bias=False, kernel_quantizer=quantizer)
    model = nnx.Sequential(Dense(1000, 128, input_quantizer=None, **options), Conv(128, 128, (3, 3), **options))
    bnn.export(model, path := tmp_path / "net.onnx", np.round(normal(0, 1, 9, 9, 1000)))
    assert 0 < path.stat().st_size - (1000 + 9 * 128) * 128 * bits / 8 < 5000


def test_slopes_above_one_and_a_window_over_the_whole_image(tmp_path):
    bend, x = bnn.RPReLU(3), normal(0, 5, 9, 9, 4)
    bend.slope[...] = jnp.array([-2, 0.5, 3])
    model = nnx.Sequential(Dense(4, 3), bend, lambda x: nnx.avg_pool(x, (9, 9)))
    bnn.export(model, path := tmp_path / "net.onnx", x[:1])
    session, operations = load(path)
    assert_close(session.run(None, {"input": x})[0], model(x))
    assert operations["Gather"] == operations["Where"] == 0


class TwoWays(nnx.Module):
    def __init__(self, finish):
        self.layer, self.finish = Dense(4, 2), finish

    def __call__(self, first, pair, *, extra, flag):
        y = self.finish(self.layer(first + pair["a"] * pair["b"][0] - extra))
        return {"extra": y > 0, "scores": y * flag}


@pytest.mark.parametrize("finish", [jnp.tanh, pytest.param(jnp.sin, marks=needs_converter)])
def test_inputs_and_outputs_have_names(finish, tmp_path):
    model, (w, x, y, z) = TwoWays(finish), normal(0, 4, 3, 4)
    bnn.export(model, path := tmp_path / "net.onnx", w, {"a": x, "b": [y]}, extra=z, flag=2)
    found = load(path)[0].run(["output_0", "scores"], {"input_0": w, "a": x, "b": y, "extra": z})
    assert_close(found, list(model(w, {"a": x, "b": [y]}, extra=z, flag=2).values()))


class Policy(nnx.Module):
    def __init__(self):
        self.layer = Dense(4, 3)

    def __call__(self, x, mask):
        return nnx.softmax(self.layer(x) + mask)


def test_a_mask_may_hold_infinity(tmp_path):
    model, x, mask = Policy(), normal(0, 2, 4), np.float32([[0, -np.inf, 0], [-np.inf, 0, 0]])
    bnn.export(model, path := tmp_path / "net.onnx", x, mask=mask)
    assert_close(load(path)[0].run(None, {"input_0": x, "mask": mask})[0], model(x, mask))


def test_scaled_sums_are_exact_at_a_border_of_zeros(tmp_path):
    conv, x = Conv(32, 8, (3, 3), kernel_quantizer=bo.scaled_sign), normal(0, 9, 4, 4, 32)
    bnn.export(conv, path := tmp_path / "net.onnx", x)
    (found,) = load(path)[0].run(None, {"input": x})
    assert_equal(found, bnn.pack_weights(conv)(x))
    assert_close(found, conv(x), 0, 1e-6)  # Two programs on a GPU may round the scale's mean differently.


class Transformer(nnx.Module):
    def __init__(self, dtype):
        options = dict(dtype=dtype, rngs=nnx.Rngs(0))
        self.embed, self.norm = nnx.Embed(20, 32, **options), nnx.LayerNorm(32, **options)
        self.attention = bnn.binarize(
            nnx.MultiHeadAttention(2, 32, decode=False, **options), kernel_quantizer=bo.scaled_sign
        )
        self.head = bnn.BinaryLinear(32, 20, **options)

    def __call__(self, tokens):
        x = self.embed(tokens)
        return self.head(self.norm(x + nnx.remat(lambda attention, x: attention(x))(self.attention, x)))


@needs_converter
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_model_that_needs_the_converter_still_gets_integer_products(dtype, tmp_path):
    model, tokens = Transformer(dtype), np.random.RandomState(0).randint(0, 20, (16, 3)).astype(np.int32)
    bnn.export(model, path := tmp_path / "net.onnx", tokens[:8])
    session, operations = load(path)
    assert (operations["MatMulInteger"], operations["BitShift"]) == (5, 0)
    assert np.mean(session.run(["output"], {"input": tokens})[0] == expected(model, tokens)) > 0.9


@needs_converter
def test_the_converter_takes_a_layer_that_names_its_algorithm(tmp_path):
    layer = nnx.Linear(8, 3, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X6, rngs=nnx.Rngs(0))
    model, x = nnx.Sequential(Dense(8, 8), layer, jnp.sin), normal(0, 9, 8)
    bnn.export(model, path := tmp_path / "net.onnx", x)
    assert_close(load(path)[0].run(None, {"input": x})[0], expected(model, x), 1e-4)


def test_bfloat16_inputs_and_outputs_become_float32(tmp_path):
    model, x = nnx.Sequential(Dense(8, 3, input_quantizer=None, dtype=jnp.bfloat16)), normal(0, 9, 8)
    bnn.export(model, path := tmp_path / "net.onnx", x.astype(jnp.bfloat16))
    assert_close(load(path)[0].run(None, {"input": x})[0], expected(model, x.astype(jnp.bfloat16)))


@pytest.mark.parametrize("finish", [jnp.tanh, pytest.param(jnp.sin, marks=needs_converter)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=needs_converter)])
def test_an_inputs_scale_in_half_precision(dtype, finish, tmp_path):
    layer, x = Dense(8, 3, input_quantizer=bo.dorefa), np.round(normal(0, 9, 8) * 64) / 64
    model = nnx.Sequential(lambda x: x.astype(dtype), layer, finish)
    bnn.export(model, path := tmp_path / "net.onnx", x)
    assert_close(load(path)[0].run(None, {"input": x})[0], expected(model, x), 1e-4)


@pytest.mark.slow
def test_the_check_does_not_mind_how_the_device_rounds_products(tmp_path):
    """A CPU ignores low precision, so this product rounds its operands as a TPU does."""

    def as_on_a_tpu(x, kernel, numbers, **options):
        if jax.config.jax_default_matmul_precision != "highest" and tracing_the_trained_model():
            x, kernel = (each.astype(jnp.bfloat16).astype(jnp.float32) for each in (x, kernel))
        return jax.lax.dot_general(x, kernel, numbers, **options)

    def tracing_the_trained_model():
        return not isinstance(seen[-1], bo.PackedArray)

    def wire(x, first, second):
        seen.append(first.kernel[...])
        return second(first(x))

    seen, x = [], normal(0, 8, 64)
    model = Wiring(wire, Dense(64, 64), Real(64, 64, dot_general=as_on_a_tpu))
    with jax.default_matmul_precision(None):  # On an accelerator, the tests ask for the highest.
        bnn.export(model, path := tmp_path / "net.onnx", x)
        rounded = model(x)
    (found,) = load(path)[0].run(None, {"input": x})
    assert_close(found, expected(model, x), 1e-4)
    assert np.abs(found - rounded).max() > 1e-2
