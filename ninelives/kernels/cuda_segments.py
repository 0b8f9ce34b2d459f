"""Segments of a GPU's memory, through the driver's virtual memory API."""

import os
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from ninelives.kernels.batch import Array
from ninelives.kernels.segments import Segment


class CudaMapper:
    """The device's context must be current. A mapping lasts as long as the process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._handle_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._wanted = driver.CUmemAllocationProp()
        self._wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._wanted.requestedHandleTypes = self._handle_type
        self._locate(self._wanted.location)

    def create(self, size_bytes: int) -> Segment:
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        size_bytes += -size_bytes % _call("cuMemGetAllocationGranularity", self._wanted, recommended)
        handle = _call("cuMemCreate", size_bytes, self._wanted, 0)
        descriptor = int(_call("cuMemExportToShareableHandle", handle, self._handle_type, 0))
        os.set_inheritable(descriptor, False)
        segment = self._map(handle, descriptor, size_bytes, is_writable=True)
        segment.bytes.zero_()
        return segment

    def attach(self, descriptor: int, size_bytes: int, *, is_writable: bool) -> Segment:
        handle = _call("cuMemImportFromShareableHandle", descriptor, self._handle_type)
        return self._map(handle, descriptor, size_bytes, is_writable=is_writable)

    def populate(self, part: Array) -> None:
        pass

    def copy(self, target: Array, source: Array) -> None:
        torch.as_tensor(target).copy_(torch.as_tensor(source))
        self.synchronize()

    def protect(self, segment: Segment) -> None:
        self._allow(segment.address, len(segment.bytes), is_writable=False)

    def synchronize(self) -> None:
        """What packing left in torch's cache goes too, since the driver cannot take from that."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _map(self, handle: Any, descriptor: int, size_bytes: int, *, is_writable: bool) -> Segment:
        address = int(_call("cuMemAddressReserve", size_bytes, 0, 0, 0))
        _call("cuMemMap", address, size_bytes, 0, handle, 0)
        _call("cuMemRelease", handle)  # the mapping and the descriptor each keep the memory
        self._allow(address, size_bytes, is_writable=is_writable)
        return Segment(descriptor, address, as_tensor(address, size_bytes, self._device))

    def _allow(self, address: int, size_bytes: int, *, is_writable: bool) -> None:
        access, flags = driver.CUmemAccessDesc(), driver.CUmemAccess_flags
        self._locate(access.location)
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if is_writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        _call("cuMemSetAccess", address, size_bytes, [access], 1)

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device.index or 0


def as_tensor(address: int, size_bytes: int, device: torch.device) -> Tensor:
    interface = {"shape": (size_bytes,), "typestr": "|u1", "data": (address, False), "version": 3}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def _call(name: str, *arguments: object) -> Any:
    error, *values = getattr(driver, name)(*arguments)
    if error == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{name} ran out of memory")
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {error.name}")
    return values[0] if values else None
