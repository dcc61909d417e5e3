"""Counts the multiply-adds of a traced call: those of every product that has a weight as one operand."""

import math
from collections import Counter
from collections.abc import Sequence

import jax

from bamsprod_optax._kernels.product import ONE_BIT
from bamsprod_optax._model import graph
from bamsprod_optax._model.network import Network, is_input, owner

Counts = Counter[tuple[str, bool]]  # by layer, and whether both operands are bits. NaN means unknown.


def _multiply_adds(step: graph.Step) -> int:
    params, kernel = step.params, graph.shape(graph.inputs(step.equation)[1])
    outputs = math.prod(graph.shape(graph.result(step.equation)))
    if step.name == "dot_general":
        return outputs * math.prod(kernel[axis] for axis in params["dimension_numbers"][0][1])
    # Dilating the input, as a transposed convolution does, spreads each output's terms over zeros.
    terms = math.prod(kernel[axis] for axis in params["dimension_numbers"].rhs_spec[1:])
    return outputs * terms // math.prod(params["lhs_dilation"])


def _layer(network: Network, step: graph.Step) -> str | None:
    """The owner of the largest parameter behind an operand that no input and no other product feeds."""
    for origin in reversed(step.operands):
        if not (origin.multiplied or any(map(is_input, origin.sources))) and (
            names := origin.sources & network.trainable
        ):
            return owner(max(sorted(names), key=lambda name: network.shapes[name].size))
    return None


def _repeats(step: graph.Step) -> float:
    params = step.params
    if step.name == "shard_map":
        axes = set(jax.tree.leaves([tuple(spec) for spec in params["in_specs"]]))
        return math.prod(params["mesh"].shape[axis] for axis in axes)
    return {"scan": params.get("length", 1), "while": math.nan}.get(step.name, 1)


def count(network: Network, steps: Sequence[graph.Step], one_bit: bool = False) -> Counts:
    counts = Counts()
    for step in steps:
        inside = one_bit or ONE_BIT in graph.scope(step.equation)
        if step.name in graph.PRODUCTS and (layer := _layer(network, step)) is not None:
            counts[layer, inside] += _multiply_adds(step)
        # Only one branch runs, and the costliest counts. A platform's branches all compute the default's product.
        bodies = step.bodies[-1:] if graph.is_platform_choice(step.equation) else step.bodies
        costliest = max((count(network, body, inside) for body in bodies), key=Counter.total, default=Counts())
        counts.update({key: value * _repeats(step) for key, value in costliest.items()})  # type: ignore[misc]
    return counts
