"""Times several functions in turn, so that a busy machine slows them alike."""

import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks._machine import commit


def milliseconds(
    functions: dict[str, Callable[[], object]], calls: int, rounds: int = 7, wait: Callable = jax.block_until_ready
) -> dict[str, float]:
    """The median over rounds of the mean time of a call. One more round comes first, as a warm-up."""
    times = {name: [] for name in functions}
    for _ in range(rounds + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            for _ in range(calls):
                wait(function())
            times[name].append((time.perf_counter() - start) / calls)
    return {name: round(1000 * float(np.median(values[1:])), 5) for name, values in times.items()}


def stepper(step: Callable, carry: tuple, *inputs: object) -> Callable[[], object]:
    """Feeds a step its own results, as donation demands."""

    def advance() -> object:
        nonlocal carry
        carry = step(*carry, *inputs)[: len(carry)]
        return carry

    return advance


def record(path: Path, machine: str, cases: dict[str, Callable[[], dict]]) -> None:
    """Runs the cases that `path` lacks, saving after each. Delete the file to measure afresh."""
    results = json.loads(path.read_text()) if path.exists() else {"machine": machine, "cases": {}}
    if results["machine"] != machine:
        raise SystemExit(f"{path} was measured on {results['machine']}. Delete it, or name another file.")
    for name, case in cases.items():
        if name not in results["cases"]:
            results["cases"][name] = case()
            results.setdefault("commits", {})[name] = commit()
            print(name, results["cases"][name], flush=True)
            path.write_text(json.dumps(results, indent=1) + "\n")
