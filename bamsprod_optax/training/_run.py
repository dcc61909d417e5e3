"""A run's folder: its settings, checkpoints and log."""

import dataclasses
import json
import math
import textwrap
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

from bamsprod_optax.training._data import Dataset
from bamsprod_optax.training._recipes import RECIPES, Classifier


@dataclasses.dataclass(frozen=True)
class Settings:
    """Saved as `settings.json`. A field added later needs a default, so that older runs still open."""

    recipe: str
    data: str = dataclasses.field(compare=False)  # The data may move. Its checksum identifies it.
    data_checksum: int
    steps: int
    batch_size: int
    learning_rate: float | None  # `bamsprod`'s, or None for `auto_muon`
    seed: int

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise ValueError(f"there is no recipe {self.recipe!r}")

    @classmethod
    def read(cls, folder: Path) -> "Settings":
        path = folder / "settings.json"
        if not path.is_file():
            raise FileNotFoundError(f"{folder} holds no run. Name the folder that `bamsprod train` printed.")
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged or from a newer release ({error}). Restore it, or upgrade.") from error

    def claim(self, folder: Path) -> None:
        """Starts a run in `folder`, or checks that the one there is the same."""
        if not (folder / "settings.json").exists():
            if jax.process_index() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                _replace(folder / "settings.json", json.dumps(dataclasses.asdict(self), indent=2) + "\n")
        elif (saved := self.read(folder)) != self:
            name = next(name for name, value in vars(self).items() if name != "data" and value != vars(saved)[name])
            raise ValueError(
                f"{folder} holds a run whose {name} is {vars(saved)[name]}, not {vars(self)[name]}. "
                "Repeat its settings to resume it, or choose another --out."
            )


def build_model(settings: Settings, data: Dataset) -> Classifier:
    images = data.train.images
    # A power of two, and a centre on a coarse grid, keep sums of whole pixel values exact in any order.
    spread = 2.0 ** round(math.log2(images.std(dtype=np.float64) or 1))
    centre = round(8 * images.mean(dtype=np.float64) / spread) * spread / 8
    return Classifier(
        RECIPES[settings.recipe].build(images.shape[1:], data.classes, nnx.Rngs(settings.seed)), centre, spread
    )


def checkpoints(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    return ocp.CheckpointManager((folder / "checkpoints").resolve(), options=options)


def save(manager: ocp.CheckpointManager, step: int, **trees: Any) -> None:
    """Each tree is stored flat, by path, which does not depend on how a release of Flax boxes variables."""
    manager.save(
        step, args=ocp.args.Composite(**{name: ocp.args.StandardSave(_flat(tree)) for name, tree in trees.items()})
    )


def restore(manager: ocp.CheckpointManager, **trees: Any) -> list[Any]:
    targets = {name: _flat(tree) for name, tree in trees.items()}
    items = {name: ocp.args.StandardRestore(target) for name, target in targets.items()}
    try:
        saved = manager.restore(manager.latest_step(), args=ocp.args.Composite(**items))
    except Exception as error:  # Orbax raises the base class for a short file.
        cause = textwrap.shorten(str(error.__cause__ or error), 200)
        raise ValueError(
            f"The checkpoint in {manager.directory} is damaged or incomplete ({cause}). "
            "Copy the run again, or train afresh with another --out."
        ) from error
    return [
        jax.tree.unflatten(jax.tree.structure(tree), [saved[name][key] for key in targets[name]])
        for name, tree in trees.items()
    ]


def _flat(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def read_log(folder: Path) -> list[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}). Restore it, or move it away to start a new log.") from error


def log(folder: Path, step: int, values: dict[str, Any]) -> None:
    """Adds a line, and drops any that an interrupted run wrote at or after `step`."""
    # JSON has no NaN.
    record = {"step": step} | {name: float(value) if np.isfinite(value) else None for name, value in values.items()}
    records = [*(earlier for earlier in read_log(folder) if earlier["step"] < step), record]
    _replace(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in records))


def _replace(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(text)
    partial.replace(path)
