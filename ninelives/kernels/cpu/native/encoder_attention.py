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
from ninelives.kernels.cpu.native.exponentials import weigh_one, weigh_two
from ninelives.kernels.cpu.native.language import (
    TARGET,
    floats,
    from_bits,
    kernel,
    padded,
    shorts,
    size_of,
    words,
    write,
)
from ninelives.kernels.cpu.native.tiles import (
    BLOCK_N,
    MATMUL_ROWS,
    TRANSPOSE_TILE,
    encoder_tile,
    load_stored,
    transpose_block,
)
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    larger,
    load,
    paired,
    splat,
    store,
    store_first,
    store_narrowed,
)

_LINE = 4 * BLOCK_N  # bytes of one value for each query of a tile
_HAS_PAIRS = TARGET.tiles.has_pairs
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
    outputs: int  # straight after the sum, as they are rescaled together
    queries: int


@kernel
def _head(arguments: int, index: int) -> Head:
    pool, kind, capacity, _, _, dim = words(arguments, 6)
    is_paired = _HAS_PAIRS and kind == PAIRS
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
    elif head.kind == FLOAT32:
        for index in range(0, count, LANES):
            store(floats(target), index, load(floats(source), index))
    else:
        for index in range(0, count, LANES):
            store(floats(target), index, load_stored(head.kind, source + 2 * index))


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
    """Tiles are begun in rising order, since a transposition may overrun into the next."""
    at = tiles + index * (2 + 2 * head.dim) * _LINE
    return Tile(at, at + _LINE, at + 2 * _LINE, at + (2 + head.dim) * _LINE)


@kernel
def _begin(head: Head, tile: Tile, queries: int, stride: int, count: int, scale: float, spare: int) -> None:
    """A lane past the count repeats an earlier query, or has zeros."""
    step, depth = 4 * padded(head.dim), head.dim // 2 if head.is_paired else head.dim
    for at in range(0, head.dim * BLOCK_N if count < BLOCK_N else 0, LANES):
        store(floats(tile.queries), at, splat(0.0))
    for first in range(0, count, TRANSPOSE_TILE):
        for lane in range(TRANSPOSE_TILE):
            query, target = floats(queries + 4 * min(first + lane, count - 1) * stride), spare + lane * step
            for d in range(0, head.dim, LANES):
                if head.is_paired:
                    store_narrowed(floats(target), d, load(query, d) * splat(scale))
                else:
                    store(floats(target), d, load(query, d) * splat(scale))
        for d in range(0, depth, TRANSPOSE_TILE):
            transpose_block(spare + 4 * d, step, tile.queries + d * _LINE + 4 * first, _LINE)
    for lane in range(0, BLOCK_N, LANES):
        store(floats(tile.row_max), lane, splat(-math.inf))
        store(floats(tile.row_sum), lane, splat(0.0))


@kernel
def _softmax(head: Head, tile: Tile, scores: int, count: int, is_first: bool) -> None:
    """Turn a block's scores into weights, and rescale what earlier blocks gave."""
    own, row_max, rescale = floats(scores), floats(tile.row_max), scores + count * _LINE
    left, right = load(row_max, 0), load(row_max, LANES)
    store(floats(rescale), 0, left)
    store(floats(rescale), LANES, right)
    for at in range(0, count * BLOCK_N, BLOCK_N):
        left, right = larger(left, load(own, at)), larger(right, load(own, at + LANES))
    store(row_max, 0, left)
    store(row_max, LANES, right)
    if not is_first:
        weigh_one(rescale, tile.row_max, rescale + _LINE)
        left, right, sums = load(floats(rescale), 0), load(floats(rescale), LANES), floats(tile.row_sum)
        for at in range(0, (1 + head.dim) * BLOCK_N, BLOCK_N):
            store(sums, at, load(sums, at) * left)
            store(sums, at + LANES, load(sums, at + LANES) * right)
    store(floats(rescale), 0, splat(-math.inf))  # the partner of an odd count's last key has no weight
    store(floats(rescale), LANES, splat(-math.inf))
    for key in range(0, count, 2):
        weigh_two(scores + key * _LINE, tile.row_max, tile.row_sum)
    for key in range(0, count if head.is_paired else 0, 2):
        for at in range(key * BLOCK_N, (key + 1) * BLOCK_N, LANES):
            store(own, at - key // 2 * BLOCK_N, paired(load(own, at), load(own, at + BLOCK_N)))


@kernel
def _end(head: Head, tile: Tile, y: int, stride: int, count: int, spare: int) -> None:
    step = 4 * padded(head.dim)
    for first in range(0, count, TRANSPOSE_TILE):
        for d in range(0, head.dim, TRANSPOSE_TILE):
            transpose_block(tile.outputs + d * _LINE + 4 * first, _LINE, spare + 4 * d, step)
        for lane in range(min(TRANSPOSE_TILE, count - first)):
            sums, output = floats(spare + lane * step), floats(y + 4 * (first + lane) * stride)
            share = splat(1 / floats(tile.row_sum)[first + lane])
            for d in range(0, head.dim, LANES):
                store_first(output, d, head.dim - d, load(sums, d) * share)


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
    keys = scores + (ENCODER_KEYS + 2) * _LINE
    values, step = keys + 4 * ENCODER_KEYS * dim + _LINE, ENCODER_KEYS + BLOCK_N
    tiles, scale = values + 4 * step * dim, from_bits(scale_bits)
    for at in range(count):
        queries, tile = q + 4 * ((row + at * BLOCK_N) * q_stride + index * dim), _tile(head, tiles, at)
        _begin(head, tile, queries, q_stride, min(BLOCK_N, rows - at * BLOCK_N), scale, scratch)
    for first in range(start, end, ENCODER_KEYS):
        length = min(ENCODER_KEYS, end - first)
        _stage(head, head.keys + first * dim * size, length * dim, keys)
        for d in range(dim):
            target = values + d * step * (2 if head.is_paired else 4)
            _stage(head, head.values + (d * capacity + first) * size, length, target)
        for at in range(count):
            tile = _tile(head, tiles, at)
            _multiply(head, length, keys, dim, tile.queries, dim, scores, False)
            _softmax(head, tile, scores, length, first == start)
            _multiply(head, dim, values, step, scores, length, tile.outputs, first > start)
    for at in range(count):
        outputs = y + 4 * ((row + at * BLOCK_N) * y_stride + index * dim)
        _end(head, _tile(head, tiles, at), outputs, y_stride, min(BLOCK_N, rows - at * BLOCK_N), scratch)
