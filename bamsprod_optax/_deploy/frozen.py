"""`FrozenModel`, and how a trained model becomes one."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy import files, fingerprint, folding
from bamsprod_optax._deploy.program import Program
from bamsprod_optax._deploy.runner import Runner
from bamsprod_optax._model import weights
from bamsprod_optax._model.calls import ARRAYS, Call, shapes_of
from bamsprod_optax._model.network import Arrays, Network


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FrozenModel:
    """An inference function whose binary kernels are bits. `freeze` and `load` return one.

    Call it as you would the model; it compiles itself. It is also a pytree, so it can be passed to
    `jax.jit` or `jax.device_put`.

    Attributes:
        arrays: Everything that its file stores, by name.
    """

    arrays: dict[str, jax.Array]
    _runner: Runner = dataclasses.field(metadata={"static": True})

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        if not keywords and all(isinstance(x, ARRAYS) for x in inputs):
            return self._runner.compiled_for_arrays(self.arrays, inputs)
        return self._runner.compiled(self.arrays, Call.of(inputs, keywords))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, atomically. `load` reads it."""
        save(self, path, {})

    def __repr__(self) -> str:
        size = sum(array.size * array.dtype.itemsize for array in self.arrays.values())
        program = self._runner.program
        return f"FrozenModel({len(program.packed)} packed layers, {len(program.folds)} folded, {size:,} bytes)"


def save(frozen: FrozenModel, path: str | os.PathLike[str], metadata: Mapping[str, str]) -> None:
    program, arrays = dataclasses.replace(frozen._runner.program, sample=frozen._runner.sample), frozen.arrays
    contents = files.Contents(arrays, program.folds, program.settings(), fingerprint.take(program, arrays))
    files.write(path, contents, metadata)


def pack_trained(network: Network, arrays: Arrays, sample: Call | None) -> Arrays:
    """Packs the kernels, and refuses arrays that are abstract or hold NaN."""
    for name, array in arrays.items():
        for leaf in jax.tree.leaves(array):
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"{name!r} has a shape but no values. Freeze the trained model, or `load` a file.")
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) and jnp.isnan(leaf).any():
                raise ValueError(f"{name!r} holds NaN, so training diverged. Freeze an earlier checkpoint.")
    return weights.pack(network, arrays, sample)


def freeze(network: Network, arrays: Arrays, sample: Call | None) -> FrozenModel:
    packed = pack_trained(network, arrays, sample)
    program = Program.of(network, packed)
    stored = program.store(packed)
    if sample is None:
        return FrozenModel(stored, Runner(program))
    program.check_stateless(trace := program.trace(stored, sample))
    program, chains = program.with_folds(trace)
    for layer, chain in chains.items():
        kernel = program.packed[network.kernels[layer].name]
        term = max(1, abs(int(network.layers[layer].settings.get("pad_value", 0))))
        stored |= folding.thresholds(trace, chain, term * kernel._layout.inputs)
    shapes = program.shapes()
    spare = {name: np.asarray(array) for name, array in stored.items() if name not in shapes}
    ranges = fingerprint.input_ranges(sample)
    runner = Runner(dataclasses.replace(program, spare=spare, sample=shapes_of(sample), input_ranges=ranges))
    runner.observe(trace)
    return FrozenModel({name: stored[name] for name in shapes}, runner)
