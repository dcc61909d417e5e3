"""The peak resident memory of `bamsprod train` on ten copies of Fashion-MNIST. It needs Linux and 3 GB of disk."""

import argparse
import functools
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from bamsprod_optax.training._data.load import load_data
from benchmarks._machine import RESULTS, describe
from benchmarks._timing import record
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


def measure(dtype: str, suffix: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data").with_suffix(suffix)
        # A child's peak starts at its parent's, so this process must stay small.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            size = pool.submit(write, path, dtype).result()
        flags = (
            "--data",
            path,
            "--steps",
            "20",
            "--out",
            Path(folder, "run"),
            *["--label", "label"] * (suffix == ".csv"),
        )
        _, status, usage = os.wait4(subprocess.Popen([*COMMAND, "train", *flags], stdout=subprocess.DEVNULL).pid, 0)
        if status:
            raise SystemExit(f"Training on {path.name} failed.")
        return {"data": size, "peak": 1024 * usage.ru_maxrss}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS / "data_memory.json")
    cases = {name: functools.partial(measure, *form) for name, form in FORMS.items()}
    record(parser.parse_args().results, describe(), cases)
