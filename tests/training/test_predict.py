"""From the user's pictures, table or model to a prediction."""

import json
import shutil
import sys
import zipfile
from pathlib import Path
from unittest import mock

import jax.export
import numpy as np
import pytest
from flax import nnx
from PIL import Image
from scipy import special
from sklearn.datasets import load_digits

from bamsprod_optax.training._data.labels import Classes
from bamsprod_optax.training._messages import printable
from bamsprod_optax.training._tasks.supervised import exported
from bamsprod_optax.training._tasks.supervised.classification import Classification
from bamsprod_optax.training._tasks.supervised.task import stacked_axes
from tests.helpers import FIXTURES, assert_close, normal, run, run_tiny

DIGITS, STORED = load_digits(), FIXTURES / "v4" / "classifier.safetensors"
MINE = """
import jax
from flax import nnx
from bamsprod_optax import nnx as bnn

class Net(nnx.Module):
    def __init__(self, shape, classes, rngs):
        self.first, self.last = nnx.Linear(shape[0], 8, rngs=rngs), nnx.Linear(8, classes, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: bnn.BinaryLinear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        residuals = nnx.scan(lambda x, block: x + block(x) / 8, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.last(self.dropout(residuals(self.first(x), self.blocks)))
"""


def printed_rows(text):
    return [line.split("\t") for line in text.splitlines() if "\t" in line]


def save_digit(index, path, size=8):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture = Image.fromarray(np.uint8(DIGITS.images[index] * 255 / 16))
    picture.resize((size, size), Image.Resampling.NEAREST).save(path)


@pytest.mark.slow
def test_from_a_folder_of_pictures_to_a_prediction_without_either(tmp_path, capsys):
    names = "zero", "$\\one$", "two"
    *known, a, b, c = np.flatnonzero(DIGITS.target < 3)[:153]
    for index in known:
        save_digit(index, f"pictures/{names[DIGITS.target[index]]}/{index}.{'png' if index % 3 else 'JPG'}")
    run_tiny("train", "--data", "pictures", "--out", "run")
    assert "120 training and 30 test images of 8x8x1" in capsys.readouterr().out
    run_tiny("evaluate", "run")
    assert Path("run/confusion.png").exists()
    shutil.rmtree("pictures")
    run_tiny("export", "run", "model.safetensors")
    shutil.rmtree("run")
    for index in (a, b, c):
        save_digit(index, f"new/{index}.jpg", 40)
    run_tiny("predict", "model.safetensors", "new")
    rows = printed_rows(capsys.readouterr().out)
    assert [row[:2] for row in rows] == [[f"new/{index}.jpg", names[DIGITS.target[index]]] for index in (a, b, c)]


@pytest.mark.slow
def test_a_table_with_the_users_own_model_and_its_float_teacher(tmp_path, capsys):
    x = normal(0, 300, 2)
    kinds, rows = np.where(x[:, 0] > x[:, 1], "left", "right"), x * [1e-4, 1e5] + [0, 3e6]
    rows[:6, 0] = -9999
    lines = [f"{a};{kind};{b}\n" for (a, b), kind in zip(rows, kinds, strict=True)]
    Path("table.csv").write_text("small;kind;large\n" + "".join(lines))
    Path("new.csv").write_text("large,id,small\n3e6,x,2e-4\n\n3.2e6,y,0\n")
    Path("own_model.py").write_text(MINE)
    model = "--model", "own_model:Net"
    train = "train", "--data", "table.csv", "--label", "kind", "--steps", 60, *model
    run(*train, "--float")
    run(*train, "--teacher", "runs/Net-table-float")
    run("export", "runs/Net-table", "model.safetensors", *model)
    capsys.readouterr()
    for source in ("runs/Net-table", "model.safetensors"):
        del sys.modules["own_model"]
        with pytest.raises(SystemExit, match="trained with --model 'own_model:Net'"):
            run("predict", source, "new.csv")
        assert "own_model" not in sys.modules
        run("predict", source, "new.csv", *model)
        printed = capsys.readouterr()
        assert [row[:2] for row in printed_rows(printed.out)] == [["new.csv:2", "left"], ["new.csv:4", "right"]]
        assert not printed.err
    with pytest.raises(SystemExit, match="another teacher"):
        run(*train)
    net = sys.modules["own_model"].Net
    assert jax.tree.leaves(stacked_axes(net((2,), 2, nnx.Rngs(0)))) == [1, 1, 0, 0, 0, 0]
    original = net.__call__
    commands = (
        ("predict", "runs/Net-table", "new.csv", *model),
        (*train, "--float"),
        ("export", "runs/Net-table", "a.c", *model),
    )
    for command, factor in zip(commands, (-1, 1.01, 0), strict=True):
        jax.clear_caches()
        with (
            mock.patch.object(net, "__call__", lambda self, x, factor=factor: factor * original(self, x)),
            pytest.raises(SystemExit, match="code of --model has changed"),
        ):
            run(*command)


