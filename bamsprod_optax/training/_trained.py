"""A trained classifier, from a run's folder or an exported file."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training import _checkpoints, _classifier, _exported
from bamsprod_optax.training._classifier import Description
from bamsprod_optax.training._data import units
from bamsprod_optax.training._data.examples import Wanted, held_rows, warn
from bamsprod_optax.training._data.load import Dataset, load_data
from bamsprod_optax.training._run import Settings


class Trained(NamedTuple):
    model: Any  # an NNX model in evaluation mode, or from a file a frozen one
    description: Description
    settings: Settings | None  # a file has none


def describe(settings: Settings, data: Dataset, label: str | None = None) -> Description:
    # A run from before version 3 stored no normalisation, and must get the same again.
    measured = units.measure(data.train.inputs, data.columns, strays=settings.version >= 3)
    shape = data.train.inputs.shape[1:]
    levels = None if len(shape) == 1 else (0.0, 255.0) if data.pictures else units.black_and_white(measured)
    built = settings.recipe, settings.model, settings.in_float
    return Description(*built, data.classes, shape, data.columns, label, measured, levels)


def stored_description(checkpoint: _checkpoints.Checkpoint | None) -> Description | None:
    text = checkpoint and checkpoint.text("classifier.json")
    return Description.from_json(text, checkpoint.path) if checkpoint and text else None


def _probe(model: nnx.Module, description: Description) -> np.ndarray:
    with jax.default_matmul_precision("highest"):
        return _classifier.logits(model, description.sample(8))


def texts(model: nnx.Module, description: Description) -> dict[str, str]:
    """What a checkpoint holds beside its arrays. The user's code may change, so its outputs are recorded."""
    outputs = {"outputs.json": json.dumps(_probe(model, description).tolist())} if description.model else {}
    return {"classifier.json": description.to_json()} | outputs


def check_code(model: nnx.Module, description: Description, checkpoint: _checkpoints.Checkpoint) -> None:
    if text := checkpoint.text("outputs.json"):
        saved = np.array(json.loads(text))
        # Rounding just before a sign can change a whole row.
        if np.mean(np.abs(_probe(model, description) - saved).max(1) > 0.02 * np.ptp(saved, axis=1)) > 0.5:
            warn(
                f"the model's outputs are not those that {checkpoint.path} records. If its code has changed, "
                "restore it: until then the results are another model's."
            )


def for_evaluation(graph: Any, params: Any, stats: Any) -> nnx.Module:
    """A copy on one device."""
    local = jax.tree.map(lambda x: x.addressable_data(0).copy(), (params, stats))
    model = nnx.merge(graph, *local)
    model.eval()
    return model


def refresh_statistics(model: nnx.Module, data: Dataset) -> None:
    rows = held_rows(len(data.train.labels), 5000)[1]
    batches = np.array_split(rows, -(-len(rows) // 500))
    bnn.reestimate_batch_stats(model, (data.train.inputs[batch].astype(np.float32) for batch in batches))


def _training_data(settings: Settings, moved: str | None, wanted: Wanted) -> Dataset | None:
    for source in filter(None, (moved, settings.data)):
        with contextlib.suppress(OSError, ValueError):
            if (data := load_data(source, wanted)).checksum() == settings.data_checksum:
                return data
    return None


def _open_run(folder: Path, flag: str | None, moved: str | None) -> Trained:
    settings = Settings.read(folder)
    if settings.language:
        raise ValueError(f"{folder} holds a language model. Name a classifier's run.")
    if (checkpoint := _checkpoints.latest(folder, settings)) is None:
        raise FileNotFoundError(f"{folder} has no checkpoint yet. Run its `bamsprod train` command again.")
    description, data = stored_description(checkpoint), None
    # Only the last checkpoint holds re-estimated statistics.
    if description is None or checkpoint.step < settings.steps:
        data = _training_data(settings, moved, description.wanted if description else Wanted())
    if description is None:
        if data is None:
            raise ValueError(
                f"{folder} is from a release that did not store its classes and units, so it needs the data that it "
                f"was trained on. That is no longer {settings.data}: pass the original as --data."
            )
        description = describe(settings, data)
    graph, params, stats = nnx.split(_classifier.builder(description, flag, folder)(0), nnx.Param, ...)  # type: ignore[misc]
    model = for_evaluation(graph, *_checkpoints.restore(checkpoint, params=params, stats=stats))
    check_code(model, description, checkpoint)
    if checkpoint.step < settings.steps:
        lagging = "" if data else " Without its data, it uses batch statistics that lag behind the weights."
        warn(f"the run is unfinished: this is step {checkpoint.step} of {settings.steps}.{lagging}")
    if data:
        refresh_statistics(model, data)
    return Trained(model, description, settings)


def model_name(path: Path) -> str | None:
    """The --model that a run or a file was trained with."""
    return (_exported.read_description(path) if path.is_file() else Settings.read(path)).model


def load(path: Path, flag: str | None = None, moved: str | None = None) -> Trained:
    """`flag` is the user's --model, and `moved` a place where the run's data may be now."""
    if not path.is_file():
        return _open_run(path, flag, moved)
    description = _exported.read_description(path)
    build = _classifier.builder(description, flag, path)
    return Trained(bnn.load(path, nnx.eval_shape(lambda: build(0))), description, None)
