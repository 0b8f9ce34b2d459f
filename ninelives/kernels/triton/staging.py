"""Moves arrays to the device and back, without making the host wait.

Copies run in the order of the stream, so a step's inputs may be sent while the step before still reads the
same addresses. On the CPU the same code runs, with plain memory and no events.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.draw import Ids

Array = NDArray[Any]
_ALIGNMENT = 16
_HOST_BYTES = 4 << 20  # of each pinned buffer, until a copy needs more
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32", "float64")}


class Fetch:
    """Copies to the host. Work that is queued later does not change them."""

    def __init__(self, tensors: tuple[Tensor, ...], device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._copies = [torch.empty(one.shape, dtype=one.dtype, pin_memory=is_cuda) for one in tensors]
        for copy, tensor in zip(self._copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        self._done = _mark(device)

    def is_ready(self) -> bool:
        return self._done is None or bool(self._done.query())

    def wait(self) -> list[Array]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


class Stager:
    """The `Arrays` of the Triton backend."""

    def __init__(self, device: torch.device, host_bytes: int = _HOST_BYTES) -> None:
        self.device = device
        self._filling, self._resting = self._host(host_bytes), self._host(host_bytes)
        self._resting_is_read = _mark(device)
        self._used = 0

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Tensor:
        return torch.zeros(shape, dtype=_DTYPES[np.dtype(dtype)], device=self.device)

    def send(self, values: Array) -> Tensor:
        target = torch.empty(values.shape, dtype=_DTYPES[values.dtype], device=self.device)
        self.write(target, values)
        return target

    def write(self, target: Tensor, values: Array) -> None:
        staged = self._claim(values.nbytes).view(values.dtype).reshape(values.shape)
        staged[...] = values
        target[: len(values)].copy_(torch.from_numpy(staged), non_blocking=True)

    def scatter(self, target: Tensor, rows: Ids, values: Array) -> None:
        target.index_copy_(0, self.send(rows), self.send(values))

    def fill(self, target: Tensor, value: float) -> None:
        target.fill_(value)

    def fetch(self, *arrays: Tensor) -> Fetch:
        return Fetch(arrays, self.device)

    def _claim(self, size: int) -> NDArray[np.uint8]:
        """Return pinned bytes that no queued copy reads.

        The wait is for copies from before the whole of the other buffer was filled, so it is long over.
        """
        if self._used + size > len(self._filling):
            if self._resting_is_read is not None:
                self._resting_is_read.synchronize()
            if size > len(self._resting):
                self._resting = self._host(2 * size)
            self._filling, self._resting = self._resting, self._filling
            self._resting_is_read, self._used = _mark(self.device), 0
        start, self._used = self._used, self._used + size + -size % _ALIGNMENT
        return self._filling[start : start + size]

    def _host(self, size: int) -> NDArray[np.uint8]:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda").numpy()


def _mark(device: torch.device) -> Any:
    """Return an event for all that is queued now, or None where nothing is ever queued."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
