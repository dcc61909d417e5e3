"""Statistics of the study's raw results."""

from collections import defaultdict

import numpy as np
from scipy import stats

from benchmarks.study.rivals import ADAM, OURS, Settings
from benchmarks.study.run import LONGEST
from benchmarks.study.tasks import Task
from benchmarks.study.training import PLAIN


def interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% Student interval."""
    return float(np.mean(values)), float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values))


class Outcomes:
    """The test runs on one task."""

    def __init__(self, records: list[dict], name: str, task: Task):
        self.name, self.task, self.runs = name, task, defaultdict(list)
        for run in sorted(
            (run for run in records if run.get("task") == name and run.get("seed")), key=lambda r: r["seed"]
        ):
            self.runs[run["optimizer"], run["steps"], run["variant"]].append(run)
        self.runs = dict(self.runs)

    def lengths(self, optimizer: str) -> list[int]:
        return sorted(steps for name, steps, variant in self.runs if (name, variant) == (optimizer, PLAIN))

    def scores(self, optimizer: str, steps: int, variant: str = PLAIN, key: str | None = None) -> np.ndarray:
        return np.array([run[key or self.task.score] for run in self.runs[optimizer, steps, variant]])

    def settings(self, optimizer: str, steps: int) -> Settings:
        return self.runs[optimizer, steps, PLAIN][0]["settings"]

    def gain(self, run: tuple, over: tuple) -> np.ndarray:
        """Positive where `run` is the better. A seed fixes the first weights and the data's order, so runs pair up."""
        pairs = zip(self.scores(*run), self.scores(*over), strict=True)
        return self.task.sign * np.array([first - second for first, second in pairs])

    def speed_up(self, steps: int) -> tuple[float, str]:
        """Adam's steps over those in which ours first has Adam's mean score, and whether that is only a bound.

        Scores are interpolated against the logarithm of the length. A score never reached counts as `1 / LONGEST`.
        """
        lengths = self.lengths(OURS)
        gains = [self.gain((OURS, length), (ADAM, steps)).mean() for length in lengths]
        if (first := next((index for index, gain in enumerate(gains) if gain >= 0), None)) is None:
            return 1 / LONGEST, "not reached: "
        around = slice(max(first - 1, 0), first + 1)
        return steps / float(np.exp(np.interp(0, gains[around], np.log(lengths[around])))), "at least " * (first == 0)
