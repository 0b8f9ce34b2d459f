"""The page pool, and the tables and launches of one step's attention."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import CacheShape, Span
from ninelives.kernels.triton.attention import attend_tiles, merge_splits, write_cells
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2
from ninelives.kernels.triton.spans import Extents, Table, cut, extents, offsets, table
from ninelives.kernels.triton.staging import pad

_SHORT_TOKENS = 16  # a span of no more has too few tiles to fill the chip, so its keys are split
_LEAST_SPLITS, _MOST_SPLITS = 4, 64  # even in a full batch, one long context must not run alone
_PROGRAMS_PER_PROCESSOR = 4
_WRITTEN_BLOCK, _MERGED_BLOCK = 1024, 128


class _Tiling(NamedTuple):
    tokens: int
    height: int
    keys: int
    warps: int
    stages: int


class _Pages(NamedTuple):
    """The spans' pages in use, end to end."""

    numbers: Table
    firsts: Ids


class KvCache:
    """`pool[layer]` is [pages, 2, page size, KV heads, head width], which FlashInfer calls NHD."""

    def __init__(self, device: Device, shape: CacheShape) -> None:
        self.shape = shape
        sizes = (shape.num_layers, shape.num_pages, 2, shape.page_size, shape.num_kv_heads, shape.head_dim)
        self.pool = device.zeros(*sizes, dtype=getattr(torch, shape.dtype))
        self._device = device
        self._group = shape.num_heads // shape.num_kv_heads
        self._tile_dim = next_power_of_2(shape.head_dim, LEAST_TILE)

    def attention(
        self, spans: Sequence[Span], *, skip_first: bool = False
    ) -> Callable[[int, Tensor], Tensor]:
        device, padding = self._device, self._device.stager.padding_for(spans)
        where, pages = extents(spans), self._pages(spans)
        is_short = where.counts <= (padding.span_tokens if padding else _SHORT_TOKENS)
        longest = padding.span_tokens if padding else int(where.counts.max(initial=1, where=is_short))
        short, long = self._short_tiling(longest), self._long_tiling()
        tiles = _tiles(where, pages, is_short, short.tokens)
        cells, short_tiles, long_tiles, numbers = device.stager.send_step(
            "attention",
            self._cells(where, pages),
            pad(tiles, padding.spans * cdiv(longest, short.tokens)) if padding else tiles,
            _tiles(where, pages, ~is_short, long.tokens)[::-1],  # the tiles with most keys start first
            pages.numbers,
            room=padding.spans * cdiv(padding.length, self.shape.page_size) + 1 if padding else 0,
        )
        allocate = device.zeros if padding and padding.tokens > 1 else device.empty  # no tile holds padding

        def attend(layer: int, qkv: Tensor) -> Tensor:
            qkv, pool = device.rows(qkv), self.pool[layer]
            out = allocate(len(qkv), self.shape.num_heads * self.shape.head_dim)
            self._write(qkv, cells, pool)
            if len(long_tiles):
                self._attend(qkv, pool, long_tiles, numbers, skip_first, long, out)
            if len(short_tiles):
                self._attend_split(qkv, pool, short_tiles, numbers, skip_first, short, out)
            return out

        return attend

    def writer(self, spans: Sequence[Span]) -> Callable[[int, Tensor], None]:
        stager = self._device.stager
        stager.padding_for(spans)
        (cells,) = stager.send_step("writer", self._cells(extents(spans), self._pages(spans)))
        return lambda layer, qkv: self._write(self._device.rows(qkv), cells, self.pool[layer])

    def zero(self, pages: Sequence[int]) -> None:
        self.pool.index_fill_(1, self._device.stager.send(np.array(pages, np.int64))[0], 0)

    def _pages(self, spans: Sequence[Span]) -> _Pages:
        used = [span.pages[: cdiv(span.end, self.shape.page_size)] for span in spans]
        # An empty tensor has no address, and a graph may be captured on a step without spans.
        numbers = np.concatenate([*used, [0]], dtype=np.int32)
        return _Pages(numbers, offsets(np.array([len(pages) for pages in used], np.int64)))

    def _cells(self, where: Extents, pages: _Pages) -> Table:
        """Where each row's key and value go, or -1 for a row of padding."""
        owners, ahead = cut(where.counts, 1)
        size = self.shape.page_size
        padding = self._device.stager.padding
        positions = where.starts[owners] + ahead
        cells = pages.numbers[pages.firsts[owners] + positions // size] * size + positions % size
        return pad(cells.astype(np.int32), padding.tokens if padding else len(cells), -1)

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

    def _write(self, qkv: Tensor, cells: Tensor, pool: Tensor) -> None:
        width = self.shape.num_kv_heads * self.shape.head_dim
        block = min(next_power_of_2(width), _WRITTEN_BLOCK)
        write_cells[len(cells), cdiv(width, block)](
            qkv, cells, pool, self._group * width, width, self.shape.page_size, block
        )

    def _attend(
        self,
        qkv: Tensor,
        pool: Tensor,
        tiles: Tensor,
        pages: Tensor,
        skip_first: bool,
        tiling: _Tiling,
        out: Tensor,
        weights: Tensor | None = None,
    ) -> None:
        shape, scale = self.shape, math.log2(math.e) / math.sqrt(self.shape.head_dim)
        attend_tiles[len(tiles), shape.num_kv_heads, 1 if weights is None else weights.shape[2]](
            *(qkv, pool, tiles, pages, out, weights, int(skip_first), tiling.tokens, scale),
            *(shape.num_kv_heads, self._group, shape.head_dim, shape.page_size),
            *(tiling.height, tiling.keys, self._tile_dim),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _attend_split(
        self,
        qkv: Tensor,
        pool: Tensor,
        tiles: Tensor,
        pages: Tensor,
        skip_first: bool,
        tiling: _Tiling,
        out: Tensor,
    ) -> None:
        device, heads, dim = self._device, self.shape.num_heads, self.shape.head_dim
        wanted = cdiv(_PROGRAMS_PER_PROCESSOR * device.chip.processors, len(tiles) * self.shape.num_kv_heads)
        splits, rows = min(max(wanted, _LEAST_SPLITS), _MOST_SPLITS), len(tiles) * tiling.tokens
        totals, weights = (device.empty(rows, heads, splits, last, dtype=torch.float32) for last in (dim, 2))
        self._attend(qkv, pool, tiles, pages, skip_first, tiling, totals, weights)
        block = min(self._tile_dim, _MERGED_BLOCK)
        merge_splits[rows, heads, cdiv(dim, block)](
            totals, weights, tiles, out, tiling.tokens, splits, heads, dim, tiling.keys, _MOST_SPLITS, block
        )


def _tiles(where: Extents, pages: _Pages, chosen: NDArray[np.bool_], size: int) -> Table:
    owners, ahead = cut(where.counts * chosen, size)
    counts = np.minimum(where.counts[owners] - ahead, size)
    return table(where.rows[owners] + ahead, counts, where.starts[owners] + ahead, pages.firsts[owners])
