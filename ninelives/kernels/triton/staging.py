"""Moves a step's inputs to the device and its results back, without making the host wait.

Within `padded`, inputs land at addresses that depend on the padded shape alone, so that a captured graph
reads a later step's inputs. On the CPU the same code runs, with plain memory and no events.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.errors import InvariantError
from ninelives.kernels.interface import Later, Span

Array = NDArray[Any]
_ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that lacks it
_HOST_BYTES = 4 << 20  # of each pinned buffer, until a message needs more
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("uint8", "int32", "int64", "float32", "float64")}


@dataclass(frozen=True, slots=True, kw_only=True)
class Padding:
    """The most that a step of one captured shape may hold."""

    tokens: int
    spans: int
    span_tokens: int  # in any one span
    length: int  # where a span may end

    def holds(self, spans: Sequence[Span]) -> bool:
        counts = [span.end - span.start for span in spans]
        return (
            len(spans) <= self.spans
            and sum(counts) <= self.tokens
            and max(counts, default=0) <= self.span_tokens
            and all(span.end <= self.length for span in spans)
        )


def pad(values: Array, rows: int, fill: int = 0) -> Array:
    if len(values) > rows:
        raise InvariantError(f"{len(values)} rows were staged in a shape that holds {rows}")
    padded = np.full((rows, *values.shape[1:]), fill, values.dtype)
    padded[: len(values)] = values
    return padded


class Stager:
    def __init__(self, device: torch.device, host_bytes: int = _HOST_BYTES) -> None:
        self.device = device
        self.padding: Padding | None = None
        self._is_cuda = device.type == "cuda"
        self._statics: dict[str, list[Tensor]] = {}
        self._filling, self._resting = self._host(host_bytes), self._host(host_bytes)
        self._await_resting = self._mark()
        self._used = 0

    @contextlib.contextmanager
    def padded(self, padding: Padding) -> Iterator[None]:
        before, self.padding = self.padding, padding
        try:
            yield
        finally:
            self.padding = before

    def padding_for(self, spans: Sequence[Span]) -> Padding | None:
        if self.padding and not self.padding.holds(spans):
            raise InvariantError(f"{len(spans)} spans were staged that do not fit {self.padding}")
        return self.padding

    def static(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return memory whose address follows from its name and size. Sizes of one name may overlap."""
        size, buffers = math.prod(shape) * dtype.itemsize, self._statics.setdefault(name, [])
        buffer = next((buffer for buffer in buffers if len(buffer) >= size), None)
        if buffer is None:
            # A graph may hold any earlier buffer. Doubling bounds what they waste.
            room = max(size, 2 * len(buffers[-1]) if buffers else _ALIGNMENT)
            buffers.append(buffer := torch.zeros(room, dtype=torch.uint8, device=self.device))
        return buffer[:size].view(dtype).view(*shape)

    def hold(self, name: str, rows: Tensor) -> Tensor:
        """Within `padded`, copy rows that are on the device into static memory, with zeros after them."""
        if self.padding is None:
            return rows
        held = self.static(name, (self.padding.tokens, rows.shape[1]), rows.dtype)
        held[: len(rows)] = rows
        if len(rows) < len(held):
            held[len(rows) :].zero_()
        return held

    def send(self, *arrays: Array) -> list[Tensor]:
        """Copy arrays to new memory on the device. The caller may change them at once."""
        starts = _starts(arrays)
        return self._copy(arrays, starts, torch.empty(starts[-1], dtype=torch.uint8, device=self.device))

    def send_step(self, name: str, *arrays: Array, room: int = 0) -> list[Tensor]:
        """`send`, but to static memory within `padded`.

        The padded shape must set the arrays' sizes, but the last may have any number of values up to `room`.
        """
        if self.padding is None:
            return self.send(*arrays)
        starts, last = _starts(arrays), arrays[-1]
        if 0 < room < last.size:  # they would land elsewhere, and a graph would read an earlier step's
            raise InvariantError(f"{last.size} values were staged in room for {room}")
        size = starts[-2] + _aligned(max(room, last.size) * last.itemsize)
        return self._copy(arrays, starts, self.static(name, (size,), torch.uint8))

    def fetch(self, *tensors: Tensor) -> Later[list[Array]]:
        """Start copies to the host. Work that is queued later does not change them."""
        copies = [torch.empty(one.shape, dtype=one.dtype, pin_memory=self._is_cuda) for one in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        wait = self._mark()

        def arrays() -> list[Array]:
            wait()
            return [copy.numpy() for copy in copies]

        return arrays

    def _copy(self, arrays: Sequence[Array], starts: list[int], target: Tensor) -> list[Tensor]:
        source = self._claim(starts[-1])
        host, tensors = source.numpy(), []
        for array, start in zip(arrays, starts, strict=False):
            place = slice(start, start + array.nbytes)
            host[place].view(array.dtype).reshape(array.shape)[...] = array
            tensors.append(target[place].view(_DTYPES[array.dtype]).view(array.shape))
        target[: len(source)].copy_(source, non_blocking=True)
        return tensors

    def _claim(self, size: int) -> Tensor:
        """Return pinned bytes that no queued copy reads.

        The wait is for copies from before the whole of the other buffer was filled, so it is long over.
        """
        if self._used + size > len(self._filling):
            self._await_resting()
            if size > len(self._resting):
                self._resting = self._host(2 * size)
            self._filling, self._resting = self._resting, self._filling
            self._await_resting, self._used = self._mark(), 0
        self._used += size
        return self._filling[self._used - size : self._used]

    def _host(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self._is_cuda)

    def _mark(self) -> Callable[[], None]:
        """Return a wait for all that is queued now."""
        if not self._is_cuda:
            return lambda: None
        wait: Callable[[], None] = torch.cuda.current_stream(self.device).record_event().synchronize
        return wait


def _aligned(size: int) -> int:
    return max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT


def _starts(arrays: Sequence[Array]) -> list[int]:
    """Where each array begins in a message, and then where the message ends."""
    starts = [0]
    for array in arrays:
        starts.append(starts[-1] + _aligned(array.nbytes))
    return starts
