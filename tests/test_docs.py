"""Runs each page's examples, which hold their own assertions."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_close, recorded

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(page):
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL), {}
    assert blocks
    exec(compile("".join(blocks), page, "exec"), names)
    return names


@pytest.mark.slow  # On the older releases, the quick start runs such a loop.
def test_readme():
    assert run("README.md")["accuracy"] > 0.9


@pytest.mark.parametrize(
    "page", ["index", "auto", "optax", "layers", "diagnosis", "packing", "deployment", "c", "language"]
)
@pytest.mark.slow
def test_page(page):
    run(f"docs/{page}.md")


def test_migrating_loads_the_peers_weights():
    larq, brevitas = recorded("larq", "conv"), recorded("brevitas", "conv")
    np.savez("larq.npz", *(larq[f"weight{index}"] for index in range(6)))
    np.savez("brevitas.npz", **brevitas)
    names = run("docs/migrating.md")
    assert_close(names["from_larq"](larq["x"]), larq["y"], 1e-4)
    assert_close(names["from_brevitas"](np.moveaxis(brevitas["x"], 1, -1)), brevitas["y"], 1e-4)
