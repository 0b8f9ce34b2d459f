"""Lays weights out in panels, in the format that they are stored in.

A panel is two vectors of outputs, stored input by input. A quantised one begins with a word for each group
and output: the fp32 scale, with the zero point in low bits that a 16-bit scale leaves empty.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.cpu.encoding import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    FP8_GAIN,
    INT4,
    INT8,
    KINDS,
    PACK,
    PAIRS,
    QUANTISE,
    bits_of_kind,
    padded,
)
from ninelives.kernels.cpu.stream import Stream
from ninelives.weights.int8 import Int8
from ninelives.weights.quantised import Fp8, Int4, Weight
from ninelives.weights.stored import Stored

_BATCH_BYTES = 8 << 20  # mapped at a time, unless one set is larger
_BATCH_MATRICES = 32  # each mapping holds a file open
_CARRIERS_OF_TWO = {FP8: FLOAT16, PAIRS: FLOAT32}  # two inputs are transposed as one wider value


class Panels:
    """One quantised weight, or plain ones of one dtype, stacked."""

    def __init__(self, stream: Stream, parts: Sequence[Weight], biases: Sequence[Stored] = ()) -> None:
        first, self._columns = parts[0], 2 * stream.tiles.lanes
        self._parts = parts
        self._biases = biases
        self.is_paired = False
        self.width, self.depth = sum(part.shape[0] for part in parts), first.shape[1]
        self.count = -(-self.width // self._columns)
        if isinstance(first, Stored):
            self._kind = INT8 if isinstance(first, Int8) else KINDS[first.dtype]
            self._group, self._header_bytes = self.depth, 0
        else:
            self._kind, self._group = (
                FP8 if isinstance(first, Fp8) else INT4,
                first.quant.group_for(self.depth),
            )
            scales = first.block_scales.shape[1] if isinstance(first, Fp8) else first.group_scales.shape[0]
            self._header_bytes = 4 * self._columns * scales
        self.panel_bytes = self._header_bytes + self._columns * self.depth * bits_of_kind(self._kind) // 8

    @property
    def can_pair(self) -> bool:
        return self._kind == BFLOAT16 and self.depth % 2 == 0

    def read(self, home: NDArray[np.uint8]) -> tuple[list[NDArray[Any]], NDArray[np.int32] | None]:
        """Fill what is a plain copy into `home` [panel, byte]. Any thread may call this.

        Returns the mapped rows that remain to be transposed, and the inputs' groups if they are shuffled.
        """
        first = self._parts[0]
        if isinstance(first, Fp8):
            self._spread(
                (first.scales() * np.float32(FP8_GAIN)).view(np.int32), home[:, : self._header_bytes]
            )
            return [first.codes.view()], None
        if isinstance(first, Int4):
            self._spread(first.scales().view(np.int32) | first.zero_points(), home[:, : self._header_bytes])
            self._spread(first.codes.view(), home[:, self._header_bytes :])
            return [], first.input_groups()
        return [part.view() for part in self._parts if isinstance(part, Stored)], None

    def finish(
        self,
        stream: Stream,
        home: NDArray[np.uint8],
        rows: list[NDArray[Any]],
        order: NDArray[np.int32] | None,
    ) -> list[int]:
        """Queue the transposition, and return the matrix's descriptor."""
        scales, step, columns = home.ctypes.data, home.strides[0], self.count * self._columns
        codes, kind = scales + self._header_bytes, PAIRS if self.is_paired else self._kind
        if rows:
            sources = np.zeros(columns, np.int64)
            sources[: self.width] = np.concatenate(
                [stream.hold(part) + part.strides[0] * np.arange(len(part)) for part in rows]
            )
            common, carrier = (self.count, stream.hold(sources), codes, step), _CARRIERS_OF_TWO.get(kind)
            if isinstance(first := self._parts[0], Int8):
                scales = stream.keep(4 * columns).ctypes.data
                stream.need_scratch(4 * padded(self.depth))
                stream.push(QUANTISE, *common, KINDS[first.dtype], self.depth, scales)
            elif carrier is None:
                stream.push(PACK, *common, kind, self.depth)
            else:
                stream.push(PACK, *common, carrier, self.depth // 2)
        groups = 0 if order is None else _kept(stream, order, self.depth)
        biases = [part.widened() for part in self._biases]
        bias = _kept(stream, np.concatenate(biases), columns) if biases else 0
        return [
            codes,
            step,
            kind,
            self.depth // 2 if self.is_paired else self.depth,
            self._group,
            scales,
            groups,
            bias,
        ]

    def _spread(self, words: NDArray[np.int32], home: NDArray[np.uint8]) -> None:
        """Copy [row, output] to [panel, row, column]."""
        target = home.view(np.int32).reshape(self.count, len(words), self._columns)
        whole, rest = divmod(self.width, self._columns)
        target[:whole] = (
            words[:, : self.width - rest].reshape(len(words), whole, self._columns).swapaxes(0, 1)
        )
        target[whole:, :, :rest] = words[:, self.width - rest :]


def stack_key(weight: Weight) -> tuple[str, bool] | None:
    """Neighbours with the same key may be stacked. A stored quantised weight has none."""
    return (weight.dtype, isinstance(weight, Int8)) if isinstance(weight, Stored) else None


def load(stream: Stream, sets: Sequence[Sequence[Panels]]) -> int:
    """Load the matrices, and return the address of their descriptors, which lie in the same order.

    The members of a set are used together, so their panels alternate in memory and are read as one stream.
    """
    descriptors: list[list[int]] = []
    batch: list[tuple[Panels, NDArray[np.uint8]]] = []
    with ThreadPoolExecutor(stream.threads, "loading") as pool:
        for index, members in enumerate(sets, 1):
            ends = np.cumsum([member.panel_bytes for member in members])
            memory = stream.keep(members[0].count * int(ends[-1])).reshape(members[0].count, -1)
            batch += zip(members, np.split(memory, ends[:-1], axis=1), strict=True)
            is_full = len(batch) >= _BATCH_MATRICES or sum(home.size for _, home in batch) >= _BATCH_BYTES
            if is_full or index == len(sets):
                descriptors += _load_batch(stream, pool, batch)
                batch = []
    table = np.array(descriptors, np.int64).ravel()
    return _kept(stream, table, len(table))


def _load_batch(
    stream: Stream, pool: ThreadPoolExecutor, batch: Sequence[tuple[Panels, NDArray[np.uint8]]]
) -> list[list[int]]:
    results = (pool.map if len(batch) > 1 else map)(lambda job: job[0].read(job[1]), batch)
    descriptors = [
        panels.finish(stream, home, *result) for (panels, home), result in zip(batch, results, strict=True)
    ]
    stream.finish()
    return descriptors


def _kept(stream: Stream, values: NDArray[Any], count: int) -> int:
    """Return the address of a lasting copy, padded with zeros to `count` values."""
    copy = stream.keep(count * values.itemsize).view(values.dtype)
    copy[: len(values)] = values
    return copy.ctypes.data
