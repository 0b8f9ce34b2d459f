"""Packs weights for the matmul, each in the type that it is stored in.

The outputs lie in blocks of two vectors, each stored input by input. A quantised block begins with a word for
each group and output: the fp32 scale, with an int4 zero point in its four lowest bits. A 16-bit scale leaves
those empty, and a 32-bit one changes by under 2 parts in a million. For FP4 each such scale is the
stored byte, and 16 bits of codes hold four inputs. An int8 matrix of one group has its scales apart.
For an integer product, FP4's codes lie as int4's do, int8's and int16's lie in runs, and inputs in
act-order are sorted by group.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.kernels.cpu.encoding import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    FP8_GAIN,
    GROUPED_INT8,
    INT4,
    INT8,
    INT16,
    KINDS,
    MXFP4,
    NVFP4,
    PACK,
    PACK_INT16,
    PAIRS,
    QUANTISE,
    bits_of_kind,
    float_bits,
    padded,
)
from ninelives.kernels.cpu.stream import Stream
from ninelives.kernels.integer_inputs import InputCodes, input_codes, longest_block
from ninelives.kernels.interface import Floats
from ninelives.specs.quantisation import SCALE_BYTES, CodeType
from ninelives.weights.quantised import Quantised, RoundedOnLoad, Weight, reorder_int4
from ninelives.weights.stored import Stored

_BATCH_BYTES = 8 << 20  # mapped at a time, unless one set is larger
_BATCH_MATRICES = 32  # each mapping holds a file open
_KINDS_OF_CODES: dict[CodeType, int] = {
    "fp8": FP8,
    "int8": GROUPED_INT8,
    "int4": INT4,
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}
_CARRIERS_OF_TWO = {FP8: FLOAT16, PAIRS: FLOAT32}  # two inputs are transposed as one wider value
_CARRIERS_OF_RUNS = {1: INT8, 2: FLOAT16, 4: FLOAT32}  # and so is a run of int8 codes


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
    global_scale_bits: int
    input_block: int


class PackedWeight:
    """One quantised weight, or plain ones of one dtype, stacked."""

    def __init__(self, stream: Stream, parts: Sequence[Weight], biases: Sequence[Floats] = ()) -> None:
        first, self._block_n = parts[0], 2 * stream.tiles.lanes
        self.parts = parts
        self._biases = biases
        self.is_paired = False  # `choose_arithmetic` sets these two
        self.input_codes: InputCodes | None = None
        self.out_features, self.in_features = sum(part.shape[0] for part in parts), first.shape[1]
        self.n_blocks = -(-self.out_features // self._block_n)
        if isinstance(first, Stored):
            self._kind = INT8 if isinstance(first, RoundedOnLoad) else KINDS[first.dtype]
            self._group, self._header_bytes = self.in_features, 0
        elif first.code_type == "int8" and first.num_groups == 1:
            self._kind, self._group, self._header_bytes = INT8, self.in_features, 0
        elif first.code_type == "fp8" and self.in_features % 2:
            raise StartupError(
                f"{first.name} has {self.in_features} inputs, and the cpu kernels take FP8 weights only with "
                "an even number; use --kernels reference."
            )
        else:
            self._kind, self._group = _KINDS_OF_CODES[first.code_type], first.group_size
            self._header_bytes = SCALE_BYTES[first.code_type] * self._block_n * first.num_groups
        self.block_bytes = (
            self._header_bytes + self._block_n * self.in_features * bits_of_kind(self._kind) // 8
        )

    @property
    def code_run(self) -> int:
        """So many of an output's int8 or int16 codes lie together: as many as 32 bits of inputs meet."""
        return 32 // self.input_codes.bits if self.input_codes else 1

    @property
    def is_bfloat16(self) -> bool:
        return self._kind == BFLOAT16

    def read(self, target: NDArray[np.uint8]) -> tuple[list[NDArray[Any]], NDArray[np.int32] | None]:
        """Fill what is a plain copy into `target` [block, byte]. Any thread may call this.

        Returns the mapped rows that remain to be transposed, and the inputs' groups if they are shuffled.
        """
        first = self.parts[0]
        if isinstance(first, Stored):
            return [part.view() for part in self.parts if isinstance(part, Stored)], None
        header, codes = target[:, : self._header_bytes], target[:, self._header_bytes :]
        if first.has_byte_scales:
            words = first.codes.view()
            if not self.input_codes:
                words = words.view(np.int16).reshape(-1, self.out_features, 2).swapaxes(1, 2)
            self._spread(first.scales.view(), header)
            self._spread(words.reshape(-1, self.out_features), codes)
            return [], None
        if self._kind != INT4:
            if self._header_bytes:
                self._spread(first.read_scales() * np.float32(FP8_GAIN if self._kind == FP8 else 1), header)
            return [first.codes.view()], None
        self._spread(first.read_scales().view(np.int32) & np.int32(~15) | first.read_zeros(), header)
        if self.input_codes and (order := self.input_codes.order()) is not None:
            self._spread(reorder_int4(first.codes.view(), order), codes)
            return [], None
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
        codes, first = scales[self._header_bytes :], self.parts[0]
        block = self.input_codes.block if self.input_codes else 0
        kind = PAIRS if self.is_paired else INT16 if block and self.is_bfloat16 else self._kind
        if rows:
            sources = np.zeros(columns, np.int64)
            sources[: self.out_features] = np.concatenate(
                [stream.hold(part) + part.strides[0] * np.arange(len(part)) for part in rows]
            )
            common = (self.n_blocks, stream.hold(sources), codes.ctypes.data, step)
            carrier = _CARRIERS_OF_TWO.get(kind)
            if isinstance(first, RoundedOnLoad):
                scales = stream.keep(4 * columns)
                stream.need_scratch(4 * padded(self.in_features))
                stream.push(
                    QUANTISE, *common, KINDS[first.dtype], self.in_features, scales.ctypes.data, self.code_run
                )
            elif kind == INT16:
                scales = stream.keep(4 * columns)
                stream.need_scratch(8 * padded(self.in_features))
                stream.push(PACK_INT16, *common, self.in_features, scales.ctypes.data, block)
            elif kind in (INT8, GROUPED_INT8):
                stream.push(
                    PACK, *common, _CARRIERS_OF_RUNS[self.code_run], self.in_features // self.code_run
                )
            elif carrier is None:
                stream.push(PACK, *common, kind, self.in_features)
            else:
                stream.push(PACK, *common, carrier, self.in_features // 2)
        groups = 0 if order is None else _kept(stream, order, self.in_features)
        if kind == INT8 and isinstance(first, Quantised):
            scales = _kept(stream, first.read_scales()[0], columns)
        bias = _kept(stream, np.concatenate(self._biases, dtype=np.float32), columns) if self._biases else 0
        global_scale = first.global_scale if isinstance(first, Quantised) else 1.0
        depth = self.in_features // 2 if self.is_paired else self.in_features
        return Descriptor(
            codes, step, kind, depth, self._group, scales, groups, bias, float_bits(global_scale), block
        )

    def _spread(self, words: NDArray[Any], target: NDArray[np.uint8]) -> None:
        """Copy [row, output] to [block, row, column]."""
        blocks = target.view(words.dtype).reshape(self.n_blocks, len(words), self._block_n)
        whole, rest = divmod(self.out_features, self._block_n)
        blocks[:whole] = (
            words[:, : self.out_features - rest].reshape(len(words), whole, self._block_n).swapaxes(0, 1)
        )
        blocks[whole:, :, :rest] = words[:, self.out_features - rest :]


def choose_arithmetic(stream: Stream, matrices: Sequence[PackedWeight]) -> None:
    """The matrices of one matmul share its inputs, so all of them take those in one form."""
    in_features, are_bfloat16 = matrices[0].in_features, all(matrix.is_bfloat16 for matrix in matrices)
    codes = input_codes((part for matrix in matrices for part in matrix.parts), stream.int8_input_bits)
    if are_bfloat16 and stream.uses_int16 and (block := longest_block(16, in_features)):
        codes = InputCodes(block, bits=16, weight_bits=16)
    for matrix in matrices:
        matrix.is_paired = are_bfloat16 and stream.uses_pairs and in_features % 2 == 0
        matrix.input_codes = codes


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
