"""Hashes of cells and of slots: polynomials over their parts of 16 bits, or of 8 in FP8, modulo 2³².

The factors are odd, so a change to any one part changes the hash. All the heads of a page are first folded
into one, in a loop that the compiler turns into vectors, and only that one is then taken apart into cells.
"""

from numba import uint32

from ninelives.kernels.checksums import LABEL_OFFSET, POSITION_FACTOR, TOKEN_FACTOR
from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.native.batch import entry
from ninelives.kernels.cpu.native.language import int32s, ints, kernel, longs, octets, shorts, words

_FOLD_FACTOR, _SUM_FACTOR = 0x01000193, 0x5BD1E995


@kernel
def _clear(lanes: int, count: int) -> None:
    sums = longs(lanes)
    for index in range(count):
        sums[index] = 0


@kernel
def _fold(source: int, lanes: int, count: int, part_bytes: int) -> None:
    sums = longs(lanes)
    if part_bytes == 1:
        for index in range(count):
            sums[index] = uint32(sums[index] * _FOLD_FACTOR + octets(source)[index])
    else:
        for index in range(count):
            sums[index] = uint32(sums[index] * _FOLD_FACTOR + shorts(source)[index])


@kernel
def _fold_page(pool: int, page: int, first: int, last: int, lanes: int) -> None:
    """`pool` is a table of words. Keys lie by dimension, so those of every cell are read."""
    start, _, heads, page_size, dim, size = words(pool, 6)
    cell, part_bytes = dim * ((size + 1) // 2), min(size, 2)
    keys = page_size * cell
    _clear(lanes, 2 * keys)
    for head in range(heads):
        source, values = start + 2 * part_bytes * keys * (page * heads + head), keys + first * cell
        _fold(source, lanes, keys, part_bytes)
        _fold(source + part_bytes * values, lanes + 4 * values, (last - first) * cell, part_bytes)


@kernel
def _hash_cell(pool: int, cell: int, lanes: int) -> int:
    _, _, _, page_size, dim, size = words(pool, 6)
    sums, total, parts = longs(lanes), 0, (size + 1) // 2
    for d in range(dim):
        for part in range(parts):
            total = total * _SUM_FACTOR + sums[(d * page_size + cell) * parts + part]
            total = total * _SUM_FACTOR + sums[((page_size + cell) * dim + d) * parts + part]
    return total


@kernel
def write_checksums(arguments: int, token: int, scratch: int) -> None:
    """A row's first token in a page stands for all that it has there."""
    batch, pool, table = words(arguments, 3)
    _, checksums, _, page_size = words(pool, 4)
    position = entry(batch, at.POSITIONS, token)
    if position < 0:
        return
    row, first = entry(batch, at.TOKEN_ROWS, token), position % page_size
    ahead = token - entry(batch, at.QUERY_STARTS, row)
    if first and ahead:
        return
    count = min(page_size - first, entry(batch, at.COUNTS, row) - ahead)
    seat = entry(batch, at.SEATS, row)
    page = entry(batch, table, seat * ints(batch)[at.TABLE_WIDTH] + position // page_size)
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
        _fold(source + start, scratch, min(at.HASH_LANES, (end - start) // 2), 2)
    for lane in range(at.HASH_LANES):
        total = total * _SUM_FACTOR + longs(scratch)[lane]
    longs(hashes)[task] = uint32(total)
