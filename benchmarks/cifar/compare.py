"""Tunes the trainer's optimizers on a shortened ResNet-20, then records their curves. Finished runs are skipped.

Time is processor time, so pin the process to one core. Several processes may append to one file, each for its own
optimizers.
"""

import argparse
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training._data import load
from bamsprod_optax.training._data.examples import ReadOptions
from bamsprod_optax.training._optimizers import NAMES, make_optimizer
from bamsprod_optax.training._tasks.supervised import augment, recipes
from benchmarks._machine import RESULTS, describe
from benchmarks._models import classifier_loss
from benchmarks.study.run import read

STEPS, BATCH, TRIALS, SEEDS, POINTS = 1000, 64, 4, 3, 10
STEM_STRIDE = 2  # A quarter of the pixels, and of the time.
# What is tuned is `--rate-factor` for the first, and `--learning-rate` for the others. Each starts at its default.
START = {"auto_bamsprod": 1.0, "bamsprod": 0.01, "adam": 0.01, "amsgrad": 0.01, "bop": 0.001}

Split = tuple[np.ndarray, np.ndarray]


def splits(folder: str) -> tuple[Split, Split, Split]:
    """Standardised pictures and labels: nine tenths of the training set, its other tenth, and the test set."""
    data = load.load_data(folder, ReadOptions())
    pictures, order = data.train.inputs, np.random.default_rng(0).permutation(len(data.train.labels))
    mean, deviation = (np.float32(f(pictures[order[:5000]], (0, 1, 2))) for f in (np.mean, np.std))
    validation, train = np.split(order, [len(order) // 10])
    parts = (data.train, train), (data.train, validation), (data.test, slice(None))
    return tuple(((part.inputs[rows].astype(np.float32) - mean) / deviation, part.labels[rows]) for part, rows in parts)


def _model(seed: int) -> nnx.Module:
    return recipes.resnet20((32, 32, 3), 10, nnx.Rngs(seed), STEM_STRIDE)


@nnx.jit
def _calibrated(model: nnx.Module, pictures: jax.Array) -> nnx.Module:
    """A copy whose norms hold the statistics of `pictures`. Running ones lag, and more so the more weights flip."""
    model = nnx.clone(model)
    model.set_attributes(momentum=0.0)
    model(pictures)
    model.eval()
    return model


_predict = nnx.jit(lambda model, pictures: model(pictures).argmax(-1))


def accuracy(model: nnx.Module, train: Split, split: Split) -> float:
    model, (pictures, labels) = _calibrated(model, train[0][:500]), split
    found = np.concatenate([_predict(model, pictures[i : i + 100]) for i in range(0, len(pictures), 100)])
    return round(100 * float((found == labels).mean()), 2)


@functools.cache
def _compiled(optimizer: str, steps: int) -> tuple[nnx.GraphDef, Callable, Callable]:
    """The model's graph, the optimizer's `init` and a training step. One compilation serves every rate."""
    graph = nnx.split(_model(0), nnx.Param, ...)[0]

    def transformation(rate: jax.Array) -> optax.GradientTransformation:
        return make_optimizer(Settings("resnet20", "", "", 0, steps, BATCH, optimizer, rate, 0, rate_factor=rate))

    def step(carry: tuple, rate: jax.Array, key: jax.Array, x: jax.Array, y: jax.Array) -> tuple:
        params, rest, state = carry
        x = augment.apply(recipes.RECIPES["resnet20"].augment, key, x)
        grads, rest = jax.grad(classifier_loss, argnums=1, has_aux=True)(graph, params, rest, x, y)
        updates, state = transformation(rate).update(grads, state, params)
        return optax.apply_updates(params, updates), rest, state

    return graph, jax.jit(lambda params, rate: transformation(rate).init(params)), jax.jit(step)


def train(data: tuple[Split, Split, Split], optimizer: str, rate: float, seed: int, steps: int) -> dict:
    """Seed 0 tunes, and is scored at its end. The others give a curve on validation data, and one test score."""
    (pictures, labels), (graph, init, step), traced = data[0], _compiled(optimizer, steps), jnp.float32(rate)
    random, keys = np.random.default_rng(seed), list(jax.random.split(jax.random.key(seed), steps))
    order = np.concatenate([random.permutation(len(labels)) for _ in range(-(-steps * BATCH // len(labels)))])
    batches = order[: steps * BATCH].reshape(steps, BATCH)
    _, params, rest = nnx.split(_model(seed), nnx.Param, ...)
    carry, curve, seconds = (params, rest, init(params, traced)), [], 0.0
    jax.block_until_ready(step(carry, traced, keys[0], pictures[batches[0]], labels[batches[0]]))  # Compiles it.
    for stretch in np.array_split(np.arange(steps), min(POINTS, steps) if seed else 1):
        start = time.process_time()
        for index in stretch:
            carry = step(carry, traced, keys[index], pictures[batches[index]], labels[batches[index]])
        model = nnx.merge(graph, *jax.block_until_ready(carry)[:2])
        seconds += time.process_time() - start
        curve.append([int(stretch[-1]) + 1, round(seconds, 1), accuracy(model, *data[:2])])
    return {"curve": curve} | ({"test": accuracy(model, data[0], data[2])} if seed else {})


def compare(path: Path, data: tuple[Split, Split, Split], optimizer: str, steps: int = STEPS) -> None:
    def at_rung(rung: int) -> dict:
        return {"rate": float(f"{START[optimizer] * 2.5**rung:.3g}")}

    def validated(settings: dict, seed: int = 0) -> float:
        key = {"optimizer": optimizer, "steps": steps, "seed": seed} | settings
        record = next((record for record in read(path) if key.items() <= record.items()), None)
        if record is None:
            record = key | train(data, optimizer, settings["rate"], seed, steps) | {"machine": describe()}
            with path.open("a") as file:
                file.write(json.dumps(record) + "\n")
            print(record, flush=True)
        return record["curve"][-1][2]

    tried = {0: validated(at_rung(0))}
    for move in (1, -1):  # Each way, until the first fall.
        while len(tried) < TRIALS and (rung := max(tried, key=tried.get) + move) not in tried:
            tried[rung] = validated(at_rung(rung))
    best = at_rung(max(tried, key=tried.get))
    for seed in range(1, SEEDS + 1):
        validated(best, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train/ and test/, which hold a folder of pictures for each class")
    parser.add_argument("--optimizers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--results", type=Path, default=RESULTS / "cifar.jsonl")
    arguments = parser.parse_args()
    loaded = splits(arguments.data)
    for name in arguments.optimizers:
        compare(arguments.results, loaded, name)
