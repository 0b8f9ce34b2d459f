"""Multiplies the rows that `input_codes.py` quantises by integer weights.

A block's product is exact. It is scaled and added to one fp32 chain, block after block, so the height of a
tile changes no bit.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import (
    GROUPED_INT8,
    INPUT_HEADER_BYTES,
    INT4,
    INT8,
    INT16,
    MATRIX_WORDS,
    MOST_STREAMS,
    MXFP4,
    NVFP4,
    bits_of_kind,
)
from ninelives.kernels.cpu.native import dots, language
from ninelives.kernels.cpu.native.dots import pick
from ninelives.kernels.cpu.native.language import (
    F32,
    I8,
    I32,
    I64,
    INT,
    Builder,
    Value,
    call,
    emit_prefetch,
    floats,
    kernel,
    primitive,
    words,
)
from ninelives.kernels.cpu.native.quantised import SHORT_ROWS, byte_scaling
from ninelives.kernels.cpu.native.results import Results, prefetch_results
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, each_shape, fetch, keep_rolled, plus, put
from ninelives.kernels.cpu.native.vectors import LANES, VF32, VI32, fma, splat, store
from ninelives.kernels.integer_inputs import SHORTEST_BLOCK
from ninelives.weights.quantised import E2M1

_ZERO = I64(0)
_LINE = SHORTEST_BLOCK  # inputs in one turn of the inner loop
# How far ahead a lone tile prefetches. Several streams keep the hardware's prefetcher running by themselves.
_AHEAD_BYTES, _STREAMS_AHEAD_BYTES = 2048, 320
_FP4_ZERO = 12  # twice an e2m1 value, plus this, is a small unsigned integer
_FP4_TABLE = [int(2 * value) + _FP4_ZERO for value in E2M1]
_UNPACKED_FP4 = MXFP4 + 1  # a kind that lies only in scratch: those integers as bytes, with fp32 scales
_INT4_ROWS = MATMUL_ROWS - 1  # its mask takes a register
_INT8_INPUT_BITS = language.TARGET.int8_input_bits


def _pinned(b: Builder, value: Value, register: str) -> Value:
    """LLVM reorders integer sums until they spill from AVX2's few registers. It cannot see through this."""
    if LANES != 8 or language.TARGET.is_arm:
        return value
    return b.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def _all(value: int) -> Value:
    return VI32([value] * LANES)


