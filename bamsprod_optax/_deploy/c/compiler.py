"""Compiles and runs a model's C, to check it."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bamsprod_optax._deploy.c import source

# Raw floats go through files, because the standard streams are text on some systems.
_MAIN = """\
#include <stdio.h>
void {name}_predict(const float *, float *, size_t);
static float input[{inputs}], output[{outputs}];
int main(void) {{
    FILE *in = fopen("input", "rb"), *out = fopen("output", "wb");
    if (!in || !out || !fread(input, sizeof input, 1, in)) return 1;
    {name}_predict(input, output, {batch});
    return !fwrite(output, sizeof output, 1, out) || fclose(out);
}}
"""


def find() -> list[str] | None:
    if given := os.environ.get("CC"):
        return shlex.split(given)
    return next(([name] for name in ("cc", "gcc", "clang") if shutil.which(name)), None)


def run(compiler: list[str], path: Path, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`shape` is that of one example's output."""
    with tempfile.TemporaryDirectory() as name:
        folder, sizes = Path(name), dict(inputs=x.size, outputs=len(x) * int(np.prod(shape)), batch=len(x))
        (folder / "main.c").write_text(_MAIN.format(name=source.prefix(path), **sizes))
        x.astype(np.float32).tofile(folder / "input")
        build = [
            *compiler,
            "-std=c99",
            "-O1",
            "-x",
            "c",
            path.resolve(),
            folder / "main.c",
            "-lm",
            "-o",
            folder / "run",
        ]
        try:
            subprocess.run(list(map(str, build)), check=True, capture_output=True, text=True, errors="replace")
            subprocess.run([folder / "run"], cwd=folder, check=True, capture_output=True, text=True, errors="replace")
        except (OSError, subprocess.CalledProcessError) as error:
            raise ValueError(
                f"The C could not be checked, because {shlex.join(compiler)} did not build a program that runs here. "
                f"Set CC to a compiler for this machine. {getattr(error, 'stderr', None) or error}"
            ) from error
        return np.fromfile(folder / "output", np.float32).reshape(len(x), *shape)
