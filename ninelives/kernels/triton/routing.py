"""Chooses each token's experts, and lays the pairs of a token and an expert out in tiles, all on the device.

A schedule is the number of tiles in use, then for each tile its expert and BLOCK_M pairs, with -1 for none.
Pair p is choice p % TOP_K of token p // TOP_K.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ninelives.kernels.projections import RENORMALISE_EPS, Routing
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import inline, kernel, next_power_of_2, sigmoid

# Every merit is at least the first. An expert outside the best groups has the second, and a taken one -inf.
_LOWEST, _PASSED_OVER = tl.constexpr(-3e38), tl.constexpr(-3.2e38)
_EPS = tl.constexpr(RENORMALISE_EPS)


class Router:
    def __init__(self, device: Device, routing: Routing) -> None:
        self._device, self._routing = device, routing._replace(bias=None, gains=None)
        self._bias, self._gains = (
            None if one is None else device.constant(one.astype(np.float32))
            for one in (routing.bias, routing.gains)
        )

    def choose(
        self, logits: Tensor, held: range, schedule: Tensor | None = None, unsorted_block_m: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return each pair's expert and weight. Ids count within `held`, and any other expert's is -1.

        A schedule is emptied, or with `unsorted_block_m`, gets a tile for each pair.
        """
        (rows, count), routing = logits.shape, self._routing
        topk_ids = self._device.empty(rows * routing.top_k, dtype=torch.int32)
        weights = self._device.empty(rows * routing.top_k, dtype=torch.float32)
        choose_experts[rows,](
            logits=logits,
            bias=self._bias,
            gains=self._gains,
            topk_ids=topk_ids,
            topk_weights=weights,
            schedule=schedule,
            first=held.start,
            num_local=len(held),
            NUM_EXPERTS=count,
            TOP_K=routing.top_k,
            GROUPS=routing.groups,
            TOP_GROUPS=routing.top_groups,
            SCORING=routing.scoring,
            RENORMALISE=routing.renormalise,
            UNSORTED_BLOCK_M=unsorted_block_m,
            BLOCK_GROUPS=next_power_of_2(routing.groups),
            BLOCK_MEMBERS=next_power_of_2(count // routing.groups),
            BLOCK_TOP_K=next_power_of_2(routing.top_k),
            num_warps=1,
        )
        return topk_ids, weights


@inline
def _score(chosen: tl.tensor, raw: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Score some of a row's logits. A sum over all of them, `raw`, carries a NaN on."""
    if SCORING == "softmax":
        row_max = tl.max(raw, 0)
        scores = tl.exp(chosen - row_max) / tl.sum(tl.exp(raw - row_max), 0)
    else:
        tl.static_assert(SCORING == "sigmoid")
        scores = sigmoid(chosen) + tl.sum(tl.where(raw == raw, 0.0, raw), 0)
    return scores


@inline
def _within_best_groups(merits: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """`merits` has a row a group, and a group is worth the sum of its best two."""
    groups, members = tl.arange(0, merits.shape[0]), tl.arange(0, merits.shape[1])[None, :]
    best = tl.max(merits, 1)
    place = tl.min(tl.where(merits == best[:, None], members, merits.shape[1]), 1)
    worth = best + tl.max(tl.where(members == place[:, None], float("-inf"), merits), 1)
    left = tl.where(groups < GROUPS, tl.maximum(worth, _LOWEST), float("-inf"))
    for _ in range(TOP_GROUPS):
        pick = tl.min(tl.where(left == tl.max(left, 0), groups, GROUPS), 0)
        left = tl.where(groups == pick, float("-inf"), left)
    return tl.where(left[:, None] == float("-inf"), merits, tl.minimum(merits, _PASSED_OVER))


@kernel("first", "num_local")
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    schedule: tl.tensor,
    first: tl.tensor,
    num_local: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALISE: tl.constexpr,
    UNSORTED_BLOCK_M: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """One program a token. Each group of experts is padded to BLOCK_MEMBERS lanes."""
    row, ranks = tl.program_id(0), tl.arange(0, BLOCK_TOP_K)
    experts, own_logits = tl.arange(0, BLOCK_GROUPS * BLOCK_MEMBERS), logits + row.to(tl.int64) * NUM_EXPERTS
    if GROUPS > 1:
        MEMBERS: tl.constexpr = NUM_EXPERTS // GROUPS
        members = experts % BLOCK_MEMBERS
        experts = tl.where(members < MEMBERS, experts // BLOCK_MEMBERS * MEMBERS + members, NUM_EXPERTS)
    is_real = experts < NUM_EXPERTS
    raw = tl.load(own_logits + experts, is_real, float("-inf")).to(tl.float32)
    merits = raw if bias is None else _score(raw, raw, SCORING) + tl.load(bias + experts, is_real, 0.0)
    # A row with a NaN still chooses real and distinct experts.
    left = tl.where(is_real, tl.where(merits > _LOWEST, merits, _LOWEST), float("-inf"))
    if GROUPS > 1:
        by_group = _within_best_groups(tl.reshape(left, [BLOCK_GROUPS, BLOCK_MEMBERS]), GROUPS, TOP_GROUPS)
        left = tl.reshape(by_group, [BLOCK_GROUPS * BLOCK_MEMBERS])
    picks, best = tl.full([BLOCK_TOP_K], 0, tl.int32), tl.full([BLOCK_TOP_K], float("-inf"), tl.float32)
    for rank in range(TOP_K):
        value = tl.max(left, 0)
        pick = tl.min(tl.where(left == value, experts, NUM_EXPERTS - 1), 0)
        left = tl.where(experts == pick, float("-inf"), left)
        picks, best = tl.where(ranks == rank, pick, picks), tl.where(ranks == rank, value, best)
    pairs, mask = row * TOP_K + ranks, ranks < TOP_K
    if bias is not None:
        best = tl.load(own_logits + picks, mask, float("-inf")).to(tl.float32)
    scores = _score(best, raw, SCORING)
    if RENORMALISE:
        scores /= tl.sum(scores, 0) + _EPS
    if gains is not None:
        scores *= tl.load(gains + picks)
    picks = tl.where((picks >= first) & (picks < first + num_local), picks - first, -1)
    tl.store(topk_ids + pairs, picks, mask)
    tl.store(topk_weights + pairs, scores, mask)
    if UNSORTED_BLOCK_M > 0:
        entries = schedule + 1 + pairs * (UNSORTED_BLOCK_M + 1)
        lanes = tl.arange(0, UNSORTED_BLOCK_M)[None, :]
        tl.store(entries, picks, mask)
        tl.store(entries[:, None] + 1 + lanes, tl.where(lanes == 0, pairs[:, None], -1), mask[:, None])
        tl.store(schedule, tl.num_programs(0) * TOP_K, row == 0)
    elif schedule is not None:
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
    if add is None:
        total = tl.full([BLOCK], 0, tl.float32)
    else:
        total = tl.load(add + row * hidden_size + columns, mask, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = row * TOP_K + rank
        is_made = columns < tl.where(tl.load(topk_ids + pair) >= 0, hidden_size, 0)
        result = tl.load(results + pair * hidden_size + columns, is_made, 0.0)
        total += tl.load(topk_weights + pair) * result.to(tl.float32)
    tl.store(out + row * hidden_size + columns, total, mask)