class _Codes:
    """Emits what differs between the kinds of weights. Each list has a value for each vector of outputs.

    The lists run through `n_blocks` blocks of outputs, which lie `gap` bytes apart.
    """

    def __init__(
        self, b: Builder, kind: int, global_bits: Value, n_blocks: int = 1, gap: Value = _ZERO
    ) -> None:
        self._b, self._kind, self._global_bits = b, kind, global_bits
        self.starts = [b.mul(gap, I64(index)) for index in range(n_blocks)]
        self.count = 2 * len(self.starts)
        self._is_int8 = kind in (INT8, GROUPED_INT8)
        self.input_bytes = 2 if kind == INT16 else _INT8_INPUT_BITS // 8 if self._is_int8 else 1
        self.line_bytes = BLOCK_N * _LINE * (8 if kind == _UNPACKED_FP4 else bits_of_kind(kind)) // 8
        self.header_bytes = BLOCK_N * (1 if kind in (NVFP4, MXFP4) else 4)  # of a group
        # What a line must prefetch, with its share of a header. Unpacked codes are in the cache already.
        self.fetched_bytes = (
            64 if kind == _UNPACKED_FP4 else self.line_bytes + BLOCK_N * (self.input_bytes == 1)
        )

    def _vectors(self, address: Value, shape: Value = VI32, size: int = 4 * LANES) -> list[Value]:
        b, starts = self._b, [self._b.add(address, offset) for offset in self.starts]
        return [fetch(b, b.add(start, I64(half * size)), shape) for start in starts for half in range(2)]

    def zeros(self, header: Value) -> list[Value]:
        """Each lane has its zero point twice. The list is empty if the weights are multiplied as signed."""
        b = self._b
        if self._kind == INT4:
            twice = [at - at % 2 for at in range(2 * LANES)]
            halves = [pick(b, b.bitcast(one, dots.SHORTS), twice) for one in self._vectors(header)]
            return [b.and_(b.bitcast(one, VI32), _all(0xF000F)) for one in halves]
        if self._kind >= NVFP4:
            return [_all(_FP4_ZERO * 0x10001)] * self.count
        return (
            [_all(128 * 0x10001)] * self.count if self.input_bytes == 1 and dots.HAS_UNSIGNED_WEIGHTS else []
        )

    def steps(self, line: Value) -> Iterator[list[Value]]:
        """Yield the weights for each 32 bits of a line's inputs."""
        b = self._b
        if self._kind in (INT16, _UNPACKED_FP4):
            for at in range(0, self.line_bytes, 4 * BLOCK_N):
                yield self._vectors(b.add(line, I64(at)))
        elif self.input_bytes == 2:
            for at in range(0, self.line_bytes, 2 * BLOCK_N):
                pairs = self._vectors(b.add(line, I64(at)), ir.VectorType(I8, 2 * LANES), 2 * LANES)
                yield [b.bitcast(b.sext(one, dots.SHORTS), VI32) for one in pairs]
        elif self._is_int8:
            offset = _all(0x80808080 - (1 << 32) if dots.HAS_UNSIGNED_WEIGHTS else 0)
            for at in range(0, self.line_bytes, 4 * BLOCK_N):
                yield [b.xor(one, offset) for one in self._vectors(b.add(line, I64(at)))]
        else:
            for shift in (0, 4):
                codes = [b.and_(b.lshr(one, _all(shift)), _all(0x0F0F0F0F)) for one in self._vectors(line)]
                yield codes if self._kind == INT4 else [dots.look_up(b, _FP4_TABLE, one) for one in codes]

    def add(self, sums: Value, weights: Value, x: Value) -> Value:
        if self.input_bytes == 2:
            return self._b.add(sums, dots.dot_shorts(self._b, weights, x))
        return dots.add_bytes(self._b, sums, weights, x)

    def close(self, sums: Value) -> Value:
        return self._b.sitofp(sums if self.input_bytes == 2 else dots.close_sums(self._b, sums), VF32)

    def scales(self, header: Value) -> list[Value]:
        b = self._b
        if self._kind in (INT8, INT16):  # its scale multiplies the finished sum
            return [VF32([1.0] * LANES)] * self.count
        if self._kind in (NVFP4, MXFP4):
            return [
                scale
                for start in self.starts
                for scale, _ in byte_scaling(
                    b, self._kind, b.add(header, start), _ZERO, self._global_bits, 0.5
                )
            ]
        kept = _all(-16 if self._kind == INT4 else -1)
        return [b.bitcast(b.and_(one, kept), VF32) for one in self._vectors(header)]


class _Cursor:
    """An address or an offset that a loop moves on. One addition is all that it costs a turn."""

    def __init__(self, b: Builder, start: Value) -> None:
        self._b, self._home = b, cgutils.alloca_once_value(b, start)

    def at(self, offset: int = 0) -> Value:
        return self._b.add(self._b.load(self._home), I64(offset))

    def move(self, step: Value) -> None:
        self._b.store(_pinned(self._b, self._b.add(self.at(), step), "r"), self._home)


