"""All that needs an accelerator, within a time limit and with no network: the check, timings, training and tests.

Each stage is a process of its own, which has the device to itself. A repeat at the same commit skips those that passed.
"""

import argparse
import collections
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from benchmarks import _outcomes
from benchmarks._machine import RESULTS, commit

ROOT = Path(__file__).parents[1]
# In the order in which they run, until time is up. The other tests read files, or compile C.
TESTS = (
    *("tests/kernels", "tests/quant", "tests/optim", "tests/meshes/test_tpu.py", "tests/model", "tests/reports"),
    *(f"tests/deploy/test_{name}.py" for name in ("freeze", "loading", "files", "stored_models", "checking")),
    *(f"tests/training/test_{name}.py" for name in ("augment", "batches", "loop", "rounding", "pretrained", "stored")),
    "tests/lm/test_model.py",
)
_DESCRIBE = """
import jax, benchmarks._machine
print(jax.default_backend(), jax.devices()[0].device_kind, benchmarks._machine.describe(), sep="\\n")
"""
_GRACE = 10  # seconds that are kept for stopping a stage and saving

Run = Callable[
    ..., tuple[int | None, str]
]  # from Python's arguments to its exit status, if it had time, and its output


def runner(deadline: float, log: Path) -> Run:
    def run(*arguments: object, **environment: str) -> tuple[int | None, str]:
        command, start = [sys.executable, "-u", *map(str, arguments)], log.stat().st_size
        with log.open("a") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | environment, stdout=file, stderr=file, start_new_session=True
            )
        try:
            status = process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:  # pytest's workers must not keep the device.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, log.read_bytes()[start:].decode(errors="replace")

    log.touch()
    return run


def check(run: Run, file: Path) -> dict:
    status, printed = run("-m", "bamsprod_optax.check", "--speed")
    rows = re.findall(r"^.{56}(ok|FAILED) ", printed, re.MULTILINE)
    if status is not None and "| Ours |" in printed:
        file.write_text(printed[printed.index("Device: ") :])
    return {"status": status, "result": f"{rows.count('ok')} of {len(rows)} pass"}


def speed(run: Run, file: Path) -> dict:
    """The earlier figures stay until the new ones are whole."""
    partial = file.with_suffix(f".{commit()}.partial")
    status, _ = run("-m", "benchmarks.speed", "--no-study", "--results", partial)
    if status == 0:
        partial.replace(file)
    return {"status": status, "result": "measured" if status == 0 else ""}


def _command(run: Run, *commands: Sequence[object]) -> dict:
    """Runs `bamsprod` commands until one fails. The result is the last one's last lines."""
    for arguments in commands:
        status, printed = run("-m", "bamsprod_optax.training", *arguments)
        if status != 0:
            break
    lines = re.findall(r"^(?:Same prediction|Test\b|bamsprod: ).*", printed, re.MULTILINE)
    return {"status": status, "result": "; ".join(lines)}


def resnet(run: Run, folder: Path, steps: int) -> dict:
    """On the digits, enlarged to CIFAR-10's shape. The exported file is scored beside the run."""
    digits, out, file = load_digits(), folder / "resnet", folder / "resnet.safetensors"
    images = np.kron(digits.images[..., None], np.ones((1, 4, 4, 3))).astype(np.float32)
    np.savez(data := folder / "digits.npz", images=images, labels=digits.target)
    train = "train", "--recipe", "resnet20", "--data", data, "--augment", "crop", "--steps", steps, "--out", out
    return _command(run, train, ("export", out, file), ("evaluate", out, "--frozen", file))


def language_model(run: Run, folder: Path, steps: int) -> dict:
    """On the source of Python's standard library, which every machine has."""
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    (text := folder / "python.txt").write_text("".join(path.read_text("utf-8") for path in sources), "utf-8")
    return _command(
        run, ("train", "--recipe", "lm", "--data", text, "--bfloat16", "--steps", steps, "--out", folder / "lm")
    )


def tests(run: Run, file: Path, workers: int, paths: Sequence[object] = TESTS) -> dict:
    """`file` keeps each test's outcome, so that a repeat goes on where the deadline stopped it."""
    options = "-p", "benchmarks._outcomes", "-n", workers, "--maxschedchunk=4", "--continue-on-collection-errors"
    status, _ = run("-m", "pytest", *options, *paths, TEST_OUTCOMES=str(file))
    outcomes = _outcomes.read(file)
    failed = [test for test, outcome in outcomes.items() if outcome == "failed"]
    result = ", ".join(f"{count:,} {name}" for name, count in collections.Counter(outcomes.values()).most_common())
    return {"status": 1 if failed else status, "result": result, "failed": failed}


def run_stages(path: Path, header: dict[str, str], stages: dict[str, Callable[[], dict]]) -> dict[str, dict]:
    """Runs the stages that have not passed under this header, and saves after each."""
    earlier = json.loads(path.read_text()) if path.exists() else {}
    cases = earlier["cases"] if header.items() <= earlier.items() else {}
    for name, stage in stages.items():
        if cases.get(name, {}).get("status") != 0:
            start = time.monotonic()
            cases[name] = stage() | {"seconds": round(time.monotonic() - start)}
            path.write_text(json.dumps(header | {"cases": cases}, indent=1) + "\n")
        print(name, cases[name], flush=True)
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS, help="default: benchmarks/results")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int, default=300, help="of each training run")
    args = parser.parse_args()
    (out := args.out.resolve()).mkdir(parents=True, exist_ok=True)
    run = runner(time.monotonic() + 60 * args.minutes - _GRACE, log := out / "accelerator.log")
    status, printed = run("-c", _DESCRIBE)
    if status != 0:
        raise SystemExit(f"JAX did not start. See {log}.")
    backend, kind, machine = printed.splitlines()[-3:]
    name = (re.findall(r"\b[A-Z]\d+\w*", kind) or [kind])[0].lower().replace(" ", "_")  # as h100, t4 or tpu_v5_lite
    workers = 1 if backend == "tpu" else min(len(os.sched_getaffinity(0)), 15)  # A TPU serves one process.
    with tempfile.TemporaryDirectory() as folder:
        stages = {
            "device check": lambda: check(run, out / f"check_{name}.txt"),
            "speed tables": lambda: speed(run, out / f"speed_{name}.json"),
            f"ResNet-20, {args.steps} steps": lambda: resnet(run, Path(folder), args.steps),
            f"language model, {args.steps} steps": lambda: language_model(run, Path(folder), args.steps),
            "tests": lambda: tests(run, out / f"tests_{name}.{commit()}.partial", workers),
        }
        cases = run_stages(out / f"stages_{name}.json", {"machine": machine, "commit": commit()}, stages)
    if unfinished := [name for name, case in cases.items() if case["status"] != 0]:
        raise SystemExit(f"These failed or ran out of time: {', '.join(unfinished)}. See {log}, and run this again.")


if __name__ == "__main__":
    main()
