"""Chooses each token's experts, and lays the pairs of a token and an expert out in tiles, all on the device.

A schedule is the number of tiles in use, then for each tile its expert and HEIGHT pairs, with -1 for none.
Pair p is choice p % PER_TOKEN of token p // PER_TOKEN.
"""

import triton.language as tl

from ninelives.kernels.triton.language import kernel

_LOWEST = tl.constexpr(-3e38)


@kernel("first", "held")
def choose_experts(
    logits: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    schedule: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    COUNT: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    RENORMALISE: tl.constexpr,
    OWN_HEIGHT: tl.constexpr,
    TILE_COUNT: tl.constexpr,
    TILE_CHOICES: tl.constexpr,
) -> None:
    """Choices count from `first`, and one that is not held is -1. With OWN_HEIGHT, each pair is a tile."""
    row, experts, ranks = tl.program_id(0), tl.arange(0, TILE_COUNT), tl.arange(0, TILE_CHOICES)
    raw = tl.load(logits + row.to(tl.int64) * COUNT + experts, experts < COUNT, float("-inf")).to(tl.float32)
    row_max = tl.max(raw, 0)
    row_sum = tl.sum(tl.exp(raw - row_max), 0)
    # A row with a NaN still chooses real and distinct experts, and its sum carries the NaN on.
    left = tl.where(experts < COUNT, tl.where(raw > _LOWEST, raw, _LOWEST), float("-inf"))
    picks, best = tl.full([TILE_CHOICES], 0, tl.int32), tl.full([TILE_CHOICES], float("-inf"), tl.float32)
    for rank in range(PER_TOKEN):
        value = tl.max(left, 0)
        pick = tl.min(tl.where(left == value, experts, COUNT - 1), 0)
        left = tl.where(experts == pick, float("-inf"), left)
        picks, best = tl.where(ranks == rank, pick, picks), tl.where(ranks == rank, value, best)
    shares = tl.exp(best - row_max) / row_sum
    if RENORMALISE:
        shares /= tl.sum(shares, 0)
    pairs, inside = row * PER_TOKEN + ranks, ranks < PER_TOKEN
    picks = tl.where((picks >= first) & (picks < first + held), picks - first, -1)
    tl.store(chosen + pairs, picks, inside)
    tl.store(weights + pairs, shares, inside)
    if OWN_HEIGHT > 0:
        entries, lanes = schedule + 1 + pairs * (OWN_HEIGHT + 1), tl.arange(0, OWN_HEIGHT)[None, :]
        tl.store(entries, picks, inside)
        tl.store(entries[:, None] + 1 + lanes, tl.where(lanes == 0, pairs[:, None], -1), inside[:, None])
        tl.store(schedule, tl.num_programs(0) * PER_TOKEN, row == 0)
    else:
        tl.store(schedule, 0, row == 0)


@kernel("count")
def schedule_pairs(
    chosen: tl.tensor, schedule: tl.tensor, count: tl.tensor, HEIGHT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program an expert. Which tiles it gets depends on timing, and no pair's result depends on that."""
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    found = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, count, BLOCK):
        found += (tl.load(chosen + start + lanes, start + lanes < count, -1) == expert).to(tl.int32)
    total = tl.sum(found, 0)
    if total > 0:
        tiles = (total + HEIGHT - 1) // HEIGHT
        entries = schedule + 1 + tl.atomic_add(schedule, tiles) * (HEIGHT + 1)
        placed = 0
        for start in range(0, count, BLOCK):
            is_own = tl.load(chosen + start + lanes, start + lanes < count, -1) == expert
            places = placed + tl.cumsum(is_own.to(tl.int32), 0) - 1
            own_entries = entries + places // HEIGHT * (HEIGHT + 1)
            tl.store(own_entries, expert, is_own & (places % HEIGHT == 0))
            tl.store(own_entries + 1 + places % HEIGHT, start + lanes, is_own)
            placed += tl.sum(is_own.to(tl.int32), 0)
        last = tl.arange(0, HEIGHT)
        tl.store(entries + (tiles - 1) * (HEIGHT + 1) + 1 + last, -1, (tiles - 1) * HEIGHT + last >= total)


@kernel()
def sum_choices(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    PER_TOKEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    total = tl.load(add + row * width + columns, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(PER_TOKEN):
        pair = row * PER_TOKEN + rank
        is_made = columns < tl.where(tl.load(chosen + pair) >= 0, width, 0)
        result = tl.load(results + pair * width + columns, is_made, 0.0)
        total += tl.load(weights + pair) * result.to(tl.float32)
    tl.store(out + row * width + columns, total, inside)
