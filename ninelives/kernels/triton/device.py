"""The device that a backend runs on, and the width of its activations."""

import math
from dataclasses import dataclass
from typing import Self

import torch
import triton
from torch import Tensor

from ninelives.kernels.interface import Allocate
from ninelives.kernels.triton.staging import Array, Stager


@dataclass(frozen=True, slots=True)
class Chip:
    """All that launch configurations depend on."""

    processors: int
    shared_bytes: int  # that one program may use

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(2, 99 << 10)  # the interpreter takes its programs one by one
        found = torch.cuda.get_device_properties(device)
        index = torch.cuda.current_device() if device.index is None else device.index
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        return cls(found.multi_processor_count, limits["max_shared_mem"])


@dataclass(frozen=True, slots=True)
class Device:
    stager: Stager
    chip: Chip
    dtype: torch.dtype

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.stager.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.stager.device)

    def pool(self, allocate: Allocate | None, *shape: int, dtype: torch.dtype) -> Tensor:
        if allocate is None or not math.prod(shape):
            return self.zeros(*shape, dtype=dtype)
        return torch.as_tensor(allocate(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def rows(self, x: Tensor) -> Tensor:
        """Return x as kernels take it, which is no copy for another kernel's result."""
        return x.to(self.dtype).contiguous()

    def constant(self, values: Array) -> Tensor:
        """Copy values to the device while loading. The host waits."""
        return torch.tensor(values, device=self.stager.device).contiguous()
