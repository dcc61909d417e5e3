"""`bamsprod train`."""

import argparse
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from tqdm.auto import tqdm

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _augment, _checkpoints, _classifier, _heap, _loop, _plot, _report, _run, _trained
from bamsprod_optax.training._classifier import Description
from bamsprod_optax.training._data import load, table, units
from bamsprod_optax.training._data.examples import Split, Wanted, held_rows
from bamsprod_optax.training._recipes import RECIPES
from bamsprod_optax.training._run import Settings

REPORTS = 20  # times per run that it logs and saves a checkpoint
REAL_LEARNING_RATE = 1e-2


def make_optimizer(
    learning_rate: float | None, steps: int, stacked: Any = None, muon: bool = False
) -> optax.GradientTransformation:
    if learning_rate is None:
        return optax.chain((bo.auto_muon if muon else bo.auto_bamsprod)(steps, stacked=stacked), bo.track_flips())
    binary, real = (optax.cosine_decay_schedule(rate, steps) for rate in (learning_rate, REAL_LEARNING_RATE))
    return optax.chain(bo.bamsprod(binary, real_learning_rate=real, stacked=stacked), bo.track_flips())


def _stacked(model: nnx.Module) -> Any:
    """For each parameter, how many leading axes `scan` or `vmap` has added to its dense or conv layer."""
    depths = {
        path: layer.kernel.ndim - len(getattr(layer, "kernel_shape", "io"))
        for path, layer in nnx.iter_graph(model)
        if isinstance(layer, nnx.Linear | nnx.Conv | nnx.LinearGeneral | nnx.ConvTranspose | nnx.Einsum)
    }
    if not any(depths.values()):
        return None
    return nnx.map_state(lambda path, _: depths.get(path[:-1], 0), nnx.state(model, nnx.Param))


def _accuracy(model: nnx.Module, description: Description, split: Split) -> float:
    return float(np.mean(_classifier.probabilities(model, description, split.inputs).argmax(1) == split.labels))


def _teacher(args: argparse.Namespace, data: load.Dataset) -> _loop.Teacher | None:
    if not args.teacher:
        return None
    is_students = _trained.model_name(args.teacher) == args.model
    model, theirs, _ = _trained.load(
        args.teacher, args.teacher_model or (args.model if is_students else None), args.data
    )
    for what, saved, ours in (
        ("classes", theirs.classes.names, data.classes.names),
        ("input shape", theirs.shape, data.train.inputs.shape[1:]),
        ("columns", theirs.columns, data.columns),
    ):
        if saved != ours:
            raise ValueError(f"The teacher has the {what} {saved}, but the data {ours}. Train it on this data.")
    units.compare(data.train.inputs, theirs.units, theirs.columns, "for the teacher, the data")
    if isinstance(model, bo.FrozenModel):
        return model
    graph, state = nnx.split(model)
    return jax.tree_util.Partial(lambda state, inputs: nnx.merge(graph, state, copy=True)(inputs), state)


def _weights_checksum(teacher: _loop.Teacher) -> int:
    weights = (leaf for leaf in jax.tree.leaves(teacher) if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in weights))


def _settings(args: argparse.Namespace, data: load.Dataset, teacher: _loop.Teacher | None, folder: Path) -> Settings:
    """Those of the run in `folder`, if there is one and the flags agree with it."""
    recipe, saved = RECIPES[args.recipe], Settings.read(folder) if (folder / "settings.json").exists() else None
    is_table, names = data.train.inputs.ndim == 2, args.augment or recipe.augment
    if is_table and set(args.augment or ()) - {"none"}:
        raise ValueError("--augment changes images, and this data is a table. Leave it out.")
    settings = Settings(
        recipe=args.recipe,
        data=load.locate(args.data),
        data_checksum=data.checksum(),
        steps=args.steps or recipe.steps,
        batch_size=args.batch_size or recipe.batch_size,
        # A run keeps the optimizer that it began with.
        learning_rate=saved.learning_rate if saved and args.learning_rate is None else args.learning_rate,
        seed=args.seed,
        model=args.model,
        in_float=args.float,
        augment=tuple(name for name in _augment.AUGMENTATIONS if name in names and not is_table),
        teacher_checksum=_weights_checksum(teacher) if teacher else None,
        version=_run.VERSION,
    )
    return settings.agreed_with(folder)


