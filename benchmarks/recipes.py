"""Runs each recipe with the command that users type, and records its test accuracy and wall time."""

import argparse
import functools
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record

COMMAND = sys.executable, "-m", "bamsprod_optax.training"
DATA = {"small": "digits", "mlp": "fashion-mnist", "conv": "fashion-mnist", "bireal": "fashion-mnist"}


def command(*arguments: object) -> str:
    return subprocess.check_output([*COMMAND, *map(str, arguments)], text=True)


def trained(folder: Path, recipe: str, data: str, *flags: object) -> dict:
    start = time.perf_counter()
    output = command("train", "--recipe", recipe, "--data", data, "--out", folder, *flags)
    test = float(re.search(r"Test accuracy: (.*)%", output)[1])
    return {"data": data, "test": test, "seconds": round(time.perf_counter() - start)}


def frozen(folder: Path) -> dict:
    command("export", folder, file := folder / "model.safetensors")
    same = re.search(r"trained model: (.*)", command("evaluate", folder, "--frozen", file))[1]
    return {"file": file.stat().st_size, "same": same}


def measure(recipe: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        return trained(Path(folder), recipe, DATA[recipe]) | frozen(Path(folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "recipes.json")
    record(parser.parse_args().results, describe(), {recipe: functools.partial(measure, recipe) for recipe in DATA})
