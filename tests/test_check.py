import runpy

import jax
import pytest

from bamsprod_optax._kernels import bitwise


def run():
    with jax.default_matmul_precision(None):  # As users run it.
        runpy.run_module("bamsprod_optax.check", run_name="__main__")


def test_this_device_passes(capsys):
    run()
    first, _, *rows, last = capsys.readouterr().out.splitlines()
    assert jax.devices()[0].device_kind in first and last == "All checks passed."
    assert len(rows) == 12 and all(row.split()[-3] == "ok" and float(row.split()[-1]) > 0 for row in rows)


@pytest.mark.slow
def test_a_device_that_miscounts_fails(monkeypatch, request):
    monkeypatch.setattr(bitwise, "_xor_dot", lambda bits, words, right=bitwise._xor_dot: right(bits, words) + 2)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    with pytest.raises(SystemExit, match="disagrees with NumPy on: packed dense, 1 row"):
        run()
