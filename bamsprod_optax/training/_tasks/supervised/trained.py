"""A trained model, from a run's folder or an exported file."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax._runs import checkpoints
from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training._data.examples import ReadOptions, held_out_rows
from bamsprod_optax.training._data.load import Dataset, load_data
from bamsprod_optax.training._loop import best_shapes
from bamsprod_optax.training._messages import warn
from bamsprod_optax.training._tasks.supervised import exported
from bamsprod_optax.training._tasks.supervised.description import FILE, Description, describe, stored_in
from bamsprod_optax.training._tasks.supervised.model import builder, outputs_of
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES

_RECORDED_ROWS = 32


class Trained(NamedTuple):
    model: Any  # an NNX model in evaluation mode, or from a file a frozen one
    description: Description
    settings: Settings | None  # A file has none.


def split(model: nnx.Module) -> tuple[Any, Any, Any]:
    """The graph, the parameters and the other variables."""
    return nnx.split(model, nnx.Param, ...)  # type: ignore[return-value]


def graph_and_shapes(build: Callable[[], nnx.Module], description: Description) -> tuple[Any, Any, Any]:
    """Splits a new model, with shapes on one device for arrays. Only the user's is built: it may close over arrays."""
    graph, *variables = split(build() if description.model else nnx.eval_shape(build))
    return graph, *checkpoints.on_one_device(variables)


def for_evaluation(graph: Any, params: Any, stats: Any) -> nnx.Module:
    """A copy of the model on one device, in evaluation mode."""
    local = jax.tree.map(lambda x: jax.device_put(x.addressable_data(0), may_alias=False), (params, stats))
    model = nnx.merge(graph, *local)
    model.eval()
    return model


def reestimate_statistics(model: nnx.Module, data: Dataset) -> None:
    rows = held_out_rows(len(data.train.labels), 5000)[1]
    batches = np.array_split(rows, -(-len(rows) // 500))
    bnn.reestimate_batch_stats(model, (data.train.inputs[batch].astype(np.float32) for batch in batches))


def texts(model: nnx.Module, description: Description) -> dict[str, str]:
    """What a checkpoint holds beside its arrays. The user's code may change, so its outputs are recorded."""
    if not description.model:
        return {FILE: description.to_json()}
    with jax.default_matmul_precision("highest"):
        outputs = outputs_of(model, description.sample(_RECORDED_ROWS))
    return {FILE: description.to_json(), "outputs.json": json.dumps(outputs.tolist())}


def _check_code(model: nnx.Module, description: Description, checkpoint: Checkpoint) -> None:
    """Raises if the user's code no longer gives the outputs that the checkpoint records."""
    if not (text := checkpoint.text("outputs.json")):
        return
    saved = np.array(json.loads(text))
    if bnn.differing_outputs(model, saved, description.sample(len(saved))).any():
        raise ValueError(
            f"The code of --model has changed: it no longer gives the outputs that {checkpoint.path} records. "
            "Restore the code that the run was trained with, or train afresh with another --out."
        )


def restore(checkpoint: Checkpoint, description: Description, flag: str | None) -> nnx.Module:
    """The model that a checkpoint keeps: its best if it has one, and otherwise its last."""
    build = builder(description, flag, checkpoint.path.parents[1])
    graph, *variables = graph_and_shapes(lambda: build(0), description)
    if checkpoint.has_tree("best"):
        params, stats, *_ = checkpoints.restore(checkpoint, best=best_shapes(*variables))[0]
    else:
        params, stats = checkpoints.restore(checkpoint, params=variables[0], stats=variables[1])
    _check_code(model := for_evaluation(graph, params, stats), description, checkpoint)
    return model


def _training_data(settings: Settings, moved: str | None, options: ReadOptions) -> Dataset | None:
    for source in filter(None, (moved, settings.data)):
        with contextlib.suppress(OSError, ValueError):
            if (data := load_data(source, options)).checksum() == settings.data_checksum:
                return data
    return None


def _open_run(folder: Path, flag: str | None, moved: str | None) -> Trained:
    if Settings.read(folder).language:
        raise ValueError(f"{folder} holds a language model. Name a run on pictures, windows or a table.")
    checkpoint = checkpoints.for_inference(folder)
    settings, description, data = checkpoint.settings, stored_in(checkpoint), None
    if settings.recipe not in RECIPES:
        raise ValueError(f"{folder} is from a newer release (its recipe is {settings.recipe!r}). Please upgrade.")
    # Only the last step's statistics were re-estimated. A best model, and a table's, keep their running ones.
    lags = checkpoint.step < settings.steps and not checkpoint.has_tree("best") and settings.recipe != "table"
    if description is None or lags:
        data = _training_data(settings, moved, description.read_options if description else ReadOptions(settings.task))
        if description and not data:
            warn("without its data, the run uses batch statistics that lag behind its weights. Pass it as --data.")
    if description is None:
        if data is None:
            raise ValueError(
                f"{folder} is from a release that did not store its classes and units, so it needs the data that it "
                f"was trained on. That is no longer {settings.data}: pass the original as --data."
            )
        description = describe(settings, data)
    model = restore(checkpoint, description, flag)
    if data:
        reestimate_statistics(model, data)
    return Trained(model, description, settings)


def model_name(path: Path) -> str | None:
    """The --model that a run or a file was trained with."""
    return (exported.read_description(path) if path.is_file() else Settings.read(path)).model


def load(path: Path, flag: str | None = None, moved: str | None = None) -> Trained:
    """Opens a run or a file. `flag` is the user's --model, and `moved` a place where the run's data may be now."""
    if not path.is_file():
        return _open_run(path, flag, moved)
    description = exported.read_description(path)
    build = builder(description, flag, path)
    return Trained(bnn.load(path, nnx.eval_shape(lambda: build(0))), description, None)
