"""Writes a model's .c and .h files, and runs them before it keeps them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bamsprod_optax import _saving
from bamsprod_optax._deploy import tracing
from bamsprod_optax._deploy.c import compiler, source
from bamsprod_optax._deploy.dataflow import lowering, nodes
from bamsprod_optax._model.calls import Call


def is_ours(path: Path) -> bool:
    """Whether `export` wrote this source or header."""
    return _saving.first_bytes(path).startswith(source.BANNER.encode())


def check_name(path: Path) -> None:
    """Raises if the path cannot name C functions, or its header would replace another program's."""
    source.prefix(path)
    _saving.refuse_foreign(path.with_suffix(".h"), is_ours)


def convert(function: tracing.Function, sample: Call) -> list[nodes.Node]:
    try:
        return lowering.lower(function, *tracing.trace(function, sample))
    except nodes.Unsupported as error:
        raise ValueError(f"The model has {error}. C export lacks that: use .onnx or .stablehlo.") from error


def write(
    path: Path,
    lower: Callable[[], list[nodes.Node]],
    sample: Call,
    metadata: Mapping[str, str],
    class_names: Sequence[str] | None,
    check: Callable[[Any], None] | None,
) -> None:
    """`check` takes the compiled code's outputs on the sample, and raises if they are wrong."""
    command = compiler.find() if check else []  # Before the model is lowered, which takes long.
    results, inputs = lower(), [np.asarray(x) for x in sample.arrays]
    code, header = source.files([x.shape[1:] for x in inputs], results, path, class_names, metadata)
    with _saving.replacing(path.with_suffix(".h")) as scratch_header, _saving.replacing(path) as scratch:
        # The compiler looks for the header beside the source.
        for file, text in ((scratch, code), (scratch_header, header), (scratch.with_suffix(".h"), header)):
            file.write_text(text, encoding="ascii")
        if check:
            check(compiler.run(command, scratch, inputs, [y.shape[1:] for y in results]))
