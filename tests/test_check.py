import re
import runpy
import sys

import jax
import numpy as np
import pytest

import bamsprod_optax as bo
from bamsprod_optax.check import _cases, _speed


def run(*flags):
    with jax.default_matmul_precision(None), pytest.MonkeyPatch.context() as patch:  # As users run it.
        patch.setattr(sys, "argv", ["check", *flags])
        runpy.run_module("bamsprod_optax.check", run_name="__main__")


def test_this_device_passes(capsys):
    run()
    first, _, *rows, last = capsys.readouterr().out.splitlines()
    assert jax.devices()[0].device_kind in first and last == "All checks passed."
    assert len(rows) == 39 and all(row.split()[-2] == "ok" for row in rows)


def test_a_wrong_result_nan_or_a_refusal_fails_and_the_rest_still_run(monkeypatch, capsys):
    results = {"wrong": lambda: 2, "nan": lambda: np.nan, "refused": lambda: 1 / 0, "right": lambda: 1}
    monkeypatch.setattr(_cases, "every_case", lambda: (_cases.Case(*each, 1, 0.5) for each in results.items()))
    with pytest.raises(SystemExit, match="disagrees with NumPy on: wrong; nan; refused\\."):
        run()
    assert re.search("refused +FAILED +ZeroDivisionError.*\nright +ok", capsys.readouterr().out)


def test_timings_follow_a_failed_check(monkeypatch, capsys):
    monkeypatch.setattr(_cases, "every_case", lambda: [_cases.Case("wrong", lambda: 2, 1)])
    monkeypatch.setattr(_speed, "table", lambda: [["Ours", "ms"]])
    with pytest.raises(SystemExit, match="disagrees with NumPy on: wrong"):
        run("--speed")
    printed = capsys.readouterr().out
    assert printed.endswith("| Ours | ms |\n") and "passed" not in printed


def test_an_optimizer_that_moves_nothing_fails(monkeypatch):
    monkeypatch.setattr(_cases, "OPTIMIZERS", {"still": lambda: bo.bamsprod(0.0)})
    assert list(map(_cases.largest_error, _cases._optimizers())) == [2]


@pytest.mark.slow
def test_the_speed_table_is_markdown(monkeypatch, capsys):
    monkeypatch.setattr(_cases, "every_case", tuple)
    for name, value in dict(_WIDTH=64, _LAYERS=1, _ROUNDS=1, _SECONDS=0).items():
        monkeypatch.setattr(_speed, name, value)
    run("--speed")
    rows = [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    assert len(rows) == 14 and {row[2] for row in rows} == {"with Adam", "float layers", "bfloat16"}
    for _, ours, _, theirs, ratio in rows:
        assert float(ratio[:-1]) == pytest.approx(float(theirs) / float(ours), abs=0.006, rel=0.002)
