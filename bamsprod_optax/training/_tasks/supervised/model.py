"""Builds the model that a description names, from a recipe or the user's code, and runs it on many inputs."""

import contextlib
import functools
import math
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike

from bamsprod_optax import nnx as bnn
from bamsprod_optax import ste_sign
from bamsprod_optax.training import _devices
from bamsprod_optax.training._data.coding import Coding
from bamsprod_optax.training._tasks.supervised.description import Description
from bamsprod_optax.training._tasks.supervised.recipes import RECIPES, with_real_head
from bamsprod_optax.training._tasks.supervised.regression import Regression

_BATCH = 256  # on each device


class Predictor(nnx.Module):
    """Takes inputs, and gives a quantity, in the units of the data file. So an exported model needs no other code."""

    def __init__(self, body: nnx.Module, description: Description):
        self.body, self.description = body, description
        if isinstance(coding := description.preprocessing, Coding) and coding.shortcut:
            shape = len(coding.shortcut), description.task.outputs
            zeros = nnx.initializers.zeros
            self.shortcut = nnx.Linear(*shape, use_bias=False, kernel_init=zeros, precision="highest", rngs=nnx.Rngs(0))

    def __call__(self, inputs: jax.Array) -> jax.Array:
        preprocessing, task = self.description.preprocessing, self.description.task
        # That recipe is tiny, and the 8 bits that a TPU would keep of each number would show in its outputs.
        is_table = self.description.recipe == "table" and not self.description.model
        with jax.default_matmul_precision("highest") if is_table else contextlib.nullcontext():
            outputs = self.body(preprocessing(inputs))  # type: ignore[operator]
        if isinstance(preprocessing, Coding) and preprocessing.shortcut:
            outputs += self.shortcut(preprocessing.standardized(inputs))
        return outputs * task.deviation + task.mean if isinstance(task, Regression) else outputs


def _import_users(name: str) -> Callable[..., nnx.Module]:
    """Imports `module:function`, which must come from the command line."""
    module, _, function = name.rpartition(":")
    if not module or not function.isidentifier():
        raise ValueError(f"--model is {name!r}. Write it as module:function, such as my_models:build.")
    folder, module = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    if (place := str(folder.resolve())) not in sys.path:
        sys.path.insert(0, place)
    try:
        return pkgutil.resolve_name(f"{module}:{function}")
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--model {name} cannot be imported from {place} ({error}). Check the name.") from error


def binary_layers(model: nnx.Module) -> dict[tuple, Any]:
    """The model's binary layers, by path."""
    modules = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}
    return {path: module for path, module in modules.items() if hasattr(module, "kernel_quantizer")}


def to_real_weights(model: nnx.Module) -> None:
    """Removes each kernel's quantizer, in place."""
    for layer in binary_layers(model).values():
        layer.kernel_quantizer = None


def to_float(model: nnx.Module) -> None:
    """Removes each kernel's quantizer, and puts a ReLU in place of each input's, in place."""
    to_real_weights(model)
    for layer in binary_layers(model).values():
        if layer.input_quantizer is not None:
            layer.input_quantizer = jax.nn.relu
        if isinstance(layer, bnn.BinaryConv):
            layer.pad_value = 0.0


def soften(model: nnx.Module, hardness: ArrayLike) -> None:
    """Wraps each kernel's quantizer in a `SoftStart` of this hardness, in place."""
    for layer in binary_layers(model).values():
        layer.kernel_quantizer = bnn.SoftStart(layer.kernel_quantizer)
    bnn.set_hardness(model, hardness)


