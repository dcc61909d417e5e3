"""`bamsprod train`, for classification and regression."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import nnx as bnn
from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs import folder as run_folder
from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _devices, _estimate, _loop
from bamsprod_optax.training._data import load, table
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._data.examples import ReadOptions
from bamsprod_optax.training._messages import print_table
from bamsprod_optax.training._options import Options, different_run
from bamsprod_optax.training._tasks.supervised import fine_tuning, plot, trained
from bamsprod_optax.training._tasks.supervised.augment import AUGMENTATIONS
from bamsprod_optax.training._tasks.supervised.description import (
    MOST_BINNED_COLUMNS,
    Description,
    describe,
    mismatch,
    stored_in,
)
from bamsprod_optax.training._tasks.supervised.model import builder, outputs_of
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from bamsprod_optax.training._tasks.supervised.task import SupervisedTask


def _read(options: Options, checkpoint: Checkpoint | None, source: Description | None) -> load.Dataset:
    """Reads the data as the flags say. A run that resumes, or starts from `source`, reads it as that run did."""
    flags, resumed = options.supervised, stored_in(checkpoint)
    earlier = model.read_options if (model := source or resumed) else ReadOptions()
    read = ReadOptions(
        task=flags.task or (checkpoint.settings.task if checkpoint else None),
        label=flags.label,
        ignore=tuple(flags.ignore or ()),
        categorical=tuple(flags.categorical or ()),
        keep=(*(flags.keep or ()), *(earlier.columns or ())),
        ignore_label=tuple(flags.ignore_label or ()),
        decimal=flags.decimal or ("." if resumed and resumed.version < 2 else None),
        columns=earlier.columns if source else None,
        cell_types=earlier.cell_types if source else None,
        class_names=resumed.read_options.class_names if resumed else (),
        class_depth=flags.class_depth,
        shape=flags.size if flags.size and flags.size != earlier.shape[:2] else earlier.shape,
        eight_bit=bool(resumed and resumed.version < 2),
    )
    data, is_csv = load.load_data(options.data, read), Path(options.data).suffix.lower() in table.SUFFIXES
    applies = dict.fromkeys(("label", "ignore", "categorical", "keep", "ignore_label", "decimal"), is_csv)
    applies |= dict.fromkeys(("size", "class_depth"), data.details.from_picture_files)
    if misplaced := [name for name, fits in applies.items() if vars(flags)[name] and not fits]:
        raise ValueError(f"--{misplaced[0].replace('_', '-')} does not apply to {options.data}. Leave it out.")
    if data.train.inputs.ndim == 2 and set(flags.augment or ()) - {"none"}:
        raise ValueError("--augment changes images, and this data is a table. Leave it out.")
    load.check_learnable(data.train, options.data)
    return data


def _default_recipe(options: Options, data: load.Dataset) -> str:
    flags, shape = options.supervised, data.train.inputs.shape
    if len(shape) == 2 and shape[1] <= MOST_BINNED_COLUMNS and not flags.model:
        return "table"
    if not data.details.may_be_windows or flags.model or set(flags.augment or ()) - {"none"}:
        return "small"
    if shape[2] >= 4 * shape[1]:
        raise ValueError(
            f"{options.data}: windows of shape {shape[:3]} look channels-first. Save `x.transpose(0, 2, 1)`. If they "
            "are (count, time, channels), pass `--recipe conv1d`, and if they are pictures, `--recipe small`."
        )
    return "conv1d"


def _open_for(path: Path, flag: str | None, options: Options) -> trained.Trained:
    """Opens another run or file. If it was trained with this run's --model, that flag serves for it too."""
    ours = options.supervised.model
    return trained.load(path, flag or (ours if trained.model_name(path) == ours else None), options.data)


def _teacher(options: Options, data: load.Dataset) -> Any:
    """The teacher as a function that is also a pytree, or `None`."""
    if not options.supervised.teacher:
        return None
    model, description, _ = _open_for(options.supervised.teacher, options.supervised.teacher_model, options)
    if difference := mismatch(description, data):
        raise ValueError(f"The teacher has {difference}. Train it on this data.")
    description.check_inputs(data.train.inputs, "for the teacher, the data")
    if isinstance(model, bo.FrozenModel):
        return model
    graph, state = nnx.split(model)
    return jax.tree_util.Partial(lambda state, inputs: nnx.merge(graph, state, copy=True)(inputs), state)


def _checksum(teacher: Any) -> int:
    weights = (leaf for leaf in jax.tree.leaves(teacher) if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))
    return zlib.crc32(b"".join(np.asarray(leaf).tobytes() for leaf in weights))


