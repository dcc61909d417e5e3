"""A table of a model's parameters, arithmetic and packed size."""

import collections
import dataclasses
import html
import math
from typing import NamedTuple

from bamsprod_optax._deploy.program import Program
from bamsprod_optax._model import graph, weights
from bamsprod_optax._model.calls import Call
from bamsprod_optax._model.network import Arrays, Network, owner
from bamsprod_optax._quant.encoding import Encoding, encoding_of
from bamsprod_optax._reports import arithmetic

_HEADINGS = ("layer", "1-bit params", "real params", "1-bit MACs", "real MACs", "packed bytes")


class SummaryRow(NamedTuple):
    """One layer of a `Summary`. Multiply-adds are `None` without a sample, or inside a `while_loop`."""

    layer: str
    binary_params: int
    real_params: int
    binary_macs: int | None
    real_macs: int | None
    packed_bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """What `summary` returns. It prints as a table, in a terminal or a notebook."""

    rows: tuple[SummaryRow, ...]
    total: SummaryRow

    def _cells(self) -> list[tuple[str, ...]]:
        return [
            (name, *("-" if number is None else f"{number:,}" for number in numbers))
            for name, *numbers in (*self.rows, self.total)
        ]

    def __repr__(self) -> str:
        *lines, total = [_HEADINGS, *self._cells()]
        widths = [max(map(len, column)) for column in zip(*lines, total, strict=True)]
        rule = tuple("-" * width for width in widths)
        return "\n".join(
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])])
            for line in (lines[0], rule, *lines[1:], rule, total)
        )

    def _repr_html_(self) -> str:
        def row(tag: str, cells: tuple[str, ...]) -> str:
            name, *numbers = map(html.escape, cells)
            rest = "".join(f'<{tag} style="text-align:right">{number}</{tag}>' for number in numbers)
            return f'<tr><{tag} style="text-align:left">{name}</{tag}>{rest}</tr>'

        *body, total = self._cells()
        return f"<table>{row('th', _HEADINGS)}{''.join(row('td', cells) for cells in body)}{row('th', total)}</table>"


def _program(network: Network, arrays: Arrays, sample: Call | None) -> Program:
    """The program that `freeze` would make. Only an undeclared quantizer has to be run for that."""
    packed = {}
    for name, (kernel, stacked) in weights.plan(network, arrays, sample, quiet=True).items():
        like = network.shapes if encoding_of(kernel.quantizer) else arrays
        try:
            packed[name] = weights.pack_one(like, kernel, stacked, assume=Encoding("sign", "output"))
        except ValueError:  # Bits cannot hold its values, so they count as real.
            continue
    program = Program.of(network, packed)
    return program.with_folds(program.trace(program.unfolded, sample))[0] if sample else program


def summarize(network: Network, arrays: Arrays, sample: Call | None) -> Summary:
    program = _program(network, arrays, sample)
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    if sample:
        steps = network.trace(arrays, sample).steps
        used = (origin.copy_of for step in graph.every_step(steps) if not step.bodies for origin in step.operands)
        counts.update({owner(name): collections.Counter() for name in used if name in network.shapes})  # In that order.
        for (path, one_bit), number in arithmetic.count(network, steps).items():
            counts[path]["binary_macs" if one_bit else "real_macs"] = number
    for name, array in network.shapes.items():
        if name in network.trainable:
            counts[owner(name)]["binary_params" if name in program.packed else "real_params"] += array.size
    for name, array in program.shapes().items():
        counts[owner(name)]["packed_bytes"] += array.size * array.dtype.itemsize
    total = collections.Counter[str]()
    for count in counts.values():
        total.update(count)

    def row(name: str, count: collections.Counter[str]) -> SummaryRow:
        binary, real = (
            count[key] if sample and not math.isnan(count[key]) else None for key in ("binary_macs", "real_macs")
        )
        return SummaryRow(name, count["binary_params"], count["real_params"], binary, real, count["packed_bytes"])

    return Summary(tuple(row(path or "(model)", count) for path, count in counts.items()), row("total", total))
