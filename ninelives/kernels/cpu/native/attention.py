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
from ninelives.kernels.cpu.native.attention_tiles import (
    ATTENTION_ROWS,
    ATTENTION_VECTORS,
    RUN_WORDS,
    key_tile,
    value_tile,
)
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
from ninelives.kernels.cpu.native.vectors import (
    EXP_RUN,
    LANES,
    exp,
    exp_run,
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

_RUNS_AT, _TOTALS_AT, _QUERIES_AT = 128, 512, 1024  # in scratch, after a tile's table of addresses
_MAX_RUNS = 8  # whose values stay in the L1 cache while a tile passes over their columns
_PAGES_AHEAD = 2  # of the tile's last page, which are prefetched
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
def _score(head: Head, rows: int, queries: int, keys: Keys, table: Pointer) -> None:
    """A vector that overruns its page gives junk, which lies past the end or which the next overwrites."""
    size, page_size = size_of(head.kind), head.page_size
    query_step, key_step = 4 * padded(head.dim), page_size * size
    kind, run, inputs = (PAIRS, 2, head.dim // 2) if head.is_paired else (head.kind, 1, head.dim)
    page, cell = keys.begin // page_size, keys.begin % page_size & -LANES
    last_page = (keys.end - 1) // page_size
    distance = _PAGES_AHEAD * max(ATTENTION_VECTORS * LANES // page_size, 1)
    column, position = 0, page * page_size + cell
    while position < keys.end:
        # A page's first vector prefetches later keys, and its others prefetch its values.
        is_first = cell == 0 and page + distance <= last_page
        ahead = _keys_of(head, page + distance) if is_first else _values_of(head, page)
        source, target = _keys_of(head, page) + cell * size, keys.scores + 4 * (position - keys.origin)
        for spare in range(column, ATTENTION_VECTORS):  # the last tile repeats its last vector
            table[spare], table[ATTENTION_VECTORS + spare] = source, target
            table[2 * ATTENTION_VECTORS + spare] = ahead
        page, cell = (page, cell + LANES) if cell + LANES < page_size else (page + 1, 0)
        column, position = column + 1, page * page_size + cell
        if column == ATTENTION_VECTORS or position >= keys.end:
            key_tile(
                kind, rows, queries, query_step, table, run * key_step, key_step, inputs, 4 * keys.stride
            )
            column = 0


@kernel
def _softmax(scores: Pointer, low: int, high: int, end: int, sink: float, is_paired: bool) -> float:
    """Turn the scores from `low` to `high` into weights and the rest into zeros, and return their sum."""
    for index in range(low):
        scores[index] = -math.inf
    top, total = max(largest(scores, high), sink), splat(0.0)
    whole = high & -EXP_RUN
    for index in range(0, whole, EXP_RUN):
        exp_run(scores, index, top)
    for index in range(whole, end, LANES):
        store(scores, index, exp(load_first(scores, index, high - index, -math.inf) - splat(top)))
    for index in range(0, end, LANES):
        weights = load(scores, index)
        if is_paired:
            store_narrowed(scores, index, weights)
        total = total + weights
    if sink == -math.inf:
        return float(lane_sum(total))
    return float(lane_sum(total) + lane_of(exp(splat(sink) - splat(top)), 0))


@kernel
def _list_runs(head: Head, keys: Keys, start: int, runs: Pointer) -> tuple[int, int]:
    """List runs of values from `start` on. Return their number, and the position after them."""
    begin, end, page_size = keys.begin, keys.end, head.page_size
    step, shift = head.dim * size_of(head.kind), int(head.is_paired)
    page, last_page, count = max(start, begin) // page_size, (end - 1) // page_size, 0
    while start < end and count < _MAX_RUNS:
        while start >= (page + 1) * page_size:
            page += 1
        cell = max(start, begin) - page * page_size
        values = _values_of(head, page) + cell * step
        inputs, gap = min(page_size - cell, end - start) >> shift, step
        if start < begin:  # its partner lies before the window and may hold NaN, so it is read twice
            inputs, gap = 1, 0
        elif not inputs:  # its partner opens the next page, or lies past the end and has no weight
            inputs, gap = 1, _values_of(head, page + 1) - values if start + 1 < end else 0
        at_run = RUN_WORDS * count
        runs[at_run], runs[at_run + 1], runs[at_run + 2] = values, inputs, gap
        runs[at_run + 3] = _values_of(head, min(page + _PAGES_AHEAD, last_page))
        start, count = start + (inputs << shift), count + 1
    return count, start


@kernel
def _blend(head: Head, rows: int, keys: Keys, sums: int, table: Pointer, runs: Pointer) -> None:
    size, last = size_of(head.kind), (head.dim - 1) // LANES
    kind, run, weight_size = (PAIRS, 2, 2) if head.is_paired else (head.kind, 1, 4)
    start = keys.begin & -run
    while start < keys.end:
        weights = keys.scores + weight_size * (start - keys.origin)
        count, following = _list_runs(head, keys, start, runs)
        for first in range(0, last + 1, ATTENTION_VECTORS):
            for column in range(ATTENTION_VECTORS):
                d = min(first + column, last) * LANES
                table[column], table[ATTENTION_VECTORS + column] = d * size, sums + 4 * d
            value_tile(
                kind, rows, weights, 4 * keys.stride, table, runs, count, run * head.dim * size,
                4 * padded(head.dim), start > keys.begin,
            )  # fmt: skip
        start = following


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
        _blend(head, rows, keys, sums, table, ints(scratch + _RUNS_AT))
        for r in range(rows):
            token, offset = (first + r) // sharing, (index * sharing + (first + r) % sharing) * dim
            output = floats(y + 4 * ((row + token) * y_stride + offset))
            for d in range(0, dim, LANES):
                store_first(output, d, dim - d, load(floats(sums), r * width + d) / splat(totals[r]))
