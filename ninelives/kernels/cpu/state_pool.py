"""The pool of recurrent state. A slot is [layer], with the matrices, then the window as [token][channel].

A head's matrix lies in strips of two vectors of values, each [key][value]. A strip stays in the L1 cache
while a run of tokens passes over it.
"""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.checksums import Labels
from ninelives.kernels.cpu.encoding import (
    CHANNELS_PER_TASK,
    CONVOLVE,
    DELTA,
    DELTA_TOKENS,
    HASH,
    HASH_LANES,
    HASHED_BYTES,
    KEEP_DRAFTS,
    KINDS,
    float_bits,
    padded,
)
from ninelives.kernels.cpu.recordings import describe
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.interface import Allocate, DeltaWeights
from ninelives.kernels.memory import initialise_slots, reserve, use_huge_pages
from ninelives.specs.model import DTYPE_BYTES, Dtype, RecurrentSpec

_LINE_BYTES = 64


class SlotPool:
    def __init__(
        self, stream: Stream, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate
    ) -> None:
        self._stream = stream
        self._shape = shape
        self._kind = KINDS[dtype]
        strip = 2 * stream.tiles.lanes
        self._matrices_bytes = (
            4 * shape.value_heads * shape.key_dim * (shape.value_dim + -shape.value_dim % strip)
        )
        window_bytes = (shape.taps - 1) * shape.channels * DTYPE_BYTES[dtype]
        self._layer_bytes = self._matrices_bytes + window_bytes + -window_bytes % _LINE_BYTES
        self._slot_bytes = len(shape.layers) * self._layer_bytes
        self._pool = allocate(num_slots * self._slot_bytes).reshape(num_slots, self._slot_bytes)
        self._checksums = allocate(4 * num_slots).view(np.uint32)
        self._on_huge_pages: set[int] = set()
        stream.need_scratch(4 * HASH_LANES)
        stream.need_scratch(4 * shape.taps * CHANNELS_PER_TASK)
        run_bytes = 4 * DELTA_TOKENS * (2 + 2 * padded(shape.key_dim) + padded(shape.value_dim))
        stream.need_scratch(run_bytes + self._matrices_bytes // shape.value_heads)
        self._weights: dict[int, DeltaWeights[Rows]] = {}  # by layer
        self._stride = padded(shape.channels + shape.value_width + 2 * shape.value_heads)
        self._kept = reserve(0)  # [layer, pick]: the inputs of the last step's rows with drafts
        self._sizes = np.array(
            [self._pool.ctypes.data, self._slot_bytes, self._stride, shape.key_heads, shape.value_heads,
             shape.key_dim, shape.value_dim],
            np.int64,
        )  # fmt: skip

    def initialise(self, sources: Mapping[int, int]) -> None:
        self._stream.finish()
        for slot in sources.keys() - self._on_huge_pages:
            use_huge_pages(self._pool[slot])
            self._on_huge_pages.add(slot)
        initialise_slots(self._pool, sources)

    def write_checksums(self, labels: Mapping[int, int]) -> None:
        self._checksums[list(labels)] = self._hashes(list(labels)) + np.fromiter(labels.values(), np.uint32)

    def read_labels(self, slots: Sequence[int]) -> Labels:
        return np.asarray(self._checksums[list(slots)] - self._hashes(slots))

    def _hashes(self, slots: Sequence[int]) -> Labels:
        stream, parts = self._stream, np.empty((len(slots), -(-self._slot_bytes // HASHED_BYTES)), np.uint32)
        for slot, own in zip(slots, parts, strict=True):
            stream.push(HASH, len(own), self._pool[slot].ctypes.data, self._slot_bytes, stream.hold(own))
        stream.finish()
        return np.array([zlib.crc32(own.data) for own in parts], np.uint32)

    def plan(self, batch: ForwardBatch) -> None:
        if batch.shape.drafts and not len(self._kept):  # room for any step, since recordings hold its address
            self._kept = reserve(
                4 * len(self._shape.layers) * len(batch.masks) * self._stride, is_sparse=True
            )

    def recur(self, batch: ForwardBatch, layer: int, weights: DeltaWeights[Rows], x: Rows) -> Rows:
        stream, y = self._stream, self._stream.rows(x.count, self._shape.value_width)
        self._weights[layer] = weights
        if batch.shape.drafts:
            kept = self._kept_address(batch, layer)
            stream.push(KEEP_DRAFTS, batch.shape.rows, describe(batch, stream), x.address, x.stride, kept)
        self._push(batch, layer, x.address, y.address)
        return y

    def commit(self, batch: ForwardBatch) -> None:
        """The accepted tokens take the path of any others, so they leave the same bits."""
        for layer in self._weights:
            self._push(batch, layer, self._kept_address(batch, layer), 0)

    def _kept_address(self, batch: ForwardBatch, layer: int) -> int:
        return self._kept.ctypes.data + 4 * layer * batch.shape.picks * self._stride

    def _push(self, batch: ForwardBatch, layer: int, x: int, y: int) -> None:
        """Without `y`, it is a commit."""
        stream, shape, rows, weights = self._stream, self._shape, batch.shape.rows, self._weights[layer]
        common, offset = (describe(batch, stream), stream.hold(self._sizes), x, y), layer * self._layer_bytes
        stream.push(
            CONVOLVE, rows * -(-shape.channels // CHANNELS_PER_TASK), *common, offset + self._matrices_bytes,
            shape.channels, self._kind, shape.taps, weights.taps.address, weights.taps.stride,
        )  # fmt: skip
        stream.push(
            DELTA, rows * shape.value_heads, *common, offset, weights.decay.address, weights.gain.address,
            float_bits(weights.eps),
        )  # fmt: skip
