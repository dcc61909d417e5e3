"""Classification and regression as the training loop sees them."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from bamsprod_optax._runs.settings import Settings
from bamsprod_optax.training import _devices
from bamsprod_optax.training._batches import rows_of_step
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._data.examples import Split, take_rows, training_and_validation_rows
from bamsprod_optax.training._data.load import Dataset
from bamsprod_optax.training._tasks.supervised import augment, trained
from bamsprod_optax.training._tasks.supervised.description import Description
from bamsprod_optax.training._tasks.supervised.model import outputs_of, soften
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES

DISTILLATION_WEIGHT = 0.9
SOFT_SHARE = 0.95  # of a run, after which a soft start has ended
_MOST_ROWS, _MOST_INPUTS, _MOST_OUTPUTS, _MOST_WORK = 100_000, 4096, 20, 2 * 10**7  # for the trees


def stacked_axes(model: nnx.Module) -> Any:
    """For each parameter, how many leading axes `scan` or `vmap` has added to its dense or conv layer."""
    depths = {
        path: layer.kernel.ndim - len(getattr(layer, "kernel_shape", "io"))
        for path, layer in nnx.iter_graph(model)
        if isinstance(layer, nnx.Linear | nnx.Conv | nnx.LinearGeneral | nnx.ConvTranspose | nnx.Einsum)
    }
    if not any(depths.values()):
        return None
    return nnx.map_state(lambda path, _: depths.get(path[:-1], 0), nnx.state(model, nnx.Param))


def _needs_synthetic_rows(description: Description, settings: Settings, rows: int) -> bool:
    """Not where trees that see only this data would undo another teacher's work or an earlier run's, or take long."""
    if settings.recipe != "table" or settings.model or settings.init or settings.teacher_checksum:
        return False
    coding, outputs = description.preprocessing, description.task.outputs
    is_narrow = isinstance(coding, Coding) and coding.form != "rank" and coding.width <= _MOST_INPUTS
    is_small = rows <= _MOST_ROWS and outputs <= _MOST_OUTPUTS and rows * description.shape[0] * outputs <= _MOST_WORK
    return is_narrow and is_small


def _starts_soft(description: Description, settings: Settings) -> bool:
    """Not a run from trained weights, nor one that began without."""
    is_new = description.recipe_version >= 2 and not settings.init
    is_binary = not (settings.in_float or settings.real_weights)
    return RECIPES[settings.recipe].soft_start and is_new and is_binary and not settings.model


class SupervisedTask:
    """A `Task`. `build` gives the model before training, and `teacher` is a function that is also a pytree."""

    is_large = False

    def __init__(
        self, build: Callable[[], nnx.Module], description: Description, settings: Settings, data: Dataset, teacher: Any
    ):
        self._build, self._description, self._settings, self._data = build, description, settings, data
        self._rows, held = training_and_validation_rows(len(data.train.labels))
        self.examples, self.validation = data.train, take_rows(data.train, held)
        self._is_extended = _needs_synthetic_rows(description, settings, len(self._rows))
        if self._is_extended:
            from bamsprod_optax.training._tasks.supervised import synthetic  # scikit-learn takes a second to import.

            if jax.process_index() == 0:
                print(f"Labelling {synthetic.ROWS:,} synthetic rows with a linear model and boosted trees", flush=True)
            self.examples = synthetic.extend(take_rows(data.train, self._rows), description, settings.seed)
            self._rows = np.arange(len(self.examples.labels))
        self._soft_steps = SOFT_SHARE * settings.steps if _starts_soft(description, settings) else 0
        self.teacher = _devices.place(teacher, _devices.mesh_of_all())
        self.keeps_best = (
            not description.classes or isinstance(description.preprocessing, Coding)
        ) and not self._is_extended
        abstract_model = nnx.eval_shape(build)
        self.shapes, self.stacked = trained.split(abstract_model)[1:], stacked_axes(abstract_model)
        parameters = _devices.with_shardings(self.shapes, _devices.mesh_of_all(), split=False)
        _devices.check_memory(3 * _devices.bytes_per_device(parameters), "The model", "Choose a smaller one.")
        self._graph = trained.graph_and_shapes(build, description)[0]

    def model(self, params: Any, stats: Any) -> nnx.Module:
        """The model with these variables, for evaluation."""
        return trained.for_evaluation(self._graph, params, stats)

    def initial(self, shardings: tuple[Any, Any]) -> tuple[Any, Any]:
        return jax.tree.map(_devices.put, trained.split(self._build())[1:], shardings)

    def positions(self, step: int, size: int) -> np.ndarray:
        return self._rows[rows_of_step(len(self._rows), step, size, self._settings.seed)]

    def batch(self, examples: Split, positions: Any) -> Split:
        return Split(examples.inputs[positions].astype(np.float32), examples.labels[positions])

    def loss(self, params: Any, stats: Any, batch: Any, step: jax.Array, teacher: Any) -> tuple[jax.Array, Any]:
        (inputs, labels), task = batch, self._description.task
        key, coding = jax.random.fold_in(jax.random.key(self._settings.seed), step), self._description.preprocessing
        inputs = augment.apply(self._settings.augment, key, inputs)
        if isinstance(coding, Coding) and coding.learns_missing:
            inputs = coding.hide_some(key, inputs)
        model = nnx.merge(self._graph, params, stats, copy=True)
        if self._soft_steps:
            soften(model, step / self._soft_steps)
        loss = task.loss(outputs := model(inputs), labels)
        if teacher is not None:
            loss = (
                DISTILLATION_WEIGHT * task.distillation_loss(outputs, teacher(inputs))
                + (1 - DISTILLATION_WEIGHT) * loss
            )
        # The hardness follows from the step, so checkpoints hold the 1-bit model alone.
        hardness = nnx.PathContains("kernel_quantizer") if self._soft_steps else nnx.Nothing()
        return loss.mean(), nnx.state(model, nnx.Not((nnx.Param, hardness)))

    def finish(self, params: Any, stats: Any) -> Any:
        if self._is_extended:  # The statistics must stay those of the synthetic rows.
            return stats
        trained.reestimate_statistics(model := self.model(params, stats), self._data)
        return _devices.place(nnx.state(model, nnx.Not(nnx.Param)), _devices.mesh_of_all())

    def validate(self, params: Any, stats: Any, step: int) -> dict[str, float]:
        model = self.model(params, stats)
        if step < self._soft_steps:  # The norms' statistics are those of the soft weights.
            soften(model, step / self._soft_steps)
        outputs = outputs_of(model, self.validation.inputs, _devices.mesh_of_all())
        return self._description.task.validation_scores(outputs, self.validation.labels)

    def texts(self, params: Any, stats: Any) -> dict[str, str]:
        return trained.texts(self.model(params, stats), self._description)
