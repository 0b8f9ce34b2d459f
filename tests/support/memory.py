"""The memory that this process has in use."""

import ctypes
import gc
import platform

import psutil


def resident_bytes() -> int:
    """Without garbage and the freed blocks that glibc keeps, both of which depend on earlier tests."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss
