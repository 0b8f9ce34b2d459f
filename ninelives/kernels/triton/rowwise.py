"""Norms, rope, gates and the fault check, which treat each row alone."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ninelives.kernels.interface import Floats
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import cdiv, kernel, next_power_of_2, sigmoid
from ninelives.kernels.triton.staging import pad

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
    angles: tl.tensor,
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
    cos = tl.load(angles + row * 2 * PAIRS + pairs, pairs < PAIRS, 0.0)
    sin = tl.load(angles + (row * 2 + 1) * PAIRS + pairs, pairs < PAIRS, 0.0)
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
def flag_finite(x: tl.tensor, flags: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    sound = tl.full([BLOCK], 1, tl.int32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(x + row * width + columns, columns < width, 0.0).to(tl.float32)
        sound &= (tl.abs(values) < float("inf")).to(tl.int32)
    tl.store(flags + row, tl.min(sound, 0))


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
            *(x, out, self._gains, x.shape[1], self._eps, heads, dim, tile, next_power_of_2(dim)),
            num_warps=8 if dim > 2 * _BLOCK else 4,
        )
        return out


class Rotation:
    def __init__(self, device: Device, cos: Floats, sin: Floats, heads: int, head_dim: int) -> None:
        angles, padding = np.concatenate([cos, sin], 1, dtype=np.float32), device.stager.padding
        self._device = device
        (self._angles,) = device.stager.send_step("rope", pad(angles, padding.tokens) if padding else angles)
        self._heads = heads
        self._head_dim = head_dim

    def __call__(self, x: Tensor) -> Tensor:
        x, pairs = self._device.rows(x), self._angles.shape[1] // 2
        tile = _heads_in_tile(self._heads, pairs)
        rotate[len(x), cdiv(self._heads, tile)](
            x, self._angles, x.shape[1], self._heads, self._head_dim, pairs, tile, next_power_of_2(pairs)
        )
        return x


def sigmoid_gate(device: Device, x: Tensor, gates: Tensor) -> Tensor:
    out, (rows, width) = device.empty(*x.shape), x.shape
    gate_rows[rows, cdiv(width, _BLOCK)](
        device.rows(x), device.rows(gates), out, width, gates.shape[1] == 1, _BLOCK
    )
    return out


def finite_rows(device: Device, x: Tensor) -> Tensor:
    flags = device.empty(len(x), dtype=torch.uint8)
    flag_finite[len(x),](x.contiguous(), flags, x.shape[1], _BLOCK)
    return flags.view(torch.bool)


def _heads_in_tile(heads: int, dim: int) -> int:
    return min(next_power_of_2(heads), max(_BLOCK // next_power_of_2(dim), 1))
