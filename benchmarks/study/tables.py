"""The study's tables, as rows of text."""

from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import ADAM, ANYTIME, LADDERS, OURS, RATE_FREE, RIVALS, WRAPPED
from benchmarks.study.training import PLAIN, SOFT

Table = list[list[str]]
TUNED = [name for name, rival in RIVALS.items() if rival.tunes]
OTHERS = [*TUNED, *RATE_FREE]


def label(optimizer: str) -> str:
    return f"tuned {optimizer}" if optimizer in TUNED else optimizer


def _mean(values: np.ndarray, score: str, sign: str = "") -> str:
    (mean, half), digits = interval(values), 3 if score == "loss" else 2
    return f"{mean:{sign}.{digits}f} ± {half:.{digits}f}"


def margin(values: np.ndarray, score: str) -> str:
    mean, half = interval(values)
    return f"**{_mean(values, score, '+')}**" if abs(mean) > half else _mean(values, score, "+")


def _title(found: Outcomes) -> str:
    return f"{found.name}{' (held out)' * found.task.held_out}, {found.task.score}"


def _table(study: Iterable[Outcomes], head: Iterable[str], cells: Callable, budgets: int = 2) -> Table:
    rows = [[_title(one), f"{steps:,}", *cells(one, steps)] for one in study for steps in one.task.budgets[:budgets]]
    return [["Task", "Steps", *head], *rows]


def _gain(found: Outcomes, run: tuple, over: tuple) -> str:
    """The margin of one run over another, or nothing if either was not made."""
    made = all((*key, PLAIN)[:3] in found.runs for key in (run, over))
    return margin(found.gain(run, over), found.task.score) if made else ""


def _score(found: Outcomes, optimizer: str, steps: int) -> str:
    return _mean(found.scores(optimizer, steps), found.task.score) if steps in found.lengths(optimizer) else ""


def headline(study: list[Outcomes]) -> Table:
    def row(found: Outcomes) -> list[str]:
        digits, short = 3 if found.task.score == "loss" else 1, found.task.budgets[0]
        means = [f"{found.scores(name, short).mean():.{digits}f}" for name in (OURS, ADAM)]
        return [_title(found), *means, *(_gain(found, (OURS, steps), (ADAM, steps)) for steps in (1000, 4000))]

    return [["Task, at 1,000 steps", OURS, label(ADAM), "Margin", "Margin at 4,000 steps"], *map(row, study)]


def scores(study: list[Outcomes]) -> Table:
    names = OURS, *OTHERS
    return _table(study, map(label, names), lambda found, steps: [_score(found, name, steps) for name in names])


def margins(study: list[Outcomes]) -> Table:
    return _table(study, map(label, OTHERS), lambda f, steps: [_gain(f, (OURS, steps), (n, steps)) for n in OTHERS])


def tally(study: list[Outcomes]) -> Table:
    def cell(rival: str, held_out: bool) -> str:
        tasks = [found for found in study if found.task.held_out == held_out]
        cells = [(found, steps) for found in tasks for steps in found.task.budgets if steps in found.lengths(rival)]
        means, halves = np.reshape([interval(found.gain((OURS, n), (rival, n))) for found, n in cells], (-1, 2)).T
        counts = (held.sum() for held in (means > halves, abs(means) <= halves, means < -halves))
        return " / ".join(map(str, counts)) if cells else ""

    rows = ([label(rival), cell(rival, False), cell(rival, True)] for rival in OTHERS)
    return [["Ahead / level / behind, against", "Tuning tasks", "Held-out tasks"], *rows]


def speed_ups(study: list[Outcomes], milliseconds: dict[str, dict[str, float]]) -> Table:
    ratios = {False: [], True: []}

    def cells(found: Outcomes, steps: int) -> list[str]:
        times, (factor, bound) = milliseconds[found.name], found.speed_up(steps)
        cost = times[OURS] / times[ADAM]
        ratios[found.task.held_out].append((factor, factor / cost))
        timings = f"{times[ADAM]:.2f}", f"{times[OURS]:.2f}", f"{cost:.2f}x"
        return [f"{bound}{factor:.2f}x", *timings, f"{bound}{factor / cost:.2f}x"]

    head = "Speed-up in steps", "Adam's step, ms", "Our step, ms", "Cost of a step", "Speed-up in time"
    table = _table(study, head, cells)
    groups = {"tuning tasks": ratios[False], "held-out tasks": ratios[True], "all": ratios[False] + ratios[True]}
    for name, rows in groups.items():
        in_steps, in_time = (f"**{ratio:.2f}x**" for ratio in np.exp(np.log(rows).mean(0)))
        table.append([f"**Geometric mean, {name}**", "", in_steps, "", "", "", in_time])
    return table


def anytime(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        return [_score(found, ANYTIME, steps), *(_gain(found, (ANYTIME, steps), (n, steps)) for n in (OURS, ADAM))]

    return _table(study, ["Score", "Margin over a known length", "Over tuned Adam"], cells, 1)


def wrapped(study: list[Outcomes]) -> Table:
    head = [f"{name}{over}" for name in WRAPPED for over in ("", ", over tuned Adam")]

    def cells(found: Outcomes, steps: int) -> list[str]:
        return [x for name in WRAPPED for x in (_score(found, name, steps), _gain(found, (name, steps), (ADAM, steps)))]

    return _table((found for found in study if found.lengths(WRAPPED[0])), head, cells, 1)


def kept(study: list[Outcomes]) -> Table:
    (found,) = (found for found in study if found.name == "adaptation")
    steps, names = found.task.budgets[0], (OURS, ADAM, *RATE_FREE, *WRAPPED)
    rows = (
        [label(name), _score(found, name, steps), _mean(found.scores(name, steps, key="kept"), found.task.score)]
        for name in names
    )
    return [["Optimizer", "Accuracy on the new task", "On the old one"], *rows]


def soft_start(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        pairs = [((name, steps, SOFT), (name, steps)) for name in (OURS, ADAM)]
        return [_gain(found, *pair) for pair in (*pairs, ((OURS, steps, SOFT), (ADAM, steps, SOFT)))]

    tasks = [found for found in study if found.task.soft_start]
    return _table(tasks, [OURS, label(ADAM), f"{OURS} over Adam, both soft"], cells, 1)


def settings(study: list[Outcomes]) -> Table:
    def cell(found: Outcomes, optimizer: str, steps: int) -> str:
        tuned = found.settings(optimizer, steps) if steps in found.lengths(optimizer) else {}
        return ", ".join(f"{tuned[key]:g}" for key in LADDERS if key in tuned)

    return _table(study, TUNED, lambda found, steps: [cell(found, name, steps) for name in TUNED])