def _recipes_body(description: Description) -> Callable[..., nnx.Module]:
    recipe, coding = RECIPES[description.recipe], description.preprocessing
    if recipe.takes != "any" and (recipe.takes == "tables") != (len(description.shape) == 1):
        raise ValueError(f"The recipe {description.recipe!r} needs {recipe.takes}. Leave --recipe out, or use `mlp`.")
    if recipe.takes == "tables":
        return recipe.build
    takes_signs = isinstance(coding, Coding) and coding.form == "steps"
    build = functools.partial(recipe.build, input_quantizer=ste_sign) if takes_signs else recipe.build
    if description.recipe in ("bireal", "resnet20") and description.recipe_version < 2:
        build = functools.partial(build, head_norm=False)
    return build if description.classes else functools.partial(with_real_head, build)


def builder(description: Description, flag: str | None, source: object) -> Callable[[int], Predictor]:
    """Returns a function from a seed to a new model. `flag` is what the user gave as --model."""
    if description.model and not flag:
        raise ValueError(
            f"{source} was trained with --model {description.model!r}. A file never chooses code to run: "
            "if you trust that code, name it on the command line."
        )
    if flag and not description.model:
        raise ValueError(f"{source} holds the recipe {description.recipe!r}. Leave --model out.")
    make_body = _import_users(flag) if flag else _recipes_body(description)
    coding, outputs = description.preprocessing, description.task.outputs
    shape = (coding.width,) if isinstance(coding, Coding) else description.shape

    def build(seed: int) -> Predictor:
        body = make_body(shape, outputs, nnx.Rngs(seed))
        if not isinstance(body, nnx.Module):
            raise TypeError(f"it returned {type(body).__name__}")
        nnx.update(body, jax.tree.map(jnp.asarray, nnx.state(body)))  # A variable may hold a Python number.
        if description.in_float:
            to_float(body)
        elif description.real_weights:
            to_real_weights(body)
        return Predictor(body, description)

    if not flag:  # One compilation in place of one for each initializer. The user's code may close over arrays.
        return nnx.jit(build, static_argnums=0)
    wanted = f"It must take (shape, classes, rngs), and return an NNX module from {(2, *shape)} to {(2, outputs)}."
    try:
        found = jax.eval_shape(lambda x: build(0)(x), description.sample(2)).shape
    except Exception as error:  # The user's code may fail in any way.
        raise ValueError(f"--model {flag} failed with {type(error).__name__}: {error}. {wanted}") from error
    if found != (2, outputs):
        raise ValueError(f"--model {flag} gives outputs of shape {found}. {wanted}")
    return build


@nnx.jit(static_argnums=1)
def _call(model: Any, sharding: NamedSharding, inputs: jax.Array) -> jax.Array:
    return jax.lax.with_sharding_constraint(model(inputs), sharding)


def outputs_of(model: Any, inputs: np.ndarray, mesh: Mesh | None = None) -> np.ndarray:
    """Runs an NNX model in evaluation mode, or a frozen one, on this process's devices or on all of `mesh`.

    Batches are filled to one size, to compile only once.
    """
    mesh, call = mesh or _devices.mesh_of_this_process(), model
    if isinstance(model, nnx.Module):
        graph, state = nnx.split(model)
        placed = nnx.merge(graph, _devices.place(state, mesh)) if mesh.size > 1 else model
        call = functools.partial(_call, placed, _devices.replicated(mesh))
    size = int(np.clip(2**20 // math.prod(inputs.shape[1:]), 1, _BATCH)) * mesh.size

    def batch(start: int) -> jax.Array:
        rows = np.minimum(start + np.arange(size), len(inputs) - 1)

        def shard(index: Any) -> np.ndarray:
            return inputs[rows[index[0]]].astype(np.float32)

        return jax.make_array_from_callback((size, *inputs.shape[1:]), _devices.by_rows(mesh), shard)

    parts = _devices.fetched(call(batch(start)) for start in range(0, len(inputs), size))
    outputs = np.concatenate([part.astype(np.float32) for part in parts])[: len(inputs)]
    if np.isnan(outputs).any() or np.isinf(outputs.max(1)).any():
        raise FloatingPointError("The model's outputs are not finite. Check the inputs' units, or train it again.")
    return outputs
