"""The study's tables, as rows of text."""

from collections.abc import Callable, Iterable

import numpy as np

from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import ADAM, ANYTIME, AUTO_MUON, BANDED, GENTLE, LADDERS, LEAN, OURS, RIVALS
from benchmarks.study.training import PLAIN, SOFT

Table = list[list[str]]
TUNED = [name for name, rival in RIVALS.items() if rival.start]
OTHERS = [*TUNED, AUTO_MUON, "schedule-free AdamW", "Prodigy"]


def label(optimizer: str) -> str:
    return f"tuned {optimizer}" if optimizer in TUNED else optimizer


def _mean(values: np.ndarray, score: str, sign: str = "") -> str:
    (mean, half), digits = interval(values), 3 if score == "loss" else 2
    return f"{mean:{sign}.{digits}f} ± {half:.{digits}f}"


def _margin(values: np.ndarray, score: str) -> str:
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
    return _margin(found.gain(run, over), found.task.score) if made else ""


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
    def row(rival: str) -> list[str]:
        cells = [(found, steps) for found in study for steps in found.task.budgets if steps in found.lengths(rival)]
        means, halves = np.transpose([interval(found.gain((OURS, n), (rival, n))) for found, n in cells])
        return [label(rival), *(str(held.sum()) for held in (means > halves, abs(means) <= halves, means < -halves))]

    return [["Against", "Ahead", "Level", "Behind"], *map(row, OTHERS)]


def speed_ups(study: list[Outcomes], milliseconds: dict[str, dict[str, float]]) -> Table:
    reached = []

    def cells(found: Outcomes, steps: int) -> list[str]:
        times, factor = milliseconds[found.name], found.speed_up(steps)
        cost, ratios = times[OURS] / times[ADAM], ["not reached"] * 2
        if factor:
            reached.append((factor, factor / cost))
            is_bound = np.isclose(factor, steps / found.lengths(OURS)[0])
            ratios = [f"{'at least ' * bool(is_bound)}{ratio:.2f}x" for ratio in reached[-1]]
        return [ratios[0], f"{times[ADAM]:.2f}", f"{times[OURS]:.2f}", f"{cost:.2f}x", ratios[1]]

    head = "Speed-up in steps", "Adam's step, ms", "Our step, ms", "Cost of a step", "Speed-up in time"
    table = _table(study, head, cells)
    in_steps, in_time = (f"{ratio:.2f}x" for ratio in np.exp(np.log(reached).mean(0)))
    return [*table, [f"Geometric mean of the {len(reached)} reached", "", in_steps, "", "", "", in_time]]


def anytime(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        return [_score(found, ANYTIME, steps), *(_gain(found, (ANYTIME, steps), (n, steps)) for n in (OURS, ADAM))]

    return _table(study, ["Score", "Margin over a known length", "Over tuned Adam"], cells, 1)


def variants(study: list[Outcomes]) -> Table:
    names = LEAN, BANDED, GENTLE
    tasks = [found for found in study if any(map(found.lengths, names))]
    return _table(tasks, names, lambda found, steps: [_gain(found, (n, steps), (OURS, steps)) for n in names], 1)


def soft_start(study: list[Outcomes]) -> Table:
    def cells(found: Outcomes, steps: int) -> list[str]:
        pairs = [((name, steps, SOFT), (name, steps)) for name in (OURS, ADAM)]
        return [_gain(found, *pair) for pair in (*pairs, ((OURS, steps, SOFT), (ADAM, steps, SOFT)))]

    tasks = [found for found in study if found.task.soft_start]
    return _table(tasks, [OURS, label(ADAM), f"{OURS} over Adam, both soft"], cells, 1)


def settings(study: list[Outcomes]) -> Table:
    def cell(found: Outcomes, optimizer: str, steps: int) -> str:
        tuned = found.settings(optimizer, steps) if steps in found.lengths(optimizer) else {}
        return ", ".join(f"{tuned[key]:g}" for key in (*LADDERS, "embedding_rate") if key in tuned)

    return _table(study, TUNED, lambda found, steps: [cell(found, name, steps) for name in TUNED])
