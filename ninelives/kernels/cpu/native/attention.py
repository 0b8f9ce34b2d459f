"""Paged causal attention. A task is one KV head for a few consecutive tokens of a row.

A tile of queries takes all its scores, then the softmax, then the values. A query's weights past its own
position and before its window are exact zeros, which leave its sums unchanged, so its neighbours in the tile
do not matter. A tile's scores begin at a multiple of LANES, so a position always has the same lane.

On a CPU that multiplies bf16 pairs, queries and weights are rounded to bf16 as well. Cells are paired by
their position and not by their place in a page, so that the page size changes no sum.
"""

import math
from typing import NamedTuple

from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.encoding import BFLOAT16, FP8, PAIRS, TILE_TOKENS
from ninelives.kernels.cpu.native.batch import entry
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    int32s,
    ints,
    kernel,
    octets,
    padded,
    size_of,
    to_fp8,
    words,
    write,
)
from ninelives.kernels.cpu.native.rowwise import cap_values
from ninelives.kernels.cpu.native.tiles import ATTENTION_ROWS, ATTENTION_VECTORS, key_tile, value_tile
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    exp,
    lane_of,
    lane_sum,
    largest,
    load,
    load_first,
    splat,
    store,
    store_first,
    store_narrowed,
)

_TOTALS_AT, _QUERIES_AT = 512, 1024  # in scratch, after a tile's table of addresses
_OWN_AT = 8 * 11  # in the arguments, after those that storing and attending share


class Head(NamedTuple):
    """Where one lease keeps one KV head of one layer."""

    kind: int
    is_paired: bool
    base: int
    pages: int
    page_bytes: int
    page_size: int
    dim: int


class Keys(NamedTuple):
    """The positions that a tile of queries reads, and where their scores lie."""

    begin: int
    end: int
    origin: int  # the position of a row's first score
    scores: int
    stride: int


@kernel
def _open(arguments: int, task: int) -> tuple[Head, int, int, int, int]:
    """Return the task's head and its index, then its first token, its first position and its length."""
    batch, tiles, count, kind, page_bytes, page_size, _, _, dim, table, layer = words(arguments, 11)
    index, tile = task // count, int32s(tiles + 8 * (1 + task % count))
    row, ahead, is_paired = tile[0], tile[1], kind == PAIRS
    kind = BFLOAT16 if is_paired else kind
    base = layer + index * 2 * dim * page_size * size_of(kind)
    pages = ints(batch)[table] + 4 * entry(batch, at.SEATS, row) * ints(batch)[at.TABLE_WIDTH]
    return (
        Head(kind, is_paired, base, pages, page_bytes, page_size, dim),
        index,
        entry(batch, at.QUERY_STARTS, row) + ahead,
        entry(batch, at.STARTS, row) + ahead,
        min(entry(batch, at.COUNTS, row) - ahead, TILE_TOKENS),
    )


@kernel
def _keys_of(head: Head, page: int) -> int:
    return int(head.base + int32s(head.pages)[page] * head.page_bytes)


@kernel
def _values_of(head: Head, page: int) -> int:
    return _keys_of(head, page) + head.dim * head.page_size * size_of(head.kind)


@kernel
def store_kv(arguments: int, task: int, scratch: int) -> None:
    _, _, _, _, _, page_size, heads, kv_heads, dim = words(arguments, 9)
    qkv, stride, k_scale_bits, v_scale_bits = words(arguments + _OWN_AT, 4)
    head, index, row, start, length = _open(arguments, task)
    for token in range(length):
        page, cell = (start + token) // page_size, (start + token) % page_size
        key = floats(qkv + 4 * ((row + token) * stride + (heads + index) * dim))
        keys, values = _keys_of(head, page), _values_of(head, page)
        if head.kind == FP8:
            for d in range(dim):
                octets(keys)[d * page_size + cell] = to_fp8(key[d] / from_bits(k_scale_bits))
            for d in range(dim):
                octets(values)[cell * dim + d] = to_fp8(key[kv_heads * dim + d] / from_bits(v_scale_bits))
        else:
            for d in range(dim):
                write(head.kind, keys, d * page_size + cell, key[d])
            for d in range(dim):
                write(head.kind, values, cell * dim + d, key[kv_heads * dim + d])


@kernel
def _vector_of(head: Head, position: int, per_page: int) -> int:
    return position // head.page_size * per_page + position % head.page_size // LANES


