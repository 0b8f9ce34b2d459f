"""An encoder's kernels that treat each row, or each run of rows, by itself."""

import math

from ninelives.kernels.cpu.encoding import SLACK
from ninelives.kernels.cpu.native.exponentials import exact_gelu, tanh_gelu
from ninelives.kernels.cpu.native.language import floats, from_bits, kernel, words
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    fma,
    lane_sum,
    larger,
    load,
    load_first,
    splat,
    store,
    sum_of_squares,
    where,
)


@kernel
def layer_norm(arguments: int, task: int, scratch: int) -> None:
    """The mean comes off before anything is squared, so a large one costs no precision."""
    x, stride, rows, width, gain, bias, eps_bits, y = words(arguments, 8)
    for row in rows_of(task, rows):
        source, target, total = floats(x + 4 * row * stride), floats(y + 4 * row * stride), splat(0.0)
        for index in range(0, width, LANES):
            total = total + load_first(source, index, width - index, 0.0)
        mean = splat(lane_sum(total) / width)
        for index in range(0, width, LANES):
            store(target, index, load(source, index) - mean)
        scale = splat(1 / math.sqrt(sum_of_squares(target, width) / width + from_bits(eps_bits)))
        for index in range(0, width, LANES):
            normed = load(target, index) * scale
            store(target, index, fma(normed, load(floats(gain), index), load(floats(bias), index)))


@kernel
def gelu(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, is_exact = words(arguments, 5)
    for row in rows_of(task, rows):
        for address in range(x + 4 * row * stride, x + 4 * (row * stride + width), 4 * SLACK):
            if is_exact:
                exact_gelu(address)
            else:
                tanh_gelu(address)


@kernel
def clamp(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, low_bits, high_bits, y = words(arguments, 7)
    low, high = splat(from_bits(low_bits)), splat(from_bits(high_bits))
    for row in rows_of(task, rows):
        for at in range(row * stride, row * stride + width, LANES):
            value = larger(low, load(floats(x), at))  # NaN fails each comparison, and so stays
            store(floats(y), at, where(value > high, high, value))


@kernel
def mean_rows(arguments: int, run: int, scratch: int) -> None:
    x, stride, width, bounds, y = words(arguments, 5)
    (start, end), target = words(bounds + 8 * run, 2), floats(y + 4 * run * stride)
    for index in range(0, width, LANES):
        total = splat(0.0)
        for row in range(start, end):
            total = total + load(floats(x), row * stride + index)
        store(target, index, total / splat(end - start))
