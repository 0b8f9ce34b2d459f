"""The kernels of paged attention.

A tile is a few consecutive tokens of one span, times the query heads that share one KV head. Its entry in
the table is its first row, its number of tokens, its first position, and where its span's pages begin.
A layer of the pool is [pages, 2, page size, KV heads, head width].
"""

import triton.language as tl

from ninelives.kernels.triton.language import inline, kernel

_FLOOR = tl.constexpr(-1e30)  # a running maximum starts finite, so that a row with no key yet makes no NaN
_LEAST_SHARE = tl.constexpr(2)  # blocks of keys in a split


@kernel()
def write_cells(
    qkv: tl.tensor,
    cells: tl.tensor,
    pool: tl.tensor,
    QUERIES: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cell = tl.load(cells + row).to(tl.int64)
    inside = columns < tl.where(cell >= 0, WIDTH, 0)
    source = qkv + row * (QUERIES + 2 * WIDTH) + QUERIES + columns
    target = pool + (cell // PAGE * 2 * PAGE + cell % PAGE) * WIDTH + columns
    tl.store(target, tl.load(source, inside), inside)
    tl.store(target + PAGE * WIDTH, tl.load(source + WIDTH, inside), inside)


@inline
def _share(end: tl.tensor, splits: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """How many keys each split takes. The grid is fixed, so the last splits of a short span take none."""
    return tl.maximum((end + KEYS * splits - 1) // (KEYS * splits), _LEAST_SHARE) * KEYS


@kernel("first_key", "tile_tokens")
def attend_tiles(
    qkv: tl.tensor,
    pool: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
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
    count, position = tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
    share = _share(position + count, splits, KEYS)
    end = tl.minimum(position + count, (split + 1) * share)
    if split * share < end:
        lanes, dims = tl.arange(0, HEIGHT), tl.arange(0, TILE_DIM)[None, :]
        tokens, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
        rows = tl.load(tiles + 4 * tile).to(tl.int64) + tokens
        live = (tokens < count)[:, None] & (dims < DIM)
        q = tl.load(qkv + ((rows * (GROUP + 2) * KV_HEADS + heads) * DIM)[:, None] + dims, live, 0.0)
        own_pages = pages + tl.load(tiles + 4 * tile + 3)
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
    count = tl.load(tiles + 4 * tile + 1)
    if token < count:
        end = tl.load(tiles + 4 * tile + 2) + count
        each, dims = tl.arange(0, TILE_SPLITS), tl.program_id(2) * TILE_DIM + tl.arange(0, TILE_DIM)
        used = each * _share(end, splits, KEYS) < end
        places = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + each
        maxima = tl.load(weights + 2 * places, used, _FLOOR)
        row_sums = tl.load(weights + 2 * places + 1, used, 0.0)
        sums = tl.load(
            totals + places[:, None] * DIM + dims[None, :], used[:, None] & (dims < DIM)[None, :], 0.0
        )
        rescale = tl.exp2(maxima - tl.max(maxima, 0))
        row = tl.load(tiles + 4 * tile).to(tl.int64) + token
        merged = tl.sum(sums * rescale[:, None], 0) / tl.sum(row_sums * rescale, 0)
        tl.store(out + (row * HEADS + head) * DIM + dims, merged, dims < DIM)
