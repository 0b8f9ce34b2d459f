"""Hashes of cells and of slots: polynomials over their 16-bit halves, modulo 2³².

The factors are odd, so a change to any one half changes the hash. All the heads of a page are first folded
into one, in a loop that the compiler turns into vectors, and only that one is then taken apart into cells.
"""

from numba import uint32

from ninelives.kernels.checksums import LABEL_OFFSET, POSITION_FACTOR, TOKEN_FACTOR
from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.native.batch import entry
from ninelives.kernels.cpu.native.language import int32s, ints, kernel, longs, shorts, words

_FOLD_FACTOR, _SUM_FACTOR = 0x01000193, 0x5BD1E995


@kernel
def _clear(lanes: int, count: int) -> None:
    sums = longs(lanes)
    for index in range(count):
        sums[index] = 0


@kernel
def _fold(source: int, lanes: int, count: int) -> None:
    halves, sums = shorts(source), longs(lanes)
    for index in range(count):
        sums[index] = uint32(sums[index] * _FOLD_FACTOR + halves[index])


@kernel
def _fold_page(pool: int, page: int, first: int, last: int, lanes: int) -> None:
    """`pool` is a table of words. Keys lie by dimension, so those of every cell are read."""
    start, _, heads, page_size, dim, halves = words(pool, 6)
    keys, cell = page_size * dim * halves, dim * halves
    _clear(lanes, 2 * keys)
    for head in range(heads):
        source, values = start + 4 * keys * (page * heads + head), keys + first * cell
        _fold(source, lanes, keys)
        _fold(source + 2 * values, lanes + 4 * values, (last - first) * cell)


@kernel
def _hash_cell(pool: int, cell: int, lanes: int) -> int:
    _, _, _, page_size, dim, halves = words(pool, 6)
    sums, total = longs(lanes), 0
    for d in range(dim):
        for half in range(halves):
            total = total * _SUM_FACTOR + sums[(d * page_size + cell) * halves + half]
            total = total * _SUM_FACTOR + sums[((page_size + cell) * dim + d) * halves + half]
    return total


@kernel
def write_checksums(arguments: int, token: int, scratch: int) -> None:
    """A row's first token in a page stands for all that it has there."""
    batch, pool = words(arguments, 2)
    _, checksums, _, page_size = words(pool, 4)
    position = entry(batch, at.POSITIONS, token)
    if position < 0:
        return
    row, first = entry(batch, at.TOKEN_ROWS, token), position % page_size
    ahead = token - entry(batch, at.QUERY_STARTS, row)
    if first and ahead:
        return
    count = min(page_size - first, entry(batch, at.COUNTS, row) - ahead)
    table = entry(batch, at.SEATS, row) * ints(batch)[at.TABLE_WIDTH]
    page = entry(batch, at.PAGE_TABLE, table + position // page_size)
    _fold_page(pool, page, first, first + count, scratch)
    for index in range(count):
        label = entry(batch, at.TOKENS, token + index) * TOKEN_FACTOR + (position + index) * POSITION_FACTOR
        checksum = _hash_cell(pool, first + index, scratch) + label + LABEL_OFFSET
        longs(checksums)[page * page_size + first + index] = uint32(checksum)


@kernel
def read_labels(arguments: int, task: int, scratch: int) -> None:
    pool, pages, labels = words(arguments, 3)
    _, checksums, _, page_size = words(pool, 4)
    page = int32s(pages)[task]
    _fold_page(pool, page, 0, page_size, scratch)
    for cell in range(page_size):
        label = longs(checksums)[page * page_size + cell] - _hash_cell(pool, cell, scratch)
        longs(labels)[task * page_size + cell] = uint32(label)


@kernel
def hash_part(arguments: int, task: int, scratch: int) -> None:
    source, size_bytes, hashes = words(arguments, 3)
    end, total = min((task + 1) * at.HASHED_BYTES, size_bytes), 0
    _clear(scratch, at.HASH_LANES)
    for start in range(task * at.HASHED_BYTES, end, 2 * at.HASH_LANES):
        _fold(source + start, scratch, min(at.HASH_LANES, (end - start) // 2))
    for lane in range(at.HASH_LANES):
        total = total * _SUM_FACTOR + longs(scratch)[lane]
    longs(hashes)[task] = uint32(total)
