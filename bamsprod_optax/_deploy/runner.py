"""Compiles a frozen model's calls, and remembers what they have shown."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bamsprod_optax._deploy import latency
from bamsprod_optax._deploy.program import Program, refuse_state
from bamsprod_optax._model.calls import Call, shapes_of
from bamsprod_optax._model.network import Arrays, Trace


class Runner:
    """The static part of a `FrozenModel`. Its compiled calls are freed with it."""

    def __init__(self, program: Program):
        self.program = program
        self.sample = program.sample  # or else the shapes of the first call, for the fingerprint
        self._read, self._written = set[str](), set[str]()  # One call may write a variable that another reads.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("compiled")}

    def observe(self, trace: Trace) -> None:
        """Raises if this call and an earlier one keep state between them."""
        read, written = self._read | trace.read, self._written | self.program.written(trace)
        refuse_state(read & written)
        self._read, self._written = read, written

    def _run(self, stored: Arrays, call: Call) -> Any:
        outputs = self.program.run(stored, call, self.observe)
        if self.sample is None and all(type(size) is int for x in call.arrays for size in jnp.shape(x)):
            self.sample = shapes_of(call)
        return outputs

    @functools.cached_property
    def compiled(self) -> Callable[[Arrays, Call], Any]:
        return jax.jit(self._run)

    @functools.cached_property
    def compiled_for_arrays(self) -> Callable[[Arrays, tuple], Any]:
        """For plain array inputs. Making a `Call` takes as long as a small layer."""
        # A packed convolution has work enough for several threads.
        has_conv = any(layer.settings["kind"] == "conv" for layer in self.program.network.layers.values())
        jit: Any = jax.jit if has_conv else latency.jit
        return jit(lambda stored, inputs: self._run(stored, Call.of(inputs, {})))
