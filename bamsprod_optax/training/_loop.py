"""The training loop. It uses only the public API, so it can be copied."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm.auto import tqdm

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _run
from bamsprod_optax.training._data import Dataset, Split, hold_out

REPORTS = 20  # times per run that it logs and saves a checkpoint
REAL_LEARNING_RATE = 1e-2


def make_optimizer(learning_rate: float | None, steps: int) -> optax.GradientTransformation:
    if learning_rate is None:
        return optax.chain(bo.auto_muon(steps), bo.track_flips())
    binary, real = (optax.cosine_decay_schedule(rate, steps) for rate in (learning_rate, REAL_LEARNING_RATE))
    return optax.chain(bo.bamsprod(binary, real_learning_rate=real), bo.track_flips())


def make_step(graph: Any, tx: optax.GradientTransformation) -> Any:
    def loss_of(params: Any, stats: Any, images: jax.Array, labels: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, stats, copy=True)
        loss = optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()
        return loss, nnx.state(model, nnx.Not(nnx.Param))

    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(params: Any, stats: Any, opt_state: Any, images: jax.Array, labels: jax.Array) -> tuple[Any, ...]:
        (loss, stats), grads = jax.value_and_grad(loss_of, has_aux=True)(params, stats, images, labels)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), stats, opt_state, loss

    return step


@nnx.jit
def _logits(model: Any, images: np.ndarray) -> jax.Array:
    return model(images)


def predict(model: Callable[[np.ndarray], jax.Array], images: np.ndarray) -> np.ndarray:
    """The classes that an NNX model in evaluation mode, or a frozen one, gives."""
    run = functools.partial(_logits, model) if isinstance(model, nnx.Module) else model
    return np.concatenate([np.argmax(run(images[i : i + 250]), -1) for i in range(0, len(images), 250)])


def accuracy(model: Any, split: Split) -> float:
    return float(np.mean(predict(model, split.images) == split.labels))


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)


def _rows(settings: _run.Settings, count: int, step: int) -> np.ndarray:
    """A batch depends on its step alone, so a resumed run sees the same data."""
    epochs, places = np.divmod(step * settings.batch_size + np.arange(settings.batch_size), count)
    return np.concatenate(
        [_shuffled(count, settings.seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)]
    )


def _place(tree: Any, sharding: NamedSharding) -> Any:
    """Every process holds the whole value, and hands its own devices their part."""
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.asarray(x), x.shape), tree)


def _for_evaluation(graph: Any, params: Any, stats: Any) -> Any:
    model = nnx.merge(graph, *jax.device_put(jax.device_get((params, stats))))
    model.eval()
    return model


def _with_fresh_statistics(model: Any, data: Dataset) -> Any:
    images = hold_out(data.train, 5000)[1].images
    bnn.reestimate_batch_stats(model, np.array_split(images, -(-len(images) // 500)))
    return model


def train(settings: _run.Settings, data: Dataset, folder: Path) -> Any:
    """Trains on every device, from the last checkpoint in `folder` if there is one, and returns the model."""
    if settings.batch_size % jax.device_count():
        raise ValueError(
            f"--batch-size must be a multiple of the {jax.device_count()} devices, not {settings.batch_size}."
        )
    settings.claim(folder)
    training, validation = hold_out(data.train, min(max(len(data.train.labels) // 10, 1), 5000))
    mesh = Mesh(np.array(jax.devices()), "batch")
    everywhere, by_example = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))

    graph, params, stats = nnx.split(_run.build_model(settings, data), nnx.Param, ...)  # type: ignore[misc]
    tx = make_optimizer(settings.learning_rate, settings.steps)
    params, stats, opt_state = _place((params, stats, jax.jit(tx.init)(params)), everywhere)
    train_step, measure, leader = make_step(graph, tx), jax.jit(bo.metrics), jax.process_index() == 0

    with _run.checkpoints(folder) as manager:
        start = manager.latest_step() or 0
        if start:
            params, stats, opt_state = _run.restore(manager, params=params, stats=stats, opt_state=opt_state)
        losses = []
        with tqdm(range(start, settings.steps), initial=start, total=settings.steps, disable=not leader) as progress:
            for step in progress:
                rows = _rows(settings, len(training.labels), step)
                batch = _place((training.images[rows], training.labels[rows]), by_example)
                params, stats, opt_state, loss = train_step(params, stats, opt_state, *batch)
                losses.append(loss)
                if len(losses) > 1:  # One step in flight hides the host's work. More can stall collectives.
                    losses[-2].block_until_ready()
                if (step + 1) * REPORTS // settings.steps == step * REPORTS // settings.steps:
                    continue
                report, losses = {"loss": np.mean(jax.device_get(losses))}, []
                if not np.isfinite(report["loss"]):
                    raise FloatingPointError(f"The loss is not finite at step {step + 1}. Set a low --learning-rate.")
                report["validation_accuracy"] = accuracy(_for_evaluation(graph, params, stats), validation)
                progress.set_postfix({name: f"{value:.3f}" for name, value in report.items()})
                report |= jax.device_get(measure(params, opt_state))
                if leader:
                    _run.log(folder, step + 1, report)
                _run.save(manager, step + 1, params=params, stats=stats, opt_state=opt_state)
    return _with_fresh_statistics(_for_evaluation(graph, params, stats), data)


def trained_model(settings: _run.Settings, data: Dataset, folder: Path) -> tuple[Any, int]:
    """The model of the last checkpoint, and its step."""
    if data.checksum() != settings.data_checksum:
        raise ValueError(f"The data is not what {folder} was trained on. Pass the original as --data.")
    graph, params, stats = nnx.split(_run.build_model(settings, data), nnx.Param, ...)  # type: ignore[misc]
    with _run.checkpoints(folder) as manager:
        if (step := manager.latest_step()) is None:
            raise FileNotFoundError(f"{folder} has no checkpoint yet. Run its `bamsprod train` command again.")
        params, stats = _run.restore(manager, params=params, stats=stats)
    return _with_fresh_statistics(_for_evaluation(graph, params, stats), data), step
