"""The graph that every exporter reads."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.export

from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model import graph
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays


class Traced(NamedTuple):
    jaxpr: graph.Jaxpr
    call: Call  # the shapes of the inputs
    result: Any  # and of the outputs


Tracer = Callable[[int | None], Traced]  # from a batch size, or `None` for a free one


def trace(program: Program, stored: Arrays, sample: Call, batch: int | None) -> Traced:
    call = sample.with_batch(batch or jax.export.symbolic_shape("batch")[0])
    try:
        jaxpr, result = jax.make_jaxpr(functools.partial(program.run, stored), return_shape=True)(call)
    except Exception as error:  # The model's own code may refuse a symbolic size in any way.
        raise ValueError(
            "The model does not run with a free batch size. The batch must be the first axis of the inputs, "
            f"and the model must read it as `x.shape[0]`, not `len(x)`. JAX says: {error}"
        ) from error
    return Traced(jaxpr, call, result)
