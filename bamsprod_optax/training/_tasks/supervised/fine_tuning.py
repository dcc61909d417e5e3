"""`--init`: a run that starts from another run's weights."""

import dataclasses
import re
from typing import Any

import jax
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._data.labels import Classes
from bamsprod_optax.training._data.load import Dataset
from bamsprod_optax.training._options import Options
from bamsprod_optax.training._tasks.supervised.classification import Classification
from bamsprod_optax.training._tasks.supervised.description import Description, mismatch
from bamsprod_optax.training._tasks.supervised.model import binary_layers, builder
from bamsprod_optax.training._tasks.supervised.trained import Trained

_QUANTIZER = re.compile("(kernel|input)_quantizer")


def inherit(description: Description, source: Description, data: Dataset, init: object) -> Description:
    """Gives a new run the source's layers and preprocessing, and its scale for the same label, as its weights need."""
    if difference := mismatch(source, data, classes_too=False):
        raise ValueError(f"--init {init} has {difference}. Give data of the same form.")
    source.check_inputs(data.train.inputs, "for --init, the data")
    is_same_quantity = not (source.classes or description.classes) and source.label == description.label
    return dataclasses.replace(
        description,
        task=source.task if is_same_quantity else description.task,
        preprocessing=source.preprocessing,
        black_and_white=source.black_and_white,
        recipe_version=source.recipe_version,
    )


def _shapes(model: nnx.Module) -> dict[Any, tuple[int, ...]]:
    return {path: leaf.shape for path, leaf in jax.tree.leaves_with_path(nnx.state(model))}


def initial_model(source: Trained, description: Description, options: Options) -> nnx.Module:
    """A new model with the source's weights. If the classes differ, the layers that give the outputs stay fresh."""
    flag, saved = options.supervised.model, dict(jax.tree.leaves_with_path(nnx.state(source.model)))
    model = builder(description, flag, options.folder)(options.seed)
    shapes, fresh = _shapes(model), set()
    if source.description.classes != description.classes and description.classes:
        one_more = Classification(Classes((*description.classes.names, None), False))
        build = builder(dataclasses.replace(description, task=one_more), flag, options.folder)
        wider = _shapes(nnx.eval_shape(lambda: build(0)))
        fresh = {path for path, shape in shapes.items() if wider.get(path) != shape}
    # A run with real weights has no variables for the quantizers that it left out.
    left_out = {path for path in shapes if path not in saved and _QUANTIZER.search(jax.tree_util.keystr(path))}
    fresh |= left_out if source.description.in_float or source.description.real_weights else set()
    for path in (path for path in shapes if path not in fresh):
        if path not in saved or saved[path].shape != shapes[path]:
            raise ValueError(
                f"--init {options.init} has no {jax.tree_util.keystr(path, simple=True, separator='/')} of shape "
                f"{shapes[path]}. Use that run's --recipe, --model and --task."
            )
    nnx.update(model, jax.tree.map_with_path(lambda path, x: x if path in fresh else saved[path], nnx.state(model)))
    for layer in binary_layers(model).values() if left_out else ():
        if isinstance(quantizer := layer.kernel_quantizer, bnn.LearnedScale | bnn.LSQ):
            del quantizer.log_scale  # Setting the quantizer then fits its scale to the trained kernel.
            layer.kernel_quantizer = quantizer
    return model
