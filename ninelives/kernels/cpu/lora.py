"""LoRA's factors, packed as the matmul's tiles read them, and the two instructions that apply them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import Ints
from ninelives.kernels.cpu.encoding import KINDS, LORA_EXPAND, LORA_PART_WORDS, LORA_SHRINK, float_bits
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.lora import LoraShape
from ninelives.kernels.memory import reserve
from ninelives.weights.stored import CARRIERS

_CHUNK_COLUMNS = 1024  # of the result, in one task


class Lora:
    """A slot's factors lie packed at their own ranks, so a step reads no padding.

    Its A's make one matrix, stacked in the order in which they were written. Its row of `_table` has that
    matrix's height, and then for each part its first row there, its rank and the bits of its scale.
    """

    def __init__(self, stream: Stream, shape: LoraShape) -> None:
        self._stream, self._shape, self._kind = stream, shape, KINDS[shape.dtype]
        self._block = block = 2 * stream.tiles.lanes
        places = np.arange(block)  # of a block's outputs; the two vectors of bfloat16 are interleaved
        self._places = 2 * places % block + 2 * places // block if shape.dtype == "bfloat16" else places
        self._a_blocks = -(-len(shape.parts) * shape.rank // block)
        self._b_starts = np.cumsum([0, *(shape.rank * (size + -size % block) for size in shape.parts)])
        self._a = self._reserve(self._a_blocks * shape.in_features * block)
        self._b = self._reserve(int(self._b_starts[-1]))
        self._table = np.zeros((shape.slots, 1 + LORA_PART_WORDS * len(shape.parts)), np.int64)
        starts = np.cumsum([0, *shape.parts])
        self._chunks = np.array(
            [
                (part, self._b_starts[part], starts[part], first, min(first + _CHUNK_COLUMNS, size))
                for part, size in enumerate(shape.parts)
                for first in range(0, size, _CHUNK_COLUMNS)
            ],
            np.int64,
        )
        self._table_at, self._chunks_at, self._a_at, self._b_at = map(
            stream.hold_for_good, (self._table, self._chunks, self._a, self._b)
        )
        stream.need_scratch(4 * block * stream.tiles.matmul_rows)

    def __call__(self, x: Rows, slots: Ints, add: Rows | None = None) -> Rows:
        return self._apply(x, slots, add, is_lookup=False)

    def lookup(self, tokens: Rows, slots: Ints, add: Rows) -> Rows:
        return self._apply(tokens, slots, add, is_lookup=True)

    def write(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        self._stream.finish()
        block, (outputs, rank), first = self._block, b.shape, int(self._table[slot, 0])
        rows = first + np.arange(rank)
        self._a[slot].reshape(self._a_blocks, -1, block)[rows // block, :, self._places[rows % block]] = a
        blocks = np.pad(b, ((0, -outputs % block), (0, 0))).reshape(-1, block, rank)
        packed = self._b[slot, self._b_starts[part] :][: blocks.size].reshape(-1, rank, block)
        packed[:] = blocks[:, np.argsort(self._places)].transpose(0, 2, 1)
        self._table[slot, 0] += rank
        self._table[slot, 1:].reshape(-1, LORA_PART_WORDS)[part] = first, rank, float_bits(scale)

    def clear(self, slot: int) -> None:
        self._stream.finish()
        self._table[slot] = 0

    def _reserve(self, values: int) -> NDArray[Any]:
        slots, carrier = self._shape.slots, np.dtype(CARRIERS[self._shape.dtype])
        return reserve(slots * values * carrier.itemsize, is_sparse=True).view(carrier).reshape(slots, values)

    def _apply(self, x: Rows, slots: Ints, add: Rows | None, *, is_lookup: bool) -> Rows:
        stream, shape = self._stream, self._shape
        low, y = stream.rows(x.count, self._a_blocks * self._block), stream.rows(x.count, sum(shape.parts))
        table = (self._table_at, self._table.strides[0])
        shared = (x.count, stream.hold(slots), *table, self._kind, low.address, low.stride)
        stream.push(
            LORA_SHRINK, x.count * self._a_blocks, *shared, self._a_at, self._a.strides[0], self._a_blocks,
            shape.in_features, x.address, x.stride, is_lookup,
        )  # fmt: skip
        stream.push(
            LORA_EXPAND, x.count * len(self._chunks), *shared, self._b_at, self._b.strides[0],
            self._chunks_at, len(self._chunks), 0 if add is None else add.address, y.address, y.stride,
        )  # fmt: skip
        return y
