"""`training.run`: the command as a function, in this process and in a notebook's kernel."""

import itertools
import math
import shutil
import time

import pytest

from bamsprod_optax import training
from bamsprod_optax._runs.folder import read_log
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _estimate
from benchmarks.lm._runs import scores
from tests.helpers import FIXTURES, tiny_recipe, write_table


@pytest.mark.slow
def test_each_command_returns_what_it_prints(tmp_path, capsys):
    flags = dict(out=tmp_path / "-run", augment=["flip", "erase"], batch_size=32, float=False, seed=None)
    with tiny_recipe():
        estimate = training.run("train", **flags, dry_run=True)
        assert f"about {estimate['seconds'] / 60:.1f} minutes" in capsys.readouterr().out
        assert estimate["seconds"] > 0 and not list(tmp_path.iterdir())
        result = training.run("train", **flags)
        assert f"Test accuracy: {result['test_accuracy']:.2%}" in capsys.readouterr().out
        assert result["log"] == read_log(result["folder"]) and result["log"][-1]["step"] == 20
        settings = Settings.read(result["folder"])
        assert (settings.augment, settings.batch_size, settings.in_float) == (("flip", "erase"), 32, False)
        assert training.run("evaluate", "-run") == {"test_accuracy": result["test_accuracy"]}
        assert training.run("export", "-run", "model.c", no_check=True)["file"].is_file()
        write_table("new.csv", **{f"pixel {index}": [0] for index in range(64)})
        with pytest.raises(ValueError, match="new.csv holds inputs of shape"):
            training.run("predict", "-run", "new.csv")


@pytest.mark.slow
def test_a_language_models_commands_return_what_they_print(capsys):
    folder = shutil.copytree(FIXTURES / "v7" / "run", "run")
    with pytest.warns(UserWarning, match="unfinished"):
        result = training.run("evaluate", folder, data=FIXTURES / "v7" / "text.txt")
        printed = scores(capsys.readouterr().out)["Test"]
        assert result == pytest.approx({f"test_{name}": value for name, value in printed.items()}, rel=1e-3)
        assert training.run("generate", folder, prompt="-a", max_tokens=0) == {"text": "-a"}


def test_bad_flags_raise():
    with pytest.raises(ValueError, match="unrecognized arguments: --epochs=3"):
        training.run("train", epochs=3)
    with pytest.raises(ValueError, match="invalid choice: 'fit'"):
        training.run("fit")


@pytest.mark.parametrize(("units", "seconds"), [(1000, 30 + 0.5 * 996), (4, 30)])
def test_an_estimate_counts_compiling_once(units, seconds, monkeypatch):
    clock = 0

    def stage(tick):
        nonlocal clock
        for duration in itertools.islice(itertools.chain([30], itertools.repeat(2)), units // 4):
            clock += duration
            tick(4)

    monkeypatch.setattr(time, "perf_counter", lambda: clock)
    assert math.isclose(_estimate.seconds_of(stage, units, ticks=5), seconds) and clock <= 40


def test_a_kernel_sees_a_failure_and_survives_the_stop_button(tmp_path):
    pytest.importorskip("ipykernel")
    from tests.kernel import kernel

    set_up = """
import gc, signal
from bamsprod_optax import training
from bamsprod_optax.training import _loop
_loop.CHECKPOINT_SECONDS, _loop._MOST_TIME_SAVING = 0, 1e-9  # One checkpoint, after the first step.
"""
    train = "training.run('train', steps=10**8, optimizer='adam', float=True, out='run')"
    magic = "%run -m bamsprod_optax.training train --steps 100000000 --optimizer adam --float --out run"
    with kernel(tmp_path) as running:
        running.output(set_up)
        frozen = running.output("print(gc.get_freeze_count(), signal.getsignal(signal.SIGINT))")
        reply, _ = running.execute("training.run('train', data='absent.csv')")
        assert reply["ename"] == "FileNotFoundError" and "absent.csv" in reply["evalue"]
        reply, _ = running.execute(train, interrupt_at=r" [1-9]\d+/100000000")
        assert reply["ename"] == "KeyboardInterrupt" and (tmp_path / "run" / "checkpoints" / "1").is_dir()
        _, printed = running.execute(magic, interrupt_at=r" [1-9]\d+/100000000")
        assert " 1/100000000" in printed and " 0/100000000" not in printed  # It got the lock, and resumed.
        assert running.output("print(gc.get_freeze_count(), signal.getsignal(signal.SIGINT))") == frozen
