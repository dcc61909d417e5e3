"""A model's description: all that a run or an exported file needs beside its weights."""

import dataclasses
import json
from typing import Any

import numpy as np

from bamsprod_optax._runs.checkpoints import Checkpoint
from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training._data import units
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._data.examples import CellTypes, Names, ReadOptions, Shape
from bamsprod_optax.training._data.labels import Classes
from bamsprod_optax.training._data.load import Dataset
from bamsprod_optax.training._data.units import Units
from bamsprod_optax.training._messages import warn
from bamsprod_optax.training._tasks.supervised.classification import Classification
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES
from bamsprod_optax.training._tasks.supervised.regression import Regression

VERSION = 3
FILE = "classifier.json"
MOST_BINNED_COLUMNS = 128  # Sixteen inputs for each would make a wider table slow, and its model large.


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True)
class Description:
    """Stored as JSON. docs/trainer.md lists its keys."""

    recipe: str
    model: str | None  # the user's `module:function`, which is only ever compared, never imported
    in_float: bool
    task: Classification | Regression
    shape: Shape
    columns: Names | None
    label: str | None
    preprocessing: Units | Coding
    black_and_white: tuple[float, float] | None
    cell_types: CellTypes | None
    real_weights: bool = False
    ignore_label: Names = ()
    recipe_version: int = 1  # Since 2, a norm precedes the residual recipes' classifier, and one starts soft.
    version: int = VERSION

    @property
    def classes(self) -> Classes | None:
        return self.task.classes if isinstance(self.task, Classification) else None

    @property
    def read_options(self) -> ReadOptions:
        """How to read more data for this model."""
        types, count = self.cell_types, len(self.columns or ())
        if self.columns and not types:  # It was trained on plain numbers. Version 1 knew only the decimal point.
            marks = tuple((separator, ".") for separator in ",;\t|") if self.version < 2 else ()
            types = CellTypes((None,) * count, ("",) * count, marks)
        return ReadOptions(
            task=self.task.name,
            label=self.label,
            ignore_label=self.ignore_label,
            columns=self.columns,
            cell_types=types,
            class_names=self.classes.names if self.classes else (),
            shape=self.shape if self.black_and_white else (),
            eight_bit=self.version < 2,
        )

    def sample(self, count: int) -> np.ndarray:
        """Synthetic inputs in the range of the training data."""
        inputs = self.preprocessing
        return inputs.sample(count) if isinstance(inputs, Coding) else inputs.sample(count, self.shape)

    def check_inputs(self, inputs: np.ndarray, source: object) -> None:
        """Warns of inputs in other units or newly missing, and raises for missing values that the model cannot take."""
        if inputs.ndim == 2 and isinstance(self.preprocessing, Units) and np.isnan(inputs).any():
            raise ValueError(
                f"{source} has missing values, but the model is from a release that took none. "
                "Fill them in, or train it again from scratch."
            )
        ranges, is_table = self.preprocessing.ranges(), len(self.shape) == 1
        names = [f"{'column' if is_table else 'channel'} {name!r}" for name in self.columns or range(ranges.shape[1])]
        if isinstance(self.preprocessing, Coding):
            for name, column, had_missing in zip(names, inputs.T, self.preprocessing.had_missing, strict=True):
                if not had_missing and len(rows := np.flatnonzero(np.isnan(column))):
                    warn(
                        f"{source}: {name} is missing in {len(rows):,} of {len(column):,} rows, first in row "
                        f"{rows[0] + 1:,}, but never was in training. Their results are guesses until it is filled in."
                    )
        units.warn_of_other_units(inputs, ranges, names if is_table or names[1:] else ["the inputs"], source)

    def to_json(self) -> str:
        fields = dict(vars(self))
        task, preprocessing, types = map(fields.pop, ("task", "preprocessing", "cell_types"))
        fields |= {"classes": task.classes.names, "numbered": task.classes.numbered} if self.classes else {}
        fields |= {} if self.classes else {"regression": vars(task)}
        fields |= {"coding" if isinstance(preprocessing, Coding) else "units": vars(preprocessing)}
        return json.dumps(fields | (types._asdict() if types else {}))

    @classmethod
    def from_json(cls, text: str, source: object) -> "Description":
        fields = _with_tuples(json.loads(text))
        if fields["version"] > VERSION or fields["recipe"] not in RECIPES:
            raise ValueError(f"{source} is from a newer release. Upgrade bamsprod-optax.")
        take = fields.pop
        if "regression" in fields:
            fields["task"] = Regression(**take("regression"))
        else:
            fields["task"] = Classification(Classes(take("classes"), take("numbered")))
        fields["preprocessing"] = Coding(**take("coding")) if "coding" in fields else Units(**take("units"))
        fields["cell_types"] = CellTypes(*map(take, CellTypes._fields)) if "categories" in fields else None
        return cls(**fields)


def stored_in(checkpoint: Checkpoint | None) -> Description | None:
    """The description in a checkpoint. Runs before version 3 stored none."""
    text = checkpoint and checkpoint.text(FILE)
    return Description.from_json(text, checkpoint.path) if checkpoint and text else None


def describe(settings: Settings, data: Dataset, label: str | None = None, ignore_label: Names = ()) -> Description:
    """Fits the preprocessing to the training data."""
    (inputs, labels), details, is_old = data.train, data.details, settings.version < 3
    shape, levels = inputs.shape[1:], None
    preprocessing: Units | Coding
    if len(shape) == 1:
        form = "rank" if settings.model or shape[0] > MOST_BINNED_COLUMNS else "steps" if data.classes else "ramps"
        has_shortcut = form == "ramps" or (form == "steps" and settings.recipe == "table")
        preprocessing = Coding.fit(data.train, details.cell_types and details.cell_types.categories, form, has_shortcut)
        preprocessing = dataclasses.replace(preprocessing, learns_missing=has_shortcut and form == "steps")
    else:
        # Windows are normalised by channel. That suits grey pictures too, so nothing need tell the two apart.
        by_channel = details.may_be_windows and RECIPES[settings.recipe].takes != "pictures" and not settings.augment
        preprocessing = units.measure(inputs, by_channel and not is_old, robust=not is_old)
        if details.from_picture_files or shape[2] in (1, 3):
            levels = (0.0, 255.0) if details.from_picture_files else preprocessing.black_and_white()
    return Description(
        recipe=settings.recipe,
        model=settings.model,
        in_float=settings.in_float,
        real_weights=settings.real_weights,
        task=Classification(data.classes) if data.classes else Regression.of(labels),
        shape=shape,
        columns=details.columns,
        label=label,
        ignore_label=ignore_label,
        preprocessing=preprocessing,
        black_and_white=levels,
        cell_types=details.cell_types,
        recipe_version=1 if is_old else 2,
    )


def mismatch(description: Description, data: Dataset, classes_too: bool = True) -> str | None:
    """Says how a model's inputs or classes differ from the data's, if they do."""
    ours, theirs = (types and types.categories for types in (description.cell_types, data.details.cell_types))
    pairs = {
        "input shape": (description.shape, data.train.inputs.shape[1:]),
        "columns": (description.columns, data.details.columns),
        "categories": (ours, theirs) if any(ours or ()) or any(theirs or ()) else (None, None),
        "classes": tuple(classes_too and each and each.names for each in (description.classes, data.classes)),
    }
    differing = (
        f"the {what} {model}, but the data has {found}" for what, (model, found) in pairs.items() if model != found
    )
    return next(differing, None)
