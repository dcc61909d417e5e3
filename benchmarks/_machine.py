"""What a result must record about where it was measured."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import jax

RESULTS = Path(__file__).parent / "results"


def commit() -> str:
    """The commit under test, marked if its code was edited. `BENCHMARK_COMMIT` names it where there is no git."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=RESULTS, capture_output=True, text=True).stdout.strip()

    return os.environ.get("BENCHMARK_COMMIT") or (
        git("rev-parse", "--short", "HEAD") + "-edited" * bool(git("status", "--porcelain", "--", ":/*.py"))
    )


def describe(*extra_packages: str) -> str:
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu" and platform.system() == "Linux":
        info = Path("/proc/cpuinfo").read_text()
        model = re.search(r"model name\s*: (.*)", info)
        features = [flag for flag in ("avx512f", "avx512_vnni", "avx512_vpopcntdq") if flag in info]
        cores = len(os.sched_getaffinity(0))
        name = f"{model[1] if model else platform.machine()} ({', '.join(features) or 'no AVX-512'}), {cores} vCPU"
    packages = ("jax", "flax", "optax", *extra_packages)
    versions = ", ".join(f"{package} {importlib.metadata.version(package)}" for package in packages)
    return f"{name}; Python {platform.python_version()}, {versions}"
