"""Argument checks that the optimizers and quantizers share."""

import importlib
from types import ModuleType
from typing import Any

import jax
import numpy as np


def in_range(
    name: str, value: Any, low: float, high: float = np.inf, *, open_low: bool = False, closed_high: bool = False
) -> None:
    """Refuses a value outside [low, high). A schedule is checked at step 0, a tracer not at all."""
    if callable(value):
        value = value(0)
    if isinstance(value, jax.core.Tracer):
        return
    number = np.asarray(value, np.float64)
    above = number > low if open_low else number >= low
    if np.all(above & (number <= high if closed_high else number < high)):
        return
    message = (
        f"`{name}` is {value}, but must lie in {'(' if open_low else '['}{low}, {high}{']' if closed_high else ')'}."
    )
    if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
        message += f" It was rounded to {value.dtype}: give `optax.inject_hyperparams` `hyperparam_dtype=jnp.float32`."
    raise ValueError(message)


def needs_params(params: object, caller: str) -> None:
    if params is None:
        raise ValueError(f"`{caller}` reads the current weights. Call `update(grads, state, params)`.")


def optional_import(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing. Install bamsprod-optax with its `{extra}` extra.", name=error.name
        ) from error
