"""What lies between the q/k/v projection and attention, in one launch: norms, rope and the KV write."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, RopeAxes
from ninelives.kernels.interface import AttentionOptions, Floats
from ninelives.kernels.triton.activations import Deferred, Rows, load_columns, source_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.kv_codes import encode
from ninelives.kernels.triton.language import kernel, next_power_of_2
from ninelives.specs.rounding import cdiv

_BLOCK = 512  # values of one program


@kernel("table_width", "rope_positions", "rope_offsets")
def prepare_heads(
    x: tl.tensor,
    columns: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    rope_positions: tl.tensor,
    rope_offsets: tl.tensor,
    pair_axes: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    seats: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    WIDTH: tl.constexpr,
    KEPT: tl.constexpr,
    DIM: tl.constexpr,
    NORMED: tl.constexpr,
    ROTATED: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """The first KEPT columns go to `out`. With a pool, the others are keys and then values, and go there.

    With scales, the pool is of FP8 codes.
    """
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, TILE_DIM)[None, :]
    heads = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    places = heads * DIM + dims
    inside = (dims < DIM) & (places < WIDTH)
    values = load_columns(x + row * stride, columns, places, inside)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps)
        scale = tl.where(heads < NORMED, scale, 1.0)
        values = values * scale * tl.load(gains + places, inside & (heads < NORMED), 1.0)
    if angles is not None:
        turns, is_first = inside & (heads < ROTATED) & (dims < 2 * PAIRS), dims < PAIRS
        partners = places + (1 - 2 * (dims // PAIRS)) * PAIRS
        others = load_columns(x + row * stride, columns, partners, turns)
        if gains is not None:
            others = others * scale * tl.load(gains + partners, turns & (heads < NORMED), 1.0)
        turned_to = tl.load(rope_positions + row)
        if rope_offsets is not None:
            turned_to = turned_to + tl.load(rope_offsets + 3 * row + tl.load(pair_axes + dims % PAIRS))
        own = angles + tl.maximum(turned_to, 0).to(tl.int64) * 2 * PAIRS + dims % PAIRS
        cos, sin = tl.load(own), tl.load(own + PAIRS)
        values = tl.where(turns, values * cos + others * tl.where(is_first, -sin, sin), values)
    tl.store(out + row * KEPT + places, values, inside & (places < KEPT))
    if pool is not None:
        CELL: tl.constexpr = (WIDTH - KEPT) // 2
        position = tl.load(positions + row)
        seat = tl.load(seats + tl.load(token_rows + row), position >= 0, 0).to(tl.int64)
        page = tl.load(page_table + seat * table_width + position // PAGE, position >= 0, 0).to(tl.int64)
        halves = (heads * DIM >= KEPT + CELL).to(tl.int32)
        cells = ((page * 2 + halves) * PAGE + position % PAGE - halves) * CELL + places - KEPT
        if k_scale is not None:
            values = encode(tl.math.div_rn(values, tl.where(halves == 0, k_scale, v_scale)))
        tl.store(pool + cells, values, inside & (places >= tl.where(position >= 0, KEPT, WIDTH)))


_NO_POOL = dict.fromkeys(("pool", "page_table", "seats", "token_rows", "positions", "k_scale", "v_scale")) | {
    "table_width": 0,
    "PAGE": 0,
}


@dataclass(frozen=True, slots=True)
class _Steps:
    """What is still to be done to the heads of x, in this order."""

    x: Tensor
    columns: Tensor | None
    head_dim: int
    gains: Tensor | None = None  # [normed heads, head_dim]
    eps: float = 0.0
    angles: Tensor | None = None
    positions: Tensor | None = None
    axes: RopeAxes | None = None
    rotated: int = 0

    @property
    def width(self) -> int:
        return self.x.shape[1] if self.columns is None else len(self.columns)

    def launch(self, out: Tensor, cells: Mapping[str, Any]) -> Tensor:
        """`cells` are the kernel's arguments that say where keys and values go."""
        heads, tile_dim = cdiv(self.width, self.head_dim), next_power_of_2(self.head_dim)
        tile = min(next_power_of_2(heads), max(_BLOCK // tile_dim, 1))
        prepare_heads[len(out), cdiv(heads, tile)](
            x=self.x,
            columns=self.columns,
            gains=self.gains,
            angles=self.angles,
            rope_positions=self.positions,
            rope_offsets=self.axes.offsets if self.axes else None,
            pair_axes=self.axes.of_pairs if self.axes else None,
            out=out,
            stride=self.x.shape[1],
            eps=self.eps,
            WIDTH=self.width,
            KEPT=out.shape[1],
            DIM=self.head_dim,
            NORMED=0 if self.gains is None else len(self.gains),
            ROTATED=self.rotated,
            PAIRS=0 if self.angles is None else self.angles.shape[1] // 2,
            TILE_HEADS=tile,
            TILE_DIM=tile_dim,
            **cells,
        )
        return out


class _Heads(Deferred):
    def __init__(self, device: Device, steps: _Steps) -> None:
        super().__init__(device, len(steps.x), steps.width)
        self.steps = steps

    def _compute(self) -> Tensor:
        return self.steps.launch(self._device.empty(*self.shape), _NO_POOL)


class HeadNorm:
    """An RMS norm of each row's first heads."""

    def __init__(self, device: Device, gains: Floats, eps: float) -> None:
        self._device = device
        self._gains = device.constant(gains.astype(np.float32))
        self._eps = float(eps)

    def __call__(self, x: Rows) -> Rows:
        steps = _Steps(*source_of(self._device, x), self._gains.shape[1], self._gains, self._eps)
        return _Heads(self._device, steps)


def rotated(
    device: Device,
    x: Rows,
    positions: Tensor,
    table: Tensor,
    heads: int,
    head_dim: int,
    axes: RopeAxes | None,
) -> Rows:
    steps = _steps_of(device, x, head_dim)
    if steps.angles is not None:
        steps = _Steps(*source_of(device, x), head_dim)
    return _Heads(device, replace(steps, angles=table, positions=positions, axes=axes, rotated=heads))


def store(
    device: Device, qkv: Rows, pool: Tensor, batch: ForwardBatch, table: Tensor, options: AttentionOptions
) -> Tensor:
    """Write the keys and values to a layer of the pool, by a page table, and return the queries."""
    (*_, page_size, kv_heads, head_dim), is_fp8 = pool.shape, pool.dtype == torch.float8_e4m3fn
    queries = device.empty(len(qkv), qkv.shape[1] - 2 * kv_heads * head_dim)
    cells = {
        "pool": pool.view(torch.uint8) if is_fp8 else pool,
        "page_table": table,
        "seats": batch.inputs.seats,
        "token_rows": batch.inputs.token_rows,
        "positions": batch.positions,
        "k_scale": float(options.k_scale) if is_fp8 else None,
        "v_scale": float(options.v_scale) if is_fp8 else None,
        "table_width": table.shape[1],
        "PAGE": page_size,
    }
    return _steps_of(device, qkv, head_dim).launch(queries, cells)


def _steps_of(device: Device, x: Rows, head_dim: int) -> _Steps:
    if isinstance(x, _Heads) and x.is_pending and x.steps.head_dim == head_dim:
        return x.steps
    return _Steps(*source_of(device, x), head_dim)
