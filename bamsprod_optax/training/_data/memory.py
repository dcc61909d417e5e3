"""How much memory is free, and how much data fits in it."""

import ctypes
import platform
from pathlib import Path

import psutil

RESERVE = 10**9
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SMALL = 10**8  # Too little to be the reason that memory runs out.


def free() -> int:
    """The bytes of main memory that this process could still use."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def return_freed() -> None:
    """Gives freed memory back to the system. glibc otherwise keeps what lies between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _limit() -> float:
    """Setting a test split aside copies the data, and JAX needs room too."""
    return max((free() - RESERVE) / 2, _SMALL)


def fits(size: float) -> bool:
    """Whether `size` bytes of data may be held in memory."""
    return size <= _SMALL or size <= _limit()


def check(size: float, source: object, advice: str = "Use fewer examples") -> None:
    """Raises if `size` bytes of data do not fit."""
    if not fits(size):
        raise ValueError(
            f"{source} would take {size / 1e9:,.1f} GB as numbers, but the limit here is {_limit() / 1e9:,.1f} GB: "
            f"half of the free memory, less 1 GB. {advice}, or a machine with more memory."
        )
