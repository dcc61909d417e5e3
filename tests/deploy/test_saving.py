"""Exports replace only this package's files, and let a model take missing inputs."""

import shutil

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from bamsprod_optax import nnx as bnn
from tests.deploy.exported import Dense, predict
from tests.helpers import assert_close, normal

X = normal(0, 4, 8)


def another_programs(suffix):
    if suffix == ".onnx":
        helper = pytest.importorskip("onnx").helper
        return helper.make_model(helper.make_graph([], "model", [], []), producer_name="pytorch").SerializeToString()
    if suffix == ".stablehlo":
        return bytes(jax.export.export(jax.jit(jnp.sin))(X).serialize())
    return safetensors.numpy.save({"weights": X}, {"format": "pt"})


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".stablehlo"])
def test_only_our_own_files_are_replaced(tmp_path, suffix):
    model, path = Dense(8, 2), tmp_path / f"model{suffix}"
    for contents in (another_programs(suffix), b"notes"):
        path.write_bytes(contents)
        for write in (lambda: bnn.export(model, path, X), lambda: bnn.freeze(model, X).save(path)):
            with pytest.raises(FileExistsError, match="so it is kept"):
                write()
        assert path.read_bytes() == contents
    path.write_bytes(b"")
    bnn.export(model, path, X)
    first = path.read_bytes()
    bnn.export(Dense(8, 3), path, X)
    assert path.read_bytes() != first


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_an_input_may_be_missing_but_not_infinite(tmp_path):
    model, x = nnx.Sequential(lambda x: jnp.where(jnp.isnan(x), -1.0, x), Dense(8, 2)), X.copy()
    x[1, 2], x[3, 0] = np.nan, np.inf
    bnn.export(model, tmp_path / "net.c", x[:3])
    found = predict(tmp_path / "net.c", x, 2, "gcc -O2 -ffinite-math-only")
    runtime = pytest.importorskip("onnxruntime")
    bnn.export(model, tmp_path / "net.onnx", x[:3])
    for y in (found, *runtime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x})):
        assert_close(y[:3], model(x[:3]))
        assert np.isnan(y[3]).all()
