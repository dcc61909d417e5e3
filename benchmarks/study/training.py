"""Training runs of the study. An accelerator takes many at once."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from bamsprod_optax import nnx as bnn
from benchmarks.study.data import Examples
from benchmarks.study.rivals import PRETRAINER, Rival, Settings
from benchmarks.study.tasks import Task

SOFT_FRACTION = 0.95
PLAIN, SOFT = "plain", "soft start"  # the variants of a task
TEST_SEEDS = range(1, 6)  # Every other seed is scored on validation data.
_KERNELS = {PLAIN: "quantized", SOFT: "soft"}

Run = tuple[Settings, int]  # with its seed


def _at_once() -> tuple[int, int]:
    """The runs and the steps in one dispatch. A CPU gains nothing from more, and is slow at convolutions in a loop."""
    return (1, 1) if jax.default_backend() == "cpu" else (16, 25)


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


def fresh_params(task: Task, seed: int = 0) -> dict:
    return _parts(task.model, seed)[1]


def batch_rows(task: Task, steps: int, seed: int) -> np.ndarray:
    """Each step's rows of the training data."""
    size, random = len(task.data()[0][1]), np.random.RandomState(seed)
    order = np.concatenate([random.permutation(size) for _ in range(-(-steps * task.batch // size))])
    return np.int32(order[: steps * task.batch].reshape(steps, task.batch))


def one_run(task: Task, build: Callable, kernels: str = "quantized") -> tuple[Callable, Callable]:
    """The optimizer's `init`, and a training step. One compilation serves every length and all settings."""
    merge = _parts(task.model, 0, kernels)[0]

    def loss(params: dict, steps: jax.Array, done: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        model = merge(params)
        if kernels == "soft":
            bnn.set_hardness(model, done / (SOFT_FRACTION * steps))
        return task.loss(model(x), y).mean()

    def step(params: dict, state: optax.OptState, settings: Settings, steps: jax.Array, *inputs: jax.Array) -> tuple:
        tx = build(steps, task.stacked, **settings)
        updates, state = tx.update(jax.grad(loss)(params, steps, *inputs), state, params)
        return optax.apply_updates(params, updates), state

    def init(params: dict, settings: Settings, steps: jax.Array) -> optax.OptState:
        return jax.tree.map(jnp.copy, build(steps, task.stacked, **settings).init(params))

    return init, step


@functools.cache
def _compiled(task: Task, build: Callable, kernels: str) -> tuple[Callable, Callable]:
    """`one_run` for a stack of runs, and for several steps in a row."""
    init, step = one_run(task, build, kernels)

    def advance(carry: tuple, settings: Settings, rows: jax.Array, steps: int, done: int, data: Examples) -> tuple:
        def one(carry: tuple, index: jax.Array) -> tuple:
            return step(*carry, settings, steps, done + index, *(part[rows[index]] for part in data)), None

        return one(carry, 0)[0] if len(rows) == 1 else jax.lax.scan(one, carry, jnp.arange(len(rows)))[0]

    return jax.jit(jax.vmap(init, (0, 0, None))), jax.jit(
        jax.vmap(advance, (0, 0, 0, None, None, None)), donate_argnums=0
    )


@functools.cache
def _on_device(data: Callable) -> tuple[Examples, ...]:
    return jax.device_put(data())


def _fit(task: Task, rival: Rival, steps: int, kernels: str, runs: Sequence[Run]) -> dict:
    """The runs' last parameters, stacked."""
    (init, advance), stride, data = _compiled(task, rival.build, kernels), _at_once()[1], _on_device(task.data)[0]
    first = [_pretrained(task) if task.pretraining else fresh_params(task, seed) for _, seed in runs]
    params = jax.tree.map(lambda *leaves: jnp.array(np.stack(leaves)), *first)
    settings = {name: jnp.float32([each[name] for each, _ in runs]) for name in runs[0][0]}
    rows, carry = np.stack([batch_rows(task, steps, seed) for _, seed in runs]), (params, init(params, settings, steps))
    for done in range(0, steps, stride):
        carry = advance(carry, settings, rows[:, done : done + stride], steps, done, data)
    return jax.jit(jax.vmap(rival.result))(*reversed(carry))


@functools.cache
def _pretrained(task: Task) -> dict:
    """The parameters after AdamW has trained the model. Every seed starts from them."""
    data, kernels, steps = task.pretraining
    params = _fit(task._replace(data=data, pretraining=None), PRETRAINER, steps, kernels, [({}, 1000)])
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], params)


@functools.cache
def _evaluator(task: Task) -> Callable:
    merge = _parts(task.model, 0)[0]

    def evaluate(params: dict, sample: jax.Array, examples: Examples) -> jax.Array:
        (model := merge(params))(sample)
        model.eval()

        def score(part: Examples) -> jax.Array:
            outputs, y = nnx.clone(model)(part[0]), part[1]
            accuracy = (outputs.argmax(-1) == y).mean() if y.dtype.kind == "i" else 0.0
            return jnp.array([task.loss(outputs, y).mean(), 100 * accuracy])

        return jax.lax.map(score, tuple(x.reshape(-1, min(len(x), 250), *x.shape[1:]) for x in examples)).mean(0)

    return jax.jit(jax.vmap(evaluate, (0, None, None)))


def _scores(task: Task, params: dict, data: Callable, split: int) -> list[dict[str, float]]:
    sample = _on_device(data)[0][0][: task.sample]
    found = np.nan_to_num(np.float64(_evaluator(task)(params, sample, _on_device(data)[split])), nan=99, posinf=99)
    return [{"loss": round(loss, 4), "accuracy": round(accuracy, 2)} for loss, accuracy in found.tolist()]


def train(task: Task, rival: Rival, steps: int, variant: str, runs: Sequence[Run]) -> Iterator[dict[str, float]]:
    """Yields each run's scores. After pretraining on other data, `kept` is the score on that data."""
    width = _at_once()[0]
    for is_test, alike in itertools.groupby(runs, lambda run: run[1] in TEST_SEEDS):
        while part := list(itertools.islice(alike, width)):
            padded = part + part[:1] * (width - len(part))  # One width, so one compilation.
            params = _fit(task, rival, steps, _KERNELS[variant], padded)
            scores = _scores(task, params, task.data, 1 + is_test)
            if task.pretraining and task.pretraining.data != task.data:
                earlier = _scores(task, params, task.pretraining.data, 1 + is_test)
                scores = [new | {"kept": old[task.score]} for new, old in zip(scores, earlier, strict=True)]
            yield from scores[: len(part)]
