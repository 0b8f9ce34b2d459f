"""The pool of recurrent state. A slot is [layer], with the matrices, then the window as [token][channel].

A head's matrix lies in strips of two vectors of values, each [key][value]. A strip stays in the L1 cache
while a run of tokens passes over it.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ninelives.kernels.cpu.encoding import (
    CHANNELS_PER_TASK,
    CONVOLVE,
    DELTA,
    DELTA_TOKENS,
    KINDS,
    float_bits,
    padded,
)
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.interface import DeltaWeights, Span
from ninelives.kernels.memory import initialise_slots, reserve
from ninelives.specs.model import DTYPE_BYTES, Dtype, RecurrentSpec

_LINE_BYTES = 64


class SlotPool:
    def __init__(self, stream: Stream, shape: RecurrentSpec, num_slots: int, dtype: Dtype) -> None:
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
        self._pool = reserve(num_slots * self._slot_bytes).reshape(num_slots, self._slot_bytes)
        stream.need_scratch(4 * shape.taps * CHANNELS_PER_TASK)
        run_bytes = 4 * DELTA_TOKENS * (2 + 2 * padded(shape.key_dim) + padded(shape.value_dim))
        stream.need_scratch(run_bytes + self._matrices_bytes // shape.value_heads)
        self._kept: list[tuple[int, DeltaWeights[Rows], Rows]] = []  # each layer's tentative rows
        self._kept_firsts: list[int] = []  # where each tentative span begins in them

    def initialise(self, sources: Mapping[int, int]) -> None:
        self._stream.finish()
        initialise_slots(self._pool, sources)

    def recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[Rows], Rows], Rows]:
        recur, rows, row = self._recurrence(spans), list[int](), 0
        self._kept, self._kept_firsts = [], []
        for span in spans:
            if span.is_tentative:
                self._kept_firsts.append(len(rows))
                rows += range(row, row + span.end - span.start)
            row += span.end - span.start
        tentative = np.array(rows, np.int64)

        def keep_and_recur(layer: int, weights: DeltaWeights[Rows], x: Rows) -> Rows:
            self._kept.append((layer, weights, self._stream.take(x, tentative)))
            return recur(layer, weights, x)

        return keep_and_recur if rows else recur

    def commit(self, spans: Sequence[Span]) -> None:
        """The accepted tokens take the path of any others, so they leave the same bits."""
        pairs = zip(self._kept_firsts, spans, strict=True)
        if rows := [first + index for first, span in pairs for index in range(span.end - span.start)]:
            recur, accepted = self._recurrence(spans), np.array(rows, np.int64)
            for layer, weights, kept in self._kept:
                recur(layer, weights, self._stream.take(kept, accepted))
        self._kept = []

    def _recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[Rows], Rows], Rows]:
        stream, shape, table = self._stream, self._shape, self._describe(spans)
        parts = -(-shape.channels // CHANNELS_PER_TASK)

        def recur(layer: int, weights: DeltaWeights[Rows], x: Rows) -> Rows:
            offset, y = layer * self._layer_bytes, stream.rows(x.count, shape.value_width)
            stream.push(
                CONVOLVE, len(spans) * parts, table, len(spans), offset + self._matrices_bytes, x.address,
                x.stride, shape.channels, self._kind, shape.taps, weights.taps.address, weights.taps.stride,
            )  # fmt: skip
            stream.push(
                DELTA, len(spans) * shape.value_heads, table, len(spans), offset, x.address, x.stride,
                y.address, y.stride, shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim,
                weights.decay.address, weights.gain.address, float_bits(weights.eps),
            )  # fmt: skip
            return y

        return recur

    def _describe(self, spans: Sequence[Span]) -> int:
        """Return the address of a table of spans, each with its stops: its saves, then its end."""
        stops: list[tuple[int, int]] = []
        pool, heads, row = self._pool.ctypes.data, [], 0
        for span in spans:
            live = pool + span.slot * self._slot_bytes
            heads.append((row, live, len(stops), len(span.saves) + 1))
            for position, slot in (*span.saves, (span.end, span.slot)):
                target = 0 if span.is_tentative else pool + slot * self._slot_bytes
                stops.append((row + position - span.start, target))
            row += span.end - span.start
        table, listed = np.array(heads, np.int64), np.array(stops, np.int64)
        table[:, 2] = self._stream.stage(listed) + listed.strides[0] * table[:, 2]
        return self._stream.stage(table)
