"""The check that every format must pass, and that a file with any one fault fails it."""

import itertools
import json
import re
import shutil
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._deploy import export, files
from bamsprod_optax._deploy.onnx import model as onnx_model
from bamsprod_optax.nnx._internals import open_model
from tests import generator
from tests.deploy.exported import Conv, Dense, Norm, Real, Wiring, expected, flatten, predict
from tests.helpers import assert_close, normal

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
X = normal(0, 8, 4)


def passes(model, x, outputs, name="net.onnx"):
    """Whether the check accepts a file of that name which gives `outputs`."""
    try:
        export._check(export._Trained(*open_model(model, (jnp.asarray(x),), {})), export.Path(name), outputs)
    except ValueError as error:
        assert "outputs differ" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: jnp.where(jnp.arange(5)[None] < 4, -1e9, y),
        lambda y: jnp.where(y[:, ::-1] > -1, -1e9, y),
        lambda y: y * np.float32([[1e6, 1, 1, 1, 1]]),
        lambda y: y + np.float32([[0, 0, 0, 0, 1e3]]),
    ],
)
def test_each_output_has_its_own_tolerance(finish):
    model = nnx.Sequential(Dense(4, 5, input_quantizer=None), finish)
    y = np.array(model(X))
    assert passes(model, X, y * np.float32(1 + 2e-7))
    y[np.argmax(y[:, 4]), 4] += 0.01
    assert not passes(model, X, y)


@pytest.mark.slow
def test_rounding_in_a_sum_that_cancels_is_no_fault():
    model, x = Dense(4, 1, input_quantizer=None, kernel_init=nnx.initializers.ones), X.copy()
    x[1:] -= x[1:].mean(1, keepdims=True)
    assert passes(model, x, model(x) + 2e-7) and not passes(model, x, model(x) + 2e-4)


def with_ties(count):
    """In the rows that `x` marks with 0, each of `count` signs gets a sum that is 0 but for rounding.

    Doubling is exact, so the sum is the same whether or not the compiler fuses the multiplication into it.
    """
    model = Wiring(lambda x, layer: layer(x[:, :count] * 2 - x[:, 8 : 8 + count] + x[:, -1:]), Dense(count, 16))
    return model, np.concatenate([halves := normal(0, 4, 8), 2 * halves, np.float32([[0], [0], [0], [1]])], 1)


@pytest.mark.slow
def test_a_row_with_one_tie_must_give_one_of_its_two_outcomes():
    model, x = with_ties(1)
    y, first = np.array(model(x)), np.arange(4)[:, None]
    assert passes(model, x, np.where(first < 3, -y, y))
    assert not passes(model, x, np.where(first == 3, -y, y))
    assert not passes(model, x, y + (first == 0))


@pytest.mark.slow
def test_rows_with_many_ties_are_excused_while_half_the_rows_agree():
    model, x = with_ties(8)
    for spoiled, accepted in (([0, 1], True), ([0, 1, 2], False), ([3], False)):
        assert passes(model, x, model(x) + 0.5 * np.isin(range(4), spoiled)[:, None]) == accepted


@pytest.mark.slow
def test_a_whole_sum_of_zero_is_no_tie():
    model = nnx.Sequential(Dense(2, 1, kernel_init=nnx.initializers.ones), Dense(1, 3))
    x = np.float32([[1, -1], [1, 1], [-1, -1], [1, 1]])
    assert not passes(model, x, model(x) * np.float32([[-1], [1], [1], [1]]))


@pytest.mark.parametrize(
    ("quantizer", "rounds"),
    [(bnn.SoftStart(bo.scaled_sign), True), (lambda w: bo.scaled_sign(w), True), (bo.scaled_sign, False)],
)
def test_a_sum_of_zero_is_a_tie_only_if_training_scales_its_terms(quantizer, rounds):
    """A GPU's order of summing leaves some of the first row's zeros below 0, and others not."""
    first = Dense(4, 3, kernel_quantizer=quantizer, kernel_init=nnx.initializers.constant(0.3))
    model, x = nnx.Sequential(first, Dense(3, 16)), np.float32([[1, 1, -1, -1], [1, 1, 1, -1], [1, 1, 1, 1]])
    y = np.array(model(x))
    y[0] = model.layers[1](np.float32([1, -1, 1]))
    assert passes(model, x, y, "net.safetensors") == rounds
    y[1] = y[0]
    assert not passes(model, x, y, "net.safetensors")


