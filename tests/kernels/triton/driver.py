"""A stand-in for the driver's virtual memory API, over `memfd`. Each call is first bound to the real one."""

import ctypes
import mmap
import os
from contextlib import contextmanager, suppress
from unittest import mock

import torch
from cuda.bindings import driver

from ninelives.gpu.worker import setup
from ninelives.kernels import cuda_segments
from ninelives.kernels.memory import libc
from tests.gpu.worker.outliving import check_succession

GRANULARITY = 2 << 20
MAP_FIXED = 0x10
OK = driver.CUresult.CUDA_SUCCESS
POSIX = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ACCESS = {
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ: mmap.PROT_READ,
    driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE: mmap.PROT_READ | mmap.PROT_WRITE,
}


class StandIn:
    """A handle is a descriptor. As with the driver, a mapping cannot be touched before access is set."""

    def __init__(self, room_bytes):
        self.room_bytes = room_bytes
        self.access = {}  # by address

    def cuMemGetAllocationGranularity(self, wanted, option):
        return OK, GRANULARITY

    def cuMemCreate(self, size, wanted, flags):
        assert (size % GRANULARITY, flags, wanted.requestedHandleTypes) == (0, 0, POSIX)
        assert wanted.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if size > self.room_bytes:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.room_bytes -= size
        os.write(descriptor := os.memfd_create("device"), b"\xff" * size)  # the driver does not clear it
        return OK, driver.CUmemGenericAllocationHandle(descriptor)

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        return OK, os.dup(int(handle))

    def cuMemImportFromShareableHandle(self, descriptor, kind):
        return OK, driver.CUmemGenericAllocationHandle(os.dup(descriptor))

    def cuMemAddressReserve(self, size, alignment, address, flags):
        return OK, driver.CUdeviceptr(libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))

    def cuMemMap(self, address, size, offset, handle, flags):
        assert (offset, size) == (0, os.fstat(int(handle)).st_size)
        assert libc.mmap(address, size, 0, mmap.MAP_SHARED | MAP_FIXED, int(handle), 0) == address
        return (OK,)

    def cuMemRelease(self, handle):
        os.close(int(handle))
        return (OK,)

    def cuMemSetAccess(self, address, size, wishes, count):
        (wish,) = wishes[:count]
        self.access[address] = ACCESS[wish.flags]
        assert libc.mprotect(address, size, ACCESS[wish.flags]) == 0
        return (OK,)


@contextmanager
def stand_in(room_bytes=1 << 30):
    device = StandIn(room_bytes)

    def bound(name):
        real = getattr(driver, name)

        def call(*arguments):
            with suppress(RuntimeError):  # it has converted its arguments, and then found no driver
                assert real(*arguments)[0] == driver.CUresult.CUDA_ERROR_NOT_INITIALIZED
            return getattr(device, name)(*arguments)

        return call

    def as_tensor(address, size_bytes, _):
        return torch.frombuffer((ctypes.c_uint8 * size_bytes).from_address(address), dtype=torch.uint8)

    calls = {name: bound(name) for name in vars(StandIn) if name.startswith("cu")}
    with mock.patch.multiple(driver, **calls), mock.patch.object(cuda_segments, "as_tensor", as_tensor):
        yield device


def succeed_on_the_stand_in(folder):
    mapper = lambda spec: cuda_segments.CudaMapper(torch.device("cpu"))  # noqa: E731
    with stand_in() as device, mock.patch.object(setup, "open_mapper", mapper):
        check_succession(folder, "triton")
    return sorted(set(device.access.values()))
