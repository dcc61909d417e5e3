"""Tunes the rivals on validation data, then tests every optimizer. Finished runs are skipped."""

import itertools
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

from benchmarks._machine import describe
from benchmarks.study import training
from benchmarks.study.rivals import (
    ADAM,
    EMBEDDING_LADDERS,
    FEW_SEEDS,
    LADDERS,
    OURS,
    RIVALS,
    SEEDS,
    Settings,
    leaf_kinds,
)
from benchmarks.study.tasks import Task
from benchmarks.study.training import PLAIN, SOFT

EMBEDDING_TRIALS = 9, 4  # at the short budget, and then at the long one


def read(path: Path) -> list[dict]:
    # A line that does not close is a record that an interruption cut short.
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("}") and line.count("{") == line.count("}")]


def search(merit: Callable[[Settings], float], best: Settings, trials: int, ladders: dict = LADDERS) -> Settings:
    """Moves one setting at a time along its ladder, while that helps, until `trials` have been run."""
    tried = [(merit(best), best)]
    # Later rounds find nothing new once no neighbour is better.
    for _, name, move in itertools.product(range(trials), ladders, (1, -1)):
        while len(tried) < trials and 0 <= (rung := ladders[name].index(best[name]) + move) < len(ladders[name]):
            if any((trial := best | {name: ladders[name][rung]}) == settings for _, settings in tried):
                break
            tried.append((merit(trial), trial))
            if (best := max(tried, key=lambda pair: pair[0])[1]) is not trial:
                break
    return best


class Study:
    """The runs on one task. Several processes may append to one file, each for its own tasks."""

    def __init__(self, path: Path, name: str, task: Task):
        self.path, self.name, self.task, self.records, self.compiled = path, name, task, read(path), {}

    def save(self, record: dict) -> dict:
        self.records.append(record)
        with self.path.open("a") as file:
            cut = file.tell() and not self.path.read_text().endswith("\n")
            file.write("\n" * cut + json.dumps(record, separators=(",", ":")) + "\n")
        print(record, flush=True)
        return record

    def merit(self, optimizer: str, steps: int, variant: str, settings: Settings, seed: int) -> float:
        key = dict(task=self.name, optimizer=optimizer, steps=steps, variant=variant, settings=settings, seed=seed)
        record = next((record for record in self.records if key.items() <= record.items()), None)
        if record is None:
            if {"machine": describe()} not in self.records:
                self.save({"machine": describe()})
            run = RIVALS[optimizer], steps, variant, settings, seed, self.compiled
            record = self.save(key | training.train(self.task, *run))
        return self.task.sign * record[self.task.score]

    def tune(self, optimizer: str, steps: int, start: Settings, trials: int) -> Settings:
        if not start:
            return start
        return search(lambda settings: self.merit(optimizer, steps, PLAIN, settings, 0), start, trials)

    def test(self, optimizer: str, steps: int, variant: str, settings: Settings, seeds: int) -> float:
        return float(np.mean([self.merit(optimizer, steps, variant, settings, seed + 1) for seed in range(seeds)]))

    def tune_embeddings(self, steps: int, tuned: Settings, earlier: Settings, trials: int) -> Settings:
        """Adam's settings with a rate for embeddings. The search begins at the shorter budget's real rates, if any."""

        def merit(settings: Settings) -> float:
            return self.merit(ADAM, steps, PLAIN, settings, 0)

        start = tuned | {name: earlier.get(name, tuned["real_rate"]) for name in ("embedding_rate", "real_rate")}
        return max(tuned, search(merit, start, trials, EMBEDDING_LADDERS), key=merit)

    def compare(self, optimizer: str) -> dict[int, tuple[Settings, float]]:
        """By budget, the tuned settings and their result. The long budget's search starts from the short one's end."""
        found, settings, best = {}, RIVALS[optimizer].start, {}
        kinds = jax.tree.leaves(leaf_kinds(training.first_params(self.task._replace(pretraining=0), 0)))
        has_embeddings = "embedding_rate" in kinds
        for steps, trials, more in zip(self.task.budgets, RIVALS[optimizer].trials, EMBEDDING_TRIALS, strict=False):
            settings = self.tune(optimizer, steps, settings, trials)
            best = (
                self.tune_embeddings(steps, settings, best, more) if optimizer == ADAM and has_embeddings else settings
            )
            found[steps] = best, self.test(optimizer, steps, PLAIN, best, RIVALS[optimizer].seeds)
        return found

    def other_lengths(self) -> None:
        """Runs ours at half of each of Adam's budgets, and at twice the last if that was the only one and too few."""
        for steps, (_, goal) in self.compare(ADAM).items():
            self.test(OURS, steps // 2, PLAIN, {}, SEEDS)
            if len(self.task.budgets) == 1 and self.test(OURS, steps, PLAIN, {}, SEEDS) < goal:
                self.test(OURS, 2 * steps, PLAIN, {}, SEEDS)

    def soft_start(self, optimizer: str) -> None:
        short = self.task.budgets[0]
        self.test(optimizer, short, SOFT, self.compare(optimizer)[short][0], FEW_SEEDS)

    def run(self, optimizer: str) -> None:
        if not RIVALS[optimizer].runs_on(self.task):
            return
        self.compare(optimizer)
        if optimizer == OURS:
            self.other_lengths()
        if optimizer in (OURS, ADAM) and self.task.soft_start:
            self.soft_start(optimizer)


def run(path: Path, tasks: dict[str, Task], optimizers: Iterable[str] = RIVALS) -> None:
    for optimizer, (name, task) in itertools.product(optimizers, tasks.items()):
        Study(path, name, task).run(optimizer)
