"""Host memory, as the CPU backends reserve and fill it."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Allocate
from ninelives.specs.rounding import round_up

HUGE_PAGE_BYTES = 2 << 20
_OVERRUN_BYTES = 128  # a kernel may read a whole vector at an array's last value
_MADV_COLLAPSE = 25
# On the host, torch tells a refused allocation from other errors only by these words.
OUT_OF_MEMORY_WORDS = ("can't allocate memory", "not enough memory", "bad_alloc")

libc = ctypes.CDLL(None, use_errno=True)
_RANGE = [ctypes.c_size_t, ctypes.c_size_t]
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
libc.munmap.argtypes = _RANGE
libc.madvise.argtypes = libc.mprotect.argtypes = [*_RANGE, ctypes.c_int]


class Fetched:
    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self._arrays = arrays

    def is_ready(self) -> bool:
        return True

    def wait(self) -> list[NDArray[Any]]:
        return self._arrays


class HostArrays:
    """The `Arrays` of a backend whose device is the host."""

    is_asynchronous = False
    context: object = None

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> NDArray[Any]:
        size_bytes = math.prod(shape) * np.dtype(dtype).itemsize
        return reserve(size_bytes + _OVERRUN_BYTES, is_sparse=True)[:size_bytes].view(dtype).reshape(shape)

    def place_weights(self, allocate: Allocate | None) -> None:
        pass

    def send(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.copy()

    def write(self, target: NDArray[Any], values: NDArray[Any]) -> None:
        self.finish()
        target[: len(values)] = values

    def scatter(self, target: NDArray[Any], rows: Ids, values: NDArray[Any]) -> None:
        self.finish()
        target[rows] = values

    def fill(self, target: NDArray[Any], value: float) -> None:
        self.finish()
        target.fill(value)

    def fetch(self, *arrays: NDArray[Any]) -> Fetched:
        self.finish()
        return Fetched([array.copy() for array in arrays])

    def finish(self) -> None:
        """Wait for the work that is queued, if the backend queues any."""


def reserve(size_bytes: int, *, is_sparse: bool = False) -> NDArray[np.uint8]:
    """Return page-aligned zeros that cost nothing until touched, on huge pages unless few will be."""
    alignment = HUGE_PAGE_BYTES if size_bytes >= HUGE_PAGE_BYTES and not is_sparse else mmap.PAGESIZE
    try:
        pages = mmap.mmap(-1, size_bytes + alignment, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError):
        raise MemoryError(f"the system refused {size_bytes:,} bytes") from None
    if alignment == HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(pages, np.uint8)
    lead = -whole.ctypes.data % alignment
    return whole[lead : lead + size_bytes]


def advise(address: int, size_bytes: int, advice: int) -> None:
    """Advice changes no value, so a system that does not know it may refuse it."""
    libc.madvise(address, size_bytes, advice)


def use_huge_pages(part: NDArray[np.uint8]) -> None:
    """Put on huge pages memory that this process is about to write. Shared memory gets none by itself."""
    start = part.ctypes.data
    lead, flat = start % HUGE_PAGE_BYTES, part.reshape(-1)
    flat[:1] |= 0  # a huge page is made only around a small one
    flat[HUGE_PAGE_BYTES - lead :: HUGE_PAGE_BYTES] |= 0
    advise(start - lead, round_up(lead + part.size, HUGE_PAGE_BYTES), _MADV_COLLAPSE)


def initialise_slots(pool: NDArray[np.uint8], sources: Mapping[int, int]) -> None:
    """Fill rows of `pool` from other rows as they were before, or with zeros for the source -1."""
    moves = {slot: source for slot, source in sources.items() if slot != source}
    rescued = {source: pool[source].copy() for source in set(moves.values()) if source in moves}
    for slot, source in moves.items():
        pool[slot] = 0 if source < 0 else rescued.get(source, pool[source])