class _Tile:
    """Emits the loop over the blocks, for one kind of weights and one height."""

    def __init__(
        self,
        b: Builder,
        codes: _Codes,
        inputs: list[Value],
        weights: Value,
        ahead: Value,
        prefetch_step: Value,
    ) -> None:
        self._b, self._codes, self._prefetch_step = b, codes, prefetch_step
        self._inputs = [_pinned(b, row, "r") for row in inputs]
        self._offset, self._weights, self._ahead = (_Cursor(b, start) for start in (_ZERO, weights, ahead))

    def add_block(self, lines: Value, header: Value, sums: Value) -> None:
        b, codes, start = self._b, self._codes, self._offset.at()
        products = self._open(header)
        self._offset.move(I64(INPUT_HEADER_BYTES))
        with cgutils.for_range(b, lines):
            self._add_line(products)
            last_block = b.block
        keep_rolled(b, last_block.terminator)
        scales = codes.scales(header)
        for r, (row, own) in enumerate(zip(self._inputs, products, strict=True)):
            step = splat(b, fetch(b, b.add(row, start), F32))
            for half, (product, scale) in enumerate(zip(own, scales, strict=True)):
                total = b.add(sums, I64(4 * (r * BLOCK_N + half * LANES)))
                put(
                    b, total, fma(b, codes.close(b.load(product)), b.fmul(step, scale), fetch(b, total, VF32))
                )

    def _word(self, row: Value, offset: int) -> Value:
        return splat(self._b, fetch(self._b, self._b.add(row, self._offset.at(offset)), I32))

    def _open(self, header: Value) -> list[list[Value]]:
        """Return the homes of each row's vectors of integer sums."""
        b, zeros = self._b, self._codes.zeros(header)
        products = [
            [cgutils.alloca_once_value(b, VI32(None)) for _ in range(self._codes.count)] for _ in self._inputs
        ]
        for row, own in zip(self._inputs, products, strict=True):
            for product, zero in zip(own, zeros, strict=False):
                b.store(dots.open_sums(b, zero, self._word(row, 4)), product)
        return products

    def _add_line(self, products: list[list[Value]]) -> None:
        b, codes = self._b, self._codes
        for start in codes.starts:
            for offset in range(0, codes.fetched_bytes, 64):
                emit_prefetch(b, b.add(self._ahead.at(offset), start))
        for place, vectors in enumerate(codes.steps(self._weights.at())):
            for row, own in zip(self._inputs, products, strict=True):
                x = self._word(row, 4 * place)
                for product, vector in zip(own, vectors, strict=True):
                    b.store(_pinned(b, codes.add(b.load(product), vector, x), "x"), product)
        self._offset.move(I64(_LINE * codes.input_bytes))
        self._weights.move(I64(codes.line_bytes))
        self._ahead.move(self._prefetch_step)


def _tile(kinds: Sequence[int], most: int, *, is_one_row: bool = False) -> Callable[..., None]:
    """Adds to sums[rows][BLOCK_N]. Each of a block's `lines` asks for `prefetch_step` bytes from `ahead`.

    `count` is the number of rows, or for one row that of its blocks of outputs, which lie `gap` bytes apart.
    """

    def tile(
        b: Builder, kind: Value, count: Value, x: Value, x_step: Value, weights: Value, scales: Value,
        blocks: Value, lines: Value, group_blocks: Value, global_bits: Value, sums: Value, ahead: Value,
        prefetch_step: Value, gap: Value,
    ) -> None:  # fmt: skip
        lines = call(b, "llvm.smax.i64", I64, lines, I64(1))  # so the loop needs no guard
        for known_kind, known_count in each_shape(b, kind, kinds, count, most):
            rows, n_blocks = (1, known_count) if is_one_row else (known_count, 1)
            codes = _Codes(b, known_kind, global_bits, n_blocks, gap)
            inputs = [plus(b, x, I64(r), x_step) for r in range(rows)]
            emitter = _Tile(b, codes, inputs, weights, ahead, prefetch_step)
            header, left = _Cursor(b, scales), cgutils.alloca_once_value(b, group_blocks)
            with cgutils.for_range(b, blocks):
                emitter.add_block(lines, header.at(), sums)
                b.store(b.sub(b.load(left), I64(1)), left)
                with b.if_then(b.icmp_signed("==", b.load(left), I64(0))):
                    header.move(I64(codes.header_bytes))
                    b.store(group_blocks, left)

    return primitive(types.void, *[INT] * 14)(tile)


_WIDE_KINDS = [*[INT16] * language.TARGET.tiles.has_int16, INT8, GROUPED_INT8]
_row_tile = _tile([*_WIDE_KINDS, INT4, NVFP4, MXFP4], MOST_STREAMS, is_one_row=True)
_wide_tile = _tile([*_WIDE_KINDS, _UNPACKED_FP4], MATMUL_ROWS)
_int4_tile = _tile([INT4], _INT4_ROWS)
_fp4_tile = _tile([NVFP4, MXFP4], SHORT_ROWS)


