"""Activations, scales, soft caps and clamps, which treat each value alone."""

import math
from typing import Any, Literal

import triton.language as tl

from ninelives.kernels.triton.activations import (
    Quantisable,
    Rows,
    emit,
    load_columns,
    optional_source_of,
    source_of,
)
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import activate, kernel, tanh
from ninelives.specs.model import Activation
from ninelives.specs.rounding import cdiv

_BLOCK = 1024  # values of one program
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))


@kernel("scale_stride")
def map_values(
    x: tl.tensor,
    x_columns: tl.tensor,
    other: tl.tensor,
    other_columns: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    other_stride: tl.tensor,
    constant: tl.tensor,
    low: tl.tensor,
    OPERATION: tl.constexpr,
    BLOCK: tl.constexpr,
    FP8_GROUP: tl.constexpr,
) -> None:
    one, first = tl.full([1], 0, tl.int32), tl.program_id(1) * BLOCK
    row, columns = tl.program_id(0).to(tl.int64), first + tl.arange(0, BLOCK)[None, :]
    values = load_columns(x + row * x_stride, x_columns, columns, columns < width)
    if other is not None:
        others = load_columns(other + row * other_stride, other_columns, columns, columns < width)
    if OPERATION == "scale":
        if other is not None:
            values += others
        values *= constant
    elif OPERATION == "soft_cap":
        values = tanh(values / constant) * constant
    elif OPERATION == "clamp":  # NaN fails each comparison, and so stays
        values = tl.where(values > constant, constant, tl.where(values < low, low, values))
    elif OPERATION == "gelu":
        values *= 0.5 + 0.5 * tl.math.erf(values * _SQRT_HALF)
    elif other is None:
        values = activate(values, 1.0, OPERATION)
    else:
        values = activate(values, others, OPERATION)
    counts = width - first + one
    emit(values, row + one, first + one, counts, width, out, codes, scales, scale_stride, FP8_GROUP)


class Mapped(Quantisable):
    """(x + other) · constant, a soft cap of x, x held between `low` and the constant, or an activation.

    An activation is of the gate x, times the up `other` if there is one. Nothing is overwritten, since a
    launch that is still deferred may read x.
    """

    def __init__(
        self,
        device: Device,
        operation: Literal["scale", "soft_cap", "clamp", "gelu", Activation],
        x: Rows,
        other: Rows | None = None,
        constant: float = 1.0,
        low: float = 0.0,
    ) -> None:
        super().__init__(device, len(x), x.shape[1], run=_BLOCK)
        self._operation, self._constant, self._low = operation, float(constant), float(low)
        self._x, self._x_columns = source_of(device, x)
        self._other, self._other_columns = optional_source_of(device, other)

    def _launch(self, outputs: dict[str, Any]) -> None:
        rows, width = self.shape
        map_values[rows, cdiv(width, _BLOCK)](
            x=self._x,
            x_columns=self._x_columns,
            other=self._other,
            other_columns=self._other_columns,
            width=width,
            x_stride=self._x.shape[1],
            other_stride=0 if self._other is None else self._other.shape[1],
            constant=self._constant,
            low=self._low,
            OPERATION=self._operation,
            BLOCK=_BLOCK,
            **outputs,
        )
