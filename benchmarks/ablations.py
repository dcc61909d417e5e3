"""Changes one part of `auto_bamsprod` at a time, and measures it where that part should matter."""

import contextlib
import functools
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import bamsprod_optax as bo
from bamsprod_optax._optim import auto, finder, orthogonal, rates, running_max, schedule
from benchmarks import probes
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.counterexamples import MORE_PROBLEMS, PROBLEMS, play
from benchmarks.study import training
from benchmarks.study.rivals import OURS, RIVALS
from benchmarks.study.tasks import TASKS

SEEDS = 201, 202, 203  # on validation data
DEFAULT = "none"


def _task(name: str, steps: int = 1000) -> float:
    runs = training.train(TASKS[name], RIVALS[OURS], steps, training.PLAIN, [({}, seed) for seed in SEEDS])
    return np.mean([run[TASKS[name].score] for run in runs])


def _wrong_signs(prefix: str, rate_factor: float = 1.0) -> float:
    problems = (problem for name, problem in (PROBLEMS | MORE_PROBLEMS).items() if name.startswith(prefix))
    tx = bo.auto_bamsprod(100_000, rate_factor=rate_factor)
    return 100 * np.mean([play(tx, problem, (8, 8), 100_000)[0] > 0 for problem in problems])


MEASURES: dict[str, Callable[[], float]] = {name: functools.partial(_task, name) for name in TASKS} | {
    "TCN, 16,000 steps": functools.partial(_task, "TCN", 16_000),
    "wrong signs": functools.partial(_wrong_signs, "Theorem"),
    "Reddi": functools.partial(_wrong_signs, "Reddi", 8),
    "recovery": lambda: probes.recovery(bo.auto_bamsprod).min(),
    "kept": lambda: 100 * probes.kept_accuracy(bo.auto_bamsprod).mean(),
    "bias drift": lambda: probes.bias_drift(bo.auto_bamsprod),
    "large weights": lambda: probes.relative_error(bo.auto_bamsprod),
}


def _with(name: str, **options: object) -> contextlib.AbstractContextManager:
    """Overrides arguments of one transformation in the chain."""
    return mock.patch.object(auto, name, lambda *given, **named: getattr(bo, name)(*given, **named | options))


_set = mock.patch.multiple
ABLATIONS = {
    "the maximum never falls": (_with("scale_by_running_max", max_ratio=None), "recovery"),
    "no maximum": (_with("scale_by_running_max", max_ratio=1.0), "wrong signs", "1-bit LM"),
    "spikes pass whole": (_set(running_max, SMALLEST_SPIKE=1e38), "recovery"),
    "rounding error counts": (_set(running_max, ROUNDING_ERROR=0), "bias drift"),
    "plain momentum": (_with("scale_by_running_max", nesterov=False), "1-bit LM", "autoencoder"),
    "no orthogonalization": (_with("orthogonalize", mask=False), "1-bit LM", "autoencoder"),
    "only binary kernels are orthogonalized": (_with("orthogonalize", mask=bo.binary_mask), "mixer"),
    "the mixing weight stays 1": (_set(auto, _mixing_weight=lambda _: 1.0), "GRU", "autoencoder"),
    "no limit on bursts": (_with("orthogonalize", max_burst=None), "wrong signs", "text classifier"),
    "one Newton-Schulz step": (_set(orthogonal, STEPS=1), "1-bit LM", "autoencoder"),
    "blocks of 64": (_with("orthogonalize", block_size=64), "1-bit LM", "autoencoder"),
    "no lower rate for wide layers": (_set(rates, FULL_RATE_WIDTH=10**9), "MLP", "autoencoder"),
    "one rate for all full-precision layers": (_set(rates, _matrix_rate=lambda *given: given[-1]), "1-bit LM", "mixer"),
    "no cap for sparse tables": (_set(rates, LARGEST_SPARSE_RATE=1e9), "text classifier"),
    "no cap for matrices": (_set(rates, LARGEST_MATRIX_RATE=1e9), "GRU"),
    "no least rate for large weights": (_set(rates, SMALLEST_RELATIVE_RATE=0), "large weights"),
    "every bound is 1": (_with("project_latent_weights", relative_bound=None), "GRU", "mixer"),
    "no finder: the factor is 1": (_set(finder, FIRST_ESTIMATE=1.0), "fine-tuning", "ViT", "kept"),
    "the bound is not multiplied": (_set(finder, BOOST=1.0), "1-bit LM", "mixer"),
    "one factor for all layers": (_set(finder, LEAST_BINARY_RATIO=1.0), "fine-tuning"),
    "sparse samples count in full": (_set(finder, FEWEST_CARRIERS=1), "BERT"),
    "vanishing gradients count": (_set(finder, SMALLEST_NORM=0.0), "kept"),
    "the sums' memory does not grow": (_set(finder, MEMORY_FRACTION=0.0), "wrong signs", "Reddi"),
    "the search never ends": (_set(auto, steps_before_decay=lambda *_: None), "1-bit LM", "kept", "adaptation"),
    "a linear decay": (_set(schedule, DECAY_POWER=1.0), "autoencoder", "fine-tuning"),
    "no lower peak in long runs": (_set(schedule, LONG_RUN=10**9), "TCN, 16,000 steps"),
}


def title(name: str) -> str:
    return f"{name}, {task.score}" if (task := TASKS.get(name.removesuffix(", 16,000 steps"))) else name


def measure(patch: contextlib.AbstractContextManager, name: str) -> dict[str, float]:
    jax.clear_caches()  # Compiled programs hold the constants of the last change.
    with patch:
        return {"value": round(float(MEASURES[name]()), 4)}


if __name__ == "__main__":
    cases = {
        f"{change}: {name}": functools.partial(measure, each, name)
        for label, (patch, *names) in ABLATIONS.items()
        for name in names
        for change, each in ((DEFAULT, contextlib.nullcontext()), (label, patch))
    }
    record(RESULTS / "ablations.json", describe(), cases)
