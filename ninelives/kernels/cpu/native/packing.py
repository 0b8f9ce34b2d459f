"""Packs weights into panels, and reads rows back out of them."""

import math

from ninelives.kernels.cpu.encoding import BFLOAT16, FLOAT32, INT8, PAIRS
from ninelives.kernels.cpu.native.language import (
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
from ninelives.kernels.cpu.native.tiles import PANEL, SQUARE, load_stored, transpose
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    is_finite,
    lane_max,
    larger,
    load_first,
    splat,
    store,
)

LARGEST_CODE = 127


@kernel
def _place(kind: int, column: int) -> int:
    return column % LANES * 2 + column // LANES if kind == BFLOAT16 else column


@kernel
def pack(arguments: int, panel: int, scratch: int) -> None:
    """`sources` holds the address of each column's weights, or 0 for a spare column, which stays zero."""
    sources, weights, step, kind, depth = words(arguments, 5)
    size, by_place, whole = size_of(kind), ints(scratch), depth - depth % SQUARE
    target = weights + panel * step
    for column in range(PANEL):
        source = ints(sources)[panel * PANEL + column]
        by_place[_place(kind, column)] = source
        if not source:
            whole = 0
    for k in range(0, whole, SQUARE):
        for place in range(0, PANEL, SQUARE):
            transpose(size, scratch + 8 * place, k, target + (k * PANEL + place) * size)
    for place in range(PANEL):
        for k in range(whole, depth if by_place[place] else 0):
            if kind == FLOAT32:
                longs(target)[k * PANEL + place] = longs(by_place[place])[k]
            else:
                shorts(target)[k * PANEL + place] = shorts(by_place[place])[k]


@kernel
def quantise(arguments: int, panel: int, scratch: int) -> None:
    """`pack`, into int8 as `Int8` defines it."""
    sources, weights, step, kind, depth, scales = words(arguments, 6)
    row, codes, whole = floats(scratch), octets(weights + panel * step), depth - depth % LANES
    for column in range(PANEL):
        source, top = ints(sources)[panel * PANEL + column], splat(0.0)
        if not source:
            continue
        for k in range(0, whole, LANES):
            store(row, k, load_stored(kind, source + k * size_of(kind)))
        for k in range(whole, depth):
            row[k] = read(kind, source, k)
        for k in range(0, depth, LANES):
            values = load_first(row, k, depth - k, 0.0)
            top = larger(larger(values, splat(0.0) - values), top)
        peak = lane_max(top) if is_finite(row, depth) else math.nan
        floats(scales)[panel * PANEL + column], gain = peak / LARGEST_CODE, LARGEST_CODE / peak
        for k in range(depth if peak > 0 else 0):
            codes[k * PANEL + column] = int(row[k] * gain + (LARGEST_CODE + 0.5)) - LARGEST_CODE


@kernel
def lookup(arguments: int, row: int, scratch: int) -> None:
    tokens, matrix, y, y_stride = words(arguments, 4)
    weights, step, kind, depth, _, scales = words(matrix, 6)
    token = max(0, int(floats(tokens)[row * padded(1)]))
    panel, place = weights + token // PANEL * step, _place(kind, token % PANEL)
    for k in range(depth):
        if kind == PAIRS:
            for half in range(2):
                floats(y)[row * y_stride + 2 * k + half] = read(
                    BFLOAT16, panel, 2 * (place + k * PANEL) + half
                )
        elif kind == INT8:
            floats(y)[row * y_stride + k] = floats(scales)[token] * octets(panel)[place + k * PANEL]
        else:
            floats(y)[row * y_stride + k] = read(kind, panel, place + k * PANEL)
