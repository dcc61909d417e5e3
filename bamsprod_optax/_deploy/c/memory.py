"""Where values live: buffers, which share the workspace once they are dead, and constant arrays."""

import dataclasses
import textwrap
from collections.abc import Sequence

import numpy as np

_LINE = 16  # Buffers of floats start on a cache line.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory for one value. `size` counts one example's elements, and a block's examples follow each other."""

    size: int
    arena: str = "reals"  # or "words"; or the name of one of the caller's arrays
    offset: int = 0

    @property
    def address(self) -> str:
        return f"{self.arena} + {self.offset} * BLOCK" if self.offset else self.arena


def allocate(uses: Sequence[Sequence[Buffer]], arena: str) -> int:
    """Sets the offsets of one arena's buffers, given those that each step uses. Returns the arena's size."""
    lifetimes: dict[Buffer, tuple[int, int]] = {}
    for step, buffers in enumerate(uses):
        lifetimes |= {buffer: (lifetimes.get(buffer, (step,))[0], step) for buffer in buffers if buffer.arena == arena}
    placed: list[Buffer] = []
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):
        first, last = lifetimes[buffer]
        overlapping = [other for other in placed if lifetimes[other][0] <= last and first <= lifetimes[other][1]]
        for other in sorted(overlapping, key=lambda other: other.offset):
            if buffer.offset + buffer.size > other.offset:
                buffer.offset = max(buffer.offset, -(-(other.offset + other.size) // _LINE) * _LINE)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in placed), default=0)


def literal(value: float) -> str:
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"  # NumPy prints the fewest digits that read back exactly.


class Constants:
    """The model's constant arrays. Equal ones, such as a tied layer's, are stored once."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[str, bytes], tuple[str, np.ndarray]] = {}

    def add(self, role: str, array: np.ndarray) -> str:
        """Stores `array` flattened, as `uint32` words or else as floats, and returns its C name."""
        array = array.ravel() if array.dtype == np.uint32 else array.ravel().astype(np.float32)
        return self._arrays.setdefault((array.dtype.name, array.tobytes()), (f"{role}_{len(self._arrays)}", array))[0]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for _, array in self._arrays.values())

    def _heads(self) -> list[tuple[str, np.ndarray]]:
        types = {"uint32": "uint32_t", "float32": "float"}
        return [
            (f"static const ALIGNED {types[a.dtype.name]} {name}[{a.size}]", a) for name, a in self._arrays.values()
        ]

    def declarations(self) -> str:
        return "\n".join(f"{head};" for head, _ in self._heads())

    def definitions(self) -> str:
        def rows(array: np.ndarray) -> str:
            texts = [f"0x{word:08x}" for word in array.tolist()] if array.dtype == np.uint32 else [*map(literal, array)]
            return "".join(", ".join(texts[first : first + 8]) + ",\n" for first in range(0, len(texts), 8))

        return "\n".join(f"{head} = {{\n{textwrap.indent(rows(array), '    ')}}};" for head, array in self._heads())
