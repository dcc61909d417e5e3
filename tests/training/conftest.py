import sys

import pytest

from bamsprod_optax.training import _loop


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_loop, "REPORTS", 2)
    monkeypatch.setattr(sys, "path", sys.path.copy())
