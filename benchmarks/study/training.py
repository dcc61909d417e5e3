"""One training run of the study."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from benchmarks.study.rivals import Rival, Settings
from benchmarks.study.tasks import Task

SOFT_SHARE = 0.7


class Variant(NamedTuple):
    """A change to a task."""

    init: float = 1.0  # multiplies the first latent weights
    batch: int = 1  # multiplies the batch, and divides the steps
    soft: bool = False


PLAIN, SOFT = "plain", "soft start"
STRAINS = {"weights x10": Variant(init=10.0), "weights x0.1": Variant(init=0.1), "batch x4": Variant(batch=4)}
VARIANTS = {PLAIN: Variant(), SOFT: Variant(soft=True), **STRAINS}


@functools.cache
def _parts(build: Callable, seed: int, soft: bool = False) -> tuple[Callable[[dict], nnx.Module], dict]:
    """A function from parameters to a model, and its first parameters. Plain dicts are quick to pass to `jit`."""
    model = build(nnx.Rngs(seed))
    for _, layer in list(nnx.iter_graph(model)) if soft else ():
        if isinstance(layer, bnn.BinaryLinear | bnn.BinaryConv):
            layer.kernel_quantizer = bnn.SoftStart(layer.kernel_quantizer)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    structure = jax.tree.structure(params)

    def merge(params: dict) -> nnx.Module:
        return nnx.merge(graph, structure.unflatten(jax.tree.leaves(params)), rest, copy=True)

    return merge, jax.device_get(nnx.to_pure_dict(params))


def first_params(task: Task, seed: int, scale: float = 1.0) -> dict:
    params = _parts(task.model, seed)[1]
    return jax.tree.map(lambda w, binary: jnp.array(w * scale if binary else w), params, bo.binary_mask(params))


@functools.cache
def _evaluator(build: Callable) -> tuple[Callable, Callable]:
    merge = _parts(build, 0)[0]

    def calibrate(params: dict, x: jax.Array) -> nnx.Module:
        (model := merge(params))(x)
        model.eval()
        return model

    def score(model: nnx.Module, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits = model(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), (logits.argmax(-1) == y).mean()

    return jax.jit(calibrate), jax.jit(score)


def evaluate(task: Task, params: dict, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    calibrate, score = _evaluator(task.model)
    model = calibrate(params, task.data()[0][0][: task.sample])
    parts = [score(model, x[i : i + 250], y[i : i + 250]) for i in range(0, len(x), 250)]
    loss, accuracy = np.nan_to_num(np.mean(jax.device_get(parts), 0, np.float64), nan=99)
    return {"loss": round(float(loss), 4), "accuracy": round(100 * float(accuracy), 2)}


def compiled(task: Task, rival: Rival, steps: int, soft: bool = False) -> tuple[Callable, Callable]:
    """The optimizer's `init`, and a training step. Settings are traced, so one compilation serves every trial."""
    merge = _parts(task.model, 0, soft)[0]

    def loss(params: dict, done: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        model = merge(params)
        if soft:
            bnn.set_hardness(model, done / (SOFT_SHARE * steps))
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    def step(params: dict, state: optax.OptState, settings: Settings, *inputs: jax.Array) -> tuple:
        tx = rival.build(steps, task.stacked, **settings)
        updates, state = tx.update(jax.grad(loss)(params, *inputs), state, params)
        return optax.apply_updates(params, updates), state

    def init(params: dict, settings: Settings) -> optax.OptState:
        return jax.tree.map(jnp.copy, rival.build(steps, task.stacked, **settings).init(params))

    return jax.jit(init), jax.jit(step, donate_argnums=(0, 1))


def train(task: Task, rival: Rival, steps: int, variant: Variant, settings: Settings, seed: int, cache: dict) -> dict:
    """Scores on validation data for seed 0, which tunes, and on test data for the others."""
    (inputs, labels), validation, test = task.data()
    steps, batch = steps // variant.batch, task.batch * variant.batch
    if (key := (task.model, rival.build, steps, variant.soft)) not in cache:
        cache[key] = compiled(task, rival, steps, variant.soft)
    (init, step), params, random = cache[key], first_params(task, seed, variant.init), np.random.RandomState(seed)
    traced = jax.tree.map(jnp.float32, settings)
    state = init(params, traced)
    order = np.concatenate([random.permutation(len(labels)) for _ in range(-(-steps * batch // len(labels)))])
    for done, rows in enumerate(order[: steps * batch].reshape(steps, batch)):
        params, state = step(params, state, traced, np.int32(done), inputs[rows], labels[rows])
    return evaluate(task, rival.result(state, params), *(test if seed else validation))