def _settings(
    options: Options, data: load.Dataset, teacher: Any, checkpoint: Checkpoint | None, source: Description | None
) -> Settings:
    earlier = checkpoint.settings if checkpoint else source
    name = options.recipe or (
        earlier.recipe if earlier and earlier.recipe in RECIPES else _default_recipe(options, data)
    )
    recipe, inputs = RECIPES[name], data.train.inputs
    augment = (options.supervised.augment or recipe.augment) if inputs.ndim > 2 else ()
    return options.settings(
        checkpoint,
        recipe.steps_for(len(inputs)),
        recipe.batch_size,
        recipe=name,
        task="classification" if data.classes else "regression",
        data=load.locate(options.data),
        data_checksum=data.checksum(),
        model=options.supervised.model,
        real_weights=options.supervised.real_weights,
        augment=tuple(name for name in AUGMENTATIONS if name in augment),
        teacher_checksum=_checksum(teacher) if teacher else None,
    )


def _print_data(source: str, data: load.Dataset, description: Description) -> None:
    shape, (low, high, _) = description.shape, description.preprocessing.ranges()
    kind = f"rows of {shape[0]} columns" if len(shape) == 1 else "images of {}x{}x{}".format(*shape)
    kind = f"windows of {shape[0]} steps and {shape[1]} channels" if description.recipe == "conv1d" else kind
    span = f", with values in [{low.min():.7g}, {high.max():.7g}]" * (len(shape) > 1)
    print(f"Read {source}: {len(data.train.labels):,} training and {len(data.test.labels):,} test {kind}{span}")
    description.task.print_labels(data.train.labels, data.test.labels)
    if description.columns and isinstance(coding := description.preprocessing, Coding):
        kinds = [
            f"{count} categories" if count else f"{least:.7g} to {most:.7g}"
            for count, least, most in zip(coding.category_counts, low, high, strict=True)
        ]
        missing = (f"{np.isnan(column).sum():,}" for column in data.train.inputs.T)
        print_table([("column", "values", "missing"), *zip(description.columns, kinds, missing, strict=True)])


def train(options: Options) -> dict[str, Any]:
    folder, flag, is_leader = options.folder, options.supervised.model, jax.process_index() == 0
    checkpoint, source = checkpoints.latest(folder), None
    if checkpoint and checkpoint.settings.language:
        raise different_run(folder, "of a language model")
    if options.init and not checkpoint:
        if options.init.is_file():
            raise ValueError(f"{options.init} is a file, which has no latent weights. Pass a run's folder as --init.")
        source = _open_for(options.init, None, options)
    resumed = stored_in(checkpoint)
    # A run that began from another keeps that one's columns and categories.
    inherited = source.description if source else resumed if options.init else None
    data = _read(options, checkpoint, inherited)
    settings = _settings(options, data, teacher := _teacher(options, data), checkpoint, inherited)
    label, ignored = options.supervised.label, tuple(options.supervised.ignore_label or ())
    description = resumed or describe(settings, data, label, ignored)
    if resumed and (difference := mismatch(resumed, data)):
        raise different_run(folder, f"with {difference}")
    if checkpoint and flag:
        trained.restore(checkpoint, description, flag)  # It refuses changed code.
    build: Callable[[], nnx.Module]
    if source:
        description = fine_tuning.inherit(description, source.description, data, options.init)
        build = functools.partial(fine_tuning.initial_model, source, description, options)
    else:
        build = functools.partial(builder(description, flag, folder), settings.seed)
    task = SupervisedTask(build, description, settings, data, teacher)
    if is_leader:
        _print_data(options.data, data, description)
        description.check_inputs(data.test.inputs, "the test split")
        if settings.augment:
            print(f"Augmenting with {', '.join(settings.augment)}")
    if options.dry_run:  # Measuring the batch statistics takes about as long as a validation.
        final_scoring = 1 + len(data.test.labels) / len(task.validation.labels)
        return _estimate.report(_loop.estimate(task, settings, checkpoint, final_scoring))
    *variables, step = _loop.fit(task, settings, folder, checkpoint)
    model = task.model(*variables)
    if checkpoint and not resumed and checkpoint.step == step:
        trained.reestimate_statistics(model, data)  # A run from before version 3 did not store them.
    outputs = outputs_of(model, data.test.inputs, _devices.mesh_of_all())
    if not is_leader:
        return {"folder": folder}
    if records := run_folder.read_log(folder):
        plot.training(records, folder / run_folder.PLOT)
    print(bnn.summary(model, description.sample(1)))
    print(f"Run saved in {folder}" + f", with the model of step {step}, which validated best" * task.keeps_best)
    return {"folder": folder, "log": records} | description.task.print_score(outputs, data.test.labels)
