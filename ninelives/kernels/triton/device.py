"""The device that a backend runs on, and the width of its activations."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
import triton
from torch import Tensor

from ninelives.kernels.interface import Allocate
from ninelives.kernels.triton.staging import Array, Stager
from ninelives.specs.tuning import TUNED_ROWS, Candidate

COUNTERS = 1 << 16


@dataclass(frozen=True, slots=True)
class Chip:
    """All that launch configurations depend on."""

    processors: int
    shared_bytes: int  # that one program may use
    capability: int = 0  # such as 90

    @property
    def has_large_shared_memory(self) -> bool:
        """Data-centre GPUs do, and so have room for one more pipeline stage."""
        return self.shared_bytes > 128 << 10

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(2, 99 << 10)  # the interpreter takes its programs one by one
        found = torch.cuda.get_device_properties(device)
        index = torch.cuda.current_device() if device.index is None else device.index
        limits = triton.runtime.driver.active.utils.get_device_properties(index)
        return cls(found.multi_processor_count, limits["max_shared_mem"], 10 * found.major + found.minor)


class Choices:
    """The kernels that the self-check found to be the fastest."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[str, str, int], str] = {}

    def replace(self, chosen: Iterable[Candidate]) -> None:
        self._kernels = {(one.operation, one.shape, one.rows): one.kernel for one in chosen}

    def kernel(self, operation: str, shape: str, rows: int) -> str:
        """Return its name, or nothing for the default. `rows` is one of TUNED_ROWS."""
        return self._kernels.get((operation, shape, rows), "")

    def has(self, operation: str, shape: str, kernel: str) -> bool:
        return any(self.kernel(operation, shape, rows) == kernel for rows in TUNED_ROWS)


@dataclass(frozen=True, slots=True)
class Device:
    stager: Stager
    chip: Chip
    dtype: torch.dtype
    has_fp8_arithmetic: bool
    is_deterministic: bool
    choices: Choices
    counters: Tensor  # for `arrives_last`; all are 0 between launches

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.stager.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.stager.device)

    def pool(self, allocate: Allocate | None, *shape: int, dtype: torch.dtype) -> Tensor:
        if allocate is None or not math.prod(shape):
            return self.zeros(*shape, dtype=dtype)
        return torch.as_tensor(allocate(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)

    def constant(self, values: Array) -> Tensor:
        """Copy values to the device while loading. The host waits."""
        return torch.tensor(values, device=self.stager.device).contiguous()
