"""The page pool, and the tables and launches of one step's attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, Ints, split_rows, tile_counts
from ninelives.kernels.checksums import Labels
from ninelives.kernels.interface import Allocate, CacheShape
from ninelives.kernels.triton.attention import attend_tiles, gather_pages, merge_splits, write_cells
from ninelives.kernels.triton.checksums import read_cell_labels, write_cell_checksums
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2

_SHORT_TOKENS = 16  # a row of no more has too few tiles to fill the chip, so its keys are split
_LEAST_SPLITS, _MOST_SPLITS = 4, 64  # even in a full batch, one long context must not run alone
_PROGRAMS_PER_PROCESSOR = 4
_WRITTEN_BLOCK, _MERGED_BLOCK = 1024, 128
_HASHED_HALVES = 8192  # at a time, by one program


class _Tiling(NamedTuple):
    tokens: int
    height: int
    keys: int
    warps: int
    stages: int


class _Launch(NamedTuple):
    tiling: _Tiling
    tiles: Tensor
    is_split: bool


class KvCache:
    """`pool[layer]` is [pages, 2, page size, KV heads, head width], which FlashInfer calls NHD."""

    def __init__(self, device: Device, shape: CacheShape, allocate: Allocate | None) -> None:
        self.shape = shape
        sizes = (shape.num_layers, shape.num_pages, 2, shape.page_size, shape.num_kv_heads, shape.head_dim)
        self.pool = device.pool(allocate, *sizes, dtype=getattr(torch, shape.dtype))
        self._checksums = device.pool(allocate, shape.num_pages, shape.page_size, dtype=torch.int32)
        self._device = device
        self._group = shape.num_heads // shape.num_kv_heads
        self._tile_dim = next_power_of_2(shape.head_dim, LEAST_TILE)

    def plan(self, batch: ForwardBatch) -> None:
        """A decode step's tiles follow from its shape, and so are sent once."""
        if self in batch.plans:
            return
        counts = tile_counts(batch)
        is_short = counts <= (batch.shape.longest if batch.shape.is_decode else _SHORT_TOKENS)
        short, long = self._short_tiling(int(counts.max(initial=1, where=is_short))), self._long_tiling()
        tables = (
            (long, split_rows(counts * ~is_short, long.tokens)[::-1]),  # those with most keys start first
            (short, split_rows(counts * is_short, short.tokens)),
        )
        send = self._device.stager.send
        batch.plans[self] = [
            _Launch(tiling, send(tiles), tiling is short) for tiling, tiles in tables if len(tiles)
        ]

    def attend(
        self, batch: ForwardBatch, layer: int, qkv: Tensor, scale: float, *, skip_first: bool = False
    ) -> Tensor:
        device, heads, dim = self._device, self.shape.num_heads, self.shape.head_dim
        qkv = device.rows(qkv)
        out = (device.zeros if batch.shape.is_padded and len(qkv) > 1 else device.empty)(
            len(qkv), heads * dim
        )
        self.store(batch, layer, qkv)
        for tiling, tiles, is_split in batch.plans[self]:
            splits, rows = self._splits(len(tiles)) if is_split else 1, len(tiles) * tiling.tokens
            totals, weights = out, None
            if is_split:
                totals, weights = (
                    device.empty(rows, heads, splits, last, dtype=torch.float32) for last in (dim, 2)
                )
            shared = {
                "tiles": tiles,
                "query_starts": batch.inputs.query_starts,
                "starts": batch.outputs.starts,
                "counts": batch.counts,
                "weights": weights,
                "tile_tokens": tiling.tokens,
                "DIM": dim,
                "KEYS": tiling.keys,
            }
            attend_tiles[len(tiles), self.shape.num_kv_heads, splits](
                qkv=qkv,
                pool=self.pool[layer],
                seats=batch.inputs.seats,
                page_table=batch.leases.page_table,
                table_width=batch.leases.page_table.shape[1],
                out=totals,
                first_key=int(skip_first),
                scale=math.log2(math.e) * scale,
                KV_HEADS=self.shape.num_kv_heads,
                GROUP=self._group,
                PAGE=self.shape.page_size,
                HEIGHT=tiling.height,
                TILE_DIM=self._tile_dim,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                **shared,
            )
            if is_split:
                block = min(self._tile_dim, _MERGED_BLOCK)
                merge_splits[rows, heads, cdiv(dim, block)](
                    totals=totals,
                    out=out,
                    splits=splits,
                    HEADS=heads,
                    TILE_SPLITS=_MOST_SPLITS,
                    TILE_DIM=block,
                    **shared,
                )
        return out

    def store(self, batch: ForwardBatch, layer: int, qkv: Tensor) -> None:
        width = self.shape.num_kv_heads * self.shape.head_dim
        block = min(next_power_of_2(width), _WRITTEN_BLOCK)
        write_cells[len(qkv), cdiv(width, block)](
            qkv=self._device.rows(qkv),
            pool=self.pool[layer],
            page_table=batch.leases.page_table,
            seats=batch.inputs.seats,
            token_rows=batch.inputs.token_rows,
            positions=batch.positions,
            table_width=batch.leases.page_table.shape[1],
            QUERIES=self._group * width,
            WIDTH=width,
            PAGE=self.shape.page_size,
            BLOCK=block,
        )

    def list_pages(self, batch: ForwardBatch, bounds: Ints) -> Tensor:
        """Lay the rows' first pages end to end, each row's between its bounds, as FlashInfer takes them."""
        table = batch.leases.page_table
        pages = self._device.empty(int(bounds[-1]), dtype=table.dtype)
        gather_pages[batch.shape.rows,](
            page_table=table,
            seats=batch.inputs.seats,
            bounds=self._device.stager.send(bounds),
            pages=pages,
            table_width=table.shape[1],
            BLOCK=_WRITTEN_BLOCK,
        )
        return pages

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        self.pool[:, :, :, first_cell:].index_fill_(1, self._device.stager.send(np.array(pages, np.int64)), 0)

    def write_checksums(self, batch: ForwardBatch) -> None:
        write_cell_checksums[batch.shape.tokens,](
            page_table=batch.leases.page_table,
            seats=batch.inputs.seats,
            token_rows=batch.inputs.token_rows,
            tokens=batch.tokens,
            positions=batch.positions,
            table_width=batch.leases.page_table.shape[1],
            **self._hashing(),
        )

    def read_labels(self, pages: Sequence[int]) -> Labels:
        stager, labels = (
            self._device.stager,
            self._device.empty(len(pages), self.shape.page_size, dtype=torch.int32),
        )
        numbers = stager.send(np.array(pages, np.int32))
        read_cell_labels[labels.numel(),](pages=numbers, labels=labels, **self._hashing())
        return stager.fetch(labels).wait()[0].view(np.uint32)

    def _hashing(self) -> dict[str, object]:
        shape, halves = self.shape, self.pool.view(torch.int16)
        width = shape.num_kv_heads * halves.shape[-1]
        block = min(next_power_of_2(width), _WRITTEN_BLOCK)
        return {
            "pool": halves,
            "sums": self._checksums,
            "num_pages": shape.num_pages,
            "LAYERS": shape.num_layers,
            "WIDTH": width,
            "PAGE": shape.page_size,
            "HEIGHT": min(next_power_of_2(2 * shape.num_layers), _HASHED_HALVES // block),
            "BLOCK": block,
            "num_warps": 8,
        }

    def _splits(self, tiles: int) -> int:
        wanted = cdiv(_PROGRAMS_PER_PROCESSOR * self._device.chip.processors, tiles * self.shape.num_kv_heads)
        return min(max(wanted, _LEAST_SPLITS), _MOST_SPLITS)

    def _short_tiling(self, longest: int) -> _Tiling:
        height = max(
            min(next_power_of_2(longest * self._group, LEAST_TILE), 2 * LEAST_TILE),
            next_power_of_2(self._group),
        )
        return _Tiling(min(height // self._group, longest), height, self._keys_in_block(), 4, self._stages())

    def _long_tiling(self) -> _Tiling:
        """A tile's fp32 sums must fit the registers."""
        is_narrow = self._device.dtype.itemsize == 2
        height = max(
            (128 if self._tile_dim <= 128 else 64) if is_narrow else 32, next_power_of_2(self._group)
        )
        return _Tiling(height // self._group, height, self._keys_in_block(), 8, self._stages())

    def _keys_in_block(self) -> int:
        """As many as make 16 KiB."""
        return min(max((16 << 10) // (self._tile_dim * self._device.dtype.itemsize), LEAST_TILE), 64)

    def _stages(self) -> int:
        return 3 if self._device.chip.shared_bytes > 128 << 10 else 2
