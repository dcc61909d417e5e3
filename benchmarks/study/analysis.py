"""Statistics of the study's raw results."""

from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.study.rivals import ADAM, OURS, Settings
from benchmarks.study.run import SPEED_UPS
from benchmarks.study.tasks import Task
from benchmarks.study.training import PLAIN


def interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% Student interval."""
    return float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


class Outcomes:
    """The test runs on one task."""

    def __init__(self, records: list[dict], name: str, task: Task):
        self.name, self.task, self.runs = name, task, defaultdict(list)
        for run in sorted((run for run in records if run.get("task") == name and run["seed"]), key=lambda r: r["seed"]):
            self.runs[run["optimizer"], run["steps"], run["variant"]].append(run)
        self.runs = dict(self.runs)

    def scores(self, optimizer: str, steps: int, variant: str = PLAIN, score: str | None = None) -> np.ndarray:
        return np.array([run[score or self.task.score] for run in self.runs[optimizer, steps, variant]])

    def settings(self, optimizer: str, steps: int) -> Settings:
        return self.runs[optimizer, steps, PLAIN][0]["settings"]

    def gain(self, run: tuple, over: tuple) -> np.ndarray:
        """Positive where `run` is the better. A seed fixes the first weights and the data's order, so runs pair up."""
        return self.task.sign * (self.scores(*run) - self.scores(*over))

    def speed_up(self, steps: int) -> float | None:
        """The most by which our run was shortened and still had Adam's mean score, as had every longer one."""
        found = None
        for factor in (1, *SPEED_UPS):
            if self.gain((OURS, round(steps / factor)), (ADAM, steps)).mean() < 0:
                break
            found = factor
        return found
