"""The most accurate recipes on Fashion-MNIST, each beside the same net in float."""

import argparse
import functools
import resource
from pathlib import Path

from bamsprod_optax.training._run import read_log
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.recipes import frozen, trained

# By the name of the run's folder. A teacher comes before its student.
RUNS = {
    "deep-float": ("deep", "--float --steps 8000"),
    "deep": ("deep", "--teacher {runs}/deep-float"),
}


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(runs: Path, name: str) -> dict:
    (recipe, flags), resumed = RUNS[name], (runs / name).exists()
    before = _cpu_seconds()
    found = trained(runs / name, recipe, "fashion-mnist", *(flag.format(runs=runs) for flag in flags.split()))
    found["cpu_seconds"], last = (
        round(_cpu_seconds() - before),
        read_log(runs / name)[-1],
    )
    found |= {"resumed": resumed, "steps": last["step"], "validation": round(100 * last["validation_accuracy"], 2)}
    return found if "--float" in flags else found | frozen(runs / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "accuracy.json")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="kept, so that a run can resume")
    args = parser.parse_args()
    record(args.results, describe(), {name: functools.partial(measure, args.runs, name) for name in RUNS})
