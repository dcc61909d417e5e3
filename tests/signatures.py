"""The public signatures and the recipes' shapes, in a form that JSON can hold."""

import argparse
import inspect

import jax
from flax import nnx

import bamsprod_optax as bo
from bamsprod_optax import linen
from bamsprod_optax import nnx as bnn
from bamsprod_optax._cli import _parser
from bamsprod_optax.training._recipes import RECIPES


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, int | float | str | None):
        return repr(value)
    # Flax's own defaults differ between its releases.
    return value.__name__ if getattr(value, "__module__", "").startswith("bamsprod_optax") else "optional"


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, _default(p.default)] for p in found if p.name != "self"]


def functions():
    found = {}
    for module in (bo, bnn, linen):
        for name in module.__all__:
            value, key = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value):
                found[key] = parameters(value)
                continue
            for method in ("__init__", "__call__", "save"):
                if inspect.isfunction(function := getattr(value, method, None)):
                    found[f"{key}.{method}"] = parameters(function)
    return found


def flags():
    (commands,) = [action.choices for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    return sorted(
        f"{name} {(action.option_strings or [action.dest])[-1]}={action.default}"
        for name, command in commands.items()
        for action in command._actions
    )


def recipe_shapes(name):
    state = nnx.state(nnx.eval_shape(lambda: RECIPES[name].build((28, 28, 1), 10, nnx.Rngs(0))))
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): f"{x.dtype}{list(x.shape)}"
        for path, x in jax.tree.leaves_with_path(state)
    }