@kernel
def _score(head: Head, rows: int, queries: int, keys: Keys, table: Pointer) -> None:
    """A vector that overruns its page gives junk, which lies past the end or which the next overwrites."""
    size, per_page = size_of(head.kind), (head.page_size + LANES - 1) // LANES
    last = _vector_of(head, keys.end - 1, per_page)
    for first in range(_vector_of(head, keys.begin, per_page), last + 1, ATTENTION_VECTORS):
        for column in range(ATTENTION_VECTORS):
            vector = min(first + column, last)
            page, cell = vector // per_page, vector % per_page * LANES
            table[column] = _keys_of(head, page) + cell * size
            table[ATTENTION_VECTORS + column] = keys.scores + 4 * (page * head.page_size + cell - keys.origin)
            following = first + column + ATTENTION_VECTORS
            ahead = _keys_of(head, following // per_page) if following <= last else _values_of(head, page)
            table[2 * ATTENTION_VECTORS + column] = ahead
        query_step, key_step = 4 * padded(head.dim), head.page_size * size
        kind, run = (PAIRS, 2) if head.is_paired else (head.kind, 1)
        key_tile(
            kind, rows, queries, query_step, table, run * key_step, key_step, head.dim // run,
            4 * keys.stride, False,
        )  # fmt: skip


@kernel
def _softmax(scores: Pointer, low: int, high: int, end: int, sink: float, is_paired: bool) -> float:
    """Turn the scores from `low` to `high` into weights and the rest into zeros, and return their sum."""
    for index in range(low):
        scores[index] = -math.inf
    top, total = splat(max(largest(scores, high), sink)), splat(0.0)
    for index in range(0, end, LANES):
        weights = exp(load_first(scores, index, high - index, -math.inf) - top)
        if is_paired:
            store_narrowed(scores, index, weights)
        else:
            store(scores, index, weights)
        total = total + weights
    if sink == -math.inf:
        return float(lane_sum(total))
    return float(lane_sum(total) + lane_of(exp(splat(sink) - top), 0))


@kernel
def _blend(head: Head, rows: int, keys: Keys, sums: int, table: Pointer) -> None:
    begin, end, origin, scores, stride = keys
    size, last = size_of(head.kind), (head.dim - 1) // LANES
    kind, run, weight_size = (PAIRS, 2, 2) if head.is_paired else (head.kind, 1, 4)
    last_page, step, start = (end - 1) // head.page_size, head.dim * size, begin & -run
    while start < end:
        page, cell = max(start, begin) // head.page_size, max(start, begin) % head.page_size
        values, following = _values_of(head, page) + cell * step, _values_of(head, min(page + 1, last_page))
        inputs, gap = min(head.page_size - cell, end - start) // run, step
        if start < begin:  # its partner lies before the window and may hold NaN, so it is read twice
            inputs, gap = 1, 0
        elif not inputs:  # its partner opens the next page, or lies past the end and has no weight
            inputs, gap = 1, following - values if start + 1 < end else 0
        for first in range(0, last + 1, ATTENTION_VECTORS):
            for column in range(ATTENTION_VECTORS):
                d = min(first + column, last) * LANES
                table[column], table[ATTENTION_VECTORS + column] = values + d * size, sums + 4 * d
            table[2 * ATTENTION_VECTORS] = following + first * LANES * size
            value_tile(
                kind, rows, scores + weight_size * (start - origin), 4 * stride, table, run * step, gap,
                inputs, 4 * padded(head.dim), start > begin,
            )  # fmt: skip
        start += run * inputs


@kernel
def _scale_query(head: Head, query: Pointer, scale: float, target: int) -> None:
    if head.is_paired:
        for d in range(head.dim):
            write(BFLOAT16, target, d, query[d] * scale)
    else:
        for d in range(0, head.dim, LANES):
            store(floats(target), d, load(query, d) * splat(scale))


@kernel
def _visible_end(arguments: int, task: int, ends: int, token: int, position: int) -> int:
    """Return the position before which a token sees. It is never past its row's end."""
    if not ends:
        return position + 1
    batch, tiles, count = words(arguments, 3)
    row = int32s(tiles + 8 * (1 + task % count))[0]
    row_end = entry(batch, at.STARTS, row) + entry(batch, at.COUNTS, row)
    return int(min(max(int32s(ends)[token], position + 1), row_end))


@kernel
def attend(arguments: int, task: int, scratch: int) -> None:
    """`scale` and `v_gain` include what an FP8 cache leaves out of its keys and values."""
    _, tiles, _, _, _, page_size, heads, kv_heads, dim = words(arguments, 9)
    q, q_stride, y, scale_bits, v_gain_bits, cap_bits = words(arguments + _OWN_AT, 6)
    sinks, lowest, window, ends = words(arguments + _OWN_AT + 8 * 6, 4)
    head, index, row, start, length = _open(arguments, task)
    sharing, width, y_stride, stride = heads // kv_heads, padded(dim), padded(heads * dim), int32s(tiles)[0]
    table, totals, queries = ints(scratch), floats(scratch + _TOTALS_AT), scratch + _QUERIES_AT
    sums, scores = queries + 4 * ATTENTION_ROWS * width, queries + 8 * ATTENTION_ROWS * width
    window = window if window else start + length
    for first in range(0, length * sharing, ATTENTION_ROWS):
        rows = min(ATTENTION_ROWS, length * sharing - first)
        begin = max(start + first // sharing + 1 - window, lowest)
        last, origin = (first + rows - 1) // sharing, (begin - begin % page_size % LANES) & -LANES
        end = _visible_end(arguments, task, ends, row + last, start + last)
        keys = Keys(begin, end, origin, scores, stride)
        for r in range(rows):
            token, offset = (first + r) // sharing, (index * sharing + (first + r) % sharing) * dim
            query = floats(q + 4 * ((row + token) * q_stride + offset))
            _scale_query(head, query, from_bits(scale_bits), queries + 4 * r * width)
        _score(head, rows, queries, keys, table)
        for r in range(rows):
            token, own = (first + r) // sharing, floats(scores + 4 * r * stride)
            high = _visible_end(arguments, task, ends, row + token, start + token)
            if cap_bits:
                cap_values(own, high - origin, from_bits(cap_bits))
            sink = floats(sinks)[index * sharing + (first + r) % sharing] if sinks else -math.inf
            low = max(start + token + 1 - window, lowest)
            total = _softmax(own, low - origin, high - origin, end - origin, sink, head.is_paired)
            totals[r] = total / from_bits(v_gain_bits)
        _blend(head, rows, keys, sums, table)
        for r in range(rows):
            token, offset = (first + r) // sharing, (index * sharing + (first + r) % sharing) * dim
            output = floats(y + 4 * ((row + token) * y_stride + offset))
            for d in range(0, dim, LANES):
                store_first(output, d, dim - d, load(floats(sums), r * width + d) / splat(totals[r]))
