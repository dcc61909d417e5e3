"""Tables and the figure for the results on CIFAR-10."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from benchmarks.study.analysis import interval
from benchmarks.study.tables import Table

LABELS = {"auto_bamsprod": "auto_bamsprod", "bamsprod": "bamsprod", "adam": "Adam", "amsgrad": "AMSGrad", "bop": "Bop"}
COLORS = {"auto_bamsprod": "C3", "bamsprod": "C1", "adam": "C0", "amsgrad": "C9", "bop": "C2"}
LEVEL = 50  # of validation accuracy, in percent
PARTS = {
    "": "gains of 1, and no norm before the classifier",
    "norm gains": "that norm, and gains that start at 0.25",
    "norm gains soft": "and the soft start: **the recipe**",
    "norm gains soft deviation": "the recipe, with inputs over each picture's deviation (ReCU)",
    "norm gains soft balance": "the recipe, with each output's weights centred (IR-Net)",
    "norm gains soft maxout": "the recipe, with two learned slopes (AdaBin)",
}
GOAL, TRAINING_IMAGES = 70, 45_000


def _scored(records: list[dict], optimizer: str) -> list[dict]:
    runs = (run for run in records if run["optimizer"] == optimizer and run["seed"])
    return sorted(runs, key=lambda run: run["seed"])


def chosen_rate(records: list[dict], optimizer: str) -> float:
    return _scored(records, optimizer)[0]["rate"]


def _mean_curve(records: list[dict], optimizer: str) -> np.ndarray:
    """Rows of steps, seconds and validation accuracy, averaged over the seeds."""
    return np.mean([run["curve"] for run in _scored(records, optimizer)], 0)


def first_reached(curve: np.ndarray, level: float) -> np.ndarray:
    """The steps and seconds at which a curve first crosses `level`, by linear interpolation. NaN if it never does."""
    curve = np.vstack([[0, 0, 10], curve])  # An untrained model scores by chance.
    above = np.flatnonzero(curve[:, 2] >= level)
    if not len(above):
        return np.full(2, np.nan)
    before, after = curve[above[0] - 1 : above[0] + 1]
    return (before + (after - before) * (level - before[2]) / (after[2] - before[2]))[:2]


def comparison(records: list[dict]) -> dict[str, Table]:
    def speed_ups(optimizer: str, level: float) -> str:
        ours, adam = (first_reached(_mean_curve(records, name), level) for name in (optimizer, "adam"))
        return "not reached" if np.isnan(ours[0]) else "{:.2f}x / {:.2f}x".format(*adam / ours)

    scores = [["Optimizer", "Test accuracy", "Margin over Adam", "Seconds", f"Speed-up to {LEVEL}%"]]
    trials = [["Optimizer", "Chosen", "Trials, with validation accuracy"]]
    for optimizer, label in LABELS.items():
        test, adam = (np.array([run["test"] for run in _scored(records, name)]) for name in (optimizer, "adam"))
        margin = "" if optimizer == "adam" else "{:+.1f} ± {:.1f}".format(*interval(test - adam))
        cells = "{:.1f} ± {:.1f}".format(*interval(test)), margin, f"{_mean_curve(records, optimizer)[-1, 1]:.0f}"
        scores.append([label, *cells, speed_ups(optimizer, LEVEL)])
        tried = {
            run["rate"]: run["curve"][-1][2] for run in records if run["optimizer"] == optimizer and not run["seed"]
        }
        listed = ", ".join(f"{rate:g}: {tried[rate]:.1f}" for rate in sorted(tried))
        trials.append([label, f"{chosen_rate(records, optimizer):g}", listed])
    return {"cifar": scores, "cifar-trials": trials}


def parts(records: list[dict]) -> dict[str, Table]:
    def scores(optimizer: str, name: str) -> str:
        runs = (run for run in records if (run["optimizer"], run["parts"]) == (optimizer, name))
        return ", ".join(f"{run['curve'][-1][2]:.1f}" for run in runs)

    rows = ([label, scores("auto_bamsprod", name), scores("adam", name)] for name, label in PARTS.items())
    return {"cifar-parts": [["Model", "auto_bamsprod", "Adam"], *rows]}


def seconds_to_goal(ends: list[list[float]]) -> float:
    """From runs' steps, seconds and accuracy, between the two that enclose the goal, against the logarithm of time."""
    (_, shorter, low), (_, longer, high) = max(e for e in ends if e[2] < GOAL), min(e for e in ends if e[2] >= GOAL)
    return shorter * (longer / shorter) ** ((GOAL - low) / (high - low))


def race(records: list[dict]) -> dict[str, Table]:
    rows = [["", "Runs: steps, seconds, validation accuracy", f"Seconds to {GOAL}%"]]
    for name in ("ours", "Brevitas"):
        ends = sorted(run["curve"][-1] for run in records if run["name"] == name)
        if ends[0][2] >= GOAL or ends[-1][2] < GOAL:
            seconds = f"under {ends[0][1]:,.0f}" if ends[0][2] >= GOAL else f"over {ends[-1][1]:,.0f}"
        else:
            seconds = f"{seconds_to_goal(ends):,.0f}"
        rows.append([name, "; ".join("{:,}, {:,.0f}, {:.1f}%".format(*end) for end in ends), seconds])
    return {"cifar-race": rows}


def long_run(cases: dict) -> dict[str, Table]:
    run = cases["resnet20"]
    row = (
        f"{run['steps'] * RECIPES['resnet20'].batch_size / TRAINING_IMAGES:.0f}",
        f"{run['validation']:.1f}%",
        f"{run['test']:.1f}%",
    )
    head = ["Epochs", "Validation", "Test accuracy", "Processor time", "Frozen bytes", "Same predictions once frozen"]
    return {"cifar-long-run": [head, [*row, f"{run['cpu_seconds'] / 60:.0f} min", f"{run['file']:,}", run["same"]]]}


def plot(records: list[dict], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for optimizer, label in LABELS.items():
        curve, seeds = _mean_curve(records, optimizer), np.array([run["curve"] for run in _scored(records, optimizer)])
        for column, axes in enumerate(panels):
            axes.plot(curve[:, column], curve[:, 2], label=label, color=COLORS[optimizer], marker="o", markersize=3)
            spread = seeds[:, :, 2].min(0), seeds[:, :, 2].max(0)
            axes.fill_between(curve[:, column], *spread, color=COLORS[optimizer], alpha=0.12, linewidth=0)
    for axes, unit in zip(panels, ("steps", "seconds on one core"), strict=True):
        axes.set_xlabel(unit)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("validation accuracy, %")
    panels[1].legend(title="mean and range over seeds", frameon=False, loc="lower right")
    figure.savefig(path, dpi=90)
