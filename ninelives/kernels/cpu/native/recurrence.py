"""Gated DeltaNet: the convolution, then the delta rule.

Both take a span a token at a time, in decode and in prefill alike, and keep between tokens exactly what a
slot keeps. Where a span is cut or saved therefore changes no bit. A task is one span, and a band of channels
or one value head.
"""

import math
from typing import NamedTuple

from ninelives.kernels.cpu.encoding import CHANNELS_PER_TASK, DELTA_TOKENS, SPAN_WORDS, STOP_WORDS
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    kernel,
    padded,
    prefetch,
    shorts,
    size_of,
    words,
    write,
)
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


@kernel
def _copy(source: int, target: int, size_bytes: int) -> None:
    for index in range(size_bytes // 2):
        shorts(target)[index] = shorts(source)[index]


@kernel
def convolve(arguments: int, task: int, scratch: int) -> None:
    """Overwrites its input. Scratch is a ring of the last `taps` inputs, in the window's dtype."""
    table, spans, offset, x, stride, channels, kind, taps, weights, weights_stride = words(arguments, 10)
    row, live, stops, count = words(table + 8 * SPAN_WORDS * (task % spans), SPAN_WORDS)
    first, size = task // spans * CHANNELS_PER_TASK, size_of(kind)
    width, line, oldest = min(CHANNELS_PER_TASK, channels - first), CHANNELS_PER_TASK * size, 0
    offset += first * size
    for tap in range(taps - 1):
        _copy(live + offset + tap * channels * size, scratch + tap * line, width * size)
    for stop in range(count):
        end, slot = words(stops + 8 * STOP_WORDS * stop, STOP_WORDS)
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
    _, _, _, x, stride, _, _, key_heads, heads, key_dim, dim, decay = words(arguments, 12)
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
    _, _, _, x, stride, y, y_stride, key_heads, heads, key_dim, dim, _, gain, eps_bits = words(arguments, 14)
    outputs, target = (
        floats(run.outputs + 4 * token * padded(dim)),
        floats(y + 4 * (row * y_stride + head * dim)),
    )
    z = floats(x + 4 * (row * stride + 2 * key_heads * key_dim + (heads + head) * dim))
    scale = splat(1 / math.sqrt(sum_of_squares(outputs, dim) / dim + from_bits(eps_bits)))
    for index in range(0, dim, LANES):
        normed = load(outputs, index) * scale * load(floats(gain), index)
        store_first(target, index, dim - index, normed * gated(load(z, index), load(z, index)))


@kernel
def delta(arguments: int, task: int, scratch: int) -> None:
    table, _, offset, _, _, _, _, _, heads, key_dim, dim = words(arguments, 11)
    row, live, stops, count = words(table + 8 * SPAN_WORDS * (task // heads), SPAN_WORDS)
    head, queries, vectors_bytes = (
        task % heads,
        scratch + 8 * DELTA_TOKENS,
        4 * DELTA_TOKENS * padded(key_dim),
    )
    run = Run(scratch, queries, queries + vectors_bytes, queries + 2 * vectors_bytes, key_dim, dim)
    head_bytes = 4 * key_dim * (dim + -dim % BLOCK_N)
    offset += head * head_bytes
    state = live + offset
    if not words(stops, STOP_WORDS)[1]:  # a tentative span works on one head's copy, in the cache
        state = run.outputs + 4 * DELTA_TOKENS * padded(dim)
        _copy(live + offset, state, head_bytes)
    for stop in range(count):
        end, slot = words(stops + 8 * STOP_WORDS * stop, STOP_WORDS)
        while row < end:
            tokens = min(DELTA_TOKENS, end - row)
            for token in range(tokens):
                _prepare(arguments, head, row + token, run, token)
            for column in range(0, dim, BLOCK_N):
                for token in range(tokens):
                    _advance(state + 4 * key_dim * column, run, token, column)
            for token in range(tokens):
                _emit(arguments, head, row + token, run, token)
            row += tokens
        if slot and slot != live:
            _copy(live + offset, slot + offset, head_bytes)
