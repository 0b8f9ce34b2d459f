"""The backend's activations: tensors, or results whose launch waits for their reader.

A model calls one operation at a time. A launch that waits can take on the first part of the next call: a norm
adds the residual before it and quantises for the product after it. Each is launched at most once.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import inline
from ninelives.specs.rounding import round_up
from ninelives.weights.quantised import FP8_MAX, LEAST_INPUT_MAX

_FP8_MAX, _LEAST_INPUT_MAX = tl.constexpr(FP8_MAX), tl.constexpr(LEAST_INPUT_MAX)
_FP8_ROWS = 4  # libraries take FP8 rows only in multiples of this


class Fp8Rows(NamedTuple):
    """The inputs of an FP8 product. The rows past the real ones hold anything."""

    codes: Tensor  # [rows, width]
    scales: Tensor  # [groups, rows]


class Deferred(ABC):
    def __init__(self, device: Device, rows: int, width: int) -> None:
        self.shape = (rows, width)
        self._device = device
        self._values: Tensor | None = None

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def is_pending(self) -> bool:
        return self._values is None

    def values(self) -> Tensor:
        if self._values is None:
            self._values = self._compute()
        return self._values

    @abstractmethod
    def _compute(self) -> Tensor: ...


Rows = Tensor | Deferred


class Quantisable(Deferred):
    """Its kernel ends with `emit`, and so can write FP8 codes beside the values."""

    def __init__(self, device: Device, rows: int, width: int, run: int) -> None:
        """The kernel holds a row in runs of so many columns, and a group must lie within one."""
        super().__init__(device, rows, width)
        self._run = run
        self.fp8: dict[int, Fp8Rows] = {}

    def as_fp8(self, group: int) -> Fp8Rows | None:
        """Return None if it is too late for that, or the kernel cannot."""
        if self.is_pending and self._run % group == 0:
            (rows, width), empty = self.shape, self._device.empty
            padded = round_up(rows, _FP8_ROWS)
            fp8 = Fp8Rows(
                empty(padded, width, dtype=torch.float8_e4m3fn),
                empty(width // group, padded, dtype=torch.float32),
            )
            self._values, self.fp8[group] = self._fill(fp8, group), fp8
        return self.fp8.get(group)

    def _compute(self) -> Tensor:
        return self._fill(None, 0)

    def _fill(self, fp8: Fp8Rows | None, group: int) -> Tensor:
        out = self._output()
        codes, scales = fp8 or (None, None)
        scale_stride = 0 if codes is None else len(codes)
        self._launch(
            {"out": out, "codes": codes, "scales": scales, "scale_stride": scale_stride, "FP8_GROUP": group}
        )
        return self._device.empty(0) if out is None else out

    def _output(self) -> Tensor | None:
        return self._device.empty(*self.shape)

    @abstractmethod
    def _launch(self, outputs: dict[str, Any]) -> None:
        """`outputs` are the arguments that the kernel hands on to `emit`."""


class Sum(Deferred):
    """A product and its residual, which the next norm adds."""

    def __init__(self, device: Device, part: Tensor, residual: Tensor) -> None:
        super().__init__(device, *part.shape)
        self.part, self.residual = part, residual

    def settle(self) -> None:
        """Note that a launch has added the residual into `part`."""
        self._values = self.residual = self.part

    def _compute(self) -> Tensor:
        return self.part.add_(self.residual)


class Columns(Deferred):
    """Some columns of a matrix. Kernels that take `columns` read them where they lie."""

    def __init__(self, device: Device, source: Tensor, columns: Tensor) -> None:
        super().__init__(device, len(source), len(columns))
        self.source, self.columns = source, columns

    def _compute(self) -> Tensor:
        return self.source[:, self.columns].contiguous()


def tensor_of(device: Device, x: Rows) -> Tensor:
    """Return x as kernels take it, which is no copy for another kernel's result."""
    return x.values() if isinstance(x, Deferred) else x.to(device.dtype).contiguous()


def source_of(device: Device, x: Rows) -> tuple[Tensor, Tensor | None]:
    """Return a matrix, and the columns of it that x is, if not all."""
    return (x.source, x.columns) if isinstance(x, Columns) and x.is_pending else (tensor_of(device, x), None)


def optional_source_of(device: Device, x: Rows | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if x is None else source_of(device, x)


@inline
def load_columns(row: tl.tensor, columns: tl.tensor, places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Read in fp32 what `source_of` gives."""
    if columns is not None:
        places = tl.load(columns + places, mask, 0)
    return tl.load(row + places, mask, 0.0).to(tl.float32)


@inline
def emit(
    values: tl.tensor,
    rows: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    FP8_GROUP: tl.constexpr,
) -> None:
    """Store runs of a result. Run i is `counts[i]` columns of `rows[i]`, from `firsts[i]` on.

    Codes are made from the rounded values, so they do not depend on which launch makes them.
    """
    HEIGHT: tl.constexpr = values.shape[0]
    RUN: tl.constexpr = values.shape[1]
    lanes = tl.arange(0, RUN)[None, :]
    places, mask = (rows * width + firsts)[:, None] + lanes, lanes < counts[:, None]
    if out is not None:
        values = values.to(out.dtype.element_ty)
        tl.store(out + places, values, mask)
    if codes is not None:
        groups = tl.reshape(values.to(tl.float32), [HEIGHT, RUN // FP8_GROUP, FP8_GROUP])
        steps = tl.math.div_rn(tl.maximum(tl.max(tl.abs(groups), 2), _LEAST_INPUT_MAX), _FP8_MAX)
        scaled = tl.reshape(tl.math.div_rn(groups, steps[:, :, None]), [HEIGHT, RUN])
        tl.store(codes + places, scaled.to(tl.float8e4nv), mask)
        starts = tl.arange(0, RUN // FP8_GROUP)[None, :] * FP8_GROUP
        cells = ((firsts[:, None] + starts) // FP8_GROUP).to(tl.int64) * scale_stride + rows[:, None]
        tl.store(scales + cells, steps, starts < counts[:, None])
