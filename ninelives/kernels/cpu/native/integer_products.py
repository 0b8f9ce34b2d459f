"""Quantises rows as `integer_inputs.py` defines, and multiplies them by quantised weights in integers.

A row's block is its fp32 step, two 16-bit sums, then its codes. The sums are negated, and are of the first
and the last two codes of every four. A block's product is exact. It is scaled and added to one fp32 chain,
block after block, so the height of a tile changes no bit.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import (
    FP4_GAIN,
    GROUPED_INT8,
    INPUT_HEADER_BYTES,
    INT4,
    INT8,
    MATRIX_WORDS,
    MXFP4,
    NVFP4,
    bits_of_kind,
    float_bits,
)
from ninelives.kernels.cpu.native import dots, language
from ninelives.kernels.cpu.native.dots import pick
from ninelives.kernels.cpu.native.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INT,
    Builder,
    Value,
    call,
    emit_prefetch,
    kernel,
    primitive,
    words,
)
from ninelives.kernels.cpu.native.quantised import byte_scaling
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, each_shape, fetch, keep_rolled, plus
from ninelives.kernels.cpu.native.vectors import LANES, VF32, VI32, fma, splat
from ninelives.kernels.integer_inputs import BLOCKS, LEAST_PEAK
from ninelives.weights.quantised import E2M1

_LINE = min(BLOCKS)  # inputs in one turn of the inner loop
_ROWS = MATMUL_ROWS
_AHEAD_BYTES = 2048
_FP4_ZERO = 12  # twice an e2m1 value, plus this, is a small unsigned integer
_FP4_TABLE = [int(2 * value) + _FP4_ZERO for value in E2M1]
_INT8_INPUT_BITS = language.TARGET.int8_input_bits


def _put(b: Builder, address: Value, value: Value) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def _pinned(b: Builder, value: Value, register: str) -> Value:
    """LLVM reorders integer sums until they spill from AVX2's few registers. It cannot see through this."""
    if LANES != 8 or language.TARGET.is_arm:
        return value
    return b.asm(ir.FunctionType(value.type, [value.type]), "", f"={register},0", [value], side_effect=True)


def _all(value: int) -> Value:
    return VI32([value] * LANES)


