"""Folds a batch norm between a binary layer and a sign into one integer threshold per channel.

It is a pass over the traced graph, and runs again for each new kind of call, which may take another branch.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bamsprod_optax._deploy.bisection import find_steps
from bamsprod_optax._model import graph
from bamsprod_optax._model.geometry import Conv, Dense
from bamsprod_optax._model.network import Arrays, Network, Trace, join, owner
from bamsprod_optax._quant.quantizers import SIGN_INPUT, plus_minus

KINDS = Dense.kind, Conv.kind  # Their outputs are on the last axis.
_CAST, _POOL = "convert_element_type", "reduce_window_max"


class Fold(NamedTuple):
    """The norm that was folded into a layer's thresholds."""

    norm: str
    # The dtypes under 32 bits that the sums pass through. The thresholds hold their rounding. Version 1 omits them.
    rounding: tuple[str, ...] | None


class Chain(NamedTuple):
    """The equations from one call of a layer to the result of its norm."""

    layer: str
    fold: Fold
    equations: list[tuple[graph.Equation, int]]  # each computation, and which of its operands carries the sums


def replaced(layer: str, norm: str) -> set[str]:
    """The names of the arrays that a fold makes needless, where they exist."""
    return {join(layer, "scale"), join(layer, "bias"), *(join(norm, name) for name in ("mean", "var", "scale", "bias"))}


def _pools_each_channel(step: graph.Step) -> bool:
    if step.name != _POOL:
        return False
    params = step.params
    return params["window_dimensions"][-1] == params["window_strides"][-1] == 1 and not any(params["padding"][-1])


class _Readers:
    def __init__(self, trace: Trace):
        self.returned = set(map(id, graph.outputs(trace.jaxpr)))
        self.readers = collections.defaultdict(list)
        for step in trace.steps:
            for index, atom in enumerate(graph.inputs(step.equation)):
                self.readers[id(atom)].append((step, index))

    def sole_readers(self, step: graph.Step) -> Iterator[tuple[graph.Step, int]]:
        """The steps that follow, for as long as each result has one reader."""
        while len(graph.outputs(step.equation)) == 1:
            result = id(graph.result(step.equation))
            if result in self.returned or len(self.readers[result]) != 1:
                return
            ((step, index),) = self.readers[result]
            yield step, index

    def only_signs_read(self, step: graph.Step) -> bool:
        def keeps_signs(reader: graph.Step) -> bool:
            moves = reader.name in ("reshape", "squeeze", "transpose", _POOL, *graph.IDENTITIES)
            cast = reader.name == _CAST and reader.params["new_dtype"] in (jnp.float32, jnp.bfloat16)
            return (moves or cast) and len(graph.outputs(reader.equation)) == 1 and self.only_signs_read(reader)

        result = id(graph.result(step.equation))
        readers = [reader for reader, _ in self.readers[result]]
        return result not in self.returned and all(r.label == SIGN_INPUT or keeps_signs(r) for r in readers)


def _chain(network: Network, readers_of: _Readers, layer: str, scaled: bool, sums: graph.Step) -> Chain | None:
    """Matches exactly: the layer's scale and bias, any pooling, then `(x - mean) * f(var, scale) + bias`."""

    def expect(name: str, path: str, *arrays: str) -> list[tuple[str, set[str]]]:
        names = {join(path, array) for array in arrays} & network.shapes.keys()
        return [(name, names)] if names else []

    expected = [("mul", {join(layer, "scale")})] * scaled + expect("add", layer, "bias")
    norm, equations, dtypes = None, [], set()
    for step, index in readers_of.sole_readers(sums):
        if step.name in graph.IDENTITIES or (_pools_each_channel(step) and norm is None and not expected):
            continue
        others = set().union(*(origin.sources for place, origin in enumerate(step.operands) if place != index))
        if step.name == "sub" and index == 0 and len(others) == 1 and norm is None and not expected:
            norm = owner(*others)
            if norm not in network.layers or not network.layers[norm].normalizes_last_axis:
                return None
            expected = [
                ("sub", {join(norm, "mean")}),
                *expect("mul", norm, "var", "scale"),
                *expect("add", norm, "bias"),
            ]
        if step.name != _CAST and not (expected and expected.pop(0) == (step.name, others)):
            return None
        dtype = graph.dtype(graph.result(step.equation))
        if not jnp.issubdtype(dtype, jnp.floating):
            return None
        dtypes.add(dtype)
        equations.append((step.equation, index))
        if norm is not None and not expected:
            # Only some releases of Flax compute in the norm's own dtype, and a file must open in all of them.
            dtypes.add(jnp.dtype(network.layers[norm].dtype or dtype))
            rounding = tuple(sorted(each.name for each in dtypes if each.itemsize < 4))
            return Chain(layer, Fold(norm, rounding), equations) if readers_of.only_signs_read(step) else None
    return None


