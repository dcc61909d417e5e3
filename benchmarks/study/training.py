"""One training run of the study."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bamsprod_optax import nnx as bnn
from benchmarks.study.rivals import Rival, Settings, cosine
from benchmarks.study.tasks import Task

SOFT_SHARE = 0.95
PRETRAINING_RATE, PRETRAINING_DECAY = 0.005, 0.1
PLAIN, SOFT = "plain", "soft start"  # the variants of a task


@functools.cache
def _parts(build: Callable, seed: int, kernels: str = "quantized") -> tuple[Callable[[dict], nnx.Module], dict]:
    """A function from parameters to a model, and its first parameters. Plain dicts are quick to pass to `jit`."""
    model = build(nnx.Rngs(seed))
    for _, layer in list(nnx.iter_graph(model)) if kernels != "quantized" else ():
        if isinstance(layer, bnn.BinaryLinear | bnn.BinaryConv):
            layer.kernel_quantizer = bnn.SoftStart(layer.kernel_quantizer) if kernels == "soft" else None
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    structure = jax.tree.structure(params)

    def merge(params: dict) -> nnx.Module:
        return nnx.merge(graph, structure.unflatten(jax.tree.leaves(params)), rest, copy=True)

    return merge, jax.device_get(nnx.to_pure_dict(params))


def batches(task: Task, steps: int, seed: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    (inputs, labels), size, random = task.data()[0], task.batch, np.random.RandomState(seed)
    order = np.concatenate([random.permutation(len(labels)) for _ in range(-(-steps * size // len(labels)))])
    return ((inputs[rows], labels[rows]) for rows in order[: steps * size].reshape(steps, size))


@functools.cache
def _pretrained(task: Task) -> dict:
    """The parameters after AdamW has trained the model with float kernels. Every seed starts from them."""
    merge, params = _parts(task.model, 0, "float")
    tx = optax.adamw(cosine(PRETRAINING_RATE, 0.05, task.pretraining), weight_decay=PRETRAINING_DECAY)

    @jax.jit
    def step(params: dict, state: optax.OptState, x: jax.Array, y: jax.Array) -> tuple:
        updates, state = tx.update(jax.grad(lambda p: task.loss(merge(p)(x), y).mean())(params), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for batch in batches(task, task.pretraining, seed=1000):
        params, state = step(params, state, *batch)
    return jax.device_get(params)


def first_params(task: Task, seed: int) -> dict:
    params = _pretrained(task) if task.pretraining else _parts(task.model, seed)[1]
    return jax.tree.map(jnp.array, params)


@functools.cache
def _evaluator(task: Task) -> tuple[Callable, Callable]:
    merge = _parts(task.model, 0)[0]

    def calibrate(params: dict, x: jax.Array) -> nnx.Module:
        (model := merge(params))(x)
        model.eval()
        return model

    def score(model: nnx.Module, x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = model(x)
        return task.loss(outputs, y).mean(), (outputs.argmax(-1) == y).mean() if y.dtype.kind == "i" else 0.0

    return jax.jit(calibrate), jax.jit(score)


def evaluate(task: Task, params: dict, x: np.ndarray, y: np.ndarray) -> dict[str, float]:
    calibrate, score = _evaluator(task._replace(stacked=None))  # A dict cannot be a key.
    model = calibrate(params, task.data()[0][0][: task.sample])
    parts = [score(model, x[i : i + 250], y[i : i + 250]) for i in range(0, len(x), 250)]
    loss, accuracy = np.nan_to_num(np.mean(jax.device_get(parts), 0, np.float64), nan=99)
    return {"loss": round(float(loss), 4), "accuracy": round(100 * float(accuracy), 2)}


def compiled(task: Task, rival: Rival, soft: bool = False) -> tuple[Callable, Callable]:
    """The optimizer's `init`, and a training step. One compilation serves every length and all settings."""
    merge = _parts(task.model, 0, "soft" if soft else "quantized")[0]

    def loss(params: dict, steps: jax.Array, done: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        model = merge(params)
        if soft:
            bnn.set_hardness(model, done / (SOFT_SHARE * steps))
        return task.loss(model(x), y).mean()

    def step(params: dict, state: optax.OptState, settings: Settings, steps: jax.Array, *inputs: jax.Array) -> tuple:
        tx = rival.build(steps, task.stacked, **settings)
        updates, state = tx.update(jax.grad(loss)(params, steps, *inputs), state, params)
        return optax.apply_updates(params, updates), state

    def init(params: dict, settings: Settings, steps: jax.Array) -> optax.OptState:
        return jax.tree.map(jnp.copy, rival.build(steps, task.stacked, **settings).init(params))

    return jax.jit(init), jax.jit(step, donate_argnums=(0, 1))


def train(task: Task, rival: Rival, steps: int, variant: str, settings: Settings, seed: int, cache: dict) -> dict:
    """Scores on validation data for seed 0, which tunes, and on test data for the others."""
    _, validation, test = task.data()
    if (key := (task.model, rival.build, variant)) not in cache:
        cache[key] = compiled(task, rival, variant == SOFT)
    (init, step), params = cache[key], first_params(task, seed)
    traced = jax.tree.map(jnp.float32, settings), jnp.int32(steps)
    state = init(params, *traced)
    for done, batch in enumerate(batches(task, steps, seed)):
        params, state = step(params, state, *traced, np.int32(done), *batch)
    return evaluate(task, rival.result(state, params), *(test if seed else validation))
