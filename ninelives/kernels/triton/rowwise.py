"""Norms, gates, activations and copies, which treat each row alone."""

from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor

from ninelives.errors import InvariantError
from ninelives.kernels.interface import Floats
from ninelives.kernels.triton.activations import (
    Fp8Rows,
    Quantisable,
    Rows,
    Sum,
    emit,
    load_columns,
    optional_source_of,
    tensor_of,
)
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import activate, kernel, next_power_of_2, sigmoid
from ninelives.specs.model import Activation
from ninelives.specs.rounding import cdiv

_BLOCK = 1024  # values of one program


@kernel("scale_stride")
def normalise(
    x: tl.tensor,
    residual: tl.tensor,
    gains: tl.tensor,
    biases: tl.tensor,
    add: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    FP8_GROUP: tl.constexpr,
) -> None:
    """With a `residual`, x becomes their sum, and that is normed as it is stored.

    With `biases` it is a layer norm. The result is (norm + add) · factor, with whichever of those are given.
    """
    one = tl.full([1], 0, tl.int32)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)[None, :]
    places, inside = row * WIDTH + columns, columns < WIDTH
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if residual is not None:
        total = (values + tl.load(residual + places, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.debug_barrier()
        tl.store(x + places, total, inside)
        values = total.to(tl.float32)
    if biases is not None:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    values = values * scale[:, None] * tl.load(gains + columns, inside, 0.0)
    if biases is not None:
        values += tl.load(biases + columns, inside, 0.0)
    if add is not None:
        values += tl.load(add + places, inside, 0.0).to(tl.float32)
    if factor is not None:
        values *= factor
    emit(values, row + one, one, WIDTH + one, WIDTH, out, codes, scales, scale_stride, FP8_GROUP)


@kernel("scale_stride")
def scale_values(
    x: tl.tensor,
    gates: tl.tensor,
    gate_columns: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    width: tl.tensor,
    gate_stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    IS_SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
    FP8_GROUP: tl.constexpr,
) -> None:
    """With an ACTIVATION, x is [gate | up]. With neither that nor `gates`, it is only quantised."""
    one, first = tl.full([1], 0, tl.int32), tl.program_id(1) * BLOCK
    row, columns = tl.program_id(0).to(tl.int64), first + tl.arange(0, BLOCK)[None, :]
    inside = columns < width
    if ACTIVATION is None:
        values = tl.load(x + row * width + columns, inside, 0.0).to(tl.float32)
    else:
        both = x + row * 2 * width + columns
        gate = tl.load(both, inside, 0.0).to(tl.float32)
        values = activate(gate, tl.load(both + width, inside, 0.0).to(tl.float32), ACTIVATION)
    if gates is not None:
        places = 0 * columns if IS_SHARED else columns
        values *= sigmoid(load_columns(gates + row * gate_stride, gate_columns, places, inside))
    emit(
        values,
        row + one,
        first + one,
        width - first + one,
        width,
        out,
        codes,
        scales,
        scale_stride,
        FP8_GROUP,
    )


@kernel()
def copy_rows(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    IS_SCATTER: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    other = tl.load(rows + own).to(tl.int64)
    if IS_SCATTER:
        inside = columns < tl.where(other >= 0, width, 0)
        tl.store(target + other * width + columns, tl.load(source + own * width + columns, inside), inside)
    else:
        values = tl.load(source + tl.maximum(other, 0) * width + columns, columns < width)
        tl.store(target + own * width + columns, values, columns < width)


class Norm:
    """An RMS norm of whole rows, or with biases a layer norm."""

    def __init__(self, device: Device, gains: Floats, eps: float, biases: Floats | None = None) -> None:
        self._device = device
        self.gains = device.constant(gains.astype(np.float32))
        self.biases = None if biases is None else device.constant(biases.astype(np.float32))
        self.eps = float(eps)

    def __call__(self, x: Rows) -> Rows:
        return Normed(self._device, x, self)


class Normed(Quantisable):
    def __init__(
        self, device: Device, x: Rows, norm: Norm, add: Tensor | None = None, factor: float | None = None
    ) -> None:
        super().__init__(device, len(x), len(norm.gains), run=len(norm.gains))
        self._x, self._norm, self._add, self._factor = x, norm, add, factor

    def scaled(self, factor: float, add: Tensor | None) -> "Normed | None":
        """Return (this + add) · factor, if the same launch can still do that."""
        if not self.is_pending or self._factor is not None:
            return None
        return Normed(self._device, self._x, self._norm, add, float(factor))

    def _launch(self, outputs: dict[str, Any]) -> None:
        x, (rows, width), residual = self._x, self.shape, None
        if isinstance(x, Sum) and x.is_pending:
            residual = x.residual
            x.settle()
        normalise[rows,](
            x=tensor_of(self._device, x),
            residual=residual,
            gains=self._norm.gains,
            biases=self._norm.biases,
            add=self._add,
            factor=self._factor,
            eps=self._norm.eps,
            WIDTH=width,
            TILE=next_power_of_2(width),
            num_warps=8 if width > 2 * _BLOCK else 4,
            **outputs,
        )


class Scaled(Quantisable):
    """x times the sigmoid of `gates`, or with an activation, the product of x's halves."""

    def __init__(
        self, device: Device, x: Tensor, *, gates: Rows | None = None, activation: Activation | None = None
    ) -> None:
        super().__init__(device, len(x), x.shape[1] // (2 if activation else 1), run=_BLOCK)
        self._x, self._activation = x, activation
        self._gates, self._gate_columns = optional_source_of(device, gates)
        self._is_shared = gates is not None and gates.shape[1] == 1

    def _launch(self, outputs: dict[str, Any]) -> None:
        rows, width = self.shape
        scale_values[rows, cdiv(width, _BLOCK)](
            x=self._x,
            gates=self._gates,
            gate_columns=self._gate_columns,
            width=width,
            gate_stride=0 if self._gates is None else self._gates.shape[1],
            ACTIVATION=self._activation,
            IS_SHARED=self._is_shared,
            BLOCK=_BLOCK,
            **outputs,
        )


class _CodesOnly(Scaled):
    def _output(self) -> None:
        return None


def fp8_of(device: Device, x: Rows, group: int) -> Fp8Rows:
    """Quantise x in the launch that computes it, or else in one of its own."""
    fp8 = x.as_fp8(group) if isinstance(x, Quantisable) else None
    if not (fp8 := fp8 or _CodesOnly(device, tensor_of(device, x)).as_fp8(group)):
        raise InvariantError(f"inputs cannot be quantised in groups of {group}")
    if isinstance(x, Quantisable):
        x.fp8[group] = fp8
    return fp8


def copy(source: Tensor, target: Tensor, rows: Tensor, *, is_scatter: bool) -> Tensor:
    """`rows` are places in the target if it `is_scatter`, and else in the source."""
    width = source.shape[1]
    copy_rows[len(rows), cdiv(width, _BLOCK)](
        source=source.contiguous(), target=target, rows=rows, width=width, IS_SCATTER=is_scatter, BLOCK=_BLOCK
    )
    return target
