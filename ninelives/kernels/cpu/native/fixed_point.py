"""Rows and weights as 16-bit integers, for a CPU that multiplies those twice as fast as fp32.

Each side is scaled to a length whose square fits 32 bits, so no dot product can overflow, and sums are exact
in any order. Unless a few values make up nearly all of a row's length, this rounds less than bf16 does.
"""

import math

from llvmlite import ir
from numba import types

from ninelives.kernels.cpu.encoding import BFLOAT16
from ninelives.kernels.cpu.native.language import (
    I16,
    INT,
    Builder,
    Pointer,
    Value,
    floats,
    ints,
    kernel,
    longs,
    padded,
    primitive,
    read,
    words,
)
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.tiles import BLOCK_N
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    VECTOR,
    VF32,
    VI32,
    fma,
    lane_max,
    lane_sum,
    larger,
    load,
    load_first,
    splat,
    store,
)

# The square root of 2 ** 31 is 46,340. The rest is for rounding, which adds at most half the root of a count.
_LENGTH, _LARGEST = 45_000, 32_767
_LEAST_STEP = 1e-20  # for a row of zeros, or one whose squares vanish


@primitive(types.void, INT, VECTOR)
def _store_rounded(b: Builder, address: Value, vector: Value) -> None:
    """Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits."""
    bits = b.bitcast(b.fadd(vector, VF32([1.5 * 2**23] * LANES)), VI32)
    codes = b.trunc(bits, ir.VectorType(I16, LANES))
    b.store(codes, b.inttoptr(address, codes.type.as_pointer()), align=2)


@primitive(VECTOR, VECTOR)
def _widened(b: Builder, sums: Value) -> Value:
    return b.sitofp(b.bitcast(sums, VI32), VF32)


@kernel
def _to_fixed(values: Pointer, count: int, target: int) -> float:
    """Return the step between codes, which is NaN if a value is not finite. It writes whole vectors."""
    zero = squares = peak = splat(0.0)
    for index in range(0, count, LANES):
        vector = load_first(values, index, count - index, 0.0)
        squares, peak = fma(vector, vector, squares), larger(larger(vector, zero - vector), peak)
    step = math.sqrt(lane_sum(squares) / (_LENGTH * _LENGTH))
    step = max(step, lane_max(peak) / _LARGEST, _LEAST_STEP) if step < math.inf else math.nan
    for index in range(0, count, LANES):
        _store_rounded(target + 2 * index, load(values, index) * splat(1 / step))
    return float(step)


@kernel
def pack(arguments: int, n_block: int, scratch: int) -> None:
    """`packing.pack`, from bf16."""
    sources, weights, step, in_features, scales = words(arguments, 5)
    codes = scratch + 4 * padded(in_features)
    for column in range(BLOCK_N):
        source = ints(sources)[n_block * BLOCK_N + column]
        if source:
            for k in range(in_features):
                floats(scratch)[k] = read(BFLOAT16, source, k)
            floats(scales)[n_block * BLOCK_N + column] = _to_fixed(floats(scratch), in_features, codes)
            for pair in range(in_features // 2):
                longs(weights + n_block * step)[pair * BLOCK_N + column] = longs(codes)[pair]


@kernel
def narrow(arguments: int, task: int, scratch: int) -> None:
    """A row's step follows its codes."""
    x, x_stride, rows, width, y, y_stride = words(arguments, 6)
    for row in rows_of(task, rows):
        target = y + 4 * row * y_stride
        floats(target)[width // 2] = _to_fixed(floats(x + 4 * row * x_stride), width, target)


@kernel
def widen_sums(matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: Pointer) -> None:
    """Turn sums[rows][BLOCK_N] into fp32."""
    _, _, _, pairs, _, scales = words(matrix, 6)
    for row in range(rows):
        step = splat(floats(x + row * x_step)[pairs])
        for column in range(0, BLOCK_N, LANES):
            at, own = row * BLOCK_N + column, load(floats(scales), n_block * BLOCK_N + column)
            store(sums, at, _widened(load(sums, at)) * step * own)
