"""The paged KV pool. A page is [layer][head], with keys as [dim][token], then values as [token][dim]."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ninelives.kernels.cpu.encoding import ATTEND, KINDS, PAIRS, SLACK, STORE_KV, padded
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.interface import CacheShape, Span
from ninelives.kernels.memory import reserve
from ninelives.specs.model import DTYPE_BYTES

_GROUP_TOKENS = 24  # of one span, in a task; whole tiles for any number of query heads
_ROOM_TOKENS = 256
_TABLE_BYTES = 1024  # of scratch, for a tile's addresses and sums


def score_room(spans: Sequence[Span]) -> int:
    """It grows in jumps, so that a recorded pass serves many steps."""
    return (max(span.end for span in spans) // _ROOM_TOKENS + 1) * _ROOM_TOKENS + SLACK


class PagedCache:
    def __init__(self, stream: Stream, shape: CacheShape) -> None:
        self._stream = stream
        self._shape = shape
        is_paired = stream.uses_pairs and shape.dtype == "bfloat16" and shape.head_dim % 2 == 0
        self._kind = PAIRS if is_paired else KINDS[shape.dtype]
        self._layer_bytes = (
            2 * shape.num_kv_heads * shape.head_dim * shape.page_size * DTYPE_BYTES[shape.dtype]
        )
        self._page_bytes = shape.num_layers * self._layer_bytes
        self._pool = reserve(shape.num_pages * self._page_bytes + 4 * SLACK)

    def attention(self, spans: Sequence[Span], *, skip_first: bool = False) -> Callable[[int, Rows], Rows]:
        stream, shape, common = self._stream, self._shape, self._describe(spans, skip_first)
        scores_stride, pool = padded(score_room(spans)), self._pool.ctypes.data
        row_floats = scores_stride + 2 * padded(shape.head_dim)
        stream.need_scratch(_TABLE_BYTES + 4 * stream.tiles.attention_rows * row_floats)

        def attend(layer: int, qkv: Rows) -> Rows:
            y = stream.rows(qkv.count, shape.num_heads * shape.head_dim)
            base = pool + layer * self._layer_bytes
            stream.push(STORE_KV, *common, base, qkv.address, qkv.stride)
            stream.push(ATTEND, *common, base, qkv.address, qkv.stride, y.address, y.stride, scores_stride)
            return y

        return attend

    def writer(self, spans: Sequence[Span]) -> Callable[[int, Rows], None]:
        common, pool = self._describe(spans, False), self._pool.ctypes.data
        return lambda layer, qkv: self._stream.push(
            STORE_KV, *common, pool + layer * self._layer_bytes, qkv.address, qkv.stride
        )

    def zero(self, pages: Sequence[int]) -> None:
        self._stream.finish()
        for page in pages:
            self._pool[page * self._page_bytes : (page + 1) * self._page_bytes] = 0

    def _describe(self, spans: Sequence[Span], skip_first: bool) -> tuple[int, ...]:
        """Return the words that storing and attending share."""
        stream, shape = self._stream, self._shape
        groups, firsts = [], accumulate((span.end - span.start for span in spans), initial=0)
        # Leases that share a prefix become neighbours, so that a head's pages come from memory only once.
        for span, row in sorted(zip(spans, firsts, strict=False), key=lambda pair: pair[0].pages[0]):
            pages = stream.stage(span.pages)
            for start in range(span.start, span.end, _GROUP_TOKENS):
                length = min(_GROUP_TOKENS, span.end - start)
                groups.append((row + start - span.start, start, length, pages, skip_first))
        return (
            len(groups) * shape.num_kv_heads, stream.stage(np.array(groups, np.int64)), len(groups),
            self._kind, self._page_bytes, shape.page_size, shape.num_heads, shape.num_kv_heads,
            shape.head_dim,
        )  # fmt: skip
