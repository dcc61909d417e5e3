"""Checks this library against NumPy on JAX's default device."""

import importlib.metadata

import jax

from bamsprod_optax.check import _cases, _speed

__all__ = ["run"]


def _check() -> list[str]:
    """Prints the table of checks, and returns the names of those that failed."""
    print(f"{'check':<56}{'result':<8}{'error':>8}")
    failed = []
    for case in _cases.every_case():
        try:
            error = _cases.largest_error(case)
            passed, outcome = error <= case.tolerance, f"{error:>8.2g}"
        except Exception as problem:  # A compiler may refuse one program in any way, and the others still count.
            passed, outcome = False, f"{type(problem).__name__}: {problem}".splitlines()[0][:200]
        print(f"{case.name:<56}{'ok' if passed else 'FAILED':<8}{outcome}", flush=True)
        failed += [case.name] * (not passed)
    return failed


def run(*, speed: bool = False) -> None:
    """Runs the device check in this process, and prints its table. It raises an `ArithmeticError` if a row fails.

    Args:
        speed: Then print a table of timings, in Markdown.
    """
    device = jax.local_devices()[0]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax"))
    print(heading := f"Device: {device.device_kind} ({device.platform}, 1 of {jax.device_count()}); {versions}")
    if not (failed := _check()):
        print("All checks passed.")
    if speed:
        print(f"\n{heading}\n")
        for cells in _speed.table():
            print("|", " | ".join(cells), "|", flush=True)
    if failed:
        raise ArithmeticError(
            f"This device disagrees with NumPy on: {'; '.join(failed)}. Please report the table above."
        )
