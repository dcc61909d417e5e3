"""Builds and runs a folder's net.c, here or under an emulator. The tests use it too."""

import ctypes
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

SOURCES = Path(__file__).parent / "c"
STRICT = "-std=c99 -pedantic -Wall -Wextra -Wshadow -Wconversion -Wdouble-promotion -Wvla -Werror"
CORTEX_M4 = "arm-none-eabi-gcc -Os -mcpu=cortex-m4 -mfloat-abi=hard -ffunction-sections -fdata-sections"


class Target(NamedTuple):
    compiler: str
    emulator: str = ""
    link: tuple[str, ...] = ()


AARCH64 = Target("aarch64-linux-gnu-gcc -O2", "qemu-aarch64", ("-static",))
CORTEX_M = Target(
    CORTEX_M4,
    "qemu-system-arm -machine mps2-an386 -display none -semihosting -kernel",
    ("--specs=rdimon.specs", "-Wl,--gc-sections", f"-T{SOURCES / 'mps2.ld'}"),
)


def call(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}:\n{done.stderr}")
    return done.stdout


def run(folder: Path, target: Target, x: np.ndarray) -> tuple[np.ndarray, str]:
    """The outputs, a row for each example, and what the program printed."""
    np.float32(x).tofile(folder / "input")
    build = *target.compiler.split(), *STRICT.split(), "-I.", "net.c", SOURCES / "driver.c", *target.link
    call(folder, *build, "-lm", "-o", "program")
    printed = call(folder, *target.emulator.split(), folder / "program")
    return np.fromfile(folder / "output", np.float32).reshape(len(x), -1), printed


def library(source: Path, compiler: str) -> ctypes.CDLL:
    # The loader would reuse a library of the same name.
    path = source.with_name(f"{len(list(source.parent.glob('*.so')))}.so")
    call(source.parent, *compiler.split(), "-shared", "-fPIC", source, "-lm", "-o", path)
    return ctypes.CDLL(str(path))


def bound(function: Callable, x: np.ndarray, outputs: int, *first: object) -> Callable[[], np.ndarray]:
    """A call of `net_predict` on `x`, with its arguments prepared."""
    x, y = np.ascontiguousarray(x, np.float32), np.empty((len(x), outputs), np.float32)
    arguments = *first, *(array.ctypes.data_as(ctypes.c_void_p) for array in (x, y)), ctypes.c_size_t(len(x))

    def predict() -> np.ndarray:
        function(*arguments)
        return y

    return predict


def versions(*compilers: str) -> str:
    flags = {name: "-dumpversion" if name == "clang" else "-dumpfullversion" for name in compilers}
    return ", ".join(f"{name} {call(Path(), name, flag).strip()}" for name, flag in flags.items())
