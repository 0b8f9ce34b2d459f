"""LoRA's factors, packed as the matmul's tiles read them, and the two instructions that apply them."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import Ints
from ninelives.kernels.cpu.encoding import (
    KINDS,
    LORA_CHUNK_COLUMNS,
    LORA_EXPAND,
    LORA_PART_WORDS,
    LORA_SHRINK,
    LORA_SLOT_WORDS,
    float_bits,
)
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.lora import LoraShape
from ninelives.kernels.memory import reserve
from ninelives.weights.stored import CARRIERS

_ARENA_BYTES = 16 << 20


class Arenas:
    """Each slot's factors lie in the order of the pass, on huge pages, and are read as one stream."""

    def __init__(self) -> None:
        self._left = defaultdict[int, NDArray[np.uint8]](lambda: np.empty(0, np.uint8))

    def take(self, slot: int, size_bytes: int) -> NDArray[np.uint8]:
        if size_bytes > len(self._left[slot]):
            self._left[slot] = reserve(max(size_bytes, _ARENA_BYTES))
        taken, self._left[slot] = np.split(self._left[slot], [size_bytes])
        return taken


class Lora:
    """A slot's factors are packed at their own ranks, so a step reads no padding.

    Its A's make one matrix, stacked in the order in which they were written. `encoding` has `_table`'s rows.
    """

    def __init__(self, stream: Stream, arenas: Arenas, shape: LoraShape) -> None:
        self._stream, self._shape, self._kind = stream, shape, KINDS[shape.dtype]
        self._block = block = 2 * stream.tiles.lanes
        places = np.arange(block)  # of a block's outputs; the two vectors of bfloat16 are interleaved
        self._places = 2 * places % block + 2 * places // block if shape.dtype == "bfloat16" else places
        self._a_blocks = -(-len(shape.parts) * shape.rank // block)
        self._b_starts = np.cumsum([0, *(shape.rank * (size + -size % block) for size in shape.parts)])
        carrier = np.dtype(CARRIERS[shape.dtype])
        self._a, self._b = (
            [arenas.take(slot, values * carrier.itemsize).view(carrier) for slot in range(shape.slots)]
            for values in (self._a_blocks * shape.in_features * block, int(self._b_starts[-1]))
        )
        self._table = np.zeros((shape.slots, LORA_SLOT_WORDS + LORA_PART_WORDS * len(shape.parts)), np.int64)
        self._table[:, :2] = [
            list(map(stream.hold_for_good, pair)) for pair in zip(self._a, self._b, strict=True)
        ]
        starts = np.cumsum([0, *shape.parts])
        chunks = [
            (part, self._b_starts[part], starts[part], first, min(first + LORA_CHUNK_COLUMNS, size))
            for part, size in enumerate(shape.parts)
            for first in range(0, size, LORA_CHUNK_COLUMNS)
        ]
        self._chunks = stream.hold_for_good(np.array(chunks, np.int64)), len(chunks)
        self._rows = stream.hold_for_good(self._table), self._table.strides[0]
        stream.need_scratch(4 * (LORA_CHUNK_COLUMNS + block) * stream.tiles.matmul_rows)

    def __call__(self, x: Rows, slots: Ints, add: Rows | None = None) -> Rows:
        return self._apply(x, slots, add, is_lookup=False)

    def lookup(self, tokens: Rows, slots: Ints, add: Rows) -> Rows:
        return self._apply(tokens, slots, add, is_lookup=True)

    def write(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        self._stream.finish()
        block, (outputs, rank), first = self._block, b.shape, int(self._table[slot, 2])
        rows = first + np.arange(rank)
        self._a[slot].reshape(self._a_blocks, -1, block)[rows // block, :, self._places[rows % block]] = a
        blocks = np.pad(b, ((0, -outputs % block), (0, 0))).reshape(-1, block, rank)
        packed = self._b[slot][self._b_starts[part] :][: blocks.size].reshape(-1, rank, block)
        packed[:] = blocks[:, np.argsort(self._places)].transpose(0, 2, 1)
        self._table[slot, 2] += rank
        self._table[slot, LORA_SLOT_WORDS:].reshape(-1, LORA_PART_WORDS)[part] = (
            first,
            rank,
            float_bits(scale),
        )

    def clear(self, slot: int) -> None:
        self._stream.finish()
        self._table[slot, 2:] = 0

    def _apply(self, x: Rows, slots: Ints, add: Rows | None, *, is_lookup: bool) -> Rows:
        stream, shape = self._stream, self._shape
        low, y = stream.rows(x.count, self._a_blocks * self._block), stream.rows(x.count, sum(shape.parts))
        shared = (x.count, stream.hold(slots), *self._rows, self._kind, low.address, low.stride)
        stream.push(
            LORA_SHRINK, x.count * self._a_blocks, *shared, self._a_blocks, shape.in_features, x.address,
            x.stride, is_lookup,
        )  # fmt: skip
        stream.push(
            LORA_EXPAND, x.count * self._chunks[1], *shared, *self._chunks, 0 if add is None else add.address,
            y.address, y.stride,
        )  # fmt: skip
        return y