def test_a_sample_that_gives_nan_is_refused(tmp_path):
    with pytest.raises(ValueError, match="gives NaN on the sample"):
        bnn.export(nnx.Sequential(jnp.sqrt, Dense(4, 2)), tmp_path / "net.onnx", X)


def mutable_model():
    model = nnx.Sequential(
        Conv(2, 8, (3, 3), input_quantizer=None, use_bias=False),
        Norm(8),
        Conv(8, 8, (3, 3), (2, 1), pad_value=-1, use_bias=False),
        Norm(8),
        flatten,
        Dense(8 * 3 * 4, 6, kernel_quantizer=bnn.LearnedScale()),
        Real(6, 4),
        lambda y: jnp.where(jnp.arange(4)[None] == 0, -1e9, y),
    )
    nnx.update(model, generator.randomised(nnx.state(model, (nnx.Param, nnx.BatchStat)), 1))
    model.eval()
    return model, normal(3, 16, 5, 4, 2)


def c_mutants(text):
    """One weight's sign, one flip, threshold or scale, and each window's stride and padding."""
    head, tail = text.split("void net_predict(")
    for match in re.finditer(r"(bits|flips|border|levels|values|weights)_\d+\[\d+\] = \{\s+([^,]+),", tail):
        old = match[2]
        new = f"{old} ^ 1" if old.startswith("0x") else f"{old} + 2" if match[1] == "levels" else f"{old} * 1.01f"
        yield match[1], f"{head}void net_predict({tail[: match.start(2)]}{new}{tail[match.end(2) :]}"
    for match in re.finditer(r"\{\d+, \d+, 3, (\d), 1, (\d)\}", text):
        for kind, group in (("stride", 1), ("padding", 2)):
            yield kind, f"{text[: match.start(group)]}{int(match[group]) + 1}{text[match.end(group) :]}"


def onnx_mutants(data):
    """The first element of each constant, and each convolution's padding."""
    for index, tensor in enumerate(onnx.load_from_string(data).graph.initializer):
        mutant, values = onnx.load_from_string(data), onnx.numpy_helper.to_array(tensor).copy()
        if values.dtype != np.int64:  # Those are shapes.
            first = values.flat[0]
            values.flat[0] = first * 1.01 if values.dtype == np.float32 else first ^ 1
            mutant.graph.initializer[index].CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
            yield values.dtype.name, mutant.SerializeToString()
    mutant = onnx.load_from_string(data)
    (pads,) = (a for node in mutant.graph.node if node.op_type == "Conv" for a in node.attribute if a.name == "pads")
    pads.ints[:] = 2, 1, 0, 1
    yield "padding", mutant.SerializeToString()


def mutant_outputs(path, model, x):
    """Yields each mutant's kind and outputs."""
    if path.suffix == ".c":
        for kind, text in list(c_mutants(path.read_text())):
            path.write_text(text)
            yield kind, predict(path, x, 4, "gcc -O0")
    elif path.suffix == ".onnx":
        for kind, data in onnx_mutants(path.read_bytes()):
            try:
                yield kind, onnx_model.run(data, [x])[0]
            except ValueError:  # The runtime refuses it, and so would `export`.
                continue
    else:
        contents, loaded = files.read(path), bnn.load(path, model)
        for (name, array), index in itertools.product(contents.arrays.items(), (0, 1, -1)):
            changed, old = array.copy(), array.flat[index]
            changed.flat[index] = old * 1.01 if array.dtype == np.float32 else old ^ 3
            mutant = bo.FrozenModel(loaded.arrays | {name: changed}, loaded._runner)
            yield name.rpartition("/")[2], np.asarray(mutant(x))


