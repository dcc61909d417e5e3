"""One short run on CIFAR-10. Time is processor time, so pin the process to one core."""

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

from bamsprod_optax import nnx as bnn
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training._data import load
from bamsprod_optax.training._data.examples import ReadOptions
from bamsprod_optax.training._devices import keep_freed_memory
from bamsprod_optax.training._optimizers import make_optimizer
from bamsprod_optax.training._tasks.supervised import augment, recipes
from bamsprod_optax.training._tasks.supervised.model import soften
from bamsprod_optax.training._tasks.supervised.task import SOFT_SHARE
from benchmarks._machine import commit, describe
from benchmarks._models import classifier_loss
from benchmarks.study.run import read

BATCH = 64
DATA_HELP = "a folder with train/ and test/, which hold a folder of pictures for each class"

Split = tuple[np.ndarray, np.ndarray]
Build = Callable[[int], nnx.Module]  # from a seed


def splits(folder: str) -> tuple[Split, Split, Split]:
    """Standardised pictures and labels: nine tenths of the training set, its other tenth, and the test set."""
    data = load.load_data(folder, ReadOptions())
    pictures, order = data.train.inputs, np.random.default_rng(0).permutation(len(data.train.labels))
    mean, deviation = (np.float32(f(pictures[order[:5000]], (0, 1, 2))) for f in (np.mean, np.std))
    validation, train = np.split(order, [len(order) // 10])
    parts = (data.train, train), (data.train, validation), (data.test, slice(None))
    return tuple(((part.inputs[rows].astype(np.float32) - mean) / deviation, part.labels[rows]) for part, rows in parts)


def with_soft_start(model: nnx.Sequential) -> nnx.Sequential:
    soften(model, 1.0)
    return model


def _set_hardness(model: nnx.Module, hardness: jax.Array | float) -> None:
    if any(isinstance(node, bnn.SoftStart) for _, node in nnx.iter_graph(model)):
        bnn.set_hardness(model, hardness)


@nnx.jit
def _calibrated(model: nnx.Module, pictures: jax.Array) -> nnx.Module:
    """A 1-bit copy whose norms hold the statistics of `pictures`. Running ones lag behind weights that flip."""
    model = nnx.clone(model)
    _set_hardness(model, 1.0)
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
def _compiled(build: Build, optimizer: str, steps: int) -> tuple[nnx.GraphDef, Callable, Callable]:
    """The model's graph, the optimizer's `init` and a training step. One compilation serves every rate."""
    graph = nnx.split(build(0), nnx.Param, ...)[0]

    def transformation(rate: jax.Array) -> optax.GradientTransformation:
        return make_optimizer(Settings("resnet20", "", "", 0, steps, BATCH, optimizer, rate, 0, rate_factor=rate))

    def step(carry: tuple, rate: jax.Array, key: jax.Array, index: int, x: jax.Array, y: jax.Array) -> tuple:
        params, rest, state = carry
        _set_hardness(model := nnx.merge(graph, params, rest, copy=True), index / (SOFT_SHARE * steps))
        x, rest = augment.apply(recipes.RECIPES["resnet20"].augment, key, x), nnx.state(model, nnx.Not(nnx.Param))
        grads, rest = jax.grad(classifier_loss, argnums=1, has_aux=True)(graph, params, rest, x, y)
        updates, state = transformation(rate).update(grads, state, params)
        return optax.apply_updates(params, updates), rest, state

    return graph, jax.jit(lambda params, rate: transformation(rate).init(params)), jax.jit(step)


def train(
    data: tuple[Split, ...], build: Build, optimizer: str, rate: float, seed: int, steps: int, points: int = 1
) -> dict:
    """Returns a curve of steps, seconds and validation accuracy. With a third split, it scores that once."""
    (pictures, labels), (graph, init, step), traced = data[0], _compiled(build, optimizer, steps), jnp.float32(rate)
    random, keys = np.random.default_rng(seed), list(jax.random.split(jax.random.key(seed), steps))
    order = np.concatenate([random.permutation(len(labels)) for _ in range(-(-steps * BATCH // len(labels)))])
    batches = order[: steps * BATCH].reshape(steps, BATCH)
    _, params, rest = nnx.split(build(seed), nnx.Param, ...)
    carry, curve, seconds = (params, rest, init(params, traced)), [], 0.0

    def advance(carry: tuple, index: int) -> tuple:
        return step(carry, traced, keys[index], index, pictures[batches[index]], labels[batches[index]])

    keep_freed_memory()
    jax.block_until_ready(advance(carry, 0))  # Compiles it.
    for stretch in np.array_split(np.arange(steps), min(points, steps)):
        start = time.process_time()
        carry = jax.block_until_ready(functools.reduce(advance, stretch.tolist(), carry))
        seconds += time.process_time() - start
        model = nnx.merge(graph, *carry[:2])
        curve.append([int(stretch[-1]) + 1, round(seconds, 1), accuracy(model, *data[:2])])
    return {"curve": curve} | ({"test": accuracy(model, data[0], data[2])} if data[2:] else {})


def recorded(path: Path, key: dict, run: Callable[[], dict]) -> dict:
    """The record of `key`, from the file if it is there. Several processes may append to one file."""
    record = next((record for record in read(path) if key.items() <= record.items()), None)
    if record is None:
        record = key | run() | {"machine": describe(), "commit": commit()}
        with path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        print(record, flush=True)
    return record
