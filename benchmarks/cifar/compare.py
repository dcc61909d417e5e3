"""Tunes the trainer's optimizers on a shortened ResNet-20, then records their curves. Finished runs are skipped."""

import argparse
import functools
from pathlib import Path

from flax import nnx

from bamsprod_optax.training._optimizers import NAMES
from bamsprod_optax.training._tasks.supervised import recipes
from benchmarks._machine import RESULTS
from benchmarks.cifar._training import DATA_HELP, Split, recorded, splits, train

STEPS, TRIALS, SEEDS, POINTS = 700, 3, 3, 5
STEM_STRIDE = 2  # A quarter of the pixels, and of the time.
# What is tuned is `--rate-factor` for the first, and `--learning-rate` for the others. Each starts at its default,
# except Bop, whose default is meant for far longer runs.
START = {"auto_bamsprod": 1.0, "bamsprod": 0.01, "adam": 0.01, "amsgrad": 0.01, "bop": 0.00625}


def _model(seed: int) -> nnx.Module:
    return recipes.resnet20((32, 32, 3), 10, nnx.Rngs(seed), STEM_STRIDE)


def compare(path: Path, data: tuple[Split, ...], optimizer: str, steps: int = STEPS) -> None:
    def validated(rung: int, seed: int = 0) -> float:
        """Seed 0 tunes, and is scored at its end. The others give a curve on validation data, and one test score."""
        rate = float(f"{START[optimizer] * 2.5**rung:.3g}")
        key, points = {"optimizer": optimizer, "steps": steps, "seed": seed, "rate": rate}, POINTS if seed else 1
        run = functools.partial(train, data if seed else data[:2], _model, optimizer, rate, seed, steps, points)
        return recorded(path, key, run)["curve"][-1][2]

    tried = {0: validated(0)}
    for move in (1, -1):  # Each way, until the first fall.
        while len(tried) < TRIALS and (rung := max(tried, key=tried.get) + move) not in tried:
            tried[rung] = validated(rung)
    for seed in range(1, SEEDS + 1):
        validated(max(tried, key=tried.get), seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=DATA_HELP)
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--results", type=Path, default=RESULTS / "cifar.jsonl")
    arguments = parser.parse_args()
    loaded = splits(arguments.data)
    for name in arguments.optimizers:
        compare(arguments.results, loaded, name)
