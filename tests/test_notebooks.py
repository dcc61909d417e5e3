"""The notebooks' first cell and settings. CI also runs each whole, in a real kernel."""

import ast
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
code_cells = pytest.importorskip("tests.kernel", reason="needs jupyter_client", exc_type=ImportError).code_cells


def install(installed=(), answers=(), status=0):
    """Runs the first cell with a mock for pip, and returns pip's arguments."""
    packages = [mock.Mock(version="0.7.2") for _ in installed]
    for package, name in zip(packages, installed, strict=True):
        package.name = name
    with (
        mock.patch.object(metadata, "distributions", lambda: packages),
        mock.patch.object(subprocess, "run", return_value=mock.Mock(returncode=status, stderr="no route")) as pip,
    ):
        exec(code_cells(NOTEBOOKS[0])[0], {"input": mock.Mock(side_effect=answers)})
    return pip.call_args[0][0][4:]


def test_all_begin_alike():
    assert len({re.sub(r"optax\[\w+\]", "", code_cells(path)[0]) for path in NOTEBOOKS}) == 1 < len(NOTEBOOKS)


def test_the_first_cell_asks_only_if_it_must(tmp_path, monkeypatch):
    (folder := tmp_path / "notebooks").mkdir()
    (wheel := folder / "my copy.whl").touch()
    monkeypatch.chdir(folder)
    name, address = "bamsprod-optax[train]", "https://example.org/me/bamsprod-optax"
    assert install(["jax", "bamsprod-optax"]) == ["jax==0.7.2", name]
    assert install(answers=["", f" {address}"]) == [f"{name} @ git+{address}"]
    assert install(answers=[wheel.name]) == [f"{name} @ {wheel.as_uri()}"]
    monkeypatch.setitem(sys.modules, "google.colab", mock.Mock(**{"files.upload.return_value": {wheel.name: b""}}))
    assert install(answers=[""]) == [f"{name} @ {wheel.as_uri()}"]
    with pytest.raises(RuntimeError, match="was not installed.*\nno route"):
        install(answers=[address], status=1)
    (tmp_path / "bamsprod_optax").mkdir()
    assert install() == [f"{name} @ {tmp_path.as_uri()}"]


def test_cifars_rates_are_those_that_validated_best():
    rates = ast.literal_eval(re.search(r"RATES = (.*)", "".join(code_cells(NOTEBOOKS[0])))[1])
    page = (NOTEBOOKS[0].parents[1] / "docs" / "benchmarks" / "cifar.md").read_text(encoding="utf-8")
    chosen = {name.lower(): float(rate) for name, rate in re.findall(r"^\| (\w+) \| ([\d.]+) \| [\d.]+:", page, re.M)}
    assert rates == chosen | {"auto_bamsprod": 1.0}
