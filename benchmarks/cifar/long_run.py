"""Trains the `resnet20` recipe at the command's defaults, but for the length."""

import argparse
import functools
from pathlib import Path

from benchmarks._machine import RESULTS
from benchmarks._timing import record
from benchmarks.accuracy import measure
from benchmarks.cifar._training import DATA_HELP

FLAGS = "--steps 7000"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=DATA_HELP)
    parser.add_argument("--results", type=Path, default=RESULTS / "cifar_long_run.json")
    parser.add_argument("--run", type=Path, default=Path("runs/cifar"), help="kept, so that the run can resume")
    args = parser.parse_args()
    case = functools.partial(measure, args.run, "resnet20", args.data, FLAGS.split())
    record(args.results, "named in each case", {"resnet20": case})
