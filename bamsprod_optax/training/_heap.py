"""Lets a training step on a CPU reuse the last step's memory."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def keep_freed_memory() -> None:
    """XLA allocates its scratch space at every step. Above 32 MB glibc maps it afresh, and each page then faults."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_TOP_PAD, 2**26)):
            ctypes.CDLL(None).mallopt(option, value)
