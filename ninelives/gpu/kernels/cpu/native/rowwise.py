"""The kernels that treat each row by itself."""

import math

from ninelives.gpu.kernels.cpu.encoding import ROWS_PER_TASK
from ninelives.gpu.kernels.cpu.native.language import floats, from_bits, ints, kernel, words
from ninelives.gpu.kernels.cpu.native.vectors import (
    LANES,
    fma,
    is_finite,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
)


@kernel
def _rows_of(task: int, rows: int) -> range:
    return range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK))


@kernel
def rms_norm(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, gain, eps_bits, y = words(arguments, 7)
    for row in _rows_of(task, rows):
        source, target = floats(x + 4 * row * stride), floats(y + 4 * row * stride)
        squares = splat(0.0)
        for index in range(0, width, LANES):
            values = load_first(source, index, width - index, 0.0)
            squares = fma(values, values, squares)
        scale = splat(1 / math.sqrt(lane_sum(squares) / width + from_bits(eps_bits)))
        for index in range(0, width, LANES):
            store(target, index, load(source, index) * scale * load(floats(gain), index))


@kernel
def rope(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, heads, angles, angles_stride, head_dim = words(arguments, 7)
    half = head_dim // 2
    for row in _rows_of(task, rows):
        turn = floats(angles + 4 * row * angles_stride)
        for index in range(0, half, LANES):
            cos, sin = load(turn, index), load(turn, half + index)
            for head in range(heads):
                values = floats(x + 4 * (row * stride + head * head_dim))
                a, b = load(values, index), load(values, half + index)
                store_first(values, index, half - index, a * cos - b * sin)
                store_first(values, half + index, half - index, b * cos + a * sin)


@kernel
def take(arguments: int, task: int, scratch: int) -> None:
    """Copy exactly `width` values a row, since either side may be an array with no slack."""
    x, x_stride, rows, width, chosen, y, y_stride = words(arguments, 7)
    for row in _rows_of(task, rows):
        source, target = floats(x + 4 * ints(chosen)[row] * x_stride), floats(y + 4 * row * y_stride)
        for index in range(width):
            target[index] = source[index]


@kernel
def finite(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, flags = words(arguments, 5)
    for row in _rows_of(task, rows):
        ints(flags)[row] = is_finite(floats(x + 4 * row * stride), width)
