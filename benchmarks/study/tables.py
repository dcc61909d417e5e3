"""The study's tables, as rows of text."""

from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import ADAM, ANYTIME, LADDERS, OURS, RIVALS
from benchmarks.study.training import PLAIN, SOFT, STRAINS

Table = list[list[str]]
TUNED = [name for name, rival in RIVALS.items() if rival.start]
UNTUNED = [name for name in RIVALS if name not in (*TUNED, OURS, ANYTIME)]


def label(optimizer: str) -> str:
    return f"tuned {optimizer}" if optimizer in TUNED else optimizer


def _mean(values: np.ndarray, score: str, sign: str = "") -> str:
    (mean, half), digits = interval(values), 3 if score == "loss" else 2
    return f"{mean:{sign}.{digits}f} ± {half:.{digits}f}"


def _margin(values: np.ndarray, score: str) -> str:
    mean, half = interval(values)
    return f"**{_mean(values, score, '+')}**" if abs(mean) > half else _mean(values, score, "+")


def _table(study: Iterable[Outcomes], head: Iterable[str], cells: Callable, budgets: int = 2) -> Table:
    def title(found: Outcomes) -> str:
        return f"{found.name}{' (held out)' * found.task.held_out}, {found.task.score}"

    rows = [[title(one), f"{steps:,}", *cells(one, steps)] for one in study for steps in one.task.budgets[:budgets]]
    return [["Task", "Steps", *head], *rows]


def _speed_up(found: Outcomes, steps: int) -> str:
    return f"{factor:g}x" if (factor := found.speed_up(steps)) else "behind"


def headline(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        digits = 3 if found.task.score == "loss" else 1
        means = [f"{found.scores(name, steps).mean():.{digits}f}" for name in (OURS, ADAM, "Muon", *UNTUNED)]
        return [*means, _margin(found.gain((OURS, steps), (ADAM, steps)), found.task.score)]

    return _table(study, [OURS, *map(label, (ADAM, "Muon", *UNTUNED)), "Margin over Adam"], cells)


def scores(study: list[Outcomes]) -> Table:
    names = OURS, *TUNED, *UNTUNED
    return _table(study, map(label, names), lambda f, steps: [_mean(f.scores(n, steps), f.task.score) for n in names])


def margins(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        return [_margin(found.gain((OURS, steps), (name, steps)), found.task.score) for name in TUNED + UNTUNED]

    return _table(study, map(label, TUNED + UNTUNED), cells)


def speed_ups(study: list[Outcomes], milliseconds: dict[str, dict[str, float]]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        times, factor = milliseconds[found.name], found.speed_up(steps)
        cost = times[OURS] / times[ADAM]
        in_time = f"{factor / cost:.2f}x" if factor else "behind"
        return [_speed_up(found, steps), f"{times[ADAM]:.2f}", f"{times[OURS]:.2f}", f"{cost:.2f}x", in_time]

    head = "Speed-up in steps", "Adam's step, ms", "Our step, ms", "Cost of a step", "Speed-up in time"
    return _table(study, head, cells)


def _points(found: Outcomes, optimizer: str, steps: int, variant: str) -> str:
    ours, adam = (found.scores(name, steps, variant, "accuracy") for name in (optimizer, ADAM))
    return _margin(ours - adam, "accuracy")


def anytime(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        margins = [_margin(found.gain((ANYTIME, steps), (name, steps)), found.task.score) for name in (OURS, ADAM)]
        return [_mean(found.scores(ANYTIME, steps), found.task.score), *margins, _points(found, ANYTIME, steps, PLAIN)]

    return _table(study, ["Score", "Margin over a known horizon", "Over tuned Adam", "In points of accuracy"], cells)


def strains(study: list[Outcomes]) -> Table:
    def cell(found: Outcomes, steps: int, variant: str) -> str:
        margin = _margin(found.gain((OURS, steps, variant), (ADAM, steps, variant)), found.task.score)
        return f"{margin} ({_points(found, OURS, steps, variant)} points)" if found.task.score == "loss" else margin

    tasks = [found for found in study if not found.task.held_out]
    return _table(tasks, STRAINS, lambda found, steps: [cell(found, steps, variant) for variant in STRAINS], 1)


def soft_start(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        pairs = [((name, steps, SOFT), (name, steps)) for name in (OURS, *TUNED)]
        return [_margin(found.gain(*p), found.task.score) for p in (*pairs, ((OURS, steps, SOFT), (ADAM, steps, SOFT)))]

    tasks = [found for found in study if not found.task.held_out]
    return _table(tasks, [OURS, *map(label, TUNED), f"{OURS} over Adam, both soft"], cells, 1)


def settings(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        return [", ".join(f"{found.settings(name, steps)[key]:g}" for key in LADDERS) for name in TUNED]

    return _table(study, TUNED, cells)
