"""The kernels of paged attention.

A tile is a few consecutive tokens of one row, times the query heads that share one KV head. Its entry in
`tiles` is that row, and its first token there. Where the row starts, and how long it is, is in the batch.
A layer of the pool is [pages, 2, page size, KV heads, head width].
"""

import triton.language as tl

from ninelives.kernels.triton.language import inline, kernel

_FLOOR = tl.constexpr(-1e30)  # a running maximum starts finite, so that a row with no key yet makes no NaN
_LEAST_SHARE = tl.constexpr(2)  # blocks of keys in a split


@kernel("table_width")
def write_cells(
    qkv: tl.tensor,
    pool: tl.tensor,
    page_table: tl.tensor,
    seats: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    table_width: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position = tl.load(positions + row)
    seat = tl.load(seats + tl.load(token_rows + row), position >= 0, 0).to(tl.int64)
    page = tl.load(page_table + seat * table_width + position // PAGE, position >= 0, 0).to(tl.int64)
    inside = columns < tl.where(position >= 0, WIDTH, 0)
    source = qkv + row * (QUERIES + 2 * WIDTH) + QUERIES + columns
    target = pool + (page * 2 * PAGE + position % PAGE) * WIDTH + columns
    tl.store(target, tl.load(source, inside), inside)
    tl.store(target + PAGE * WIDTH, tl.load(source + WIDTH, inside), inside)


@kernel("table_width")
def gather_pages(
    page_table: tl.tensor,
    seats: tl.tensor,
    bounds: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    own, first = page_table + tl.load(seats + row).to(tl.int64) * table_width, tl.load(bounds + row)
    count = tl.load(bounds + row + 1) - first
    for start in range(0, count, BLOCK):
        each = start + tl.arange(0, BLOCK)
        tl.store(pages + first + each, tl.load(own + each, each < count), each < count)


@inline
def _share(end: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """How many keys each split takes. The grid is fixed, so the last splits of a short row take none."""
    return tl.maximum((end + KEYS * splits - 1) // (KEYS * splits), _LEAST_SHARE) * KEYS


@inline
def _tile(
    entry: tl.tensor, query_starts: tl.tensor, starts: tl.tensor, counts: tl.tensor, tile_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the tile's row, its first token in the batch, its first position, and its number of tokens."""
    row, ahead = tl.load(entry), tl.load(entry + 1)
    count = tl.minimum(tl.load(counts + row) - ahead, tile_tokens)
    return row, (tl.load(query_starts + row) + ahead).to(tl.int64), tl.load(starts + row) + ahead, count


@kernel("first_key", "tile_tokens", "table_width")
def attend_tiles(
    qkv: tl.tensor,
    pool: tl.tensor,
    tiles: tl.tensor,
    query_starts: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    seats: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    first_key: tl.tensor,
    tile_tokens: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    """With `weights`, the keys are split: `out` gets each split's sum, and `weights` its maximum and sum."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row, first, position, count = _tile(tiles + 2 * tile, query_starts, starts, counts, tile_tokens)
    share = _share(position + count, splits, KEYS)
    end = tl.minimum(position + count, (split + 1) * share)
    if (count > 0) & (split * share < end):
        lanes, dims = tl.arange(0, HEIGHT), tl.arange(0, TILE_DIM)[None, :]
        tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
        rows = first + tokens
        live = (tokens < count)[:, None] & (dims < DIM)
        q = tl.load(qkv + ((rows * (GROUP + 2) * KV_HEADS + heads) * DIM)[:, None] + dims, live, 0.0)
        own_pages = page_table + tl.load(seats + row).to(tl.int64) * table_width
        row_max, row_sum = tl.full([HEIGHT], _FLOOR, tl.float32), tl.full([HEIGHT], 0, tl.float32)
        total = tl.full([HEIGHT, TILE_DIM], 0, tl.float32)
        for start in range(split * share, end, KEYS):
            keys = start + tl.arange(0, KEYS)
            page = tl.load(own_pages + keys // PAGE, keys < end, 0).to(tl.int64)
            cells = pool + (((page * 2 * PAGE + keys % PAGE) * KV_HEADS + kv_head) * DIM)[:, None] + dims
            # A stale cell is never loaded: a weight of zero would not stop its NaN.
            held = ((keys >= first_key) & (keys < end))[:, None] & (dims < DIM)
            k = tl.load(cells, held, 0.0).to(q.dtype)
            v = tl.load(cells + PAGE * KV_HEADS * DIM, held, 0.0).to(q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            seen = (keys >= first_key)[None, :] & (keys[None, :] <= position + tokens[:, None])
            scores = tl.where(seen, scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            total = tl.dot(probs.to(q.dtype), v, total * rescale[:, None], input_precision="ieee")
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        if weights is None:
            places = (rows * GROUP * KV_HEADS + heads) * DIM
            tl.store(out + places[:, None] + dims, total / row_sum[:, None], live)
        else:
            places = ((tile.to(tl.int64) * tile_tokens + tokens) * GROUP * KV_HEADS + heads) * splits + split
            tl.store(out + places[:, None] * DIM + dims, total, live)
            tl.store(weights + 2 * places, row_max, tokens < count)
            tl.store(weights + 2 * places + 1, row_sum, tokens < count)


@kernel("tile_tokens", "splits")
def merge_splits(
    totals: tl.tensor,
    weights: tl.tensor,
    tiles: tl.tensor,
    query_starts: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tile_tokens: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    tile, token, head = tl.program_id(0) // tile_tokens, tl.program_id(0) % tile_tokens, tl.program_id(1)
    _, first, position, count = _tile(tiles + 2 * tile, query_starts, starts, counts, tile_tokens)
    if token < count:
        end = position + count
        each, dims = tl.arange(0, TILE_SPLITS), tl.program_id(2) * TILE_DIM + tl.arange(0, TILE_DIM)
        used = each * _share(end, splits, KEYS) < end
        places = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + each
        maxima = tl.load(weights + 2 * places, used, _FLOOR)
        row_sums = tl.load(weights + 2 * places + 1, used, 0.0)
        sums = tl.load(
            totals + places[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM)[None, :], 0.0
        )
        rescale = tl.exp2(maxima - tl.max(maxima, 0))
        row = first + token
        merged = tl.sum(sums * rescale[:, None], 0) / tl.sum(row_sums * rescale, 0)
        tl.store(out + (row * HEADS + head) * DIM + dims, merged, dims < DIM)
