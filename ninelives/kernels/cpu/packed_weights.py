"""Packs weights for the matmul, each in the type that it is stored in.

The outputs lie in blocks of two vectors, each stored input by input. A quantised block begins with a word for
each group and output: the fp32 scale, with an int4 zero point in its four lowest bits. A 16-bit scale leaves
those empty, and a 32-bit one changes by under 2 parts in a million.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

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
from ninelives.specs.quantisation import CodeType
from ninelives.weights.quantised import RoundedOnLoad, Weight
from ninelives.weights.stored import Stored

_BATCH_BYTES = 8 << 20  # mapped at a time, unless one set is larger
_BATCH_MATRICES = 32  # each mapping holds a file open
_KINDS_OF_CODES: dict[CodeType, int] = {"fp8": FP8, "int4": INT4}
_CARRIERS_OF_TWO = {FP8: FLOAT16, PAIRS: FLOAT32}  # two inputs are transposed as one wider value


class Descriptor(NamedTuple):
    """One packed matrix, as `MATRIX_WORDS` has it, but with arrays in place of their addresses."""

    codes: NDArray[np.uint8]
    step: int
    kind: int
    depth: int
    group_size: int
    scales: NDArray[np.uint8]
    groups: NDArray[Any] | int  # or 0, as is the next
    bias: NDArray[Any] | int


class PackedWeight:
    """One quantised weight, or plain ones of one dtype, stacked."""

    def __init__(self, stream: Stream, parts: Sequence[Weight], biases: Sequence[Stored] = ()) -> None:
        first, self._block_n = parts[0], 2 * stream.tiles.lanes
        self._parts = parts
        self._biases = biases
        self.is_paired = False
        self.out_features, self.in_features = sum(part.shape[0] for part in parts), first.shape[1]
        self.n_blocks = -(-self.out_features // self._block_n)
        if isinstance(first, Stored):
            self._kind = INT8 if isinstance(first, RoundedOnLoad) else KINDS[first.dtype]
            self._group, self._header_bytes = self.in_features, 0
        else:
            self._kind, self._group = _KINDS_OF_CODES[first.code_type], first.group_size
            self._header_bytes = 4 * self._block_n * first.num_groups
        self.block_bytes = (
            self._header_bytes + self._block_n * self.in_features * bits_of_kind(self._kind) // 8
        )

    @property
    def can_pair(self) -> bool:
        return self._kind == BFLOAT16 and self.in_features % 2 == 0

    def read(self, target: NDArray[np.uint8]) -> tuple[list[NDArray[Any]], NDArray[np.int32] | None]:
        """Fill what is a plain copy into `target` [block, byte]. Any thread may call this.

        Returns the mapped rows that remain to be transposed, and the inputs' groups if they are shuffled.
        """
        first = self._parts[0]
        if isinstance(first, Stored):
            return [part.view() for part in self._parts if isinstance(part, Stored)], None
        header, codes = target[:, : self._header_bytes], target[:, self._header_bytes :]
        if first.code_type == "fp8":
            self._spread((first.read_scales() * np.float32(FP8_GAIN)).view(np.int32), header)
            return [first.codes.view()], None
        self._spread(first.read_scales().view(np.int32) & np.int32(~15) | first.read_zeros(), header)
        self._spread(first.codes.view(), codes)
        return [], first.read_g_idx()

    def finish(
        self,
        stream: Stream,
        target: NDArray[np.uint8],
        rows: list[NDArray[Any]],
        order: NDArray[np.int32] | None,
    ) -> Descriptor:
        """Queue the transposition, and return the matrix's descriptor."""
        scales, step, columns = target[0], target.strides[0], self.n_blocks * self._block_n
        codes, kind = scales[self._header_bytes :], PAIRS if self.is_paired else self._kind
        if rows:
            sources = np.zeros(columns, np.int64)
            sources[: self.out_features] = np.concatenate(
                [stream.hold(part) + part.strides[0] * np.arange(len(part)) for part in rows]
            )
            common = (self.n_blocks, stream.hold(sources), codes.ctypes.data, step)
            carrier = _CARRIERS_OF_TWO.get(kind)
            if isinstance(first := self._parts[0], RoundedOnLoad):
                scales = stream.keep(4 * columns)
                stream.need_scratch(4 * padded(self.in_features))
                stream.push(QUANTISE, *common, KINDS[first.dtype], self.in_features, scales.ctypes.data)
            elif carrier is None:
                stream.push(PACK, *common, kind, self.in_features)
            else:
                stream.push(PACK, *common, carrier, self.in_features // 2)
        groups = 0 if order is None else _kept(stream, order, self.in_features)
        biases = [part.widened() for part in self._biases]
        bias = _kept(stream, np.concatenate(biases), columns) if biases else 0
        depth = self.in_features // 2 if self.is_paired else self.in_features
        return Descriptor(codes, step, kind, depth, self._group, scales, groups, bias)

    def _spread(self, words: NDArray[np.int32], target: NDArray[np.uint8]) -> None:
        """Copy [row, output] to [block, row, column]."""
        blocks = target.view(np.int32).reshape(self.n_blocks, len(words), self._block_n)
        whole, rest = divmod(self.out_features, self._block_n)
        blocks[:whole] = (
            words[:, : self.out_features - rest].reshape(len(words), whole, self._block_n).swapaxes(0, 1)
        )
        blocks[whole:, :, :rest] = words[:, self.out_features - rest :]


def stack_key(weight: Weight) -> tuple[str, bool] | None:
    """Neighbours with the same key may be stacked. A stored quantised weight has none."""
    return (weight.dtype, isinstance(weight, RoundedOnLoad)) if isinstance(weight, Stored) else None


def load(stream: Stream, sets: Sequence[Sequence[PackedWeight]]) -> list[Descriptor]:
    """Load the matrices, and return their descriptors in the same order.

    The members of a set are used together, so their blocks alternate in memory and are read as one stream.
    """
    descriptors: list[Descriptor] = []
    batch: list[tuple[PackedWeight, NDArray[np.uint8]]] = []
    with ThreadPoolExecutor(stream.threads, "loading") as pool:
        for index, members in enumerate(sets, 1):
            ends = np.cumsum([member.block_bytes for member in members])
            memory = stream.keep(members[0].n_blocks * int(ends[-1])).reshape(members[0].n_blocks, -1)
            batch += zip(members, np.split(memory, ends[:-1], axis=1), strict=True)
            is_full = len(batch) >= _BATCH_MATRICES or sum(target.size for _, target in batch) >= _BATCH_BYTES
            if is_full or index == len(sets):
                descriptors += _load_batch(stream, pool, batch)
                batch = []
    return descriptors


def table_of(descriptors: Sequence[Descriptor]) -> NDArray[np.int64]:
    """The descriptors as the kernels read them, with the addresses that they have in this process."""
    words = [[one.ctypes.data if isinstance(one, np.ndarray) else one for one in own] for own in descriptors]
    return np.array(words, np.int64)


def _load_batch(
    stream: Stream, pool: ThreadPoolExecutor, batch: Sequence[tuple[PackedWeight, NDArray[np.uint8]]]
) -> list[Descriptor]:
    results = (pool.map if len(batch) > 1 else map)(lambda job: job[0].read(job[1]), batch)
    descriptors = [
        packed.finish(stream, target, *result)
        for (packed, target), result in zip(batch, results, strict=True)
    ]
    stream.finish()
    return descriptors


def _kept(stream: Stream, values: NDArray[Any], count: int) -> NDArray[Any]:
    """Return a lasting copy, padded with zeros to `count` values."""
    copy = stream.keep(count * values.itemsize).view(values.dtype)
    copy[: len(values)] = values
    return copy
