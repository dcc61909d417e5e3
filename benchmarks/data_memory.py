"""The peak memory of `bamsprod train` on copies of Fashion-MNIST and of a text. It needs Linux and 5 GB of disk."""

import argparse
import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bamsprod_optax.training._data.load import load_data
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
from benchmarks.lm._runs import bible
from benchmarks.recipes import COMMAND

COPIES = 10
FORMS = {
    "uint8 .npz": ("uint8", ".npz"),
    "float32 .npz": ("float32", ".npz"),
    ".csv": ("float32", ".csv"),
    "PNG folder": ("uint8", ""),
}


def write(path: Path, dtype: str) -> int:
    """With no test split, which is the worst case. Returns the bytes of the inputs as numbers."""
    images, labels = map(np.concatenate, zip(*load_data("fashion-mnist")[:2], strict=True))
    if path.suffix == ".npz":
        np.savez(path, images=np.concatenate([images.astype(dtype)] * COPIES), labels=np.tile(labels, COPIES))
    elif not path.suffix:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (first := path / str(label) / f"{index}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[..., 0]).save(first)
            for copy in range(1, COPIES):
                first.with_stem(f"{index}-{copy}").hardlink_to(first)
    else:
        rows = np.column_stack([labels, images.reshape(len(images), -1)])
        text = "".join(",".join(map(str, row.tolist())) + "\n" for row in rows)
        path.write_text(",".join(["label", *(f"pixel{i}" for i in range(images[0].size))]) + "\n" + text * COPIES)
    return COPIES * images.size * np.dtype(dtype).itemsize


def write_text(path: Path, copies: int) -> None:
    path.write_bytes(bible().read_bytes() * copies)


def peaks(*flags: object) -> tuple[dict[str, int], str]:
    """Trains, and returns the peaks and what was printed. The system can drop mapped pages, so they count apart."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as printed:
        command = [*COMMAND, "train", "--steps", "20", "--out", Path(folder, "run"), *flags]
        process, private = subprocess.Popen(command, stdout=printed, env=os.environ | {"XDG_CACHE_HOME": folder}), 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            private = max(private, 1024 * int(found[1]) if found else 0)
            time.sleep(0.01)
        if ended[1]:
            raise SystemExit(f"Training with {flags} failed.")
        printed.seek(0)
        return {"private": private, "peak": 1024 * ended[2].ru_maxrss}, printed.read()


def in_another_process(function: Callable, *arguments: object) -> Any:
    """A child's peak starts at its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(dtype: str, suffix: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        size = in_another_process(write, path := Path(folder, "data").with_suffix(suffix), dtype)
        return {"data": size} | peaks("--data", path, *["--label", "label"] * (suffix == ".csv"))[0]


def measure_text(copies: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        in_another_process(write_text, path := Path(folder, "text.txt"), copies)
        found, printed = peaks("--recipe", "lm", "--data", path)
        return {"data": 4 * int(re.findall(r"([\d,]+) training tokens", printed)[0].replace(",", ""))} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "data_memory.json")
    cases = {name: functools.partial(measure, *form) for name, form in FORMS.items()}
    cases |= {f"text, {copies}x": functools.partial(measure_text, copies) for copies in (1, 10, 100)}
    record(parser.parse_args().results, describe(), cases)
