"""Finds where a graph with a free batch size lets examples affect each other."""

import math

from bamsprod_optax._model import graph


def _batch_axes(atom: graph.Atom) -> list[int]:
    return [axis for axis, size in enumerate(graph.shape(atom)) if not isinstance(size, int)]


def _mixed_axes(equation: graph.Equation) -> list[int]:
    """The axes along which an operation can move values without changing the axis's size."""
    params = graph.params(equation)
    match graph.name(equation):
        case "rev":
            return params["dimensions"]
        case "iota":
            return [params["dimension"]]
        case "pad":
            return [axis for axis, widths in enumerate(params["padding_config"]) if any(widths)]
        case "conv_general_dilated":
            return params["dimension_numbers"].out_spec[1:]
    return [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size != 1]


def mixes_examples(equation: graph.Equation) -> bool:
    if graph.name(equation) == "dim_as_value":
        return True
    for result in graph.outputs(equation):
        axes, shape = _batch_axes(result), graph.shape(result)
        if len(axes) > 1 or set(axes) & set(_mixed_axes(equation)):
            return True
        for operand in graph.inputs(equation):
            for axis in _batch_axes(operand):
                old = graph.shape(operand)
                if not axes:
                    return True
                if graph.name(equation) == "reshape":  # Each example must stay in its own stretch of the axis.
                    if math.prod(old[:axis]) != math.prod(shape[: axes[0]]):
                        return True
                elif old[axis] != shape[axes[0]]:
                    return True
    return False
