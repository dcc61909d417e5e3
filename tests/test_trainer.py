"""The command line. In this process it trains on 8 simulated devices."""

import platform
import re
import shutil
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _run, _train, _trained
from bamsprod_optax.training._recipes import RECIPES
from tests.helpers import COMMAND, FIXTURES, assert_close, assert_equal, finish, normal, run, start
from tests.models import call
from tests.test_stored import run_tiny


@pytest.fixture(autouse=True)
def few_reports(monkeypatch):
    monkeypatch.setattr(_train, "REPORTS", 2)


def weights(folder):
    return nnx.state(_trained.load(folder).model, nnx.Param)


@pytest.mark.slow
def test_an_interrupted_run_resumes_exactly(tmp_path, monkeypatch, capsys, few_devices):
    rows, arguments = _run.Settings.rows, ("train", "--steps", 40, "--augment", "erase", "--out")

    def interrupt(settings, count, step):
        if step == 25:
            raise KeyboardInterrupt
        return rows(settings, count, step)

    run(*arguments, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_run.Settings, "rows", interrupt)
        run(*arguments, tmp_path / "parts")
    capsys.readouterr()
    run(*arguments, tmp_path / "parts")
    printed = capsys.readouterr()
    assert "20/40" in printed.err and " 0/40" not in printed.err
    assert float(re.search(r"Test accuracy: (.*)%", printed.out)[1]) > 85
    assert_equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert _run.read_log(tmp_path / "parts") == _run.read_log(tmp_path / "whole")
    assert (tmp_path / "parts" / "training.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SystemExit, match="steps is 40, not 41"):
        run("train", "--steps", 41, "--out", tmp_path / "parts")


def test_a_learning_rate_selects_bamsprod(tmp_path, few_devices):
    run("train", "--steps", 2, "--learning-rate", 0.02, "--out", tmp_path)
    assert any(key.endswith("band_lower") for key in _run.read_log(tmp_path)[0])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told")
def test_training_reuses_freed_memory(tmp_path, few_devices):
    run_tiny("train", "--out", shutil.copytree(FIXTURES / "v4" / "run", tmp_path / "run"))
    resource, faults = pytest.importorskip("resource"), []
    for _ in range(3):
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        bytearray(10**8)
    assert faults[2] - faults[1] < 20


@pytest.mark.slow
def test_devices_and_processes_agree_with_one_device(tmp_path):
    # Signs amplify rounding, so runs can be compared for a few steps only.
    # No input is constant, as some of the digits' pixels are: its gradient would be nothing but rounding error.
    np.savez(data := tmp_path / "data.npz", x=normal(0, 400, 32), y=np.arange(400) % 4)
    arguments = "train", "--data", data, "--steps", 2, "--out"
    with socket.socket() as probe:
        probe.bind(("localhost", 0))
        group = "--coordinator", f"localhost:{probe.getsockname()[1]}", "--processes", 2, "--process-id"
    processes = [start(*COMMAND, *arguments, tmp_path / "two", *group, index) for index in range(2)]
    try:
        assert ["Test accuracy" in finish(process) for process in processes] == [True, False]
    finally:
        for process in processes:
            process.kill()
    finish(start(*COMMAND, *arguments, tmp_path / "one"))
    run(*arguments, tmp_path / "eight")
    expected = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights(tmp_path / "one"))])
    for name in ("two", "eight"):
        actual = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(weights(tmp_path / name))])
        assert np.mean(np.abs(actual - expected) < 1e-4) > 0.99
        assert_close(*([line["loss"] for line in _run.read_log(tmp_path / n)] for n in (name, "one")), 1e-2)


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs dataset-fashion-mnist")
@pytest.mark.slow
def test_a_saved_model_predicts_all_10000_images_alike_in_a_new_process(tmp_path, few_devices):
    file = tmp_path / "model.safetensors"
    run("train", "--data", "fashion-mnist", "--steps", 60, "--out", tmp_path)
    run("export", tmp_path, file)
    output = finish(start(*COMMAND, "evaluate", tmp_path, "--frozen", file))
    assert "Same prediction as the trained model: 10000 of 10000" in output
    assert float(re.search(r"Test accuracy: (.*)%", output)[1]) > 65


@pytest.mark.parametrize("name", ["voting", "conv", "deep"])  # `deep` holds `bireal`'s blocks.
@pytest.mark.slow
def test_recipes_take_odd_colour_images_and_freeze(name):
    model, x = RECIPES[name].build((9, 7, 3), 4, nnx.Rngs(0)), np.round(normal(0, 3, 9, 7, 3))
    model.eval()
    assert_close(bnn.freeze(model, x)(x), call(model, x), 1e-3, 1e-4)


def test_voting_lifts_each_images_shadows_onto_a_grid():
    lift = RECIPES["voting"].build((1, 3, 1), 2, nnx.Rngs(0)).layers[0]
    lifted = lift(np.float32([[-1, -0.75, 3], [5, 7, 5]]).reshape(2, 1, 3, 1))
    assert lifted.reshape(2, 3).tolist() == [[0, 1, 4], [0, 45 / 16, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "--data", "absent.npz"), "does not exist"),
        (("train", "--batch-size", 9), "multiple of the 8 devices"),
        (("train", "--processes", 2), "need --coordinator"),
        (("evaluate", "."), "holds no run"),
        (("train", "--size", 8), "--size does not apply"),
        (("train", "--teacher", "absent"), "holds no run"),
        (("train", "--model", "build"), "module:function"),
        (("train", "--model", "absent:build"), "cannot be imported"),
        (("train", "--model", "math:sqrt"), r"must take \(shape, classes, rngs\)"),
    ],
)
def test_errors_are_one_line_and_write_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    if jax.default_backend() != "cpu":  # Only CPUs are simulated.
        monkeypatch.setattr(jax, "device_count", lambda: 8)
    with pytest.raises(SystemExit, match=f"^bamsprod: .*{message}"):
        run(*arguments)
    assert not list(tmp_path.iterdir())
