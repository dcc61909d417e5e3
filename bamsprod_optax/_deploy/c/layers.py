"""A layer's settings and weights, as the structures and tiles that `kernels/layers.c` reads."""

import numpy as np

from bamsprod_optax._deploy.c.memory import Constants, literal
from bamsprod_optax._deploy.dataflow.nodes import Node, Threshold, Window
from bamsprod_optax._quant.bits import WORD

TILE = WORD  # A tile's signs fill one word.


def words(bits: np.ndarray) -> np.ndarray:
    """Packs truth values into 32-bit words, along the last axis."""
    filled = np.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -bits.shape[-1] % TILE)])
    return np.ascontiguousarray(np.packbits(filled, -1, "little")).view("<u4").astype(np.uint32)


def _in_tiles(matrix: np.ndarray) -> np.ndarray:
    """Flattens a matrix (rows, outputs) one tile of outputs at a time."""
    tiles = [matrix[:, first : first + TILE].ravel() for first in range(0, matrix.shape[1], TILE)]
    return np.concatenate([*tiles, np.zeros(-matrix.shape[1] % TILE, matrix.dtype)])


def window(node: Node, sliding: Window | None) -> str:
    (x,) = node.operands
    inputs, outputs = (x.shape[1:3], node.shape[1:3]) if sliding else ((1, 1), (1, 1))
    axes = (", ".join(map(str, axis)) for axis in zip(inputs, outputs, *(sliding or Window())[:4], strict=True))
    return "{{{}, {}, {{{}}}, {{{}}}}}".format(x.shape[0] if sliding else x.size // x.shape[-1], x.shape[-1], *axes)


def threshold(settings: Threshold, constants: Constants) -> str:
    levels = np.pad(settings.level, (0, -len(settings.level) % TILE))
    return f"{{{constants.add('levels', levels)}, {constants.add('flips', words(settings.flip))}}}"


def layer(node: Node, then: Threshold | None, constants: Constants) -> str:
    kernel, planes, sliding, border = node.settings
    fields = {"window": window(node, sliding), "outputs": kernel.shape[-1]}
    # Packed inputs start a word at each tap. Real ones are gathered into one row.
    on_bits = node.operands[0].kind == "bits"
    rows = kernel if on_bits else kernel.reshape(1, -1, kernel.shape[-1])
    if planes:
        packed = words(np.stack([rows >= 0, rows > 0][:planes]).swapaxes(-1, -2)).swapaxes(-1, -2)
        fields |= {"planes": planes, "bits": constants.add("bits", _in_tiles(packed.reshape(-1, kernel.shape[-1])))}
    else:
        fields["weights"] = constants.add("weights", _in_tiles(rows[0]))
    if border and on_bits:
        fields["border_bits"] = constants.add("border", words(np.full(kernel.shape[1], border > 0)))
    elif border:
        fields["border"] = literal(border)
    if then:
        # Whole sums get whole levels, which are easier to read.
        fields["threshold"] = threshold(then._replace(level=np.ceil(then.level)) if on_bits else then, constants)
    return "{\n" + "".join(f"    .{name} = {value},\n" for name, value in fields.items()) + "}"


def describe(node: Node) -> str:
    kernel, planes, sliding, _ = node.settings
    kind = "{}x{} conv".format(*sliding.size) if sliding else "Dense"
    inputs, weights = "1-bit" if node.operands[0].kind == "bits" else "real", ("real", "1-bit", "ternary")[planes]
    return f"{kind}, {kernel.shape[1]} {inputs} inputs to {kernel.shape[2]} outputs, {weights} weights"
