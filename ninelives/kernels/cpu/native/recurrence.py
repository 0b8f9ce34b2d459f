"""Gated DeltaNet: the convolution, then the delta rule.

Both take a row a token at a time, in decode and in prefill alike, and keep between tokens exactly what a
slot keeps. Where a row is cut or saved therefore changes no bit. A task is one row, and a band of channels
or one value head.

Their arguments begin with the batch, the pool's sizes, the inputs and the outputs. A commit has no outputs.
"""

import math
from typing import NamedTuple

from ninelives.kernels.cpu import encoding as names
from ninelives.kernels.cpu.encoding import CHANNELS_PER_TASK, DELTA_TOKENS
from ninelives.kernels.cpu.native.batch import entry
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    int32s,
    ints,
    kernel,
    padded,
    prefetch,
    shorts,
    size_of,
    words,
    write,
)
from ninelives.kernels.cpu.native.rowwise import copy_row
from ninelives.kernels.cpu.native.tiles import BLOCK_N, load_stored
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    fma,
    gated,
    load,
    splat,
    store,
    store_first,
    sum_of_squares,
)

_UNIT_EPS = 1e-6


class Run(NamedTuple):
    """Up to DELTA_TOKENS tokens of one value head, as they lie in scratch."""

    gates: int  # [token]: the decay, then the strength of the update
    queries: int
    keys: int
    outputs: int  # these begin as the values
    key_dim: int
    value_dim: int


class Span(NamedTuple):
    """The tokens of one row that a pass or a commit takes, by their places in its inputs."""

    first: int
    end: int
    live: int  # the address of its slot
    saves: int  # the address that the save slot of input 0 would have; 0 if no slot may change


@kernel
def _span(arguments: int, row: int) -> Span:
    batch, sizes, _, y = words(arguments, 4)
    pool, slot_bytes = words(sizes, 2)
    first, has_drafts = entry(batch, names.QUERY_STARTS, row), entry(batch, names.DRAFTS, row) > 0
    live, saves = pool + entry(batch, names.SLOTS, row) * slot_bytes, ints(batch)[names.SAVE_SLOTS]
    if y:
        return Span(first, first + entry(batch, names.COUNTS, row), live, 0 if has_drafts else saves)
    pick, count = (
        entry(batch, names.FIRST_PICKS, row),
        entry(batch, names.NUM_SAMPLED, row) if has_drafts else 0,
    )
    return Span(pick, pick + count, live, saves + 4 * (first - pick))


@kernel
def _next_save(arguments: int, span: Span, row: int) -> tuple[int, int]:
    """Return where the next save falls and the address of its slot, or the span's end and 0."""
    pool, slot_bytes = words(ints(arguments)[1], 2)
    for token in range(row, span.end if span.saves else row):
        if int32s(span.saves)[token] >= 0:
            return token + 1, pool + int32s(span.saves)[token] * slot_bytes
    return span.end, 0


@kernel
def keep_drafts(arguments: int, row: int, scratch: int) -> None:
    """Copy the inputs of a row with drafts to the places of its picks."""
    batch, x, stride, kept = words(arguments, 4)
    if entry(batch, names.DRAFTS, row):
        source, target = entry(batch, names.QUERY_STARTS, row), entry(batch, names.FIRST_PICKS, row)
        copy_row(
            x + 4 * source * stride, kept + 4 * target * stride, entry(batch, names.COUNTS, row) * stride
        )


