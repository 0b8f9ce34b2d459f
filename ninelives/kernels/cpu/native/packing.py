"""Packs weights for the matmul, and reads rows back out of the packed weights."""

import math

import numba

from ninelives.kernels.cpu.encoding import BFLOAT16, FLOAT32, INT8, INT16, PAIRS
from ninelives.kernels.cpu.native.input_codes import int16_step, to_int16
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    ints,
    kernel,
    longs,
    octets,
    padded,
    read,
    shorts,
    size_of,
    words,
)
from ninelives.kernels.cpu.native.tiles import BLOCK_N, TRANSPOSE_TILE, load_stored, transpose
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    is_finite,
    lane_max,
    larger,
    load_first,
    splat,
    store,
)
from ninelives.weights.quantised import INT8_MAX


@kernel
def _place(kind: int, column: int) -> int:
    return column % LANES * 2 + column // LANES if kind == BFLOAT16 else column


@kernel
def _code_at(column: int, k: int, run: int) -> int:
    return (k & -run) * BLOCK_N + column * run + (k & run - 1)


@kernel
def pack(arguments: int, n_block: int, scratch: int) -> None:
    """`sources` holds the address of each column's weights, or 0 for a spare column, which stays zero."""
    sources, weights, step, kind, in_features = words(arguments, 5)
    size, by_place, whole = size_of(kind), ints(scratch), in_features - in_features % TRANSPOSE_TILE
    target = weights + n_block * step
    for column in range(BLOCK_N):
        source = ints(sources)[n_block * BLOCK_N + column]
        by_place[_place(kind, column)] = source
        if not source:
            whole = 0
    for k in range(0, whole, TRANSPOSE_TILE):
        for place in range(0, BLOCK_N, TRANSPOSE_TILE):
            transpose(size, scratch + 8 * place, k, target + (k * BLOCK_N + place) * size)
    for place in range(BLOCK_N):
        for k in range(whole, in_features if by_place[place] else 0):
            if kind == FLOAT32:
                longs(target)[k * BLOCK_N + place] = longs(by_place[place])[k]
            elif kind == INT8:
                octets(target)[k * BLOCK_N + place] = octets(by_place[place])[k]
            else:
                shorts(target)[k * BLOCK_N + place] = shorts(by_place[place])[k]


@kernel
def _widen_row(kind: int, source: int, count: int, row: Pointer) -> None:
    whole = count - count % LANES
    for k in range(0, whole, LANES):
        store(row, k, load_stored(kind, source + k * size_of(kind)))
    for k in range(whole, count):
        row[k] = read(kind, source, k)


@kernel
def pack_int16(arguments: int, n_block: int, scratch: int) -> None:
    """`pack`, from bf16 into pairs of int16. An output's scale is the largest step of its blocks."""
    sources, weights, step, in_features, scales, block = words(arguments, 6)
    codes = scratch + 4 * padded(in_features)
    for column in range(BLOCK_N):
        source, scale = ints(sources)[n_block * BLOCK_N + column], 0.0
        if not source:
            continue
        _widen_row(BFLOAT16, source, in_features, floats(scratch))
        for index in range(in_features // block):
            needed = int16_step(floats(scratch + 4 * index * block), block, True)
            scale = needed if needed > scale or math.isnan(needed) else scale
        floats(scales)[n_block * BLOCK_N + column] = scale
        to_int16(floats(scratch), in_features, scale, codes)
        for pair in range(in_features // 2):
            longs(weights + n_block * step)[pair * BLOCK_N + column] = longs(codes)[pair]


@kernel
def quantise(arguments: int, n_block: int, scratch: int) -> None:
    """`pack`, into int8 as `RoundedOnLoad` defines it. An output's codes lie in runs of `run` inputs."""
    sources, weights, step, kind, in_features, scales, run = words(arguments, 7)
    row, codes = floats(scratch), octets(weights + n_block * step)
    for column in range(BLOCK_N):
        source, lane_maxima = ints(sources)[n_block * BLOCK_N + column], splat(0.0)
        if not source:
            continue
        _widen_row(kind, source, in_features, row)
        for k in range(0, in_features, LANES):
            values = load_first(row, k, in_features - k, 0.0)
            lane_maxima = larger(larger(values, splat(0.0) - values), lane_maxima)
        abs_max = lane_max(lane_maxima) if is_finite(row, in_features) else math.nan
        floats(scales)[n_block * BLOCK_N + column], inverse_scale = (
            abs_max / INT8_MAX,
            INT8_MAX / abs_max,
        )
        for k in range(in_features if abs_max > 0 else 0):
            codes[_code_at(column, k, run)] = int(row[k] * inverse_scale + (INT8_MAX + 0.5)) - INT8_MAX


@kernel
def lookup(arguments: int, row: int, scratch: int) -> None:
    tokens, matrix, y, y_stride, run = words(arguments, 5)
    weights, step, kind, in_features, _, scales = words(matrix, 6)
    token = max(0, int(floats(tokens)[row * padded(1)]))
    n_block, place = weights + token // BLOCK_N * step, _place(kind, token % BLOCK_N)
    for k in range(in_features):
        if kind == PAIRS:
            for half in range(2):
                floats(y)[row * y_stride + 2 * k + half] = read(
                    BFLOAT16, n_block, 2 * (place + k * BLOCK_N) + half
                )
        elif kind == INT16:
            code = numba.int16(shorts(n_block)[_code_at(place, k, run)])
            floats(y)[row * y_stride + k] = floats(scales)[token] * code
        elif kind == INT8:
            floats(y)[row * y_stride + k] = floats(scales)[token] * octets(n_block)[_code_at(place, k, run)]
        else:
            floats(y)[row * y_stride + k] = read(kind, n_block, place + k * BLOCK_N)