def find_chains(network: Network, trace: Trace, scaled: Mapping[str, bool]) -> list[Chain]:
    """Finds the norms that can fold. `scaled` says, for each candidate layer, whether its kernel has a scale."""
    readers_of, chains = _Readers(trace), []
    layer: str | None = None
    for step in trace.steps:
        if step.label == graph.KERNEL:
            layer = next((owner(name) for name in step.operands[0].sources), None)
        elif step.label == graph.SIGN_SUMS and layer is not None and layer in scaled:
            chains.append(_chain(network, readers_of, layer, scaled[layer], step))
    return [chain for chain in chains if chain]


def still_read(trace: Trace, chains: Iterable[Chain]) -> frozenset[str]:
    """The names of the arrays on which the outputs depend once `chains` are folded."""
    bypassed = {id(equation): index for chain in chains for equation, index in chain.equations}
    outputs = graph.analyse(trace.jaxpr, trace.origins, bypassed)[1][: len(trace.outputs)]
    return trace._replace(outputs=outputs).read


def thresholds(trace: Trace, chain: Chain, largest: int) -> Arrays:
    """Bisects each channel's sums, up to ±`largest`, through the model's own arithmetic, so as to keep its rounding."""
    operands = ((graph.inputs(equation), index) for equation, index in chain.equations)
    constants = [atom for atoms, index in operands for atom in atoms if atom is not atoms[index]]
    first, index = chain.equations[0]
    sums_variable = graph.inputs(first)[index]
    *batch, channels = graph.shape(sums_variable)

    @jax.jit
    def is_positive(inputs: list[Any], sums: jax.Array) -> jax.Array:
        values = dict(zip(map(id, constants), graph.replay(trace.jaxpr, inputs, wanted=constants), strict=True))
        y = sums.astype(graph.dtype(sums_variable)).reshape(*[1] * len(batch), channels)
        for equation, _ in chain.equations:
            (y,) = graph.bind(equation, [values.get(id(atom), y) for atom in graph.inputs(equation)])
        return y.ravel() >= 0

    inputs = [None if isinstance(value, jax.ShapeDtypeStruct) else value for value in trace.inputs]
    threshold, inverted = find_steps(lambda sums: is_positive(inputs, sums.astype(np.int32)), channels, largest)
    norm = chain.fold.norm
    return {join(norm, "threshold"): jnp.asarray(threshold, jnp.int32), join(norm, "inverted"): jnp.asarray(inverted)}


def run(trace: Trace, chains: Sequence[Chain], arrays: Arrays) -> Any:
    """Evaluates the traced call, with a comparison in place of each chain."""
    carried = {id(equation): index for chain in chains for equation, index in chain.equations}
    norms = {id(chain.equations[-1][0]): chain.fold.norm for chain in chains}

    def rule(equation: graph.Equation, operands: Sequence[Any]) -> list[Any]:
        if id(equation) not in carried:
            return graph.bind(equation, operands)
        sums = operands[carried[id(equation)]]
        if id(equation) not in norms:
            return [sums]
        threshold, inverted = (
            jax.lax.broadcast_to_rank(arrays[join(norms[id(equation)], name)], sums.ndim)
            for name in ("threshold", "inverted")
        )
        signs = plus_minus(sums, (sums >= threshold.astype(sums.dtype)) != inverted)
        return [signs.astype(graph.dtype(graph.result(equation)))]

    results = graph.replay(trace.jaxpr, trace.inputs, rule)
    return jax.tree.unflatten(jax.tree.structure(trace.result), results[: len(trace.outputs)])
