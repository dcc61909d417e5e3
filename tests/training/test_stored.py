"""Run folders and exported models that a release wrote must open in every later one."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from sklearn.datasets import load_digits

from bamsprod_optax._runs.folder import read_log
from bamsprod_optax._runs.settings import VERSION
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from tests.helpers import FIXTURES, assert_close, run, run_tiny

runs = pytest.mark.parametrize("version", ["v1", "v3", "v4", "v6"])


def copy_of(version, name="run"):
    return shutil.copytree(FIXTURES / version / name, name)


def numbers(text, *columns):
    return np.loadtxt([line for line in text.splitlines() if "\t" in line], delimiter="\t", usecols=columns)


@runs
def test_an_interrupted_run_resumes(version, tmp_path, capsys):
    before = read_log(folder := tmp_path / copy_of(version))
    run_tiny("train", "--out", folder)
    *kept, last = read_log(folder)
    assert kept == before and "10/20" in capsys.readouterr().err
    assert any(key.endswith("band_lower") for key in last) == (version == "v1")  # `bamsprod` stays.
    assert last.get("found_factor") == (None if version == "v1" else 1)  # The earlier rules go on at their own rates.
    # A model that started afresh would have the loss of the first half again.
    assert last["step"] == 20 and last["loss"] < before[-1]["loss"] - 0.3
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["20"]
    run_tiny("evaluate", folder)
    assert "Warning" not in capsys.readouterr().err
    run_tiny("train", "--out", folder, "--steps", 22)  # The old run now holds today's state.
    assert read_log(folder)[-1]["step"] == 22


@pytest.mark.parametrize(("version", "accuracy"), [("v1", 48.47), ("v3", 56.55)])
def test_an_older_run_scores_as_its_release_scored_it(version, accuracy, capsys):
    run_tiny("evaluate", copy_of(version))
    assert f"Test accuracy: {accuracy}%" in capsys.readouterr().out


def test_an_exported_classifier_predicts(capsys):
    np.save("digits.npy", load_digits().images[:20])
    run_tiny("predict", FIXTURES / "v4" / "classifier.safetensors", "digits.npy")
    assert_close(numbers(capsys.readouterr().out, 1, 2), np.loadtxt(FIXTURES / "v4" / "predictions.txt"), 2e-4)


def test_a_residual_net_from_before_the_classifiers_norm_predicts(capsys):
    np.save("digits.npy", load_digits().images[:20])
    run_tiny("predict", FIXTURES / "v7_bireal" / "classifier.safetensors", "digits.npy")
    assert_close(numbers(capsys.readouterr().out, 1, 2), np.loadtxt(FIXTURES / "v7_bireal" / "predictions.txt"), 2e-4)


@pytest.mark.parametrize(
    ("version", "label", "columns"),
    [("v4_table", "y", (1, 2)), ("v8", "y", (1,)), ("v11", "y", (1,)), ("v12", "kind", (2,))],
)
def test_a_tables_run_and_file_predict_and_the_run_resumes(version, label, columns, tmp_path, capsys):
    folder, table = tmp_path / copy_of(version), FIXTURES / version / "table.csv"
    for source in (folder, FIXTURES / version / "model.safetensors"):
        run_tiny("predict", source, table, "--data", table)
        recorded = np.loadtxt(FIXTURES / version / "predictions.txt", usecols=np.subtract(columns, 1))
        assert_close(numbers(capsys.readouterr().out, *columns), recorded, 2e-3)
    run_tiny("train", "--data", table, "--label", label, "--out", folder)
    first, last = read_log(folder)
    assert "10/20" in capsys.readouterr().err and last["loss"] < 0.9 * first["loss"]


def test_a_model_that_takes_no_missing_values_refuses_them(tmp_path):
    (tmp_path / "new.csv").write_text("a,b\n1,\n")
    with pytest.raises(SystemExit, match="has missing values.*train it again"):
        run_tiny("predict", FIXTURES / "v4_table" / "model.safetensors", "new.csv")


@runs
@pytest.mark.parametrize(
    ("files", "message"),
    [("checkpoints/*/params/**/d/*", "checkpoint in"), ("metrics.jsonl", "jsonl"), ("settings.json", "settings")],
)
def test_a_run_copied_in_part_is_refused(version, tmp_path, files, message):
    for path in (tmp_path / copy_of(version)).glob(files):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}.* is damaged"):
        run_tiny("train", "--out", "run")


@pytest.mark.parametrize("change", [{"recipe": "future"}, {"future": 1}, {"version": VERSION + 1}])
def test_a_run_from_a_newer_release_is_refused(tmp_path, change):
    settings = tmp_path / copy_of("v3") / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | change))
    with pytest.raises(SystemExit, match=rf"newer release .*('future'|{VERSION + 1}).* upgrade"):
        run("evaluate", "run")


@pytest.mark.parametrize(
    ("name", "shapes"), json.loads((FIXTURES / "v1" / "recipes.json").read_text()).items(), ids=len
)
def test_recipes_still_fit_their_checkpoints(name, shapes):
    options = {"head_norm": False} if name == "bireal" else {}
    state = nnx.state(nnx.eval_shape(lambda: RECIPES[name].build((28, 28, 1), 10, nnx.Rngs(0), **options)))
    assert shapes == {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): f"{x.dtype}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(state)
    }
