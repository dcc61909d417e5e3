"""Compiles and runs a model's C, to check it."""

import math
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bamsprod_optax._deploy.c import source
from bamsprod_optax._quant.packed import Shape

# Raw floats go through files, because the standard streams are text on some systems.
_MAIN = """\
#include <stdio.h>
void {name}_predict({parameters}, size_t);
static float input[{inputs}], output[{outputs}];
int main(void) {{
    FILE *in = fopen("input", "rb"), *out = fopen("output", "wb");
    if (!in || !out || !fread(input, sizeof input, 1, in)) return 1;
    {name}_predict({arguments}, {batch});
    return !fwrite(output, sizeof output, 1, out) || fclose(out);
}}
"""


def find() -> list[str]:
    """The command of a C compiler."""
    if given := os.environ.get("CC"):
        return shlex.split(given)
    if name := next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        return [name]
    raise ValueError(
        "The C cannot be checked, because no C compiler was found. Install gcc or clang, or set CC to one. To write it "
        "unchecked, pass `check_outputs=False`, or on the command line --no-check."
    )


def run(compiler: list[str], path: Path, inputs: Sequence[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Builds the model at `path`, and returns its outputs. `shapes` are those of one example's outputs."""
    batch = len(inputs[0])
    starts = {
        "input": np.cumsum([0, *(x.size for x in inputs)]),
        "output": np.cumsum([0, *(batch * math.prod(shape) for shape in shapes)]),
    }
    main = _MAIN.format(
        name=source.prefix(path),
        parameters=", ".join(["const float *"] * len(inputs) + ["float *"] * len(shapes)),
        arguments=", ".join(f"{array} + {start}" for array in starts for start in starts[array][:-1]),
        inputs=starts["input"][-1],
        outputs=starts["output"][-1],
        batch=batch,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "main.c").write_text(main)
        np.concatenate([x.astype(np.float32).ravel() for x in inputs]).tofile(folder / "input")
        build = *compiler, "-std=c99", "-O1", "-x", "c", path.resolve(), folder / "main.c", "-lm", "-o", folder / "run"
        try:
            subprocess.run(list(map(str, build)), check=True, capture_output=True, text=True, errors="replace")
            subprocess.run([folder / "run"], cwd=folder, check=True, capture_output=True, text=True, errors="replace")
        except (OSError, subprocess.CalledProcessError) as error:
            raise ValueError(
                f"The C could not be checked, because {shlex.join(compiler)} did not build a program that runs here. "
                f"Set CC to a compiler for this machine. {getattr(error, 'stderr', None) or error}"
            ) from error
        outputs = np.split(np.fromfile(folder / "output", np.float32), starts["output"][1:-1])
    return [y.reshape(batch, *shape) for y, shape in zip(outputs, shapes, strict=True)]
