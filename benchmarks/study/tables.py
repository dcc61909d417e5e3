"""The study's tables, as rows of text."""

import functools

from benchmarks.study.analysis import Outcomes, interval
from benchmarks.study.rivals import RIVALS
from benchmarks.study.run import SCHEDULES

Table = list[list[str]]
OURS = "BAMSProd"


def names(study: Outcomes, position: int) -> list[str]:
    return list(dict.fromkeys(key[position] for key in study))


def _plus_minus(values, digits: int = 2, sign: str = "") -> str:
    mean, half = interval(values)
    return f"{mean:{sign}.{digits}f} ± {half:.{digits}f}"


def _share_to_adam(study: Outcomes, task: str, schedule: str, optimizer: str) -> float | None:
    return study[task, schedule, optimizer].share_to_reach(study[task, schedule, "Adam"].curve.mean(0)[-1])


def detail(study: Outcomes, task: str, steps: int) -> Table:
    rows = [["Schedule", "Optimizer", "Tuned value", "Test accuracy, %", "Training loss", "Steps to Adam's result"]]
    for schedule in SCHEDULES:
        for optimizer in sorted(names(study, 2), key=list(RIVALS).index):
            outcome, share = study[task, schedule, optimizer], _share_to_adam(study, task, schedule, optimizer)
            value = f"{10**outcome.exponent:.2g}{' (edge)' if outcome.at_edge else ''}"
            reached = "never" if share is None else f"{share * steps:.0f}"
            rows.append([schedule, optimizer, value, _plus_minus(outcome.test), _plus_minus(outcome.loss, 3), reached])
    return rows


def margins(study: Outcomes) -> Table:
    def margin(rival: str, schedule: str, task: str) -> str:
        # A seed fixes the initial weights and the data's order, so runs pair up.
        return _plus_minus(study[task, schedule, OURS].test - study[task, schedule, rival].test, sign="+")

    def speed(schedule: str, task: str) -> str:
        adam, ours = (_share_to_adam(study, task, schedule, name) for name in ("Adam", OURS))
        return "never" if ours is None else f"{adam / ours:.2f}x"

    def drop(schedule: str, task: str) -> str:
        ours, adam = (study[task, schedule, name].worst_drop() for name in (OURS, "Adam"))
        return f"{ours:.1f} (Adam {adam:.1f})"

    cells = {
        f"Margin over {rival}": functools.partial(margin, rival) for rival in ("Adam", "AMSGrad", "Bop", "band off")
    }
    cells |= {"Speed-up to Adam's result": speed, "Points lost at the worst rate": drop}
    tasks = names(study, 0)
    return [[OURS, "Schedule", *tasks]] + [
        [label, schedule, *(cell(schedule, task) for task in tasks)]
        for schedule in SCHEDULES
        for label, cell in cells.items()
    ]


def headline(study: Outcomes) -> Table:
    columns = [(schedule, optimizer) for schedule in SCHEDULES for optimizer in (OURS, "Adam")]
    return [["Test accuracy, %", *(f"{optimizer}, {schedule}" for schedule, optimizer in columns)]] + [
        [task, *(_plus_minus(study[task, *column].test, 1) for column in columns)] for task in names(study, 0)
    ]