@pytest.mark.parametrize(
    ("suffix", "kinds"),
    [
        (".c", {"bits", "flips", "levels", "values", "stride", "padding"}),
        (".onnx", {"uint8", "int32", "float32", "padding"}),
        (".safetensors", {"bits", "threshold", "scale", "bias"}),
    ],
)
@pytest.mark.slow
def test_every_mutant_that_changes_an_answer_is_caught(suffix, kinds, tmp_path, monkeypatch):
    (model, x), caught = mutable_model(), set()
    bnn.export(model, path := tmp_path / f"net{suffix}", x)
    right, runs, reruns = expected(model, x), [], export.rounding.reruns

    def cached(*arguments, **options):
        """The reruns do not depend on the mutant, so they are made once, on the whole sample."""
        more = reruns(*arguments, **options)
        runs.extend(next(more) for _ in range(32 - len(runs)))
        return iter(runs)

    monkeypatch.setattr(export.rounding, "reruns", cached)
    for kind, outputs in mutant_outputs(path, model, x):
        if not np.allclose(outputs, right, 1e-4, 1e-4):
            assert not passes(model, x, outputs, "net.safetensors"), kind
            caught.add(kind)
    assert caught >= kinds


def run_file(path, x, outputs):
    return predict(path, x, outputs) if path.suffix == ".c" else onnx_model.run(path.read_bytes(), [x])[0]


FORMATS = pytest.mark.parametrize("name", ["net.c", "net.onnx"])


@FORMATS
@pytest.mark.parametrize(
    "wire",
    [
        lambda x, first, second: second(first(jnp.sqrt(x))),
        lambda x, first, second: second(bo.ste_heaviside(nnx.relu(jnp.log(x))) - 0.5),
        lambda x, first, second: second(jnp.sign(x**0.5) * nnx.max_pool(jnp.sqrt(x)[..., None], (1,))[..., 0]),
        lambda x, first, second: first(x) + jnp.minimum(jnp.sqrt(x), 1).max(1, keepdims=True),
        lambda x, first, second: second(first((x + 1) / (x + 1))),
        lambda x, first, second: second(jnp.where(x > 0, jnp.maximum(jnp.sqrt(x), 1), 0) - 1.2),
        lambda x, first, second: second(jnp.log(nnx.relu(x))),
    ],
)
@pytest.mark.slow
def test_nan_made_inside_reaches_the_outputs_just_as_in_jax(wire, name, tmp_path):
    model, x = Wiring(wire, Dense(4, 4, input_quantizer=None), Dense(4, 4)), np.abs(X) + 0.1
    bnn.export(model, path := tmp_path / name, x)
    x[1, 0], x[2, 3] = -1, -1
    np.testing.assert_allclose(run_file(path, x, 4), model(x), atol=1e-5)


@FORMATS
def test_regression_heads_keep_their_digits(name, tmp_path):
    def heads(x):
        y = 10 * x
        return jnp.concatenate([nnx.softplus(y), nnx.log_sigmoid(y), jnp.expm1(x**3), nnx.logsumexp(y, 1)[:, None]], 1)

    model, x = Wiring(lambda x, layer: heads(x + 0 * layer(x)), Dense(4, 4)), normal(0, 200, 4)
    bnn.export(model, path := tmp_path / name, x[:8])
    np.testing.assert_allclose(run_file(path, x, 13), model(x), 1e-5)


@pytest.mark.parametrize("suffix", [".safetensors", ".stablehlo", ".onnx", ".c"])
def test_metadata_stays_text(suffix, tmp_path):
    text = 'a */ #error "??/\n café'
    bnn.export(model := Dense(4, 2), path := tmp_path / f"net{suffix}", X, metadata={"my.note": text})
    if suffix == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            found = file.metadata()["my.note"]
        assert_close(bnn.load(path, model)(X), model(X))
    elif suffix == ".stablehlo":
        found = zipfile.ZipFile(path).read("my.note").decode()
    elif suffix == ".onnx":
        found = {entry.key: entry.value for entry in onnx.load(path).metadata_props}["my.note"]
    else:
        escaped = re.search(r"/\* my.note: (.*) \*/", path.with_suffix(".h").read_text())[1]
        found = json.loads('"{}"'.format(escaped.replace('"', '\\"')))
    assert found == text


@pytest.mark.parametrize("metadata", [{"a": 1}, {"a */": "b"}, "a", {"version": "9"}])
def test_bad_metadata(metadata, tmp_path):
    with pytest.raises((TypeError, ValueError), match="metadata"):
        bnn.export(Dense(4, 2), tmp_path / "net.safetensors", X, metadata=metadata)
    assert not list(tmp_path.iterdir())