def _fit(
    model: nnx.Module,
    description: Description,
    settings: Settings,
    data: load.Dataset,
    teacher: _loop.Teacher | None,
    folder: Path,
    checkpoint: _checkpoints.Checkpoint | None,
) -> nnx.Module:
    """Trains on every device, from `checkpoint` if there is one."""
    inputs, labels = data.train
    training, held = held_rows(len(labels), min(max(len(labels) // 10, 1), 5000))
    validation, leader = Split(inputs[held], labels[held]), jax.process_index() == 0

    def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        rows = training[settings.rows(len(training), step)]
        return inputs[rows].astype(np.float32), labels[rows]

    tx = make_optimizer(settings.learning_rate, settings.steps, _stacked(model), settings.began_with_auto_muon)
    (graph, state), measure = _loop.start(model, tx), jax.jit(bo.metrics)
    if checkpoint:
        state = _loop.State(*_checkpoints.restore(checkpoint, **state._asdict()))
        model = _trained.for_evaluation(graph, state.params, state.stats)
        _trained.check_code(model, description, checkpoint)
        if checkpoint.step == settings.steps:
            _trained.refresh_statistics(model, data)  # A run from before version 3 did not store them.
    steps, losses = range(checkpoint.step if checkpoint else 0, settings.steps), []
    results = _loop.fit(graph, state, tx, batch, steps, _augment.chain(settings.augment), teacher, settings.seed)
    # tqdm must not drive the steps. A disabled bar calls them from another line, XLA records call stacks in the
    # program, and processes whose programs differ wait for each other forever.
    with tqdm(initial=steps.start, total=settings.steps, disable=not leader) as progress:
        for done, (state, loss) in enumerate(results, steps.start + 1):
            progress.update()
            losses.append(loss)
            if done * REPORTS // settings.steps == (done - 1) * REPORTS // settings.steps:
                continue
            report, losses = {"loss": np.mean(jax.device_get(losses))}, []
            if not np.isfinite(report["loss"]):
                raise FloatingPointError(f"The loss is not finite at step {done}. Set a low --learning-rate.")
            model = _trained.for_evaluation(graph, state.params, state.stats)
            if done == settings.steps:
                _trained.refresh_statistics(model, data)
                state = state._replace(stats=_loop.place(nnx.state(model, nnx.Not(nnx.Param))))
            report["validation_accuracy"] = _accuracy(model, description, validation)
            progress.set_postfix({name: f"{value:.3f}" for name, value in report.items()})
            report |= jax.device_get(measure(state.params, state.opt_state))
            if leader:
                _run.log(folder, done, report)
            earlier = checkpoint
            checkpoint = _checkpoints.save(
                folder, settings, done, _trained.texts(model, description), **state._asdict()
            )
            if earlier and leader:
                _checkpoints.remove(earlier)
    return model


def train(args: argparse.Namespace, folder: Path) -> None:
    data = load.load_data(args.data, Wanted(args.label, tuple(args.ignore), None, args.size or ()))
    is_csv = Path(args.data).suffix.lower() in table.SUFFIXES
    for flag, applies in (("size", data.pictures), ("label", is_csv), ("ignore", is_csv)):
        if vars(args)[flag] and not applies:
            raise ValueError(f"--{flag} does not apply to {args.data}. Leave it out.")
    teacher, leader = _teacher(args, data), jax.process_index() == 0
    settings = _settings(args, data, teacher, folder)
    _run.check_batch_size(settings.batch_size)
    checkpoint = _checkpoints.latest(folder, settings)
    description = _trained.stored_description(checkpoint) or _trained.describe(settings, data, args.label)
    model: nnx.Module = _classifier.builder(description, args.model, folder)(settings.seed)
    if leader:
        _report.print_data(args.data, data, description)
        if settings.augment:
            print(f"Augmenting with {', '.join(settings.augment)}")
        _run.read_log(folder)  # A damaged one is better named now than at the first report.
        if not (folder / "settings.json").exists():
            settings.write(folder)
    _heap.keep_freed_memory()  # Not before the data is read, whose temporary copies must go back to the system.
    model = _fit(model, description, settings, data, teacher, folder, checkpoint)
    if leader:
        if records := _run.read_log(folder):
            _plot.training(records, folder / "training.png")
        print(bnn.summary(model, description.sample(1)))
        print(f"Run saved in {folder}")
        units.compare(data.test.inputs, description.units, data.columns, "the test split")
        print(f"Test accuracy: {_accuracy(model, description, data.test):.2%}")
