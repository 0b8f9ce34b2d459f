"""The kernels that treat each row by itself."""

import math

from ninelives.kernels.cpu.encoding import BFLOAT16, GELU_TANH, ROWS_PER_TASK, SWIGLU_OAI
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    int32s,
    ints,
    kernel,
    words,
    write,
)
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    Vector,
    fma,
    gated,
    larger,
    load,
    soft_capped,
    splat,
    store,
    store_first,
    sum_of_squares,
    where,
)
from ninelives.kernels.projections import GELU_CUBIC, GELU_LINEAR, OAI_ALPHA, OAI_LIMIT


@kernel
def rows_of(task: int, rows: int) -> range:
    return range(task * ROWS_PER_TASK, min(rows, (task + 1) * ROWS_PER_TASK))


@kernel
def rms_norm(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, gain, eps_bits, y = words(arguments, 7)
    for row in rows_of(task, rows):
        source, target = floats(x + 4 * row * stride), floats(y + 4 * row * stride)
        scale = splat(1 / math.sqrt(sum_of_squares(source, width) / width + from_bits(eps_bits)))
        for index in range(0, width, LANES):
            store(target, index, load(source, index) * scale * load(floats(gain), index))


@kernel
def head_norm(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, heads, dim, gains, gains_stride, eps_bits = words(arguments, 8)
    for row in rows_of(task, rows):
        for head in range(heads):
            values, gain = (
                floats(x + 4 * (row * stride + head * dim)),
                floats(gains + 4 * head * gains_stride),
            )
            scale = splat(1 / math.sqrt(sum_of_squares(values, dim) / dim + from_bits(eps_bits)))
            for index in range(0, dim, LANES):
                store_first(values, index, dim - index, load(values, index) * scale * load(gain, index))


@kernel
def gate(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, gates, gates_stride, gates_width = words(arguments, 7)
    for row in rows_of(task, rows):
        values, levels = floats(x + 4 * row * stride), floats(gates + 4 * row * gates_stride)
        for index in range(0, width, LANES):
            level = splat(levels[0]) if gates_width == 1 else load(levels, index)
            store(values, index, gated(load(values, index), level))


@kernel
def activated(activation: int, gate: Vector, up: Vector) -> Vector:
    level = gate
    if activation == GELU_TANH:
        level = gate * fma(gate * gate, splat(GELU_CUBIC), splat(GELU_LINEAR))
    elif activation == SWIGLU_OAI:
        limit = splat(OAI_LIMIT)  # NaN fails each comparison, and so stays
        gate, up = where(gate > limit, limit, gate), where(up > limit, limit, up)
        level, up = gate * splat(OAI_ALPHA), larger(splat(-OAI_LIMIT), up) + splat(1.0)
    return gated(gate, level) * up


@kernel
def activate(arguments: int, task: int, scratch: int) -> None:
    gates, stride, rows, width, ups, activation, y = words(arguments, 7)
    for row in rows_of(task, rows):
        for at in range(row * stride, row * stride + width, LANES):
            store(floats(y), at, activated(activation, load(floats(gates), at), load(floats(ups), at)))


@kernel
def scale(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, width, factor_bits, add = words(arguments, 6)
    for row in rows_of(task, rows):
        for at in range(row * stride, row * stride + width, LANES):
            value = load(floats(x), at) + load(floats(add), at) if add else load(floats(x), at)
            store(floats(x), at, value * splat(from_bits(factor_bits)))


@kernel
def cap_values(values: Pointer, count: int, cap: float) -> None:
    for index in range(0, count, LANES):
        store(values, index, soft_capped(load(values, index), cap))


@kernel
def soft_cap(arguments: int, row: int, scratch: int) -> None:
    """A row of logits is long enough to be a task."""
    x, stride, width, cap_bits = words(arguments, 4)
    cap_values(floats(x + 4 * row * stride), width, from_bits(cap_bits))


@kernel
def columns(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, chosen, y, y_stride = words(arguments, 7)
    for row in rows_of(task, rows):
        source, target = floats(x + 4 * row * x_stride), floats(y + 4 * row * y_stride)
        for index in range(width):
            target[index] = source[ints(chosen)[index]]


@kernel
def rope(arguments: int, task: int, scratch: int) -> None:
    x, stride, rows, heads, head_dim, positions, table, half, offsets, axes = words(arguments, 10)
    for row in rows_of(task, rows):
        position = int32s(positions)[row]
        turn = floats(scratch if offsets else table + 8 * max(position, 0) * half)
        for pair in range(half if offsets else 0):
            own = floats(table + 8 * max(position + int32s(offsets)[3 * row + int32s(axes)[pair]], 0) * half)
            turn[pair], turn[half + pair] = own[pair], own[half + pair]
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
    for row in rows_of(task, rows):
        copy_row(x + 4 * ints(chosen)[row] * x_stride, y + 4 * row * y_stride, width)


@kernel
def copy_row(source: int, target: int, width: int) -> None:
    for index in range(width):
        floats(target)[index] = floats(source)[index]


@kernel
def gather(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, chosen, y, y_stride = words(arguments, 7)
    for row in rows_of(task, rows):
        copy_row(x + 4 * max(int32s(chosen)[row], 0) * x_stride, y + 4 * row * y_stride, width)


@kernel
def put(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, places, y, y_stride = words(arguments, 7)
    for row in rows_of(task, rows):
        if int32s(places)[row] >= 0:
            copy_row(x + 4 * row * x_stride, y + 4 * int32s(places)[row] * y_stride, width)


@kernel
def ids(arguments: int, task: int, scratch: int) -> None:
    tokens, rows, y, stride = words(arguments, 4)
    for row in range(rows):
        floats(y)[row * stride] = int32s(tokens)[row]


@kernel
def narrow(arguments: int, task: int, scratch: int) -> None:
    x, x_stride, rows, width, y, y_stride = words(arguments, 6)
    for row in rows_of(task, rows):
        source, target = floats(x + 4 * row * x_stride), y + 4 * row * y_stride
        for index in range(width):
            write(BFLOAT16, target, index, source[index])
