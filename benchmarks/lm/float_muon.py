"""A second float baseline, whose kernels train by Optax's Muon. It has the same search. Run `quality` first."""

import contextlib
import functools
import io
import time
from unittest import mock

import jax
import optax

from bamsprod_optax import auto_bamsprod, binary_mask
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _cli, _loop
from benchmarks._machine import describe
from benchmarks._timing import record
from benchmarks.lm import _runs, quality

NAME, RATE, WEIGHT_DECAY = "muon", 0.02, 0.1


def make_optimizer(settings: Settings, stacked: dict) -> optax.GradientTransformation:
    """The factor is for the kernels alone. The other parameters keep the first baseline's rule and its best rate."""
    steps, peak, warm = settings.steps, RATE * settings.rate_factor, settings.steps // 20
    phases = optax.linear_schedule(peak / warm, peak, warm), optax.linear_schedule(peak, 0, steps - warm)
    kernels = optax.contrib.muon(
        optax.join_schedules(phases, [warm]),
        weight_decay=WEIGHT_DECAY,
        muon_weight_dimension_numbers=functools.partial(
            jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers(1, 2)
        ),
    )
    others = auto_bamsprod(steps, rate_factor=quality.best("float"), stacked=stacked)
    labels = functools.partial(jax.tree.map, lambda is_kernel: "kernels" if is_kernel else "others")
    return optax.partition({"kernels": kernels, "others": others}, lambda params: labels(binary_mask(params)))


def final() -> dict:
    flags, start = ("--float", "--rate-factor", str(quality.best(NAME))), time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        _cli.main(_runs.arguments(NAME, *flags))
    return {"flags": " ".join(flags), "seconds": round(time.perf_counter() - start), **_runs.scores(printed.getvalue())}


if __name__ == "__main__":
    trials = {f"{NAME} trial {n}": functools.partial(quality.trial, NAME, ["--float"]) for n in range(quality.TRIALS)}
    with mock.patch.object(_loop, "make_optimizer", make_optimizer):
        record(quality.PATH, describe("tokenizers"), trials | {NAME: final})
