"""Optimizer states and run folders that a release wrote must open in every later one."""

import functools
import json
import shutil
from unittest import mock

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from sklearn.datasets import load_digits

import bamsprod_optax as bo
from bamsprod_optax.training import _run, _train
from bamsprod_optax.training._recipes import RECIPES, Recipe, mlp
from tests.helpers import FIXTURES, assert_close, problem, row, run, trajectory

PARAMS, GRADS = problem()
SAVED_AT = 21
OPTIMIZERS = {
    "bamsprod": optax.chain(bo.bamsprod(0.3), bo.track_flips()),
    "bop": bo.bop(0.01, 0.1, 0.05),
    "bop2": bo.bop2(0.01, 0.1, 0.05),
    "stacked": bo.bamsprod(0.3, stacked={"layer": 1}),
    "auto_muon": bo.auto_muon(50),
    "anytime": bo.auto_muon(),
    "auto_bamsprod": bo.auto_bamsprod(50),
    "anytime_bamsprod": bo.auto_bamsprod(mu_dtype="bfloat16"),
    "banded_adam": optax.chain(bo.with_band(optax.scale_by_adam(), 0.3), optax.scale(-0.3)),
}

pytestmark = pytest.mark.usefixtures("few_devices")
runs = pytest.mark.parametrize("version", ["v1", "v3", "v4", "v6"])


def run_tiny(*arguments):
    """With a default recipe that is narrow enough to commit."""
    with mock.patch.dict(RECIPES, small=Recipe(functools.partial(mlp, widths=(16,)), 20, 64)):
        run(*arguments)


def train_tiny(folder):
    run_tiny("train", "--out", folder)


@pytest.mark.parametrize("version", ["v1", "v3", "v6"])
def test_optimizer_state_resumes(version):
    expected = np.load(FIXTURES / version / "expected.npz")
    fresh = {name: (PARAMS, tx.init(PARAMS)) for name, tx in OPTIMIZERS.items() if name in expected}
    with ocp.StandardCheckpointer() as checkpointer:
        carries = checkpointer.restore(FIXTURES / version / "optimizers", jax.device_put(fresh, jax.devices()[0]))
    for name, (params, state) in carries.items():
        history, _ = trajectory(OPTIMIZERS[name], params, row(GRADS, slice(SAVED_AT, None)), state)
        assert_close(history["layer"]["binary_kernel"][-1], expected[name], 1e-4)


@runs
def test_an_interrupted_run_resumes(version, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / version / "run", tmp_path / "run")
    before = _run.read_log(folder)
    with mock.patch.object(_train, "REPORTS", 2):
        train_tiny(folder)
    *kept, last = _run.read_log(folder)
    assert kept == before and "10/20" in capsys.readouterr().err
    assert any(key.endswith("band_lower") for key in last) == (version == "v1")  # Each keeps its optimizer.
    # A model that started afresh would have the loss of the first half again.
    assert last["step"] == 20 and last["loss"] < before[-1]["loss"] - 0.3
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["20"]


@pytest.mark.parametrize(("version", "accuracy"), [("v1", 48.47), ("v3", 56.55)])
def test_an_older_run_scores_as_its_release_scored_it(version, accuracy, tmp_path, capsys):
    run_tiny("evaluate", shutil.copytree(FIXTURES / version / "run", tmp_path / "run"))
    assert f"Test accuracy: {accuracy}%" in capsys.readouterr().out


def test_an_exported_classifier_predicts(tmp_path, capsys):
    np.save(path := tmp_path / "digits.npy", load_digits().images[:20])
    run_tiny("predict", FIXTURES / "v4" / "classifier.safetensors", path)
    printed = np.loadtxt(capsys.readouterr().out.splitlines(), delimiter="\t", usecols=(1, 2))
    assert_close(printed, np.loadtxt(FIXTURES / "v4" / "predictions.txt"), 2e-4)


@runs
@pytest.mark.parametrize(
    ("files", "message"),
    [("checkpoints/*/params/**/d/*", "checkpoint in"), ("metrics.jsonl", "jsonl"), ("settings.json", "settings")],
)
def test_a_run_copied_in_part_is_refused(version, tmp_path, files, message):
    folder = shutil.copytree(FIXTURES / version / "run", tmp_path / "run")
    for path in folder.glob(files):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}.* is damaged"):
        train_tiny(folder)


@pytest.mark.parametrize("change", [{"recipe": "future"}, {"future": 1}, {"version": 6}])
def test_a_run_from_a_newer_release_is_refused(tmp_path, change):
    settings = json.loads((FIXTURES / "v4" / "run" / "settings.json").read_bytes())
    (tmp_path / "settings.json").write_text(json.dumps(settings | change))
    with pytest.raises(SystemExit, match=r"newer release .*('future'|6).* upgrade"):
        run("evaluate", tmp_path)