@primitive(types.void, *[INT] * 8)
def _unpack_fp4(
    b: Builder, kind: Value, weights: Value, scales: Value, lines: Value, groups: Value, global_bits: Value,
    new_weights: Value, new_scales: Value,
) -> None:  # fmt: skip
    """Do once what each of several tiles would do in registers."""
    unpacked = _Codes(b, _UNPACKED_FP4, global_bits)
    for known_kind, _ in each_shape(b, kind, (NVFP4, MXFP4), I64(1), 1):
        codes = _Codes(b, known_kind, global_bits)
        with cgutils.for_range(b, lines) as loop:
            steps = codes.steps(plus(b, weights, loop.index, I64(codes.line_bytes)))
            target = plus(b, new_weights, loop.index, I64(unpacked.line_bytes))
            _put_each(b, target, [vector for vectors in steps for vector in vectors])
        with cgutils.for_range(b, groups) as loop:
            widened = codes.scales(plus(b, scales, loop.index, I64(codes.header_bytes)))
            _put_each(b, plus(b, new_scales, loop.index, I64(unpacked.header_bytes)), widened)


def _put_each(b: Builder, address: Value, vectors: list[Value]) -> None:
    for index, vector in enumerate(vectors):
        put(b, b.add(address, I64(4 * LANES * index)), vector)


@kernel
def takes(matrix: int) -> bool:
    return words(matrix, MATRIX_WORDS)[-1] != 0


@kernel
def _clear(sums: int, count: int) -> None:
    for index in range(0, count, LANES):
        store(floats(sums), index, splat(0.0))


@kernel
def _block_bytes(matrix: int) -> int:
    """Those of one block of outputs, with its scales."""
    weights, _, kind, in_features, _, scales = words(matrix, 6)
    return BLOCK_N * in_features * language.bits_of_kind(kind) // 8 + (weights - scales if kind > INT8 else 0)


@kernel
def multiply_row(matrix: int, n_block: int, count: int, spacing: int, x: int, sums: int) -> None:
    """Set sums[count][BLOCK_N] to one row's products with blocks of outputs that lie `spacing` apart."""
    weights, step, kind, in_features, group, scales, _, _, global_bits, block = words(matrix, MATRIX_WORDS)
    weights, scales = weights + n_block * step, scales + n_block * step
    ahead = weights + (_AHEAD_BYTES if count == 1 else _STREAMS_AHEAD_BYTES)
    _clear(sums, count * BLOCK_N)
    _row_tile(
        kind, count, x, 0, weights, scales, in_features // block, block // _LINE, group // block, global_bits,
        sums, ahead, -(-_block_bytes(matrix) // (in_features // _LINE)), spacing * step,
    )  # fmt: skip


@kernel
def multiply(
    matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: int, scratch: int, results: Results
) -> None:
    """Set sums[rows][BLOCK_N] to the products of quantised rows with one block of outputs."""
    weights, step, kind, in_features, group, scales, _, _, global_bits, block = words(matrix, MATRIX_WORDS)
    size, lines = _block_bytes(matrix), in_features // _LINE
    weights, scales = weights + n_block * step, scales + n_block * step
    tiles = -(-rows // (_INT4_ROWS if kind == INT4 else MATMUL_ROWS))
    # Several tiles share the fetching of the next weights, so memory works while they compute.
    ahead, prefetch_step = weights + (_AHEAD_BYTES if tiles == 1 else size), -(-size // (lines * tiles))
    if kind >= NVFP4 and rows > SHORT_ROWS:
        new_scales = scratch + BLOCK_N * in_features
        _unpack_fp4(
            kind, weights, scales, lines, (weights - scales) // BLOCK_N, global_bits, scratch, new_scales
        )
        kind, weights, scales = _UNPACKED_FP4, scratch, new_scales
    blocks, block_lines, group_blocks = in_features // block, block // _LINE, group // block
    height, taller, low = rows // tiles, rows % tiles, 0
    for tile in range(tiles):
        count, inputs, own_sums = height + (tile < taller), x + low * x_step, sums + 4 * low * BLOCK_N
        prefetch_results(results, low, low + count)
        _clear(own_sums, count * BLOCK_N)
        arguments = (
            kind, count, inputs, x_step, weights, scales, blocks, block_lines, group_blocks, global_bits,
            own_sums, ahead, prefetch_step, 0,
        )  # fmt: skip
        if kind == INT4:
            _int4_tile(*arguments)
        elif NVFP4 <= kind <= MXFP4:
            _fp4_tile(*arguments)
        else:
            _wide_tile(*arguments)
        low, ahead = low + count, ahead + lines * prefetch_step
