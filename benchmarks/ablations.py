"""Changes one part of `auto_bamsprod` at a time, and measures it where that part should matter."""

import argparse
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import bamsprod_optax as bo
from bamsprod_optax._optim import auto, finder, orthogonal, rates, running_max, schedule
from benchmarks import probes
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.counterexamples import MORE_PROBLEMS, PROBLEMS, play
from benchmarks.study import models, training
from benchmarks.study.rivals import OURS, RIVALS
from benchmarks.study.tasks import TASKS

FIRST_SEED = 201  # Such seeds are scored on validation data.
DEFAULT = "none"
_wide = functools.partial(models.Transformer, models.SignBlock, width=256)
RUNS = {name: (task, 1000) for name, task in TASKS.items() if not task.held_out} | {
    "1-bit LM of width 256": (TASKS["1-bit LM"]._replace(model=_wide), 1000),
    "TCN at 16,000 steps": (TASKS["TCN"], 16_000),
}


def _wrong_signs(prefix: str, rate_factor: float = 1.0) -> float:
    problems = (problem for name, problem in (PROBLEMS | MORE_PROBLEMS).items() if name.startswith(prefix))
    tx = bo.auto_bamsprod(100_000, rate_factor=rate_factor)
    return 100 * np.mean([play(tx, problem, (8, 8), 100_000)[0] > 0 for problem in problems])


PROBES: dict[str, Callable[[], float]] = {
    "wrong signs": functools.partial(_wrong_signs, "Theorem"),
    "Reddi": functools.partial(_wrong_signs, "Reddi", 8),
    "recovery": lambda: probes.recovery(bo.auto_bamsprod).min(),
    "kept": lambda: 100 * np.sort(probes.kept_accuracy(bo.auto_bamsprod, 102))[:5].mean(),
    "bias drift": lambda: probes.bias_drift(bo.auto_bamsprod),
    "large weights": lambda: probes.relative_error(bo.auto_bamsprod),
}


def _with(name: str, **options: object) -> contextlib.AbstractContextManager:
    """Overrides arguments of one transformation in the chain."""
    return mock.patch.object(auto, name, lambda *given, **named: getattr(bo, name)(*given, **named | options))


_set = mock.patch.multiple
ABLATIONS = {
    "the maximum never falls": (_with("scale_by_running_max", max_ratio=None), "recovery"),
    "no maximum": (_with("scale_by_running_max", max_ratio=1.0), "wrong signs"),
    "spikes pass whole": (_set(running_max, SMALLEST_SPIKE=1e38), "recovery"),
    "rounding error counts": (_set(running_max, ROUNDING_ERROR=0), "bias drift"),
    "plain momentum": (_with("scale_by_running_max", nesterov=False), "1-bit LM", "GRU"),
    "no orthogonalization": (_with("orthogonalize", mask=False), "1-bit LM"),
    "only binary kernels are orthogonalized": (_with("orthogonalize", mask=bo.binary_mask), "mixer", "GRU"),
    "long tables are orthogonalized too": (_with("orthogonalize", mask=True), "masked words"),
    "the mixing weight stays 1": (_set(auto, _mixing_weight=1.0), "GRU", "autoencoder"),
    "the mixing weight stays 0.5": (_set(auto, _mixing_weight=0.5), "1-bit LM"),
    "no limit on bursts": (_with("orthogonalize", max_burst=None), "wrong signs"),
    "two Newton-Schulz steps": (_set(orthogonal, STEPS=2), "autoencoder"),
    "blocks of 16": (_with("orthogonalize", block_size=16), "1-bit LM"),
    "no lower rate for wide layers": (_set(rates, FULL_RATE_WIDTH=10**9), "1-bit LM of width 256"),
    "one rate for all full-precision layers": (_set(rates, _matrix_rate=lambda *given: given[-1]), "1-bit LM"),
    "no higher rate for sparse tables": (_set(rates, _active_fraction=lambda _: 1.0), "BERT"),
    "no cap on a matrix's rate": (_set(rates, LARGEST_MATRIX_RATE=1e9), "GRU", "text classifier"),
    "no least rate for large weights": (_set(rates, SMALLEST_RELATIVE_RATE=0), "large weights"),
    "every bound is 1": (_with("project_latent_weights", relative_bound=None), "fine-tuning"),
    "no finder: the factor is 1": (_set(finder, FIRST_ESTIMATE=1.0), "fine-tuning", "kept"),
    "the bound is not multiplied": (_set(finder, BOOST=1.0), "1-bit LM"),
    "the factor may jump": (_set(finder, LARGEST_GROWTH=1e9), "kept"),
    "binary kernels get the same factor": (_set(finder, LEAST_BINARY_RATIO=1.0), "fine-tuning"),
    "their factor is the plain square": (_set(finder, LEAST_BINARY_RATIO=0.0), "ternary LM"),
    "sparse samples count in full": (_set(finder, FEWEST_CARRIERS=1), "BERT"),
    "vanishing gradients count": (_set(finder, SMALLEST_NORM=0.0), "kept"),
    "the sums never forget": (_set(finder, DECAY=1.0), "Reddi"),
    "the cosine spans the whole run": (_set(schedule, DECAY_FRACTION=1.0), "GRU"),
    "no lower peak in long runs": (_set(schedule, LONG_RUN=10**9), "TCN at 16,000 steps"),
}


def measure(change: str, name: str, seeds: int) -> dict[str, list[float]]:
    """Each seed's score on a task, or a probe's one value."""
    jax.clear_caches()  # Compiled programs hold the constants of the last change.
    with contextlib.nullcontext() if change == DEFAULT else ABLATIONS[change][0]:
        if name in PROBES:
            with jax.default_device(jax.devices("cpu")[0]):  # They are long chains of tiny steps.
                return {"values": [round(float(PROBES[name]()), 4)]}
        task, steps = RUNS[name]
        runs = training.train(task, RIVALS[OURS], steps, training.PLAIN, [({}, FIRST_SEED + n) for n in range(seeds)])
        return {"values": [run[task.score] for run in runs]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "ablations.json")
    parser.add_argument("--seeds", type=int, default=4, help="an accelerator takes 16 at once")
    args = parser.parse_args()
    cases = {
        f"{change}: {name}": functools.partial(measure, change, name, args.seeds)
        for label, (_, *names) in ABLATIONS.items()
        for name in names
        for change in (DEFAULT, label)
    }
    record(args.results, describe(), cases)
