"""How long a run would take, from the start of each of its stages."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import jax

Tick = Callable[[int], Any]  # It is told how many more units of work are done.


def untimed(count: int) -> None:
    """The `Tick` of a run in earnest."""


class _Enough(BaseException):
    pass


def seconds_of(stage: Callable[[Tick], Any], total: float, ticks: int) -> float:
    """Runs `stage` up to its first tick, which includes compiling, and for `ticks` more. Their pace gives the rest."""
    start, times, counts = time.perf_counter(), list[float](), list[int]()

    def tick(count: int) -> None:
        times.append(time.perf_counter())
        counts.append(count)
        if len(counts) > ticks:  # A count, not a time, so that several processes stop together.
            raise _Enough

    with contextlib.suppress(_Enough):
        stage(tick)
    pace = (times[-1] - times[0]) / sum(counts[1:]) if counts[1:] else 0
    return time.perf_counter() - start + pace * max(total - sum(counts), 0)


def report(seconds: float) -> dict[str, Any]:
    if jax.process_index() == 0:
        print(f"The run would take about {seconds / 60:,.1f} minutes on this machine. Nothing was saved.")
    return {"seconds": seconds}
