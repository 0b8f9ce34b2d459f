"""Attention within whole sequences. A task is one head for a run of one sequence's queries.

Each query has a lane to itself, so scores and outputs lie transposed, a softmax never crosses lanes, and both
products are the matmul's tile for any head size. Keys come in blocks that count from their sequence's start,
with a running maximum and sum, so a result does not depend on where the sequence lies or on its neighbours.

Keys are held as [head][token][dim], and values as [head][dim][token]. On a CPU that multiplies bf16 pairs,
queries and weights are rounded to bf16 as well.
"""

import math
from typing import NamedTuple

from ninelives.kernels.cpu.encoding import BFLOAT16, ENCODER_KEYS, FLOAT32, PAIRS, STORED_TOKENS
from ninelives.kernels.cpu.native.language import (
    Pointer,
    floats,
    from_bits,
    kernel,
    shorts,
    size_of,
    words,
    write,
)
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, encoder_tile, load_stored
from ninelives.kernels.cpu.native.vectors import LANES, exp2, fma, larger, load, paired, splat, store

_LINE = 4 * BLOCK_N  # bytes of one value for each query of a tile
_OWN_AT = 8 * 8  # in the arguments, after those that storing and attending share


class Head(NamedTuple):
    """One KV head of all the sequences."""

    kind: int
    is_paired: bool
    keys: int
    values: int
    capacity: int  # tokens
    dim: int


class Tile(NamedTuple):
    """Where BLOCK_N queries have their state in scratch, as lines."""

    row_max: int
    row_sum: int
    queries: int
    outputs: int


@kernel
def _head(arguments: int, index: int) -> Head:
    pool, kind, capacity, _, _, dim = words(arguments, 6)
    is_paired = kind == PAIRS
    kind = BFLOAT16 if is_paired else kind
    half = capacity * dim * size_of(kind)
    return Head(kind, is_paired, pool + 2 * index * half, pool + (2 * index + 1) * half, capacity, dim)


@kernel
def store_kv(arguments: int, task: int, scratch: int) -> None:
    _, _, capacity, heads, kv_heads, dim, qkv, stride, first, rows = words(arguments, 10)
    index, row = task % kv_heads, task // kv_heads * STORED_TOKENS
    head, count = _head(arguments, index), min(STORED_TOKENS, rows - row)
    source = floats(qkv + 4 * (row * stride + (heads + index) * dim))
    for token in range(count):
        for d in range(dim):
            write(head.kind, head.keys, (first + row + token) * dim + d, source[token * stride + d])
    for d in range(dim):
        for token in range(count):
            value = source[token * stride + kv_heads * dim + d]
            write(head.kind, head.values, d * capacity + first + row + token, value)


