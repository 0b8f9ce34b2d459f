"""Memory behind a descriptor, which other processes can map, and which outlives the one that made it."""

import ctypes
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple, Protocol

import numpy as np

from ninelives.kernels.batch import Array
from ninelives.kernels.memory import HUGE_PAGE_BYTES, advise, libc, use_huge_pages
from ninelives.specs.rounding import round_up

_PROT_NONE, _MAP_FIXED, _MAP_FAILED = 0, 0x10, 2**64 - 1
_F_SEAL_FUTURE_WRITE = 0x10


class Segment(NamedTuple):
    descriptor: int
    address: int
    bytes: Array  # in numpy on the host, and in torch on a GPU


class Mapper(Protocol):
    """Every method raises MemoryError if the device has no room."""

    def create(self, size_bytes: int) -> Segment:
        """Return at least so many zeros."""

    def attach(self, descriptor: int, size_bytes: int, *, is_writable: bool) -> Segment: ...

    def populate(self, part: Array) -> None:
        """Get ready a part of a new segment that is about to be filled."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy between one of its own segments and one of the host's, either way, and wait for that."""

    def protect(self, segment: Segment) -> None:
        """Let nothing write to it any more. All that was queued to fill it has finished."""

    def synchronize(self) -> None:
        """Wait for all that was queued."""


class HostMapper:
    """Maps segments of host memory through `memfd`. A page costs nothing until it is touched."""

    def create(self, size_bytes: int) -> Segment:
        descriptor = os.memfd_create("ninelives", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        size_bytes += -size_bytes % HUGE_PAGE_BYTES
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return self.attach(descriptor, size_bytes, is_writable=True)

    def attach(self, descriptor: int, size_bytes: int, *, is_writable: bool) -> Segment:
        """Huge pages need an aligned address, which Python's `mmap` cannot ask for."""
        span = size_bytes + HUGE_PAGE_BYTES
        start = _map(0, span, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        address = round_up(start, HUGE_PAGE_BYTES)
        memory = (ctypes.c_uint8 * size_bytes).from_address(address)
        weakref.finalize(memory, libc.munmap, start, span).atexit = False
        access = mmap.PROT_READ | is_writable * mmap.PROT_WRITE
        _map(address, size_bytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        advise(address, size_bytes, mmap.MADV_DONTDUMP)  # a crash would take minutes to write it out
        return Segment(descriptor, address, np.ctypeslib.as_array(memory))

    def populate(self, part: Array) -> None:
        use_huge_pages(part)

    def copy(self, target: Array, source: Array) -> None:
        target[:] = source

    def protect(self, segment: Segment) -> None:
        if libc.mprotect(segment.address, len(segment.bytes), mmap.PROT_READ):
            raise OSError(ctypes.get_errno(), "the weights cannot be made read-only")
        fcntl.fcntl(segment.descriptor, fcntl.F_ADD_SEALS, _F_SEAL_FUTURE_WRITE)

    def synchronize(self) -> None:
        pass


def _map(address: int, size_bytes: int, access: int, flags: int, descriptor: int) -> int:
    if (mapped := libc.mmap(address, size_bytes, access, flags, descriptor, 0)) == _MAP_FAILED:
        raise MemoryError(
            f"the system refused to map {size_bytes:,} bytes: {os.strerror(ctypes.get_errno())}"
        )
    return int(mapped)
