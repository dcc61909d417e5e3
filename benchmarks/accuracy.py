"""Our best conv net and all-binary MLP on Fashion-MNIST, each beside the same net in float."""

import argparse
import functools
import resource
from pathlib import Path

from bamsprod_optax._runs.folder import read_log
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.recipes import frozen, trained

# By the name of the run's folder. A teacher comes before its student.
RUNS = {
    "deep-float": ("deep", "--float --steps 8000"),
    "deep": ("deep", "--teacher {runs}/deep-float"),
    "voting-float": ("voting", "--float"),
    "voting": ("voting", ""),
}


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _last_report(folder: Path) -> dict:
    return (read_log(folder) or [{"step": 0}])[-1]


def measure(folder: Path, recipe: str, data: str, flags: list[str]) -> dict:
    """Trains and exports one run. The times cover the steps after `resumed_at`."""
    resumed_at, before = _last_report(folder)["step"], _cpu_seconds()
    found = trained(folder, recipe, data, *flags) | {"data": Path(data).name}
    last = _last_report(folder)
    found |= {
        "cpu_seconds": round(_cpu_seconds() - before),
        "resumed_at": resumed_at,
        "steps": last["step"],
        "validation": round(100 * last["validation_accuracy"], 2),
        "machine": describe(),
    }
    return found if "--float" in flags else found | frozen(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "accuracy.json")
    parser.add_argument("--runs", type=Path, default=Path("runs/accuracy"), help="kept, so that a run can resume")
    args = parser.parse_args()
    cases = {}
    for name, (recipe, text) in RUNS.items():
        flags = [flag.format(runs=args.runs) for flag in text.split()]
        cases[name] = functools.partial(measure, args.runs / name, recipe, "fashion-mnist", flags)
    record(args.results, "named in each case", cases)
