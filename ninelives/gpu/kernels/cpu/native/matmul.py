"""Packs weights into panels, multiplies by them, and reads rows back out of them."""

from ninelives.gpu.kernels.cpu.encoding import BFLOAT16, FLOAT32
from ninelives.gpu.kernels.cpu.native.language import (
    floats,
    ints,
    kernel,
    longs,
    read,
    shorts,
    size_of,
    words,
)
from ninelives.gpu.kernels.cpu.native.tiles import MATMUL_ROWS, PANEL, SQUARE, panel_tile, transpose
from ninelives.gpu.kernels.cpu.native.vectors import LANES, Vector, exp, larger, load, splat, store, where

_STRETCH = 1024  # inputs; this much of a panel stays in cache while a block's tiles pass over it
# One row reads fast enough to keep the hardware's prefetcher running. Taller tiles must ask far ahead.
_NEAR_BYTES, _FAR_BYTES = 512, 8192


@kernel
def _place(kind: int, column: int) -> int:
    return column % LANES * 2 + column // LANES if kind == BFLOAT16 else column


@kernel
def pack(arguments: int, panel: int, scratch: int) -> None:
    """`sources` holds the address of each column's weights, or 0 for a spare column, which stays zero."""
    sources, weights, kind, depth = words(arguments, 4)
    size, by_place, whole = size_of(kind), ints(scratch), depth - depth % SQUARE
    target = weights + panel * depth * PANEL * size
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
def lookup(arguments: int, row: int, scratch: int) -> None:
    tokens, weights, kind, depth, y, y_stride = words(arguments, 6)
    token = ints(tokens)[row]
    first = token // PANEL * depth * PANEL + _place(kind, token % PANEL)
    for k in range(depth):
        floats(y)[row * y_stride + k] = read(kind, weights, first + k * PANEL)


@kernel
def _silu(x: Vector) -> Vector:
    zero, one = splat(0.0), splat(1.0)
    decay = exp(zero - larger(x, zero - x))
    return x * where(x < zero, decay, one) / (one + decay)


@kernel
def _multiply(kind: int, rows: int, x: int, x_step: int, panel: int, depth: int, sums: int) -> None:
    row_bytes, tiles = PANEL * size_of(kind), (rows + MATMUL_ROWS - 1) // MATMUL_ROWS
    stretches, pace = (depth + _STRETCH - 1) // _STRETCH, (row_bytes + tiles - 1) // tiles
    for stretch in range(stretches):
        start, end = depth * stretch // stretches, depth * (stretch + 1) // stretches
        weights = panel + start * row_bytes
        # Several tiles share the fetching of the next stretch, so that memory works while they compute.
        ahead = (
            weights + (_NEAR_BYTES if rows == 1 else _FAR_BYTES) if tiles == 1 else panel + end * row_bytes
        )
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            inputs, homes = x + low * x_step + 4 * start, sums + 4 * low * PANEL
            panel_tile(kind, high - low, inputs, x_step, weights, end - start, homes, start > 0, ahead, pace)
            ahead += pace * (end - start)


@kernel
def matmul(arguments: int, task: int, scratch: int) -> None:
    """One block of rows by one panel, then the bias, and the gate or the residual."""
    x, x_stride, rows, blocks, weights, kind, depth, panels, bias, gated, add, y, y_stride = words(
        arguments, 13
    )
    block, panel = task // panels, task % panels
    first, last = rows * block // blocks, rows * (block + 1) // blocks
    weights += panel * depth * PANEL * size_of(kind)
    _multiply(kind, last - first, x + 4 * first * x_stride, 4 * x_stride, weights, depth, scratch)
    for row in range(first, last):
        sums = floats(scratch + 4 * (row - first) * PANEL)
        left, right = load(sums, 0), load(sums, LANES)
        if bias:
            left = left + load(floats(bias), panel * PANEL)
            right = right + load(floats(bias), panel * PANEL + LANES)
        if gated:
            store(floats(y), row * y_stride + panel * LANES, _silu(left) * right)
            continue
        index = row * y_stride + panel * PANEL
        if add:
            left, right = left + load(floats(add), index), right + load(floats(add), index + LANES)
        store(floats(y), index, left)
        store(floats(y), index + LANES, right)
