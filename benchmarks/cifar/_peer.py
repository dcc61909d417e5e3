"""Starts `_torch_resnet.py` on the weights of one of our models."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from flax import nnx

from bamsprod_optax import nnx as bnn

PYTHON_HELP = "a Python that has torch, brevitas and numpy"
# As `keep_freed_memory` does for our steps.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_TOP_PAD_": str(2**26)}


@contextlib.contextmanager
def in_torch(python: str, model: nnx.Sequential, **data: np.ndarray) -> Iterator[Callable]:
    """Gives a function that sends the process a request, and returns its answer. `model` is untrained."""
    (stem, *_, head), blocks = model.layers, [layer for layer in model.layers if isinstance(layer, bnn.BiRealBlock)]
    kernels = stem.kernel, *(block.conv.kernel for block in blocks)
    data |= {f"kernel {index}": kernel[...] for index, kernel in enumerate(kernels)}
    with tempfile.TemporaryDirectory() as folder:
        path, script = Path(folder, "arrays.npz"), Path(__file__).with_name("_torch_resnet.py")
        np.savez(path, **data, head=head.kernel[...], gain=blocks[0].norm.scale[0], stem_stride=stem.strides)
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        with subprocess.Popen([python, "-P", script, path], **pipes) as process:

            def ask(*request: object) -> object:
                print(json.dumps(request), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield ask
