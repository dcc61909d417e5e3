"""The most data that fits. Setting a test split aside copies it once, and JAX needs room too."""

from pathlib import Path

import psutil

RESERVE = 10**9
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SMALL = 10**8  # Too little to be the reason that memory runs out.


def free() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def check(size: float, source: object, cure: str = "Use fewer examples") -> None:
    if size > _SMALL and size > (limit := max((free() - RESERVE) / 2, _SMALL)):
        raise ValueError(
            f"{source} would take {size / 1e9:,.1f} GB as numbers, but the limit here is {limit / 1e9:,.1f} GB: "
            f"half of the free memory, less 1 GB. {cure}, or a machine with more memory."
        )