@kernel
def _copy(source: int, target: int, size_bytes: int) -> None:
    for index in range(size_bytes // 2):
        shorts(target)[index] = shorts(source)[index]


@kernel
def convolve(arguments: int, task: int, scratch: int) -> None:
    """Overwrites its input. Scratch is a ring of the last `taps` inputs, in the window's dtype."""
    batch, sizes, x, _, offset, channels, kind, taps, weights, weights_stride = words(arguments, 10)
    rows, stride = ints(batch)[names.NUM_ROWS], ints(sizes)[2]
    span = _span(arguments, task % rows)
    row, live, first, size = span.first, span.live, task // rows * CHANNELS_PER_TASK, size_of(kind)
    if row == span.end:
        return
    width, line, oldest = min(CHANNELS_PER_TASK, channels - first), CHANNELS_PER_TASK * size, 0
    offset += first * size
    for tap in range(taps - 1):
        _copy(live + offset + tap * channels * size, scratch + tap * line, width * size)
    while row < span.end:
        end, slot = _next_save(arguments, span, row)
        while row < end:
            values, newest = (
                floats(x + 4 * (row * stride + first)),
                scratch + (oldest + taps - 1) % taps * line,
            )
            for channel in range(width):
                write(kind, newest, channel, values[channel])
            for channel in range(0, width, LANES):
                total, place = splat(0.0), oldest
                for tap in range(taps):
                    weight = load(floats(weights), tap * weights_stride + first + channel)
                    total = fma(load_stored(kind, scratch + place * line + channel * size), weight, total)
                    place = place + 1 if place + 1 < taps else 0
                store_first(values, channel, width - channel, gated(total, total))
                prefetch(x + 4 * ((row + 2) * stride + first + channel))
            row, oldest = row + 1, (oldest + 1) % taps
        for tap in range(taps - 1 if slot else 0):
            _copy(scratch + (oldest + tap) % taps * line, slot + offset + tap * channels * size, width * size)
    for tap in range(taps - 1 if span.saves else 0):
        _copy(scratch + (oldest + tap) % taps * line, live + offset + tap * channels * size, width * size)


@kernel
def _to_length(source: Pointer, count: int, length: float, target: Pointer) -> None:
    scale = splat(length / math.sqrt(sum_of_squares(source, count) + _UNIT_EPS))
    for index in range(0, count, LANES):
        store(target, index, load(source, index) * scale)


@kernel
def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log(1.0 + math.exp(-abs(x)))


@kernel
def _prepare(arguments: int, head: int, row: int, run: Run, token: int) -> None:
    _, sizes, x, _, _, decay = words(arguments, 6)
    _, _, stride, key_heads, heads, key_dim, dim = words(sizes, 7)
    query = x + 4 * (row * stride + head // (heads // key_heads) * key_dim)
    values = floats(x + 4 * (row * stride + 2 * key_heads * key_dim))
    at = 4 * token * padded(key_dim)
    _to_length(floats(query), key_dim, 1 / math.sqrt(key_dim), floats(run.queries + at))
    _to_length(floats(query + 4 * key_heads * key_dim), key_dim, 1.0, floats(run.keys + at))
    # The spare columns of the last strip get zeros, so that the state holds no junk.
    outputs = floats(run.outputs + 4 * token * padded(dim))
    for index in range(dim):
        outputs[index] = values[head * dim + index]
    for index in range(dim, dim + -dim % BLOCK_N):
        outputs[index] = 0.0
    b, a = values[2 * heads * dim + head], values[2 * heads * dim + heads + head]
    rate, bias = floats(decay)[head], floats(decay)[padded(heads) + head]
    floats(run.gates)[2 * token] = math.exp(-rate * _softplus(1.0 * a + bias))
    floats(run.gates)[2 * token + 1] = 1 / (1 + math.exp(-1.0 * b))


@kernel
def _advance(strip: int, run: Run, token: int, column: int) -> None:
    """Apply one token to one strip, and put its output in the place of its value."""
    state, at = floats(strip), 4 * token * padded(run.key_dim)
    query, key = floats(run.queries + at), floats(run.keys + at)
    values = floats(run.outputs + 4 * (token * padded(run.value_dim) + column))
    decay, strength = splat(floats(run.gates)[2 * token]), splat(floats(run.gates)[2 * token + 1])
    left = right = splat(0.0)
    for k in range(run.key_dim):
        left = fma(splat(key[k]), load(state, k * BLOCK_N), left)
        right = fma(splat(key[k]), load(state, k * BLOCK_N + LANES), right)
    left_change = strength * (load(values, 0) - decay * left)
    right_change = strength * (load(values, LANES) - decay * right)
    left = right = splat(0.0)
    for k in range(run.key_dim):
        new_left = fma(splat(key[k]), left_change, decay * load(state, k * BLOCK_N))
        new_right = fma(splat(key[k]), right_change, decay * load(state, k * BLOCK_N + LANES))
        left, right = fma(splat(query[k]), new_left, left), fma(splat(query[k]), new_right, right)
        store(state, k * BLOCK_N, new_left)
        store(state, k * BLOCK_N + LANES, new_right)
        if token == 0:
            for line in range(0, 4 * BLOCK_N, 64):
                prefetch(strip + 4 * (run.key_dim + k) * BLOCK_N + line)
    store(values, 0, left)
    store(values, LANES, right)


@kernel
def _emit(arguments: int, head: int, row: int, run: Run, token: int) -> None:
    _, sizes, x, y, _, _, gain, eps_bits = words(arguments, 8)
    _, _, stride, key_heads, heads, key_dim, dim = words(sizes, 7)
    outputs, target = (
        floats(run.outputs + 4 * token * padded(dim)),
        floats(y + 4 * (row * padded(heads * dim) + head * dim)),
    )
    z = floats(x + 4 * (row * stride + 2 * key_heads * key_dim + (heads + head) * dim))
    scale = splat(1 / math.sqrt(sum_of_squares(outputs, dim) / dim + from_bits(eps_bits)))
    for index in range(0, dim, LANES):
        normed = load(outputs, index) * scale * load(floats(gain), index)
        store_first(target, index, dim - index, normed * gated(load(z, index), load(z, index)))


@kernel
def delta(arguments: int, task: int, scratch: int) -> None:
    _, sizes, _, y, offset = words(arguments, 5)
    _, _, _, _, heads, key_dim, dim = words(sizes, 7)
    span = _span(arguments, task // heads)
    row, live = span.first, span.live
    if row == span.end:
        return
    head, queries, vectors_bytes = (
        task % heads,
        scratch + 8 * DELTA_TOKENS,
        4 * DELTA_TOKENS * padded(key_dim),
    )
    run = Run(scratch, queries, queries + vectors_bytes, queries + 2 * vectors_bytes, key_dim, dim)
    head_bytes = 4 * key_dim * (dim + -dim % BLOCK_N)
    offset += head * head_bytes
    state = live + offset
    if not span.saves:  # a row with drafts works on one head's copy, in the cache
        state = run.outputs + 4 * DELTA_TOKENS * padded(dim)
        _copy(live + offset, state, head_bytes)
    while row < span.end:
        end, slot = _next_save(arguments, span, row)
        while row < end:
            tokens = min(DELTA_TOKENS, end - row)
            for token in range(tokens):
                _prepare(arguments, head, row + token, run, token)
            for column in range(0, dim, BLOCK_N):
                for token in range(tokens):
                    _advance(state + 4 * key_dim * column, run, token, column)
            for token in range(tokens if y else 0):
                _emit(arguments, head, row + token, run, token)
            row += tokens
        if slot:
            _copy(live + offset, slot + offset, head_bytes)
