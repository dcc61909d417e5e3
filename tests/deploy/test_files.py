import importlib.util
import json
import os
import struct

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen as bln
from bamsprod_optax import nnx as bnn
from tests.helpers import FIXTURES, assert_close, assert_equal, finish, normal, signs, start
from tests.models import IMAGES, Net, call, linen_net, net

needs_onnx = pytest.mark.skipif(not importlib.util.find_spec("jax2onnx"), reason="needs the onnx extra")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "new folder" / "modèle 1.safetensors"
    bnn.export(net(), path, IMAGES)
    return path


@pytest.mark.slow
def test_loads_into_either_api_without_weights(saved):
    outputs = bnn.load(saved, nnx.eval_shape(Net))(IMAGES), bln.load(saved, *linen_net(), IMAGES, train=False)(IMAGES)
    assert_close(outputs, [call(net(), IMAGES)] * 2)


def test_summary_matches_the_file(saved):
    (header,) = struct.unpack_from("<Q", saved.read_bytes())
    assert saved.stat().st_size - 8 - header == bnn.summary(net(), IMAGES[:1]).total.packed_bytes


def test_the_documented_layout_can_be_read_with_numpy(saved):
    bits = np.unpackbits(safetensors.numpy.load_file(saved)["dense/bits"][0].view(np.uint8), bitorder="little")
    head = bits[: 64 * 33].reshape(2, 33, 32).swapaxes(1, 2).reshape(64, 33)
    rest = bits[64 * 33 : 72 * 33].reshape(8, 33)
    assert_equal(2.0 * np.concatenate([head, rest]) - 1, signs(net().dense.kernel[...]))


@pytest.mark.slow
def test_bfloat16_parameters_survive(tmp_path):
    layer = bnn.BinaryLinear(8, 3, param_dtype=jnp.bfloat16, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x = normal(0, 2, 8)
    bnn.export(layer, tmp_path / "half.safetensors", x)
    assert_equal(bnn.load(tmp_path / "half.safetensors", layer)(x), layer(x))


def with_header(data, change):
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    change(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[8 + size :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
        (lambda data: struct.pack("<Q", 2**60) + data[8:], "(?i)too ?large"),
        (lambda data: with_header(data, lambda h: h["dense/bits"].update(shape=[2**40, 2**40])), "(?i)overflow"),
        (lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:], "checksum"),
        (lambda data: safetensors.numpy.save({"weight": np.ones(2)}), "not a frozen model"),
        (lambda data: with_header(data, lambda h: h["__metadata__"].update(version="4")), "version 4.*Upgrade"),
    ],
)
def test_bad_files(saved, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        bnn.load(tmp_path / "bad", nnx.eval_shape(Net))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(hidden=32), r"'dense' has shape \[72, 33\] in the file, but \[72, 32\]"),
        (lambda: Net(strides=2), "'conv' has strides"),
        (lambda: Net().head, "only the model has the layer"),
    ],
)
@pytest.mark.slow
def test_another_model(saved, build, message):
    with pytest.raises(ValueError, match=message):
        bnn.load(saved, nnx.eval_shape(build))


@pytest.mark.slow
def test_a_failed_save_keeps_the_old_file(saved, tmp_path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    frozen, path = bnn.load(saved, nnx.eval_shape(Net)), tmp_path / "model.safetensors"
    path.write_bytes(old := (FIXTURES / "v2" / "odd.safetensors").read_bytes())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        frozen.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


RUNNERS = {
    "stablehlo": "import jax.export; run = jax.export.deserialize(bytearray(open(path, 'rb').read())).call",
    "onnx": "import onnxruntime; s = onnxruntime.InferenceSession(path); "
    "run = lambda x: s.run(None, {s.get_inputs()[0].name: x})[0]",
}


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("suffix", ["stablehlo", pytest.param("onnx", marks=needs_onnx)])
@pytest.mark.slow
def test_exports_run_without_the_library_at_any_batch_size(suffix, api, tmp_path):
    path = tmp_path / f"model.{suffix}"
    if api == "nnx":
        bnn.export(net(), path, IMAGES[:4])
    else:
        bln.export(*linen_net(), path, IMAGES[:4], train=False)
    np.save(tmp_path / "x.npy", IMAGES)
    code = f"""
import sys, numpy as np
sys.modules["bamsprod_optax"] = sys.modules["flax"] = None
path, x = sys.argv[1], np.load(sys.argv[2])
{RUNNERS[suffix]}
np.save(sys.argv[2], np.concatenate([run(x[:1]), run(x[1:])]))
"""
    finish(start("-c", code, path, tmp_path / "x.npy"))
    assert_close(np.load(tmp_path / "x.npy"), call(net(), IMAGES))


@pytest.mark.slow
def test_export_refuses_a_model_that_disagrees_once_frozen(tmp_path):
    class KnowsItIsPacked(bnn.BinaryLinear):
        def __call__(self, x):
            return super().__call__(x) + isinstance(self.kernel[...], bo.PackedArray)

    path = tmp_path / "model.safetensors"
    path.write_bytes(old := (FIXTURES / "v2" / "odd.safetensors").read_bytes())
    with pytest.raises(ValueError, match="outputs differ from the trained model's"):
        bnn.export(KnowsItIsPacked(4, 2, rngs=nnx.Rngs(0)), path, normal(0, 3, 4))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_export_needs_a_format_and_a_sample(tmp_path):
    with pytest.raises(ValueError, match="no known format"):
        bnn.export(net(), tmp_path / "model.pkl", IMAGES)
    with pytest.raises(ValueError, match="sample inputs"):
        bnn.export(net(), tmp_path / "model.onnx")
