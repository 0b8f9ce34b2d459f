"""Paged causal attention. A task is one KV head for a few consecutive tokens of a row.

A tile of queries takes all its scores, then the softmax, then the values. A query's weights past its own
position are exact zeros, which leave its sums unchanged, so its neighbours in the tile do not matter.

On a CPU that multiplies bf16 pairs, queries and weights are rounded to bf16 as well. Cells are paired by
their position and not by their place in a page, so that the page size changes no sum.
"""

import math
from typing import NamedTuple

from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.encoding import BFLOAT16, PAIRS, TILE_TOKENS
from ninelives.kernels.cpu.native.batch import entry
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    int32s,
    ints,
    kernel,
    padded,
    size_of,
    words,
    write,
)
from ninelives.kernels.cpu.native.tiles import ATTENTION_ROWS, ATTENTION_VECTORS, key_tile, value_tile
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    exp,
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


class Head(NamedTuple):
    """Where one lease keeps one KV head of one layer."""

    kind: int
    is_paired: bool
    base: int
    pages: int
    page_bytes: int
    page_size: int
    dim: int


@kernel
def _open(arguments: int, task: int) -> tuple[Head, int, int, int, int]:
    """Return the task's head and its index, then its first token, its first position and its length."""
    batch, tiles, count, kind, page_bytes, page_size, _, _, dim, layer = words(arguments, 10)
    index, tile = task // count, int32s(tiles + 8 * (1 + task % count))
    row, ahead, is_paired = tile[0], tile[1], kind == PAIRS
    kind = BFLOAT16 if is_paired else kind
    base = layer + index * 2 * dim * page_size * size_of(kind)
    pages = ints(batch)[at.PAGE_TABLE] + 4 * entry(batch, at.SEATS, row) * ints(batch)[at.TABLE_WIDTH]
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
    _, _, _, _, _, page_size, heads, kv_heads, dim, _, qkv = words(arguments, 11)
    stride = padded((heads + 2 * kv_heads) * dim)
    head, index, row, start, length = _open(arguments, task)
    for token in range(length):
        page, cell = (start + token) // page_size, (start + token) % page_size
        key = floats(qkv + 4 * ((row + token) * stride + (heads + index) * dim))
        keys, values = _keys_of(head, page), _values_of(head, page)
        for d in range(dim):
            write(head.kind, keys, d * page_size + cell, key[d])
        for d in range(dim):
            write(head.kind, values, cell * dim + d, key[kv_heads * dim + d])


@kernel
def _score(head: Head, rows: int, queries: int, end: int, scores: int, stride: int, table: Pointer) -> None:
    """A vector that overruns its page gives junk, which lies past `end` or which the next page overwrites."""
    size, per_page = size_of(head.kind), (head.page_size + LANES - 1) // LANES
    last = (end - 1) // head.page_size * per_page + (end - 1) % head.page_size // LANES
    for first in range(0, last + 1, ATTENTION_VECTORS):
        for column in range(ATTENTION_VECTORS):
            vector = min(first + column, last)
            page, cell = vector // per_page, vector % per_page * LANES
            table[column] = _keys_of(head, page) + cell * size
            table[ATTENTION_VECTORS + column] = scores + 4 * (page * head.page_size + cell)
            following = first + column + ATTENTION_VECTORS
            ahead = _keys_of(head, following // per_page) if following <= last else _values_of(head, page)
            table[2 * ATTENTION_VECTORS + column] = ahead
        query_step, key_step = 4 * padded(head.dim), head.page_size * size
        kind, run = (PAIRS, 2) if head.is_paired else (head.kind, 1)
        key_tile(
            kind, rows, queries, query_step, table, run * key_step, key_step, head.dim // run, 4 * stride,
            False,
        )  # fmt: skip


@kernel
def _softmax(scores: Pointer, count: int, end: int, is_paired: bool) -> float:
    """Turn the first `count` scores into weights and the rest into zeros, and return their sum."""
    top, total = splat(largest(scores, count)), splat(0.0)
    for index in range(0, end, LANES):
        weights = exp(load_first(scores, index, count - index, -math.inf) - top)
        if is_paired:
            store_narrowed(scores, index, weights)
        else:
            store(scores, index, weights)
        total = total + weights
    return float(lane_sum(total))


@kernel
def _blend(head: Head, rows: int, scores: int, stride: int, end: int, sums: int, table: Pointer) -> None:
    size, last = size_of(head.kind), (head.dim - 1) // LANES
    kind, run, weight_size = (PAIRS, 2, 2) if head.is_paired else (head.kind, 1, 4)
    last_page, step, start = (end - 1) // head.page_size, head.dim * size, 0
    while start < end:
        page, cell = start // head.page_size, start % head.page_size
        values, following = _values_of(head, page) + cell * step, _values_of(head, min(page + 1, last_page))
        inputs, gap = min(head.page_size - cell, end - start) // run, step
        if not inputs:  # its partner opens the next page, or lies past the end and has no weight
            inputs, gap = 1, following - values if start + 1 < end else 0
        for first in range(0, last + 1, ATTENTION_VECTORS):
            for column in range(ATTENTION_VECTORS):
                d = min(first + column, last) * LANES
                table[column], table[ATTENTION_VECTORS + column] = values + d * size, sums + 4 * d
            table[2 * ATTENTION_VECTORS] = following + first * LANES * size
            value_tile(
                kind, rows, scores + weight_size * start, 4 * stride, table, run * step, gap, inputs,
                4 * padded(head.dim), start > 0,
            )  # fmt: skip
        start += run * inputs


@kernel
def attend(arguments: int, task: int, scratch: int) -> None:
    _, tiles, _, _, _, _, heads, kv_heads, dim, _, qkv, y, scale_bits, skips_first = words(arguments, 14)
    qkv_stride, y_stride, stride = padded((heads + 2 * kv_heads) * dim), padded(heads * dim), int32s(tiles)[0]
    head, index, row, start, length = _open(arguments, task)
    sharing, width, scale = heads // kv_heads, padded(dim), from_bits(scale_bits)
    table, totals, queries = ints(scratch), floats(scratch + _TOTALS_AT), scratch + _QUERIES_AT
    sums, scores = queries + 4 * ATTENTION_ROWS * width, queries + 8 * ATTENTION_ROWS * width
    for first in range(0, length * sharing, ATTENTION_ROWS):
        rows = min(ATTENTION_ROWS, length * sharing - first)
        end = start + (first + rows - 1) // sharing + 1
        for r in range(rows):
            token, offset = (first + r) // sharing, (index * sharing + (first + r) % sharing) * dim
            query = floats(qkv + 4 * ((row + token) * qkv_stride + offset))
            if head.is_paired:
                for d in range(dim):
                    write(BFLOAT16, queries + 4 * r * width, d, query[d] * scale)
            else:
                for d in range(0, dim, LANES):
                    store(floats(queries), r * width + d, load(query, d) * splat(scale))
        _score(head, rows, queries, end, scores, stride, table)
        for r in range(rows):
            if skips_first:
                floats(scores)[r * stride] = -math.inf
            count = start + (first + r) // sharing + 1
            totals[r] = _softmax(floats(scores + 4 * r * stride), count, end, head.is_paired)
        _blend(head, rows, scores, stride, end, sums, table)
        for r in range(rows):
            token, offset = (first + r) // sharing, (index * sharing + (first + r) % sharing) * dim
            output = floats(y + 4 * ((row + token) * y_stride + offset))
            for d in range(0, dim, LANES):
                store_first(output, d, dim - d, load(floats(sums), r * width + d) / splat(totals[r]))
