"""Traces, reads and replays jaxprs. No other module touches their attributes, which change between JAX releases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from bamsprod_optax._quant.encoding import Axes

Jaxpr = Any  # JAX has merged its two classes for this, `Jaxpr` and `ClosedJaxpr`, but older releases have both.
Equation = core.JaxprEqn
Atom = core.Var | core.Literal

# Labels that a binary layer puts on values, by `checkpoint_name`.
KERNEL = "bamsprod_kernel"  # its kernel, as it reads it
SIGNS, ZEROS_AND_ONES = "bamsprod_signs", "bamsprod_zeros_and_ones"  # its input, if that is 1-bit
SIGN_SUMS = "bamsprod_sign_sums"  # its sums of products of signs

PRODUCTS = "dot_general", "conv_general_dilated"
# These change where a value lives, or how it is labelled.
IDENTITIES = "name", "copy", "device_put", "sharding_constraint", "reshard", "mesh_cast", "pvary", "pcast"
SLICES = "slice", "dynamic_slice", "squeeze", "broadcast_in_dim"


class Origin(NamedTuple):
    """Which of the graph's named inputs a value comes from."""

    sources: frozenset[str] = frozenset()  # those that it depends on
    copy_of: str | None = None  # the one that it is, perhaps sliced or transposed
    axes: Axes | None = None  # which axes of that one remain, if known
    multiplied: bool = False  # whether a product lies on the way

    def merge(self, other: "Origin") -> "Origin":
        same = self.copy_of == other.copy_of
        return Origin(
            self.sources | other.sources,
            self.copy_of if same else None,
            self.axes if same and self.axes == other.axes else None,
            self.multiplied or other.multiplied,
        )


class Step(NamedTuple):
    """An equation, with the origins of its operands."""

    equation: Equation
    operands: list[Origin]
    bodies: list[list["Step"]]  # of a call or a loop; a `cond` has one for each branch

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def label(self) -> str | None:
        return self.equation.params["name"] if self.name == "name" else None


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Jaxpr, Any]:
    """The jaxpr of a call, and the shapes of its results."""
    return jax.make_jaxpr(function, return_shape=True)(*arguments)


def name(equation: Equation) -> str:
    """The name of the equation's primitive."""
    return equation.primitive.name


def params(equation: Equation) -> dict[str, Any]:
    return equation.params


def inputs(equation_or_jaxpr: Any) -> list[Any]:
    return equation_or_jaxpr.invars


def outputs(equation_or_jaxpr: Any) -> list[Any]:
    return equation_or_jaxpr.outvars


def result(equation: Equation) -> Atom:
    """The equation's first output."""
    return equation.outvars[0]


def is_platform_choice(equation: Equation) -> bool:
    """Whether this is a `lax.platform_dependent`. Its last branch is the default."""
    return bool(equation.params.get("branches_platforms"))


def bodies_of(equation: Equation) -> list[Jaxpr]:
    """The jaxprs whose inputs are the last of the equation's, and whose outputs are its outputs."""
    if equation.primitive.name == "cond":
        return list(equation.params["branches"])
    if equation.primitive.name == "while":
        return [equation.params["body_jaxpr"]]
    inner = [value for value in equation.params.values() if isinstance(value, core.Jaxpr | core.ClosedJaxpr)]
    arity = len(equation.invars), len(equation.outvars)
    return [body for body in inner if (len(body.invars), len(body.outvars)) == arity][:1]


def loop_inputs(equation: Equation) -> tuple[int, int]:
    """How many of a loop body's inputs are constant, and how many are carried. The rest are slices."""
    (body,) = bodies_of(equation)
    # By rank, because the parameters that say so differ between releases of JAX.
    outputs = zip(equation.outvars, body.outvars, strict=True)
    carried = sum(rank(outer) == rank(inner) for outer, inner in outputs)
    inputs = zip(equation.invars[len(equation.invars) - len(body.invars) :], body.invars, strict=True)
    return sum(rank(outer) == rank(inner) for outer, inner in inputs) - carried, carried


def shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def dtype(atom: Any) -> np.dtype:
    return atom.aval.dtype


def rank(atom: Atom) -> int:
    return len(shape(atom))


def moves(equation: Equation) -> bool:
    """Whether the result is its first operand, relabelled, sliced or transposed."""
    name = equation.primitive.name
    if name == "name" and equation.params["name"] == KERNEL:
        return False  # From here on, it is the layer's own computation.
    return len(equation.outvars) == 1 and name in (*IDENTITIES, *SLICES, "transpose")