@kernel
def _stage(head: Head, source: int, count: int, target: int) -> None:
    """Copy held values to scratch, as the tile takes them. It may write a vector too many."""
    if head.is_paired:
        for index in range(0, count, 2 * LANES):
            store(floats(target), index // 2, load(floats(source), index // 2))
        shorts(target)[count] = 0  # an odd count's last partner is another sequence's, and may be NaN
    else:
        for index in range(0, count, LANES):
            store(floats(target), index, load_stored(head.kind, source + index * size_of(head.kind)))


@kernel
def _multiply(
    head: Head, rows: int, x: int, step: int, lines: int, depth: int, sums: int, resume: bool
) -> None:
    """Multiply staged rows of `depth` values, `step` values apart, by as many lines."""
    kind, size = (PAIRS, 2) if head.is_paired else (FLOAT32, 4)
    depth = (depth + 1) // 2 if head.is_paired else depth
    tiles, low = (rows + MATMUL_ROWS - 1) // MATMUL_ROWS, 0
    height, taller = rows // tiles, rows % tiles
    for tile in range(tiles):
        own, inputs = height + (tile < taller), x + low * step * size
        encoder_tile(kind, own, inputs, step * size, lines, depth, sums + low * _LINE, resume, lines, 0)
        low += own


@kernel
def _tile(head: Head, tiles: int, index: int) -> Tile:
    at = tiles + index * (2 + 2 * head.dim) * _LINE
    return Tile(at, at + _LINE, at + 2 * _LINE, at + (2 + head.dim) * _LINE)


@kernel
def _begin(head: Head, tile: Tile, queries: Pointer, stride: int, count: int, scale: float) -> None:
    for index in range(0, (2 + 2 * head.dim) * BLOCK_N, LANES):
        store(floats(tile.row_max), index, splat(-math.inf if index < BLOCK_N else 0.0))
    for lane in range(count):
        for d in range(head.dim):
            value = queries[lane * stride + d] * scale
            if head.is_paired:
                write(BFLOAT16, tile.queries, (d // 2 * BLOCK_N + lane) * 2 + d % 2, value)
            else:
                floats(tile.queries)[d * BLOCK_N + lane] = value


@kernel
def _softmax(head: Head, tile: Tile, scores: Pointer, count: int) -> None:
    """Turn a block's scores into weights, and rescale what earlier blocks gave."""
    end, row_max, row_sum = count * BLOCK_N, floats(tile.row_max), floats(tile.row_sum)
    left, right = load(row_max, 0), load(row_max, LANES)
    for at in range(0, end, BLOCK_N):
        left, right = larger(left, load(scores, at)), larger(right, load(scores, at + LANES))
    for lane in range(0, BLOCK_N, LANES):
        top, total = right if lane else left, splat(0.0)
        for at in range(lane, end, BLOCK_N):
            weights = exp2(load(scores, at) - top)
            store(scores, at, weights)
            total = total + weights
        rescale = exp2(load(row_max, lane) - top)
        store(row_max, lane, top)
        store(row_sum, lane, fma(load(row_sum, lane), rescale, total))
        for at in range(lane, head.dim * BLOCK_N, BLOCK_N):
            store(floats(tile.outputs), at, load(floats(tile.outputs), at) * rescale)
        if head.is_paired:
            for key in range(0, count, 2):
                at = key * BLOCK_N + lane
                partner = load(scores, at + BLOCK_N) if key + 1 < count else splat(0.0)
                store(scores, key // 2 * BLOCK_N + lane, paired(load(scores, at), partner))


@kernel
def _end(head: Head, tile: Tile, y: Pointer, stride: int, count: int) -> None:
    outputs = floats(tile.outputs)
    for at in range(0, head.dim * BLOCK_N, LANES):
        store(outputs, at, load(outputs, at) / load(floats(tile.row_sum), at % BLOCK_N))
    for lane in range(count):
        for d in range(head.dim):
            y[lane * stride + d] = outputs[d * BLOCK_N + lane]


@kernel
def attend(arguments: int, task: int, scratch: int) -> None:
    """A run is its first row and its number of rows, then its sequence's first token and end.

    The scale includes log2(e), as the softmax is in powers of two.
    """
    _, _, capacity, heads, kv_heads, dim, q, q_stride = words(arguments, 8)
    runs, num_runs, scale_bits, y, y_stride = words(arguments + _OWN_AT, 5)
    index = task // num_runs
    row, rows, start, end = words(runs + 32 * (task % num_runs), 4)
    head = _head(arguments, index // (heads // kv_heads))
    scores, size, count = scratch, size_of(head.kind), (rows + BLOCK_N - 1) // BLOCK_N
    keys = scores + ENCODER_KEYS * _LINE
    values, step = keys + 4 * ENCODER_KEYS * dim + _LINE, ENCODER_KEYS + BLOCK_N
    tiles, scale = values + 4 * step * dim, from_bits(scale_bits)
    for at in range(count):
        queries = floats(q + 4 * ((row + at * BLOCK_N) * q_stride + index * dim))
        _begin(head, _tile(head, tiles, at), queries, q_stride, min(BLOCK_N, rows - at * BLOCK_N), scale)
    for first in range(start, end, ENCODER_KEYS):
        length = min(ENCODER_KEYS, end - first)
        _stage(head, head.keys + first * dim * size, length * dim, keys)
        for d in range(dim):
            target = values + d * step * (2 if head.is_paired else 4)
            _stage(head, head.values + (d * capacity + first) * size, length, target)
        for at in range(count):
            tile = _tile(head, tiles, at)
            _multiply(head, length, keys, dim, tile.queries, dim, scores, False)
            _softmax(head, tile, floats(scores), length)
            _multiply(head, dim, values, step, scores, length, tile.outputs, True)
    for at in range(count):
        outputs = floats(y + 4 * ((row + at * BLOCK_N) * y_stride + index * dim))
        _end(head, _tile(head, tiles, at), outputs, y_stride, min(BLOCK_N, rows - at * BLOCK_N))
