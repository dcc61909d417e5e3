"""Bits per byte of float, ternary and 1-bit models, after the same search for each one's rate."""

import functools
import json
import math

from bamsprod_optax.training import _cli
from bamsprod_optax.training._tasks.language.train import fit
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.lm import _runs

PATH, TRIALS, TRIAL_STEPS = RESULTS / "lm_quality.json", 4, 250


def tried(weights: str) -> dict[float, float]:
    cases = json.loads(PATH.read_text())["cases"] if PATH.exists() else {}
    return {case["rate_factor"]: case["bits_per_byte"] for name, case in cases.items() if f"{weights} trial" in name}


def next_factor(results: dict[float, float]) -> float:
    """1 and 0.5, then a factor of two beyond the best, or else halfway to its better neighbour."""
    if len(results) < 2:
        return (1.0, 0.5)[len(results)]
    factors = sorted(results)
    place = factors.index(top := min(results, key=results.get))
    if place in (0, len(factors) - 1):
        return top * (2 if place else 0.5)
    return round(math.sqrt(top * min(factors[place - 1], factors[place + 1], key=results.get)), 2)


def best(weights: str) -> float:
    results = tried(weights)
    return min(results, key=results.get)


def trial(weights: str, own_flags: list[str]) -> dict:
    """It never scores the test split."""
    factor = next_factor(tried(weights))
    flags = *own_flags, "--steps", TRIAL_STEPS, "--rate-factor", factor
    parsed = vars(_cli.parser().parse_args(_runs.arguments(f"{weights}-{factor}", *flags)))
    del parsed["command"]
    (options := _cli.options_from(parsed)).folder.mkdir(parents=True, exist_ok=True)
    return {"rate_factor": factor, **_runs.validation_scores(*fit(options))}


def final(weights: str) -> dict:
    return _runs.train(weights, *_runs.FLAGS[weights], "--rate-factor", best(weights))


if __name__ == "__main__":
    trials = {
        f"{kind} trial {n}": functools.partial(trial, kind, flags)
        for n in range(TRIALS)
        for kind, flags in _runs.FLAGS.items()
    }
    record(PATH, describe("tokenizers"), trials | {kind: functools.partial(final, kind) for kind in _runs.FLAGS})
