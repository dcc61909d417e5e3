"""The study's figure."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import ADAM, OURS
from benchmarks.study.tables import label

STYLES = {
    OURS: dict(color="C3", marker="o", linewidth=2.2, zorder=3),
    ADAM: dict(color="C0", marker="s"),
    "Mechanic": dict(color="C2", marker="^", linestyle="--"),
    "Prodigy": dict(color="C4", marker="D", linestyle=":"),
}


def scores(study: list[Outcomes], path: Path) -> None:
    figure = Figure(figsize=(11, 11), layout="constrained")
    panels = [figure.add_subplot(5, 4, place + 1) for place in range(len(study))]
    for axes, found in zip(panels, study, strict=True):
        for name, style in STYLES.items():
            if not (steps := found.lengths(name)):
                continue
            means, halves = zip(*(interval(found.scores(name, count)) for count in steps), strict=True)
            axes.errorbar(steps, means, halves, label=label(name), markersize=4, **style)
        axes.set(title=found.name + " (held out)" * found.task.held_out, xscale="log")
        axes.set_ylabel("test loss (lower is better)" if found.task.score == "loss" else "test accuracy, %")
        axes.set_xticks(ticks := found.lengths(OURS), map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.supxlabel("steps; each point is the end of its own runs", fontsize="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
