"""Trains recipes on Fashion-MNIST, runs the C program of docs/c.md on the test images, and builds for a Cortex-M4."""

import argparse
import functools
import gzip
import re
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import _toolchains
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.recipes import COMMAND

PAGE = Path(__file__).parents[1] / "docs" / "c.md"


def from_the_docs(folder: Path) -> tuple[np.ndarray, list[str]]:
    """Runs the page's program on the folder's net.c. Returns the test images, and the class that it gave each."""
    text = PAGE.read_text(encoding="utf-8")
    (folder / "main.c").write_text(re.search(r"```c\n(.*?)```", text, re.DOTALL)[1])
    build, classify = re.findall(r"^\$ ((?:cc|zcat) .*)", text, re.MULTILINE)
    printed = _toolchains.call(folder, "bash", "-o", "pipefail", "-c", f"{build} && {classify}")
    data = gzip.decompress(Path(classify.split()[1]).read_bytes())
    return np.frombuffer(data, np.uint8, offset=16).reshape(-1, 28, 28, 1), printed.splitlines()


def on_cortex_m(folder: Path, x: np.ndarray) -> tuple[np.ndarray, dict[str, int]]:
    """The outputs, and the bytes that `net_predict` needs with all that it calls in the C library."""
    y, stack = _toolchains.run(folder, _toolchains.CORTEX_M, x)
    alone = "net.c -nostartfiles -Wl,--gc-sections,--entry=net_predict -lm -o alone"
    _toolchains.call(folder, *f"{_toolchains.CORTEX_M4} {alone}".split())
    code, data, zeros = map(int, _toolchains.call(folder, "arm-none-eabi-size", "alone").split()[6:9])
    return y, {"flash": code + data, "static": data + zeros, "stack": int(stack)}


def measure(run: Path, recipe: str) -> dict:
    _toolchains.call(Path(), *COMMAND, "train", "--recipe", recipe, "--data", "fashion-mnist", "--out", run)
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        _toolchains.call(Path(), *COMMAND, "export", run, folder / "net.c")
        images, in_c = from_the_docs(folder)
        np.save(folder / "images.npy", images)
        lines = _toolchains.call(Path(), *COMMAND, "predict", run, folder / "images.npy").splitlines()
        same = sum(line.split("\t")[1] == name for line, name in zip(lines, in_c, strict=True))
        y, sizes = on_cortex_m(folder, images[:200])
        here, _ = _toolchains.run(folder, _toolchains.Target("gcc -O2"), images[:200])
    emulated = f"{np.sum(y.argmax(1) == here.argmax(1))} of {len(y)}"
    return {"same": f"{same} of {len(images)}", "emulated": emulated} | sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "shipping.json")
    parser.add_argument("--runs", type=Path, default=Path("runs"), help="kept, so that training resumes")
    args = parser.parse_args()
    cases = {name: functools.partial(measure, args.runs / name, name) for name in ("mlp", "voting", "conv", "bireal")}
    record(args.results, f"{describe()}, {_toolchains.versions('gcc', 'arm-none-eabi-gcc')}", cases)
