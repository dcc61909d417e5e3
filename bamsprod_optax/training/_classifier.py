"""A classifier's description, which is all that a run or a file needs beside its weights, and the model it gives."""

import dataclasses
import json
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bamsprod_optax import nnx as bnn
from bamsprod_optax.training._data.examples import Names, Shape, Wanted, chunks
from bamsprod_optax.training._data.labels import Classes
from bamsprod_optax.training._data.units import Units
from bamsprod_optax.training._recipes import RECIPES

VERSION = 1


@dataclasses.dataclass(frozen=True)
class Description:
    """Stored as JSON. docs/trainer.md lists its keys."""

    recipe: str
    model: str | None  # the user's `module:function`, which is only ever compared, never imported
    in_float: bool
    classes: Classes
    shape: Shape
    columns: Names | None
    label: str | None
    units: Units
    black_and_white: tuple[float, float] | None

    @property
    def wanted(self) -> Wanted:
        return Wanted(self.label, (), self.columns, self.shape if len(self.shape) == 3 else ())

    def to_json(self) -> str:
        parts = {"classes": self.classes.names, "numbered": self.classes.numbered, "units": self.units._asdict()}
        return json.dumps({"version": VERSION} | vars(self) | parts)

    @classmethod
    def from_json(cls, text: str, source: object) -> "Description":
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

        fields = json.loads(text, object_hook=with_tuples)
        if fields.pop("version") > VERSION or fields["recipe"] not in RECIPES:
            raise ValueError(f"{source} is from a newer release. Upgrade bamsprod-optax.")
        parts = {"classes": Classes(fields["classes"], fields.pop("numbered")), "units": Units(**fields["units"])}
        return cls(**fields | parts)

    def sample(self, count: int) -> np.ndarray:
        """Synthetic inputs, on the grid that keeps the first layer's sums exact."""
        steps = np.random.RandomState(0).randint(-16, 17, (count, *self.shape))
        return (np.array(self.units.centre) + np.array(self.units.spread) * steps / 8).astype(np.float32)


class Classifier(nnx.Module):
    """Takes inputs in the units of the data file, so that an exported model needs no preprocessing."""

    def __init__(self, body: nnx.Module, units: Units):
        self.body, self.units = body, units

    def __call__(self, inputs: jax.Array) -> jax.Array:
        low, high, centre, spread = (x[0] if len(x) == 1 else np.array([x], np.float32) for x in self.units[:4])
        if self.units.clip:
            inputs = jnp.clip(inputs, low - 2 * spread, high + 2 * spread)
        return self.body((inputs - centre) / spread)  # type: ignore[operator]


def users_function(name: str) -> Callable[..., nnx.Module]:
    """`name` must come from the command line."""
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


def _to_float(model: nnx.Module) -> None:
    for _, layer in list(nnx.iter_graph(model)):
        if isinstance(layer, nnx.Module) and hasattr(layer, "kernel_quantizer"):
            layer.kernel_quantizer = None
            if layer.input_quantizer is not None:  # type: ignore[attr-defined]
                layer.input_quantizer = jax.nn.relu  # type: ignore[attr-defined]
            if isinstance(layer, bnn.BinaryConv):
                layer.pad_value = 0.0


def builder(description: Description, flag: str | None, source: object) -> Callable[[int], Classifier]:
    """From a seed to a new model. `flag` is what the user gave as --model."""
    if description.model and not flag:
        raise ValueError(
            f"{source} was trained with --model {description.model!r}. A file never chooses code to run: "
            "if you trust that code, name it on the command line."
        )
    if flag and not description.model:
        raise ValueError(f"{source} holds the recipe {description.recipe!r}. Leave --model out.")
    make_body, shape = users_function(flag) if flag else RECIPES[description.recipe].build, description.shape
    if not flag and len(shape) == 1 and RECIPES[description.recipe].needs_images:
        raise ValueError(f"The recipe {description.recipe!r} needs images, not a table. Use `small` or `mlp`.")
    outputs = len(description.classes.names)

    def build(seed: int) -> Classifier:
        body = make_body(shape, outputs, nnx.Rngs(seed))
        if not isinstance(body, nnx.Module):
            raise TypeError(f"it returned {type(body).__name__}")
        nnx.update(body, jax.tree.map(jnp.asarray, nnx.state(body)))  # A variable may hold a Python number.
        if description.in_float:
            _to_float(body)
        return Classifier(body, description.units)

    if flag:
        wanted = f"It must take (shape, classes, rngs), and return an NNX module from {(2, *shape)} to {(2, outputs)}."
        try:
            found = jax.eval_shape(lambda x: build(0)(x), description.sample(2)).shape
        except Exception as error:  # The user's code may fail in any way.
            raise ValueError(f"--model {flag} failed with {type(error).__name__}: {error}. {wanted}") from error
        if found != (2, outputs):
            raise ValueError(f"--model {flag} gives outputs of shape {found}. {wanted}")
    return build


@nnx.jit
def _call(model: Any, inputs: np.ndarray) -> jax.Array:
    return model(inputs)


def logits(model: Any, inputs: np.ndarray) -> np.ndarray:
    """Of an NNX model in evaluation mode, or of a frozen one."""
    batches = chunks(inputs, most_rows=250)
    return np.concatenate([np.float32(_call(model, x) if isinstance(model, nnx.Module) else model(x)) for x in batches])


def probabilities(model: Any, description: Description, inputs: np.ndarray) -> np.ndarray:
    """An output that no label uses gets none."""
    values = np.where([name is None for name in description.classes.names], -np.inf, logits(model, inputs))
    if np.isnan(values).any() or np.isinf(values.max(1)).any():
        raise FloatingPointError("The model's outputs are not finite. Check the inputs' units, or train it again.")
    values = np.exp(values - values.max(1, keepdims=True))
    return values / values.sum(1, keepdims=True)
