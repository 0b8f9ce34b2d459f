"""Packs weights into panels, multiplies by them, and reads rows back out of them."""

from ninelives.gpu.kernels.cpu.encoding import (
    BFLOAT16,
    BLOCK_WORDS,
    FLOAT32,
    FP8,
    MATRIX_WORDS,
    PAIRS,
    WIDENED_INPUTS,
)
from ninelives.gpu.kernels.cpu.native.language import (
    bits_of_kind,
    floats,
    ints,
    kernel,
    longs,
    padded,
    read,
    shorts,
    size_of,
    words,
)
from ninelives.gpu.kernels.cpu.native.quantised import SHORT_ROWS, short_tile, widen
from ninelives.gpu.kernels.cpu.native.tiles import MATMUL_ROWS, PANEL, SQUARE, panel_tile, row_tile, transpose
from ninelives.gpu.kernels.cpu.native.vectors import LANES, gated, load, store, store_first

_STRETCH = 1024  # inputs; this much of a panel stays in cache while a block's tiles pass over it
# One row reads fast enough to keep the hardware's prefetcher running. Taller tiles must ask far ahead.
_NEAR_BYTES, _FAR_BYTES = 512, 8192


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
def lookup(arguments: int, row: int, scratch: int) -> None:
    tokens, matrix, y, y_stride = words(arguments, 4)
    weights, step, kind, depth = words(matrix, 4)
    token = max(0, int(floats(tokens)[row * padded(1)]))
    panel, place = weights + token // PANEL * step, _place(kind, token % PANEL)
    for k in range(depth):
        if kind == PAIRS:
            for half in range(2):
                floats(y)[row * y_stride + 2 * k + half] = read(
                    BFLOAT16, panel, 2 * (place + k * PANEL) + half
                )
        else:
            floats(y)[row * y_stride + k] = read(kind, panel, place + k * PANEL)


@kernel
def _multiply(matrix: int, panel: int, rows: int, x: int, x_step: int, sums: int, widened: int) -> None:
    """Set sums[rows][PANEL] to the rows' products with one panel."""
    first, step, kind, depth, group, scales, groups = words(matrix, 7)
    row_bytes, tiles = PANEL * bits_of_kind(kind) // 8, (rows + MATMUL_ROWS - 1) // MATMUL_ROWS
    stretches, start = (depth + _STRETCH - 1) // _STRETCH, 0
    while start < depth:
        weights, tile_kind, resume = first + panel * step + start * row_bytes, kind, start > 0
        if kind < FP8:
            count = min((depth + stretches - 1) // stretches, depth - start)
            # Several tiles share the fetching of the next stretch, so that memory works while they compute.
            ahead = weights + (_FAR_BYTES if tiles == 1 else count * row_bytes)
            pace = (row_bytes + tiles - 1) // tiles
        else:
            count = min(WIDENED_INPUTS, group - start % group, depth - start)
            at = scales + panel * step + (0 if groups else 4 * PANEL * (start // group))
            if rows <= SHORT_ROWS and not groups:
                short_tile(kind, rows, x + 4 * start, x_step, weights, count, sums, resume, at, _FAR_BYTES)
                start += count
                continue
            widen(kind, weights, count, at, groups + 4 * start if groups else 0, widened, _FAR_BYTES)
            weights, tile_kind, ahead, pace = widened, FLOAT32, widened, 0
        for tile in range(tiles):
            low, high = rows * tile // tiles, rows * (tile + 1) // tiles
            inputs, homes = x + low * x_step + 4 * start, sums + 4 * low * PANEL
            panel_tile(tile_kind, high - low, inputs, x_step, weights, count, homes, resume, ahead, pace)
            ahead += pace * count
        start += count


@kernel
def matmul(arguments: int, task: int, scratch: int) -> None:
    """One block of rows by one panel, then the bias, and the gate or the residual.

    With two members, the matrix is a gate and the next one its up projection. With a schedule, each block
    names its rows and its expert, whose matrices follow those of the expert before.
    """
    x, x_stride, rows, blocks, schedule, matrix, members, panels, width, add, y, y_stride = words(
        arguments, 12
    )
    block, panel = task // panels, task % panels
    first, last = rows * block // blocks, rows * (block + 1) // blocks
    if schedule:
        first, last, expert = words(schedule + 8 * BLOCK_WORDS * block, BLOCK_WORDS)
        matrix += 8 * MATRIX_WORDS * members * expert
    sums, size = scratch + 4 * WIDENED_INPUTS * PANEL, (last - first) * PANEL
    for member in range(members if size else 0):
        own, homes = matrix + 8 * MATRIX_WORDS * member, sums + 4 * member * size
        weights, step, kind, depth = words(own, 4)
        weights, inputs = weights + panel * step, x + 4 * first * x_stride
        # One row needs no blocking, and memory would stand idle while that was worked out.
        if size == PANEL and kind < FP8:
            row_tile(
                kind,
                1,
                inputs,
                0,
                weights,
                depth,
                homes,
                False,
                weights + _NEAR_BYTES,
                PANEL * bits_of_kind(kind) // 8,
            )
        else:
            _multiply(own, panel, last - first, inputs, 4 * x_stride, homes, scratch)
        bias = ints(own)[MATRIX_WORDS - 1]
        for index in range(0, size if bias else 0, LANES):
            term = load(floats(bias), panel * PANEL + index % PANEL)
            store(floats(homes), index, load(floats(homes), index) + term)
    left = width - panel * PANEL
    for row in range(first, last):
        for column in range(0, min(PANEL, left), LANES):
            source, index = (row - first) * PANEL + column, row * y_stride + panel * PANEL + column
            value = load(floats(sums), source)
            if members == 2:
                value = gated(value, value) * load(floats(sums), size + source)
            if add:
                value = value + load(floats(add), index)
            store_first(floats(y), index, left - column, value)
