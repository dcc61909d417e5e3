import sys

import pytest

from bamsprod_optax.training import _loop


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_loop, "REPORTS", 2)
    monkeypatch.setattr(sys, "path", sys.path.copy())
