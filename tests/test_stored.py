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

import bamsprod_optax as bo
from bamsprod_optax.training import _loop, _run
from bamsprod_optax.training._cli import main
from bamsprod_optax.training._recipes import RECIPES, Recipe, mlp
from tests.helpers import FIXTURES, assert_close, problem, row, trajectory

PARAMS, GRADS = problem()
SAVED_AT = 21
OPTIMIZERS = {
    "bamsprod": optax.chain(bo.bamsprod(0.3), bo.track_flips()),
    "bop": bo.bop(0.01, 0.1, 0.05),
    "bop2": bo.bop2(0.01, 0.1, 0.05),
    "stacked": bo.bamsprod(0.3, stacked={"layer": 1}),
    "auto_muon": bo.auto_muon(50),
    "anytime": bo.auto_muon(),
}

pytestmark = pytest.mark.parametrize("version", ["v1", "v3"])


def train_tiny(folder):
    """The default run, narrow enough to commit."""
    with mock.patch.dict(RECIPES, small=Recipe(functools.partial(mlp, widths=(16,)), 20, 64)):
        main(["train", "--out", str(folder)])


def test_optimizer_state_resumes(version):
    expected = np.load(FIXTURES / version / "expected.npz")
    fresh = {name: (PARAMS, tx.init(PARAMS)) for name, tx in OPTIMIZERS.items() if name in expected}
    with ocp.StandardCheckpointer() as checkpointer:
        carries = checkpointer.restore(FIXTURES / version / "optimizers", jax.device_put(fresh, jax.devices()[0]))
    for name, (params, state) in carries.items():
        history, _ = trajectory(OPTIMIZERS[name], params, row(GRADS, slice(SAVED_AT, None)), state)
        assert_close(history["layer"]["binary_kernel"][-1], expected[name], 1e-4)


def test_an_interrupted_run_resumes(version, tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / version / "run", tmp_path / "run")
    before = _run.read_log(folder)
    with mock.patch.object(_loop, "REPORTS", 2):
        train_tiny(folder)
    *kept, last = _run.read_log(folder)
    assert kept == before and "10/20" in capsys.readouterr().err
    assert any(key.endswith("band_lower") for key in last) == (version == "v1")  # Each keeps its optimizer.
    # A model that started afresh would have the loss of the first half again.
    assert last["step"] == 20 and last["loss"] < before[-1]["loss"] - 0.3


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


@pytest.mark.parametrize("change", [{"recipe": "future"}, {"future": 1}])
def test_a_run_from_a_newer_release_is_refused(version, tmp_path, change):
    settings = json.loads((FIXTURES / version / "run" / "settings.json").read_bytes())
    (tmp_path / "settings.json").write_text(json.dumps(settings | change))
    with pytest.raises(SystemExit, match=r"newer release .*'future'.* upgrade"):
        main(["evaluate", str(tmp_path)])
