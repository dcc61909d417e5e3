"""Traces a model for export, at a free or a fixed batch size."""

from collections.abc import Callable
from typing import Any

import jax.export

from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call

Function = Callable[[Call], Any]  # a model, with its weights


def trace(function: Function, sample: Call, batch: int | None = None) -> tuple[graph.Jaxpr, Call, Any]:
    """The graph, and the shapes of its inputs and outputs. By default the batch size is free."""
    call = sample.with_batch(batch or jax.export.symbolic_shape("batch")[0])
    try:
        jaxpr, result = graph.trace(function, call)
    except Exception as error:  # The model's own code may refuse a symbolic size in any way.
        raise ValueError(
            "The model does not run with a free batch size. The batch must be the first axis of the inputs, "
            f"and the model must read it as `x.shape[0]`, not `len(x)`. JAX says: {error}"
        ) from error
    return jaxpr, call, result
