"""Runs or resumes the study."""

import argparse
from pathlib import Path

from benchmarks._machine import RESULTS
from benchmarks.study.rivals import RIVALS
from benchmarks.study.run import run
from benchmarks.study.tasks import TASKS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--results", type=Path, default=RESULTS / "study.jsonl", help="name a new file to start afresh")
parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
parser.add_argument("--optimizers", nargs="+", choices=RIVALS, default=list(RIVALS))
args = parser.parse_args()
run(args.results, {name: TASKS[name] for name in args.tasks}, args.optimizers)
