"""A `jit` that runs one small example on one CPU thread."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bamsprod_optax._model.network import Arrays

# XLA hands each layer to several threads, and waking them takes longer than a packed layer does.
_OPTIONS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_prefer_vector_width": 512}
_FEW_OPERATIONS = 10**7


def jit(function: Callable[[Arrays, Sequence[Any]], Any]) -> Callable[[Arrays, Sequence[Any]], Any]:
    usual, quick = jax.jit(function), jax.jit(function, compiler_options=_OPTIONS)
    is_small: dict[tuple, bool] = {}

    def run(stored: Arrays, inputs: Sequence[Any]) -> Any:
        shapes = tuple(x.shape for x in inputs)
        if not shapes or shapes[0][:1] != (1,) or isinstance(inputs[0], jax.core.Tracer):
            return usual(stored, inputs)
        with contextlib.suppress(ValueError):  # Inside another `jit`, JAX refuses compiler options.
            if shapes not in is_small:
                cost = usual.lower(stored, inputs).cost_analysis() if jax.default_backend() == "cpu" else None
                is_small[shapes] = cost is not None and cost.get("flops", 0) <= _FEW_OPERATIONS
            if is_small[shapes]:
                return quick(stored, inputs)
        return usual(stored, inputs)

    return run
