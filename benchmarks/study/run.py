"""Tunes the rivals on validation data, then tests every optimizer. Finished runs are skipped."""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks._machine import commit, describe
from benchmarks.study import training
from benchmarks.study.rivals import ADAM, LADDERS, OURS, RIVALS, Settings, first_settings
from benchmarks.study.tasks import Task
from benchmarks.study.training import PLAIN, SOFT, TEST_SEEDS, Run

LONGEST, SHORTEST = 4, 4  # Ours runs for at most so many times Adam's steps, and for at least this part of them.


def read(path: Path) -> list[dict]:
    # A line that does not close is a record that an interruption cut short.
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}") and line.count("{") == line.count("}")]


def search(merits: Callable[[list[Settings]], list[float]], centre: Settings, rounds: int) -> Settings:
    """The best settings tried. A round tries each setting one rung up and down, and then makes every move that helped.

    If those moves together are worse than the best trial so far, the next round starts from that trial.
    """
    tried = []
    for _ in range(rounds):
        rungs = {name: LADDERS[name].index(value) for name, value in centre.items()}
        moves = [
            {name: x} for name, i in rungs.items() for x in LADDERS[name][max(i - 1, 0) : i + 2] if x != centre[name]
        ]
        own, *others = found = merits(trials := [centre, *(centre | move for move in moves)])
        earlier = max(tried, key=lambda pair: pair[0], default=(own, centre))
        tried += zip(found, trials, strict=True)
        helped = sorted((merit, index) for index, merit in enumerate(others) if merit > own)
        if max(found) < earlier[0]:
            centre = earlier[1]
        else:
            centre = centre | {name: value for _, index in helped for name, value in moves[index].items()}
    return max(tried, key=lambda pair: pair[0], default=(0, centre))[1]


class Study:
    """The runs on one task. Several processes may append to one file, each for its own tasks."""

    def __init__(self, path: Path, name: str, task: Task):
        self.path, self.name, self.task, self.records = path, name, task, read(path)
        self.origin = {"machine": describe(), "commit": commit()}

    def save(self, record: dict) -> None:
        self.records.append(record)
        with self.path.open("a") as file:
            cut = file.tell() and not self.path.read_text().endswith("\n")
            file.write("\n" * cut + json.dumps(record, separators=(",", ":")) + "\n")
        print(record, flush=True)

    def merits(self, optimizer: str, steps: int, variant: str, runs: Sequence[Run]) -> list[float]:
        def key(run: Run) -> dict:
            return dict(task=self.name, optimizer=optimizer, steps=steps, variant=variant, settings=run[0], seed=run[1])

        def record(run: Run) -> dict | None:
            return next((record for record in self.records if key(run).items() <= record.items()), None)

        missing = [run for run in runs if not record(run)]
        for run, scores in zip(
            missing, training.train(self.task, RIVALS[optimizer], steps, variant, missing), strict=True
        ):
            if (origin := {"task": self.name} | self.origin) not in self.records:
                self.save(origin)
            self.save(key(run) | scores | {"commit": self.origin["commit"]})
        return [self.task.sign * record(run)[self.task.score] for run in runs]

    def test(self, optimizer: str, steps: int, variant: str, settings: Settings) -> float:
        return float(np.mean(self.merits(optimizer, steps, variant, [(settings, seed) for seed in TEST_SEEDS])))

    def compare(self, optimizer: str) -> dict[int, tuple[Settings, float]]:
        """By budget, the tuned settings and their result. The long budget's search starts from the short one's end."""
        found, best = {}, first_settings(optimizer, self.name, training.fresh_params(self.task))
        for steps, rounds in zip(self.task.budgets, RIVALS[optimizer].rounds, strict=False):
            best = search(
                lambda trials, n=steps: self.merits(optimizer, n, PLAIN, [(x, 0) for x in trials]), best, rounds
            )
            found[steps] = best, self.test(optimizer, steps, PLAIN, best)
        return found

    def other_lengths(self) -> None:
        """Halves or doubles our run's length until Adam's result lies between two of them, or doubling does harm."""
        for budget, (_, goal) in self.compare(ADAM).items():
            steps, is_ahead = budget, (last := self.test(OURS, budget, PLAIN, {})) >= goal
            while budget // SHORTEST <= (steps := steps // 2 if is_ahead else steps * 2) <= budget * LONGEST:
                before, last = last, self.test(OURS, steps, PLAIN, {})
                if (last >= goal) != is_ahead or (not is_ahead and last < before):
                    break

    def run(self, optimizer: str) -> None:
        if self.name not in (RIVALS[optimizer].tasks or [self.name]):
            return
        settings = self.compare(optimizer)[short := self.task.budgets[0]][0]
        if optimizer == OURS:
            self.other_lengths()
        if optimizer in (OURS, ADAM) and self.task.soft_start:
            self.test(optimizer, short, SOFT, settings)


def run(path: Path, tasks: dict[str, Task], optimizers: Iterable[str] = RIVALS) -> None:
    for optimizer in optimizers:
        for name, task in tasks.items():
            Study(path, name, task).run(optimizer)
