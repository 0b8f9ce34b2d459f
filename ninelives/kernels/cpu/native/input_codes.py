"""Quantises rows of activations for the integer products, as `integer_inputs.py` defines.

A row's block is its fp32 step, two 16-bit sums, then its codes. Only codes of 8 bits have the sums. They are
negated, and are of the first and the last two codes of every four.
"""

import math
from functools import reduce

import numba
from llvmlite import ir
from numba import types

from ninelives.kernels.cpu.encoding import INPUT_HEADER_BYTES, float_bits
from ninelives.kernels.cpu.native.dots import pick
from ninelives.kernels.cpu.native.language import (
    F32,
    I16,
    I32,
    I64,
    INT,
    TARGET,
    Builder,
    Pointer,
    Value,
    call,
    floats,
    kernel,
    primitive,
    words,
)
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.tiles import each_shape, fetch, put
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    VECTOR,
    fma,
    lane_max,
    lane_sum,
    larger,
    load,
    load_first,
    splat,
)
from ninelives.kernels.integer_inputs import LEAST_PEAK, LONGEST_BLOCKS, SHORTEST_BLOCK

_INT8_MAX, _INT16_MAX = 127, 32_767
# Two blocks whose norms are under the root of 2 ** 31, which is 46,340, have a dot product that fits 32 bits.
_LARGEST_NORM = 46_000
_LEAST_STEP = 1e-20  # for a block whose squares vanish


def _rounded(b: Builder, values: Value, bits: int) -> Value:
    """Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits."""
    count = values.type.count
    shifted = b.bitcast(b.fadd(values, values.type([1.5 * 2**23] * count)), ir.VectorType(I32, count))
    return b.trunc(shifted, ir.VectorType(ir.IntType(bits), count))


@primitive(types.void, *[INT] * 4)
def _to_int8(b: Builder, weight_bits: Value, block: Value, source: Value, target: Value) -> None:
    """Magnitudes are compared as integers, so that a value that is not finite makes the step so too."""
    met_bits, most = (4, 8) if TARGET.int8_input_bits == 8 else (4,), LONGEST_BLOCKS[8] // SHORTEST_BLOCK
    for known_bits, multiple in each_shape(
        b, weight_bits, met_bits, b.udiv(block, I64(SHORTEST_BLOCK)), most
    ):
        count = multiple * SHORTEST_BLOCK
        reals, whole = ir.VectorType(F32, count), ir.VectorType(I32, count)
        values = fetch(b, source, reals)
        sizes = b.and_(b.bitcast(values, whole), whole([0x7FFFFFFF] * count))
        peak = call(b, f"llvm.vector.reduce.smax.v{count}i32", I32, sizes)
        peak = call(b, "llvm.smax.i32", I32, peak, I32(float_bits(LEAST_PEAK)))
        step = b.fmul(b.bitcast(peak, F32), F32(1 / _INT8_MAX))
        steps = pick(b, b.insert_element(reals(None), step, I32(0)), [0] * count)
        codes = _rounded(b, b.fdiv(values, steps), 8)
        if known_bits == 4:  # a word's low nibbles are its even inputs
            evens_first = [at + place for at in range(0, count, 8) for place in (0, 2, 4, 6, 1, 3, 5, 7)]
            codes = pick(b, codes, evens_first)
        put(b, target, step)
        put(b, b.add(target, I64(4)), b.neg(_pair_sums(b, codes)))
        put(b, b.add(target, I64(INPUT_HEADER_BYTES)), codes)


def _pair_sums(b: Builder, codes: Value) -> Value:
    count = codes.type.count // 2
    pairs = b.bitcast(codes, shorts := ir.VectorType(I16, count))
    eight = shorts([8] * count)
    sums = b.add(b.ashr(pairs, eight), b.ashr(b.shl(pairs, eight), eight))
    while count > 2:
        parts = 3 if count == 6 else 2  # a block of 24 inputs comes to three pairs
        count //= parts
        sums = reduce(b.add, (pick(b, sums, range(at, at + count)) for at in range(0, parts * count, count)))
    return sums


@primitive(types.void, INT, VECTOR)
def _store_int16(b: Builder, address: Value, vector: Value) -> None:
    put(b, address, _rounded(b, vector, 16))


@kernel
def int16_step(values: Pointer, count: int, limits_norm: bool) -> float:
    """Return the step between a block's 16-bit codes, which is NaN if a value is not finite."""
    zero = squares = peaks = splat(0.0)
    for index in range(0, count, LANES):
        vector = load_first(values, index, count - index, 0.0)
        squares, peaks = fma(vector, vector, squares), larger(larger(vector, zero - vector), peaks)
    step = max(lane_max(peaks), numba.float32(LEAST_PEAK)) * numba.float32(1 / _INT16_MAX)
    norm = math.sqrt(numba.float64(lane_sum(squares)))
    if not norm < math.inf:
        return math.nan
    return float(max(step, norm * (1 / _LARGEST_NORM), _LEAST_STEP) if limits_norm else step)


@kernel
def to_int16(values: Pointer, count: int, step: float, target: int) -> None:
    """It writes whole vectors."""
    for index in range(0, count, LANES):
        _store_int16(target + 2 * index, load(values, index) / splat(step))


@kernel
def quantise(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, y, y_stride, block, bits, weight_bits = words(arguments, 9)
    for row in rows_of(task, rows):
        source, target = x + 4 * row * x_stride, y + 4 * row * y_stride
        for _ in range(width // block):
            if bits == 8:
                _to_int8(weight_bits, block, source, target)
            else:
                floats(target)[0] = step = int16_step(floats(source), block, weight_bits == 16)
                to_int16(floats(source), block, step, target + INPUT_HEADER_BYTES)
            source, target = source + 4 * block, target + INPUT_HEADER_BYTES + block * bits // 8
