"""Hashes of cells and of slots: sums of their 16-bit halves, each times its own odd factor, modulo 2³²."""

import triton.language as tl

from ninelives.kernels import checksums
from ninelives.kernels.triton.language import inline, kernel

_TOKEN_FACTOR = tl.constexpr(checksums.TOKEN_FACTOR)
_POSITION_FACTOR = tl.constexpr(checksums.POSITION_FACTOR)
_LABEL_OFFSET = tl.constexpr(checksums.LABEL_OFFSET)


@inline
def _weighted(halves: tl.tensor, places: tl.tensor) -> tl.tensor:
    factors = (places.to(tl.uint32) + 1) * 0x5BD1E995
    factors = (factors ^ (factors >> 15)) * 0x2C1B3C6D
    return halves.to(tl.uint16).to(tl.uint32) * ((factors ^ (factors >> 13)) | 1)


@inline
def _hash_cell(
    pool: tl.tensor,
    page: tl.tensor,
    cell: tl.tensor,
    num_pages: tl.tensor,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A row is one layer's key, or its value."""
    totals = tl.full([HEIGHT, BLOCK], 0, tl.uint32)
    for first_row in range(0, 2 * LAYERS, HEIGHT):
        rows = first_row + tl.arange(0, HEIGHT)[:, None]
        starts = ((((rows // 2).to(tl.int64) * num_pages + page) * 2 + rows % 2) * PAGE + cell) * WIDTH
        for first_column in range(0, WIDTH, BLOCK):
            columns = first_column + tl.arange(0, BLOCK)[None, :]
            halves = tl.load(pool + starts + columns, (rows < 2 * LAYERS) & (columns < WIDTH), 0)
            totals += _weighted(halves, rows * WIDTH + columns)
    return tl.sum(tl.sum(totals, 1), 0).to(tl.int64)


@kernel("table_width", "num_pages")
def write_cell_checksums(
    pool: tl.tensor,
    sums: tl.tensor,
    page_table: tl.tensor,
    seats: tl.tensor,
    token_rows: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    num_pages: tl.tensor,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position = tl.load(positions + token).to(tl.int64)
    if position >= 0:
        seat = tl.load(seats + tl.load(token_rows + token)).to(tl.int64)
        page, cell = tl.load(page_table + seat * table_width + position // PAGE).to(tl.int64), position % PAGE
        label = tl.load(tokens + token).to(tl.int64) * _TOKEN_FACTOR + position * _POSITION_FACTOR
        total = _hash_cell(pool, page, cell, num_pages, LAYERS, WIDTH, PAGE, HEIGHT, BLOCK)
        tl.store(sums + page * PAGE + cell, (total + label + _LABEL_OFFSET).to(tl.int32))


@kernel("num_pages")
def read_cell_labels(
    pool: tl.tensor,
    sums: tl.tensor,
    pages: tl.tensor,
    labels: tl.tensor,
    num_pages: tl.tensor,
    LAYERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    page, cell = tl.load(pages + index // PAGE).to(tl.int64), index % PAGE
    total = _hash_cell(pool, page, cell, num_pages, LAYERS, WIDTH, PAGE, HEIGHT, BLOCK)
    tl.store(labels + index, (tl.load(sums + page * PAGE + cell).to(tl.int64) - total).to(tl.int32))


@kernel("slot", "count")
def hash_parts(
    pool: tl.tensor, hashes: tl.tensor, slot: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A slot has `count` halves. Its hash is the sum of its parts'."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    halves = tl.load(pool + slot.to(tl.int64) * count + places, places < count, 0)
    tl.store(hashes + tl.program_id(0), tl.sum(_weighted(halves, places), 0).to(tl.int64))
