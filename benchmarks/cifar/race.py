"""The processor time in which `resnet20` reaches 70% on validation data, here and in Brevitas. It resumes.

Each run is planned for its length, since the rates decay. Lengths move by a factor until two runs enclose 70%.
"""

import argparse
import functools
import os
from collections.abc import Callable
from pathlib import Path

from flax import nnx

from bamsprod_optax.training import _devices
from bamsprod_optax.training._tasks.supervised import recipes
from benchmarks._machine import RESULTS
from benchmarks.cifar import _peer, _training
from benchmarks.cifar.report import GOAL, chosen_rate
from benchmarks.study.run import read

FIRST_STEPS, FACTOR, SEED = 2700, 2.25, 1


def _plain(seed: int) -> nnx.Module:
    return recipes.resnet20((32, 32, 3), 10, nnx.Rngs(seed))


def _soft(seed: int) -> nnx.Module:
    return _training.with_soft_start(_plain(seed))


def _in_brevitas(python: str, data: tuple, steps: int) -> dict:
    """With the rate that the comparison tuned for Adam."""
    (pictures, labels), (held, held_labels), rate = *data, chosen_rate(read(RESULTS / "cifar.jsonl"), "adam")
    arrays = dict(pictures=pictures, labels=labels, held=held, held_labels=held_labels)
    with _peer.in_torch(python, _plain(SEED), **arrays) as ask:
        return ask("train", rate, SEED, steps) | {"rate": rate, "peers": ask("versions")}


def enclose(path: Path, name: str, train: Callable[[int], dict]) -> None:
    def is_reached(rung: int) -> bool:
        steps = round(FIRST_STEPS * FACTOR**rung)
        return _training.recorded(path, {"name": name, "steps": steps}, lambda: train(steps))["curve"][-1][2] >= GOAL

    rung, first = 0, is_reached(0)
    while is_reached(rung) == first:
        rung += -1 if first else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=_training.DATA_HELP)
    parser.add_argument("--torch-python", required=True, help=_peer.PYTHON_HELP)
    parser.add_argument("--results", type=Path, default=RESULTS / "cifar_race.jsonl")
    arguments = parser.parse_args()
    _devices.share_one_heap()
    os.environ |= _peer.KEEP_FREED_MEMORY
    splits = _training.splits(arguments.data)[:2]
    enclose(arguments.results, "ours", functools.partial(_training.train, splits, _soft, "auto_bamsprod", 1.0, SEED))
    enclose(arguments.results, "Brevitas", functools.partial(_in_brevitas, arguments.torch_python, splits))