def _computed(origins: Sequence[Origin], multiplied: bool = False) -> Origin:
    sources = frozenset[str]().union(*(origin.sources for origin in origins))
    return Origin(sources, multiplied=multiplied or any(origin.multiplied for origin in origins))


def _through_loop(equation: Equation, operands: list[Origin]) -> tuple[list[Step], list[Origin]]:
    (body,), (constant, carried) = bodies_of(equation), loop_inputs(equation)
    operands, sliced = operands[len(operands) - len(body.invars) :], constant + carried
    operands[sliced:] = [origin._replace(axes=origin.axes and origin.axes[1:]) for origin in operands[sliced:]]
    while True:
        steps, results = analyse(body, operands)
        carry = [old.merge(new) for old, new in zip(operands[constant:sliced], results, strict=False)]
        if carry == operands[constant:sliced]:
            return steps, carry + [origin._replace(axes=None) for origin in results[carried:]]
        operands[constant:sliced] = carry


def _step(equation: Equation, operands: list[Origin]) -> tuple[list[list[Step]], list[Origin]]:
    name, bodies = equation.primitive.name, bodies_of(equation)
    if moves(equation):
        first, order = operands[0], equation.params.get("permutation", range(rank(equation.invars[0])))
        axes = None if first.axes is None or name in SLICES else tuple(first.axes[axis] for axis in order)
        return [], [first._replace(sources=_computed(operands).sources, axes=axes)]
    if not bodies:
        return [], [_computed(operands, name in PRODUCTS)] * len(equation.outvars)
    if name in ("scan", "while"):
        runs = [_through_loop(equation, operands)]
    else:
        runs = [analyse(body, operands[len(operands) - len(body.invars) :]) for body in bodies]
    control = {"cond": operands[:1], "while": operands}.get(name, [])  # What picks the branch or ends the loop.
    results = runs[0][1]
    for _, others in runs[1:]:
        results = list(map(Origin.merge, results, others))
    return [steps for steps, _ in runs], [r if r.copy_of else _computed([r, *control]) for r in results]


def analyse(
    jaxpr: Jaxpr, inputs: Sequence[Origin], bypassed: Mapping[int, int] | None = None
) -> tuple[list[Step], list[Origin]]:
    """Returns each equation with its operands' origins, and the origins of the outputs.

    `bypassed` maps the `id` of an equation to the only operand that it will read.
    """
    known, steps = dict(zip(map(id, jaxpr.invars), inputs, strict=True)), []
    for equation in jaxpr.eqns:
        operands = [known.get(id(atom), Origin()) for atom in equation.invars]
        only = (bypassed or {}).get(id(equation))
        bodies, results = _step(equation, operands) if only is None else ([], [operands[only]])
        known.update(zip(map(id, equation.outvars), results, strict=True))
        steps.append(Step(equation, operands, bodies))
    return steps, [known.get(id(atom), Origin()) for atom in jaxpr.outvars]


def every_step(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in step.bodies:
            yield from every_step(body)


def scope(equation: Equation) -> str:
    return str(equation.source_info.name_stack)


def bind(equation: Equation, operands: Sequence[Any]) -> list[Any]:
    """Evaluates an equation on `operands`."""
    params: Any = equation.primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)  # Older releases return both.
    with equation.ctx.manager:
        return jax.tree.leaves(equation.primitive.bind(*functions, *operands, **params))


def bind_with(equation: Equation, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    """Evaluates an equation that has no body, with other parameters and outside its original mesh."""
    return jax.tree.leaves(equation.primitive.bind(*operands, **params))


def needed_for(jaxpr: Jaxpr, wanted: Sequence[Atom]) -> list[Equation]:
    """The equations on which `wanted` depend, in order."""
    needed, equations = set(map(id, wanted)), []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def replay(
    jaxpr: Jaxpr,
    inputs: Sequence[Any],
    rule: Callable[[Equation, Sequence[Any]], list[Any]] = bind,
    wanted: Sequence[Atom] | None = None,
) -> list[Any]:
    """Evaluates each equation by `rule`. Given `wanted`, it evaluates just what those values need."""
    equations = jaxpr.eqns if wanted is None else needed_for(jaxpr, wanted)
    variables, constants = [*jaxpr.constvars, *jaxpr.invars], getattr(jaxpr, "consts", ())
    values = dict(zip(map(id, variables), [*constants, *inputs], strict=True))

    def read(atoms: Sequence[Atom]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else values[id(atom)] for atom in atoms]

    for equation in equations:
        values.update(zip(map(id, equation.outvars), rule(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars if wanted is None else wanted)
