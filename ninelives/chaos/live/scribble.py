"""A worker that runs wild before it dies."""

import ctypes
import random
from pathlib import Path

SPANS = 8  # in each pool
MAX_SPAN_BYTES = 1 << 14


def scribble() -> None:
    """Write junk and NaN all over the shared memory that this process may write to."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, *_ = line.split()
        if access == "rw-s" and "memfd:ninelives" in line:
            start, end = (int(address, 16) for address in addresses.split("-"))
            for _ in range(SPANS):
                at = random.randrange(start, end)
                size_bytes = min(random.choice([1, random.randint(1, MAX_SPAN_BYTES)]), end - at)
                ctypes.memmove(
                    at, random.choice([random.randbytes(size_bytes), b"\xff" * size_bytes]), size_bytes
                )
