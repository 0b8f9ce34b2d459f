"""Norms, rope, gates and copies, which treat each row alone."""

import numpy as np
import triton.language as tl
from torch import Tensor

from ninelives.kernels.interface import Floats
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import cdiv, kernel, next_power_of_2, sigmoid

_BLOCK = 1024  # values of one program


@kernel()
def normalise(
    x: tl.tensor,
    out: tl.tensor,
    gains: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * stride
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    dims = tl.arange(0, TILE_DIM)[None, :]
    places, inside = heads * DIM + dims, (heads < HEADS) & (dims < DIM)
    values = tl.load(x + row + places, inside, 0.0).to(tl.float32)
    gain = tl.load(gains + places, inside, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)
    tl.debug_barrier()
    tl.store(out + row + places, values * scale[:, None] * gain, inside)


@kernel()
def rotate(
    x: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    stride: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    angles = table + tl.maximum(tl.load(positions + row), 0).to(tl.int64) * 2 * PAIRS
    cos = tl.load(angles + pairs, pairs < PAIRS, 0.0)
    sin = tl.load(angles + PAIRS + pairs, pairs < PAIRS, 0.0)
    firsts, inside = x + row * stride + heads * DIM + pairs, (heads < HEADS) & (pairs < PAIRS)
    a = tl.load(firsts, inside, 0.0).to(tl.float32)
    b = tl.load(firsts + PAIRS, inside, 0.0).to(tl.float32)
    tl.debug_barrier()
    tl.store(firsts, a * cos - b * sin, inside)
    tl.store(firsts + PAIRS, b * cos + a * sin, inside)


@kernel()
def gate_rows(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    IS_SHARED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row * width + columns, columns < width
    gate = tl.load(gates + row) if IS_SHARED else tl.load(gates + places, inside, 0.0)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, values * sigmoid(gate.to(tl.float32)), inside)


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
    """An RMS norm of each row's first heads. A norm of whole rows has one head, and keeps its input."""

    def __init__(self, device: Device, gains: Floats, eps: float, *, in_place: bool) -> None:
        self._device = device
        self._gains = device.constant(gains.astype(np.float32))
        self._eps = float(eps)
        self._in_place = in_place

    def __call__(self, x: Tensor) -> Tensor:
        x, (heads, dim) = self._device.rows(x), self._gains.shape
        out, tile = x if self._in_place else self._device.empty(*x.shape), _heads_in_tile(heads, dim)
        normalise[len(x), cdiv(heads, tile)](
            x=x,
            out=out,
            gains=self._gains,
            stride=x.shape[1],
            eps=self._eps,
            HEADS=heads,
            DIM=dim,
            TILE_HEADS=tile,
            TILE_DIM=next_power_of_2(dim),
            num_warps=8 if dim > 2 * _BLOCK else 4,
        )
        return out


def rope(x: Tensor, positions: Tensor, table: Tensor, heads: int, head_dim: int) -> Tensor:
    pairs = table.shape[1] // 2
    tile = _heads_in_tile(heads, pairs)
    rotate[len(x), cdiv(heads, tile)](
        x=x,
        positions=positions,
        table=table,
        stride=x.shape[1],
        HEADS=heads,
        DIM=head_dim,
        PAIRS=pairs,
        TILE_HEADS=tile,
        TILE_PAIRS=next_power_of_2(pairs),
    )
    return x


def sigmoid_gate(device: Device, x: Tensor, gates: Tensor) -> Tensor:
    out, (rows, width) = device.empty(*x.shape), x.shape
    gate_rows[rows, cdiv(width, _BLOCK)](
        x=device.rows(x),
        gates=device.rows(gates),
        out=out,
        width=width,
        IS_SHARED=gates.shape[1] == 1,
        BLOCK=_BLOCK,
    )
    return out


def copy(source: Tensor, target: Tensor, rows: Tensor, *, is_scatter: bool) -> Tensor:
    """`rows` are places in the target if it `is_scatter`, and else in the source."""
    width = source.shape[1]
    copy_rows[len(rows), cdiv(width, _BLOCK)](
        source=source.contiguous(), target=target, rows=rows, width=width, IS_SCATTER=is_scatter, BLOCK=_BLOCK
    )
    return target


def _heads_in_tile(heads: int, dim: int) -> int:
    return min(next_power_of_2(heads), max(_BLOCK // next_power_of_2(dim), 1))
