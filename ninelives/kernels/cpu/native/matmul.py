"""Multiplies rows by weights in panels."""

from ninelives.kernels.cpu.encoding import (
    BLOCK_WORDS,
    FLOAT32,
    FP8,
    INT8,
    MATRIX_WORDS,
    WIDENED_INPUTS,
)
from ninelives.kernels.cpu.native import amx
from ninelives.kernels.cpu.native.language import (
    Pointer,
    bits_of_kind,
    floats,
    kernel,
    words,
)
from ninelives.kernels.cpu.native.quantised import SHORT_ROWS, short_tile, widen
from ninelives.kernels.cpu.native.tiles import MATMUL_ROWS, PANEL, panel_tile, row_tile, twin_tile
from ninelives.kernels.cpu.native.vectors import LANES, Vector, gated, load, store_first

_STRETCH = 1024  # inputs; this much of a panel stays in cache while a block's tiles pass over it
# One row reads fast enough to keep the hardware's prefetcher running. Taller tiles must ask far ahead.
_NEAR_BYTES, _FAR_BYTES = 512, 8192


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
def _sum(matrix: int, panel: int, rows: int, x: int, x_step: int, sums: int, scratch: int) -> None:
    weights, step, kind, depth = words(matrix, 4)
    weights += panel * step
    if amx.takes(kind, depth):
        amx.multiply(weights, depth, rows, x, x_step, sums, scratch)
    elif (
        rows == 1 and kind < FP8
    ):  # it needs no blocking, and memory would stand idle while that was worked out
        pace = PANEL * bits_of_kind(kind) // 8
        row_tile(kind, 1, x, 0, weights, depth, sums, False, weights + _NEAR_BYTES, pace)
    else:
        _multiply(matrix, panel, rows, x, x_step, sums, scratch)


@kernel
def _output(matrix: int, column: int, sums: Pointer, index: int) -> Vector:
    _, _, kind, _, _, scales, _, bias = words(matrix, MATRIX_WORDS)
    value = load(sums, index)
    if kind == INT8:
        value = value * load(floats(scales), column)
    return value + load(floats(bias), column) if bias else value


@kernel
def matmul(arguments: int, task: int, scratch: int) -> None:
    """One block of rows by one panel, then the bias, and the gate or the residual.

    With two members, the matrix is a gate and the next one its up projection. With a schedule, each block
    names its rows and its expert, whose matrices follow those of the expert before. A lone row may take a
    `run` of two panels.
    """
    x, x_stride, rows, blocks, schedule, matrix, members, runs, run, width, add, y, y_stride = words(
        arguments, 13
    )
    block, panel = task // runs, task % runs * run
    first, last = rows * block // blocks, rows * (block + 1) // blocks
    if schedule:
        first, last, expert = words(schedule + 8 * BLOCK_WORDS * block, BLOCK_WORDS)
        matrix += 8 * MATRIX_WORDS * members * expert
    sums, size, left = scratch + 4 * WIDENED_INPUTS * PANEL, (last - first) * PANEL, width - panel * PANEL
    # A task's second half is its up projection or its second panel, if it has either.
    other, inputs = matrix + 8 * MATRIX_WORDS * (members - 1), x + 4 * first * x_stride
    other_panel = panel + 1 if run == 2 and left > PANEL else panel
    (weights, step, kind, depth), (other_weights, _, other_kind) = words(matrix, 4), words(other, 3)
    halves = 2 if other != matrix or other_panel != panel else 1
    if halves == 2 and size == PANEL and kind == other_kind and kind < FP8 and not amx.takes(kind, depth):
        twin_tile(
            kind, inputs, weights + panel * step, other_weights + other_panel * step, depth, sums, _NEAR_BYTES
        )
    else:
        for half in range(halves if size else 0):
            own, own_panel = (other, other_panel) if half else (matrix, panel)
            _sum(own, own_panel, last - first, inputs, 4 * x_stride, sums + 4 * half * size, scratch)
    for row in range(first, last):
        for column in range(0, min(run * PANEL, left), LANES):
            source, output = (row - first) * PANEL + column, panel * PANEL + column
            value = _output(matrix, output, floats(sums), source)
            if members == 2:
                value = gated(value, value) * _output(other, output, floats(sums), size + source)
            if add:
                value = value + load(floats(add), row * y_stride + output)
            store_first(floats(y), row * y_stride + output, left - column, value)
