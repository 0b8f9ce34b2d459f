"""The paged KV pool. A page is [layer][head], with keys as [dim][token], then values as [token][dim]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ninelives.kernels.batch import ForwardBatch, Ints, split_rows, tile_counts
from ninelives.kernels.checksums import Labels
from ninelives.kernels.cpu.encoding import (
    ATTEND,
    FP8,
    FP8_GAIN,
    KINDS,
    PAGE_TABLE,
    PAIRS,
    READ_LABELS,
    SLACK,
    STORE_KV,
    TILE_TOKENS,
    WINDOW_TABLE,
    WRITE_CHECKSUMS,
    float_bits,
    padded,
)
from ninelives.kernels.cpu.recordings import describe
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.interface import Allocate, AttentionOptions, CacheShape
from ninelives.kernels.memory import use_huge_pages
from ninelives.specs.model import KV_BYTES

_TABLE_BYTES = 1024  # of scratch, for a tile's addresses and sums


class _Plan(NamedTuple):
    tiles: Ints  # in the order of the rows
    table: Ints  # the stride of the scores, then the tiles in the order in which they run
    words: tuple[int, ...]  # those that storing and attending share


class PagedCache:
    def __init__(self, stream: Stream, shape: CacheShape, allocate: Allocate) -> None:
        self._stream = stream
        self._shape = shape
        is_paired = stream.uses_pairs and shape.dtype == "bfloat16" and shape.head_dim % 2 == 0
        self._kind = PAIRS if is_paired else KINDS[shape.dtype]
        self._table = WINDOW_TABLE if shape.window else PAGE_TABLE
        size = KV_BYTES[shape.dtype]
        self._layer_bytes = 2 * shape.num_kv_heads * shape.head_dim * shape.page_size * size
        self._page_bytes = shape.num_layers * self._layer_bytes
        self._pool = allocate(shape.num_pages * self._page_bytes + 4 * SLACK)
        self._address = self._pool.ctypes.data
        self._checksums = allocate(4 * shape.num_pages * shape.page_size)
        sizes = (shape.num_layers * shape.num_kv_heads, shape.page_size, shape.head_dim, size)
        self._layout = stream.hold_for_good(
            np.array([self._address, self._checksums.ctypes.data, *sizes], np.int64)
        )
        stream.need_scratch(4 * self._layer_bytes // shape.num_kv_heads)

    def plan(self, batch: ForwardBatch) -> None:
        stream, shape, host = self._stream, self._shape, batch.host
        if self not in batch.plans:
            tiles = split_rows(tile_counts(batch), TILE_TOKENS)
            table = np.zeros((1 + len(tiles), 2), np.int32)
            words = (
                len(tiles) * shape.num_kv_heads, describe(batch, stream), table.ctypes.data, len(tiles),
                self._kind, self._page_bytes, shape.page_size, shape.num_heads, shape.num_kv_heads,
                shape.head_dim, self._table,
            )  # fmt: skip
            batch.plans[self] = _Plan(tiles, table, words)
        tiles, table, _ = batch.plans[self]
        # A tile's scores cover its tokens' windows, and begin up to two vectors before them. Those of a span
        # may reach to the row's end.
        most, ahead = int(host.reaches.max()), max(TILE_TOKENS, batch.shape.longest)
        scores = min(most, shape.window + ahead + SLACK) if shape.window else most
        table[0] = scores_stride = padded(scores + SLACK)
        # Leases that share a prefix become neighbours, so that a head's pages come from memory only once.
        first_pages = batch.leases.table_for(shape.window)[host.seats[tiles[:, 0]], 0]
        table[1:] = tiles[first_pages.argsort(kind="stable")]
        row_floats = scores_stride + 2 * padded(shape.head_dim)
        stream.need_scratch(_TABLE_BYTES + 4 * stream.tiles.attention_rows * row_floats)

    def attend(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> Rows:
        if not options.is_shared:
            self.store(batch, layer, qkv, options)
        stream, shape, scale, v_gain = self._stream, self._shape, options.scale, 1.0
        if self._kind == FP8:
            scale, v_gain = scale * options.k_scale * FP8_GAIN, options.v_scale * FP8_GAIN
        ends = options.visible_ends(batch)
        y = stream.rows(qkv.count, shape.num_heads * shape.head_dim)
        self._push(
            ATTEND, batch, layer, qkv.address, qkv.stride, y.address, float_bits(scale), float_bits(v_gain),
            float_bits(options.soft_cap), 0 if options.sinks is None else stream.hold(options.sinks),
            options.skip_first, shape.window, 0 if ends is None else stream.hold(ends),
        )  # fmt: skip
        return y

    def store(self, batch: ForwardBatch, layer: int, qkv: Rows, options: AttentionOptions) -> None:
        scales = float_bits(options.k_scale), float_bits(options.v_scale)
        self._push(STORE_KV, batch, layer, qkv.address, qkv.stride, *scales)

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        self._stream.finish()
        shape = self._shape
        for page in pages:
            memory = self._pool[page * self._page_bytes : (page + 1) * self._page_bytes]
            if first_cell:
                heads = memory.reshape(shape.num_layers * shape.num_kv_heads, 2, -1)
                heads[:, 0].reshape(len(heads), shape.head_dim, shape.page_size, -1)[:, :, first_cell:] = 0
                heads[:, 1].reshape(len(heads), shape.page_size, -1)[:, first_cell:] = 0
            else:
                use_huge_pages(memory)
                memory[:] = 0

    def write_checksums(self, batch: ForwardBatch) -> None:
        stream = self._stream
        stream.push(WRITE_CHECKSUMS, batch.shape.tokens, describe(batch, stream), self._layout, self._table)

    def read_labels(self, pages: Sequence[int]) -> Labels:
        stream, labels = self._stream, np.empty((len(pages), self._shape.page_size), np.uint32)
        numbers = stream.hold(np.array(pages, np.int32))
        stream.push(READ_LABELS, len(pages), self._layout, numbers, stream.hold(labels))
        stream.finish()
        return labels

    def _push(self, operation: int, batch: ForwardBatch, layer: int, *own: int) -> None:
        self._stream.retain(batch.plans[self])
        self._stream.push(
            operation, *batch.plans[self].words, self._address + layer * self._layer_bytes, *own
        )