@primitive(types.void, *[INT] * 4)
def _quantise_block(b: Builder, weight_bits: Value, block: Value, source: Value, target: Value) -> None:
    """Magnitudes are compared as integers, so that a value that is not finite makes the step so too."""
    for known_bits, lines in each_shape(
        b, weight_bits, (4, 8), b.udiv(block, I64(_LINE)), max(BLOCKS) // _LINE
    ):
        count, bits = lines * _LINE, _INT8_INPUT_BITS if known_bits == 8 else 8
        if count not in BLOCKS:
            continue
        reals, whole = ir.VectorType(F32, count), ir.VectorType(I32, count)
        values = fetch(b, source, reals)
        sizes = b.and_(b.bitcast(values, whole), whole([0x7FFFFFFF] * count))
        peak = call(b, f"llvm.vector.reduce.smax.v{count}i32", I32, sizes)
        peak = call(b, "llvm.smax.i32", I32, peak, I32(float_bits(LEAST_PEAK)))
        step = b.fmul(b.bitcast(peak, F32), F32(1 / ((1 << bits - 1) - 1)))
        steps = pick(b, b.insert_element(reals(None), step, I32(0)), [0] * count)
        # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
        rounded = b.bitcast(b.fadd(b.fdiv(values, steps), reals([1.5 * 2**23] * count)), whole)
        codes = b.trunc(rounded, ir.VectorType(ir.IntType(bits), count))
        if known_bits == 4:  # a word's low nibbles are its even inputs
            codes = pick(
                b, codes, [at + place for at in range(0, count, 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
            )
        _put(b, target, step)
        _put(b, b.add(target, I64(INPUT_HEADER_BYTES)), codes)
        if bits == 8:
            _put(b, b.add(target, I64(4)), b.neg(_pair_sums(b, codes)))


def _pair_sums(b: Builder, codes: Value) -> Value:
    count = codes.type.count // 2
    pairs = b.bitcast(codes, shorts := ir.VectorType(I16, count))
    eight = shorts([8] * count)
    sums = b.add(b.ashr(pairs, eight), b.ashr(b.shl(pairs, eight), eight))
    while (count := count // 2) >= 2:
        sums = b.add(pick(b, sums, range(count)), pick(b, sums, range(count, 2 * count)))
    return sums


@kernel
def quantise(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, y, y_stride, block, bits, weight_bits = words(arguments, 9)
    for row in rows_of(task, rows):
        target = y + 4 * row * y_stride
        for index in range(width // block):
            _quantise_block(weight_bits, block, x + 4 * (row * x_stride + index * block), target)
            target += INPUT_HEADER_BYTES + block * bits // 8


class _Codes:
    """Emits what differs between the kinds of weights. Each list has a value for each vector of outputs."""

    def __init__(self, b: Builder, kind: int) -> None:
        self._b, self._kind = b, kind
        self._is_int8 = kind in (INT8, GROUPED_INT8)
        self.input_bytes = _INT8_INPUT_BITS // 8 if self._is_int8 else 1
        self.line_bytes = BLOCK_N * _LINE * bits_of_kind(kind) // 8

    def _vectors(self, address: Value, shape: Value = VI32, size: int = 4 * LANES) -> list[Value]:
        return [fetch(self._b, self._b.add(address, I64(half * size)), shape) for half in range(2)]

    def zeros(self, header: Value) -> list[Value]:
        """Each lane has its zero point twice. The list is empty if the weights are multiplied as signed."""
        b = self._b
        if self._kind == INT4:
            twice = [at - at % 2 for at in range(2 * LANES)]
            halves = [pick(b, b.bitcast(one, dots.SHORTS), twice) for one in self._vectors(header)]
            return [b.and_(b.bitcast(one, VI32), _all(0xF000F)) for one in halves]
        if not self._is_int8:
            return [_all(_FP4_ZERO * 0x10001)] * 2
        return [_all(128 * 0x10001)] * 2 if self.input_bytes == 1 and dots.HAS_UNSIGNED_WEIGHTS else []

    def steps(self, line: Value) -> Iterator[list[Value]]:
        """Yield the weights for each 32 bits of a line's inputs."""
        b = self._b
        if self.input_bytes == 2:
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

    def scales(self, header: Value, global_bits: Value) -> list[Value]:
        b = self._b
        if self._kind == INT8:  # its scale multiplies the finished sum
            return [VF32([1.0] * LANES)] * 2
        if self._kind in (NVFP4, MXFP4):
            scaling = byte_scaling(b, self._kind, header, I64(0), global_bits)
            return [b.fmul(scale, VF32([0.5 / FP4_GAIN] * LANES)) for scale, _ in scaling]
        kept = _all(-16 if self._kind == INT4 else -1)
        return [b.bitcast(b.and_(one, kept), VF32) for one in self._vectors(header)]


def _block_products(
    b: Builder, codes: _Codes, inputs: list[Value], header: Value, weights: Value, lines: Value,
    ahead: Value, prefetch_step: Value,
) -> list[list[Value]]:  # fmt: skip
    """Emit one block's loop, and return each row's two vectors of sums."""
    zeros = codes.zeros(header)
    totals = [[cgutils.alloca_once_value(b, VI32(None)) for _ in range(2)] for _ in inputs]
    for row, own in zip(inputs, totals, strict=True):
        for total, zero in zip(own, zeros, strict=False):
            b.store(dots.open_sums(b, zero, splat(b, fetch(b, b.add(row, I64(4)), I32))), total)
    with cgutils.for_range(b, lines) as loop:
        for offset in range(0, codes.line_bytes + BLOCK_N * (codes.input_bytes == 1), 64):
            emit_prefetch(b, plus(b, b.add(ahead, I64(offset)), loop.index, prefetch_step))
        for place, vectors in enumerate(codes.steps(plus(b, weights, loop.index, I64(codes.line_bytes)))):
            at = plus(b, I64(INPUT_HEADER_BYTES + 4 * place), loop.index, I64(_LINE * codes.input_bytes))
            for row, own in zip(inputs, totals, strict=True):
                x = splat(b, fetch(b, b.add(row, at), I32))
                for total, vector in zip(own, vectors, strict=True):
                    b.store(_pinned(b, codes.add(b.load(total), vector, x), "x"), total)
        last_block = b.block
    keep_rolled(b, last_block.terminator)
    return [[b.load(total) for total in own] for own in totals]


@primitive(types.void, *[INT] * 13)
def _tile(
    b: Builder, kind: Value, rows: Value, x: Value, x_step: Value, weights: Value, scales: Value,
    blocks: Value, lines: Value, group_blocks: Value, global_bits: Value, sums: Value, ahead: Value,
    prefetch_step: Value,
) -> None:  # fmt: skip
    """Set sums[rows][BLOCK_N]. A block has `lines`, and each asks for `prefetch_step` bytes from `ahead`."""
    lines = call(b, "llvm.smax.i64", I64, lines, I64(1))  # so the loop needs no guard
    for known_kind, known_rows in each_shape(b, kind, (INT8, GROUPED_INT8, INT4, NVFP4, MXFP4), rows, _ROWS):
        codes, group_bytes = _Codes(b, known_kind), BLOCK_N * (1 if known_kind >= NVFP4 else 4)
        outputs = [
            [b.add(sums, I64(4 * (r * BLOCK_N + v * LANES))) for v in range(2)] for r in range(known_rows)
        ]
        for output in (output for own in outputs for output in own):
            _put(b, output, VF32(None))
        group, left = cgutils.alloca_once_value(b, scales), cgutils.alloca_once_value(b, group_blocks)
        block_bytes = plus(b, I64(INPUT_HEADER_BYTES), lines, I64(_LINE * codes.input_bytes))
        with cgutils.for_range(b, blocks) as loop:
            header, line = b.load(group), b.mul(loop.index, lines)
            inputs = [plus(b, plus(b, x, I64(r), x_step), loop.index, block_bytes) for r in range(known_rows)]
            own_weights, wanted = (
                plus(b, weights, line, I64(codes.line_bytes)),
                plus(b, ahead, line, prefetch_step),
            )
            inputs = [_pinned(b, row, "r") for row in inputs]
            products = _block_products(b, codes, inputs, header, own_weights, lines, wanted, prefetch_step)
            factors = codes.scales(header, global_bits)
            for row, own, homes in zip(inputs, products, outputs, strict=True):
                step = splat(b, fetch(b, row, F32))
                for product, factor, home in zip(own, factors, homes, strict=True):
                    _put(b, home, fma(b, codes.close(product), b.fmul(step, factor), fetch(b, home, VF32)))
            is_last = b.icmp_signed("==", b.load(left), I64(1))
            b.store(b.select(is_last, group_blocks, b.sub(b.load(left), I64(1))), left)
            b.store(b.select(is_last, b.add(header, I64(group_bytes)), header), group)


@kernel
def takes(matrix: int) -> bool:
    return words(matrix, MATRIX_WORDS)[-1] != 0


@kernel
def multiply(matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: int) -> None:
    """Set sums[rows][BLOCK_N] to the products of quantised rows with one block of outputs."""
    weights, step, kind, in_features, group, scales, _, _, global_bits, block = words(matrix, MATRIX_WORDS)
    size = BLOCK_N * in_features * language.bits_of_kind(kind) // 8 + (
        0 if kind == INT8 else weights - scales
    )
    weights, scales, tiles = weights + n_block * step, scales + n_block * step, (rows + _ROWS - 1) // _ROWS
    height, taller, lines = rows // tiles, rows % tiles, in_features // _LINE
    # Several tiles share the fetching of the next weights, so memory works while they compute.
    ahead, prefetch_step = weights + (_AHEAD_BYTES if tiles == 1 else size), -(-size // (lines * tiles))
    for tile in range(tiles):
        low = tile * height + min(tile, taller)
        _tile(
            kind, height + (tile < taller), x + low * x_step, x_step, weights, scales, in_features // block,
            block // _LINE, group // block, global_bits, sums + 4 * low * BLOCK_N,
            ahead + tile * lines * prefetch_step, prefetch_step,
        )  # fmt: skip
