"""Elementwise work, as one loop nest for each run of operations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from bamsprod_optax._deploy.c.memory import Buffer
from bamsprod_optax._quant.packed import Shape

_INFIX = dict(add="+", sub="-", mul="*", div="/", ge=">=", gt=">", le="<=", lt="<", eq="==", ne="!=")
# A truth value is an `int` in a loop, and a float in a buffer.
FORMULAS = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in (_INFIX | {"and": "&", "or": "|"}).items()},
    **{op: f"{op}f({{}})" for op in ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "erf", "floor", "ceil")},
    "not": "!{}",
    "isnan": "magnitude_bits({}) > INFINITY_BITS",
    "neg": "-{}",
    "abs": "fabsf({})",
    "round": "rintf({})",
    "logistic": "1.0f / (1.0f + expf(-{}))",
    "max": "maximum({}, {})",
    "min": "minimum({}, {})",
    "pow": "powf({}, {})",
    "select": "choose({}, {}, {})",
    "sign": "choose({} >= 0.0f, -1.0f, 1.0f)",
    "real": "(float){}",
    "bfloat16": "bfloat16({})",
}


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


class View(NamedTuple):
    """An array inside a buffer, or inside the constant of that name. An axis of size 1 has stride 0."""

    base: Buffer | str
    strides: Shape
    offset: int = 0

    def part(self, ranges: Sequence[range]) -> "View":
        pairs = list(zip(ranges, self.strides, strict=True))
        strides = tuple(taken.step * stride * (len(taken) > 1) for taken, stride in pairs)
        return View(self.base, strides, self.offset + sum(taken.start * stride for taken, stride in pairs))

    def fills(self, shape: Shape) -> bool:
        """Whether the view is the whole of a buffer, in order."""
        return isinstance(self.base, Buffer) and (self.base.size, self.strides) == (math.prod(shape), row_major(shape))


@dataclasses.dataclass
class Loop:
    """One loop nest. In `lines`, `{i}` stands for the element of `views[i]`. The first view is written."""

    shape: Shape
    views: list[View]
    lines: list[str] = dataclasses.field(default_factory=list)

    def element(self, view: View) -> str:
        view = view._replace(strides=(0,) * (len(self.shape) - len(view.strides)) + view.strides)
        if view not in self.views:
            self.views.append(view)
        return f"{{{self.views.index(view)}}}"

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(view.base for view in self.views if isinstance(view.base, Buffer)))

    def _axes(self) -> list[tuple[int, Shape]]:
        """Each loop's length and every view's stride. Axes that all views cross in order become one."""
        axes: list[tuple[int, Shape]] = []
        for size, strides in zip(self.shape, zip(*(view.strides for view in self.views), strict=True), strict=True):
            if axes and axes[-1][1] == tuple(size * stride for stride in strides):
                size *= axes.pop()[0]
            if size > 1:
                axes.append((size, strides))
        return axes

    def function(self, name: str) -> str:
        axes = self._axes()
        names = {buffer: f"x{index}" if index else "y" for index, buffer in enumerate(self.buffers)}

        def term(index: str, stride: int) -> list[str]:
            return [index if stride == 1 else f"{index} * {stride}"] if stride else []

        def element(index: int, view: View) -> str:
            terms = term("example", view.base.size) if isinstance(view.base, Buffer) else []
            terms += [str(view.offset)] if view.offset else []
            terms += [text for axis, (_, strides) in enumerate(axes) for text in term(f"i{axis}", strides[index])]
            array = names[view.base] if isinstance(view.base, Buffer) else view.base
            return f"{array}[{' + '.join(terms) or 0}]"

        elements = [element(index, view) for index, view in enumerate(self.views)]
        limits = [("example", "(ptrdiff_t)examples"), *((f"i{axis}", size) for axis, (size, _) in enumerate(axes))]
        heads = [f"{'    ' * depth}for (ptrdiff_t {i} = 0; {i} < {n}; {i}++)" for depth, (i, n) in enumerate(limits, 1)]
        indent = "    " * len(limits)
        body = "".join(f"{indent}    {line.format(*elements)}\n" for line in self.lines)
        pointers = ", ".join(f"{'const ' * (each != 'y')}float *restrict {each}" for each in names.values())
        return f"static void {name}(size_t examples, {pointers}) {{\n" + "\n".join(heads) + f" {{\n{body}{indent}}}\n}}"