def test_pictures_and_other_data_meet_a_model_that_was_trained_on_arrays(capsys):
    expected = np.loadtxt(FIXTURES / "v4" / "predictions.txt")[:, 0]
    chosen = [index for index in range(20) if DIGITS.target[index] in (0, 7, 9)]
    for index in chosen:
        save_digit(index, f"other/{DIGITS.target[index]}/{index}.png")
    run_tiny("evaluate", STORED, "--data", "other", "--plot", "matrix.png")
    *_, zero, seven, nine, _, total = capsys.readouterr().out.splitlines()
    for digit, line in ((0, zero), (7, seven), (9, nine)):
        assert line.split() == [str(digit), "2", f"{np.mean(expected[DIGITS.target[:20] == digit] == digit):.2%}"]
    assert total == f"Test accuracy: {np.mean(expected[chosen] == DIGITS.target[chosen]):.2%}"
    np.save("bytes.npy", DIGITS.images[0] * 16)
    run_tiny("predict", STORED, "bytes.npy")
    assert "bytes.npy seems to be in other units" in capsys.readouterr().err
    Path("other/9").rename("other/nine")
    with pytest.raises(SystemExit, match="has the classes 'nine'"):
        run_tiny("evaluate", STORED, "--data", "other")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".stablehlo", ".onnx"])
def test_the_other_formats_hold_the_description_and_still_run(suffix):
    runtime = pytest.importorskip("onnxruntime") if suffix == ".onnx" else None
    run_tiny("export", FIXTURES / "v4" / "run", path := Path("model").with_suffix(suffix))
    x = np.float32(DIGITS.images[:20, ..., None])
    if runtime:
        session = runtime.InferenceSession(path)
        text = session.get_modelmeta().custom_metadata_map["classifier"]
        (logits,) = session.run(None, {session.get_inputs()[0].name: x})
    else:
        text = zipfile.Path(path, "classifier.json").read_text()
        logits = jax.export.deserialize(bytearray(path.read_bytes())).call(x)
    described = json.loads(text)
    assert described["classes"] == list("0123456789") and described["shape"] == [8, 8, 1]
    assert (described["units"]["low"], described["units"]["high"]) == ([0], [16])
    assert_close(special.softmax(logits, 1).max(1), np.loadtxt(FIXTURES / "v4" / "predictions.txt")[:, 1], 2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b'\\"7\\"', b'\\"1\\"'), "is damaged"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: (FIXTURES / "v2" / "model.safetensors").read_bytes(), "`bamsprod export`"),
    ],
)
def test_bad_files(change, message):
    Path("model.safetensors").write_bytes(change(STORED.read_bytes()))
    with pytest.raises(ValueError, match=message):
        exported.read_description(Path("model.safetensors"))


def test_an_output_that_no_label_uses_is_never_predicted():
    found = Classification(Classes((None, "1", "2"), True)).probabilities(np.log([[9.0, 1, 3]]))
    assert_close(found, np.array([[0, 0.25, 0.75]]))


def test_names_stay_on_their_line():
    assert printable("café\t\x1b[2J\n") == r"café\t\x1b[2J\n"
