"""The kernels of paged attention.

A tile is a few consecutive tokens of one row, times the query heads that share one KV head. Its entry in
`tiles` is that row, and its first token there. Where the row starts, and how long it is, is in the batch.
A layer of the pool is [pages, 2, page size, KV heads, head width].

Keys lie in stripes of a fixed size, which are dealt out to the splits in turn. Each split is summed from
nothing, and the splits are folded in rising order. A block of keys that a token cannot see changes no bit of
its sums. So with a fixed number of splits, the order of a token's sums depends on its position alone, whether
each split has a program of its own or one program takes them all. A window only leaves out the first blocks.
"""

import math

import triton.language as tl

from ninelives.kernels.triton.activations import emit, load_columns
from ninelives.kernels.triton.kv_codes import load_cells
from ninelives.kernels.triton.language import arrives_last, inline, kernel, sigmoid, tanh

_FLOOR = tl.constexpr(-1e30)  # a running maximum starts finite, so that a row with no key yet makes no NaN
STRIPE_BLOCKS = 2
LOG2_E = math.log2(math.e)  # scores are held in base 2
_STRIPE_BLOCKS, _LOG2_E = tl.constexpr(STRIPE_BLOCKS), tl.constexpr(LOG2_E)


@kernel("table_width")
def gather_pages(
    page_table: tl.tensor,
    seats: tl.tensor,
    bounds: tl.tensor,
    skipped: tl.tensor,
    pages: tl.tensor,
    table_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    own, first = page_table + tl.load(seats + row).to(tl.int64) * table_width, tl.load(bounds + row)
    if skipped is not None:
        own += tl.load(skipped + row)
    count = tl.load(bounds + row + 1) - first
    for start in range(0, count, BLOCK):
        each = start + tl.arange(0, BLOCK)
        tl.store(pages + first + each, tl.load(own + each, each < count), each < count)


@inline
def _no_sums(HEIGHT: tl.constexpr, TILE_DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max, row_sum = tl.full([HEIGHT], _FLOOR, tl.float32), tl.full([HEIGHT], 0, tl.float32)
    return row_max, row_sum, tl.full([HEIGHT, TILE_DIM], 0, tl.float32)


@inline
def _blocks_before(block: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Return how many of the blocks before this one belong to the split."""
    period = splits * _STRIPE_BLOCKS
    rest = tl.minimum(tl.maximum(block % period - split * _STRIPE_BLOCKS, 0), _STRIPE_BLOCKS)
    return block // period * _STRIPE_BLOCKS + rest


@inline
def _nth_split(index: tl.tensor, first_stripe: tl.tensor, used: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Number in rising order the `used` splits from the first stripe's on, which may come round to 0."""
    first_split = first_stripe % splits
    wrapped = tl.maximum(first_split + used - splits, 0)
    return tl.where(index < wrapped, index, index - wrapped + first_split)


@inline
def _sum_split(
    q: tl.tensor,
    own_positions: tl.tensor,
    last_seen: tl.tensor,
    head_cells: tl.tensor,
    own_pages: tl.tensor,
    first_key: tl.tensor,
    end: tl.tensor,
    window: tl.tensor,
    index: tl.tensor,
    used: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    CELL: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each query's largest score, its sum of weights and its weighted sum of values.

    Of the `used` splits that have any of the keys, this is number `index`.
    """
    row_max, row_sum, total = _no_sums(q.shape[0], q.shape[1])
    dims, period = tl.arange(0, q.shape[1])[None, :], splits * _STRIPE_BLOCKS
    if window is None:
        split, first_step = index, 0
    else:
        split = _nth_split(index, first_key // (KEYS * _STRIPE_BLOCKS), used, splits)
        first_step = _blocks_before(first_key // KEYS, split, splits)
    for step in range(first_step, _blocks_before((end + KEYS - 1) // KEYS, split, splits)):
        block = step + step // _STRIPE_BLOCKS * (period - _STRIPE_BLOCKS) + split * _STRIPE_BLOCKS
        keys = block * KEYS + tl.arange(0, KEYS)
        page = tl.load(own_pages + keys // PAGE, keys < end, 0).to(tl.int64)
        cells = head_cells + ((page * 2 * PAGE + keys % PAGE) * CELL)[:, None] + dims
        # A stale cell is never loaded: a weight of zero would not stop its NaN.
        held = ((keys >= first_key) & (keys < end))[:, None] & (dims < DIM)
        k = load_cells(cells, held, q.dtype)
        v = load_cells(cells + PAGE * CELL, held, q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if cap is not None:
            scores = tanh(scores) * cap
        seen = (keys >= first_key)[None, :] & (keys[None, :] <= last_seen[:, None])
        if window is not None:
            seen &= keys[None, :] > (own_positions - window)[:, None]
        scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        total = tl.dot(probs.to(q.dtype), v, total * rescale[:, None], input_precision="ieee")
        row_max, row_sum = new_max, tl.fma(row_sum, rescale, tl.sum(probs, 1))
    return row_max, row_sum, total


@inline
def _fold(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    total: tl.tensor,
    next_max: tl.tensor,
    next_sum: tl.tensor,
    next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The fused products are spelt out, since the compiler might fuse the other one of each two."""
    new_max = tl.maximum(row_max, next_max)
    old, new = tl.exp2(row_max - new_max), tl.exp2(next_max - new_max)
    return (
        new_max,
        tl.fma(next_sum, new, row_sum * old),
        tl.fma(next_total, new[:, None], total * old[:, None]),
    )


@kernel(
    "first_key",
    "window",
    "tile_tokens",
    "table_width",
    "splits",
    "padded_tokens",
    "scale_stride",
    "visible_ends",
)
def attend_tiles(
    queries: tl.tensor,
    pool: tl.tensor,
    tiles: tl.tensor,
    query_starts: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    seats: tl.tensor,
    page_table: tl.tensor,
    visible_ends: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    gate_columns: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    scale_stride: tl.tensor,
    table_width: tl.tensor,
    gate_stride: tl.tensor,
    first_key: tl.tensor,
    window: tl.tensor,
    tile_tokens: tl.tensor,
    padded_tokens: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    v_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_DIM: tl.constexpr,
    FOLDS: tl.constexpr,
    FP8_GROUP: tl.constexpr,
) -> None:
    """With `parts`, each split has a program, and the last to finish folds them. With FOLDS, one does all.

    A score is q·k · scale, or with a cap, tanh of that times the cap. Of the first `padded_tokens`, those
    that no row has get zeros. A token also sees the later ones before its entry of `visible_ends`.
    """
    WIDTH: tl.constexpr = KV_HEADS * GROUP * DIM
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lanes, dims = tl.arange(0, HEIGHT), tl.arange(0, TILE_DIM)[None, :]
    tokens, firsts = lanes // GROUP, (kv_head * GROUP + lanes % GROUP) * DIM
    if parts is not None:
        for token in range(tile, tl.where(split == 0, padded_tokens, 0), tl.num_programs(0)):
            if tl.load(positions + token) < 0:
                zeros, sizes = tl.full([HEIGHT, TILE_DIM], 0, tl.float32), tl.where(tokens == 0, DIM, 0)
                own = (token + tokens).to(tl.int64)
                emit(zeros, own, firsts, sizes, WIDTH, out, codes, scales, scale_stride, FP8_GROUP)
    row, ahead = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    count, position = tl.minimum(tl.load(counts + row) - ahead, tile_tokens), tl.load(starts + row) + ahead
    end, last_seen = position + count, position + tokens
    if visible_ends is not None:
        own_ends = tl.load(visible_ends + tl.load(query_starts + row) + ahead + tokens, tokens < count, 0)
        own_ends = tl.minimum(own_ends, tl.load(starts + row) + tl.load(counts + row))
        end, last_seen = tl.maximum(end, tl.max(own_ends, 0)), tl.maximum(last_seen, own_ends - 1)
    stripes = (end + KEYS * _STRIPE_BLOCKS - 1) // (KEYS * _STRIPE_BLOCKS)
    if window is not None:
        first_key = tl.maximum(first_key, position + 1 - window)
        stripes -= first_key // (KEYS * _STRIPE_BLOCKS)
    used = tl.minimum(stripes, splits)
    if (count > 0) & (split < used):
        rows, live = (tl.load(query_starts + row) + ahead).to(tl.int64) + tokens, tokens < count
        inside = live[:, None] & (dims < DIM)
        q = tl.load(queries + (rows * WIDTH + firsts)[:, None] + dims, inside, 0.0)
        own_pages, cells = page_table + tl.load(seats + row).to(tl.int64) * table_width, pool + kv_head * DIM
        CELL: tl.constexpr = KV_HEADS * DIM
        is_done = count > 0
        if FOLDS:
            row_max, row_sum, total = _no_sums(HEIGHT, TILE_DIM)
            for each in range(used):
                next_max, next_sum, next_total = _sum_split(
                    q,
                    position + tokens,
                    last_seen,
                    cells,
                    own_pages,
                    first_key,
                    end,
                    window,
                    each,
                    used,
                    splits,
                    scale,
                    cap,
                    CELL,
                    DIM,
                    PAGE,
                    KEYS,
                )
                row_max, row_sum, total = _fold(row_max, row_sum, total, next_max, next_sum, next_total)
        else:
            row_max, row_sum, total = _sum_split(
                q,
                position + tokens,
                last_seen,
                cells,
                own_pages,
                first_key,
                end,
                window,
                split,
                used,
                splits,
                scale,
                cap,
                CELL,
                DIM,
                PAGE,
                KEYS,
            )
        if parts is not None:  # noqa: SIM102 (one condition is the compiler's, and one the program's)
            if used > 1:
                PART: tl.constexpr = TILE_DIM + 4  # its sums, then its maximum and its sum of weights
                team = tile.to(tl.int64) * KV_HEADS + kv_head
                own_parts = parts + (team * tile_tokens * GROUP + lanes) * splits * PART
                tl.store((own_parts + split * PART)[:, None] + dims, total, inside)
                tl.store(own_parts + split * PART + TILE_DIM, row_max, live)
                tl.store(own_parts + split * PART + TILE_DIM + 1, row_sum, live)
                is_done = arrives_last(counters + team, used)
                row_max, row_sum, total = _no_sums(HEIGHT, TILE_DIM)
                UNROLL: tl.constexpr = 4 if HEIGHT <= 16 and TILE_DIM <= 256 else 1
                for each in tl.range(tl.where(is_done, used, 0), loop_unroll_factor=UNROLL):
                    part = own_parts + each * PART
                    row_max, row_sum, total = _fold(
                        row_max,
                        row_sum,
                        total,
                        tl.load(part + TILE_DIM, live, 0.0, cache_modifier=".cg"),
                        tl.load(part + TILE_DIM + 1, live, 1.0, cache_modifier=".cg"),
                        tl.load(part[:, None] + dims, inside, 0.0, cache_modifier=".cg"),
                    )
        if is_done:
            if sinks is not None:  # a weight that overflows gives 0, which is right
                row_sum += tl.exp2(tl.fma(tl.load(sinks + firsts // DIM), _LOG2_E, -row_max))
            y = total / row_sum[:, None]
            if v_scale is not None:
                y *= v_scale
            if gates is not None:
                own_gates = gates + rows[:, None] * gate_stride
                y *= sigmoid(load_columns(own_gates, gate_columns, firsts[:, None] + dims, inside))
            emit(y, rows, firsts, tl.where(live, DIM, 0), WIDTH, out, codes, scales, scale_stride, FP8_GROUP)
