"""Chooses each token's experts, and lays the pairs of a token and an expert out in tiles, all on the device.

A schedule is the number of tiles in use, then for each tile its expert and BLOCK_M pairs, with -1 for none.
Pair p is choice p % TOP_K of token p // TOP_K.
"""

import triton.language as tl

from ninelives.kernels.projections import RENORMALISE_EPS
from ninelives.kernels.triton.language import kernel, sigmoid

_LOWEST = tl.constexpr(-3e38)
_EPS = tl.constexpr(RENORMALISE_EPS)


@kernel("first", "num_local")
def choose_experts(
    logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    schedule: tl.tensor,
    first: tl.tensor,
    num_local: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALISE: tl.constexpr,
    UNSORTED_BLOCK_M: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Ids count from `first`, and another rank's is -1. With UNSORTED_BLOCK_M, each pair is a tile."""
    row, experts, ranks = tl.program_id(0), tl.arange(0, BLOCK_EXPERTS), tl.arange(0, BLOCK_TOP_K)
    raw = tl.load(logits + row.to(tl.int64) * NUM_EXPERTS + experts, experts < NUM_EXPERTS, float("-inf")).to(
        tl.float32
    )
    # A row with a NaN still chooses real and distinct experts, and a sum over the row carries the NaN on.
    left = tl.where(experts < NUM_EXPERTS, tl.where(raw > _LOWEST, raw, _LOWEST), float("-inf"))
    picks, best = tl.full([BLOCK_TOP_K], 0, tl.int32), tl.full([BLOCK_TOP_K], float("-inf"), tl.float32)
    for rank in range(TOP_K):
        value = tl.max(left, 0)
        pick = tl.min(tl.where(left == value, experts, NUM_EXPERTS - 1), 0)
        left = tl.where(experts == pick, float("-inf"), left)
        picks, best = tl.where(ranks == rank, pick, picks), tl.where(ranks == rank, value, best)
    if SCORING == "softmax":
        row_max = tl.max(raw, 0)
        scores = tl.exp(best - row_max) / tl.sum(tl.exp(raw - row_max), 0)
    else:
        tl.static_assert(SCORING == "sigmoid")
        scores = sigmoid(best) + tl.sum(tl.where(raw == raw, 0.0, raw), 0)
    if RENORMALISE:
        scores /= tl.sum(scores, 0) + _EPS
    pairs, mask = row * TOP_K + ranks, ranks < TOP_K
    picks = tl.where((picks >= first) & (picks < first + num_local), picks - first, -1)
    tl.store(topk_ids + pairs, picks, mask)
    tl.store(topk_weights + pairs, scores, mask)
    if UNSORTED_BLOCK_M > 0:
        entries, lanes = (
            schedule + 1 + pairs * (UNSORTED_BLOCK_M + 1),
            tl.arange(0, UNSORTED_BLOCK_M)[None, :],
        )
        tl.store(entries, picks, mask)
        tl.store(entries[:, None] + 1 + lanes, tl.where(lanes == 0, pairs[:, None], -1), mask[:, None])
        tl.store(schedule, tl.num_programs(0) * TOP_K, row == 0)
    else:
        tl.store(schedule, 0, row == 0)


@kernel("count")
def schedule_pairs(
    topk_ids: tl.tensor, schedule: tl.tensor, count: tl.tensor, BLOCK_M: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program an expert. Which tiles it gets depends on timing, and no pair's result depends on that."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    found = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, count, BLOCK):
        found += (tl.load(topk_ids + start + lanes, start + lanes < count, -1) == expert).to(tl.int32)
    total = tl.sum(found, 0)
    if total > 0:
        tiles = (total + BLOCK_M - 1) // BLOCK_M
        entries = schedule + 1 + tl.atomic_add(schedule, tiles) * (BLOCK_M + 1)
        placed = 0
        for start in range(0, count, BLOCK):
            is_own = tl.load(topk_ids + start + lanes, start + lanes < count, -1) == expert
            places = placed + tl.cumsum(is_own.to(tl.int32), 0) - 1
            own_entries = entries + places // BLOCK_M * (BLOCK_M + 1)
            tl.store(own_entries, expert, is_own & (places % BLOCK_M == 0))
            tl.store(own_entries + 1 + places % BLOCK_M, start + lanes, is_own)
            placed += tl.sum(is_own.to(tl.int32), 0)
        last = tl.arange(0, BLOCK_M)
        tl.store(entries + (tiles - 1) * (BLOCK_M + 1) + 1 + last, -1, (tiles - 1) * BLOCK_M + last >= total)


@kernel()
def sum_choices(
    results: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    hidden_size: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < hidden_size
    total = tl.load(add + row * hidden_size + columns, mask, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        is_made = columns < tl.where(tl.load(topk_ids + pair) >= 0, hidden_size, 0)
        result = tl.load(results + pair * hidden_size + columns, is_made, 0.0)
        total += tl.load(topk_weights + pair) * result.to(tl.float32)
    tl.store(out + row * hidden_size + columns, total, mask)
