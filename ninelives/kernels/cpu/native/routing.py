"""Sends tokens to experts and back: the choice, the sort by expert, and the weighted sum."""

import math

from numba import float32

from ninelives.kernels.cpu.encoding import BLOCK_WORDS, SOFTMAX
from ninelives.kernels.cpu.native.language import Pointer, floats, ints, kernel, padded, words
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    exp,
    fma,
    gated,
    lane_sum,
    larger,
    largest,
    load,
    load_first,
    splat,
    store,
)
from ninelives.kernels.projections import RENORMALISE_EPS

_LOWEST = -3e38  # a logit of -inf counts as this, since -inf marks an expert that has been chosen


@kernel
def _take_best(merits: Pointer, count: int) -> int:
    """Among equals the lower number wins, and NaN beats all."""
    best, merit = 0, -math.inf
    for index in range(count):
        if not merits[index] <= merit:
            best, merit = index, merits[index]
            if merit != merit:
                break
    merits[best] = -math.inf
    return best


@kernel
def _keep_best_groups(merits: Pointer, size: int, groups: int, top_groups: int, means: Pointer) -> None:
    """The mean of a group's best two ranks it as their sum does, and cannot overflow."""
    for group in range(groups):
        first = second = _LOWEST
        for expert in range(group * size, (group + 1) * size):
            merit = merits[expert]
            if merit > first or merit != merit:
                first, second = merit, first
            elif merit > second:
                second = merit
        means[group] = (first + second) / 2
    for _ in range(top_groups):
        _take_best(means, groups)
    for group in range(groups):
        if means[group] != -math.inf:
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = _LOWEST


@kernel
def route(arguments: int, task: int, scratch: int) -> None:
    """A row of NaN still names real experts, with weights of NaN.

    With no bias the logits decide, since the scores of unequal ones may round to the same number.
    """
    x, stride, rows, count, top_k, scoring, renormalise, topk_ids, topk_weights = words(arguments, 9)
    bias, gains, groups, top_groups = words(arguments + 8 * 9, 4)
    scores, merits, weights = floats(scratch), floats(scratch + 4 * padded(count)), floats(topk_weights)
    for row in rows_of(task, rows):
        logits, first = floats(x + 4 * row * stride), row * top_k
        row_max, row_sums, chosen_sum = splat(largest(logits, count)), splat(0.0), RENORMALISE_EPS
        for index in range(0, count, LANES):
            values = load_first(logits, index, count - index, -math.inf)
            store(merits, index, larger(splat(_LOWEST), values))
            store(scores, index, exp(values - row_max) if scoring == SOFTMAX else gated(splat(1.0), values))
            row_sums = row_sums + load(scores, index)
        row_sum = lane_sum(row_sums) if scoring == SOFTMAX else float32(1)
        if bias:
            for expert in range(count):
                scores[expert] /= row_sum
                merit = scores[expert] + floats(bias)[expert]
                merits[expert] = _LOWEST if merit < _LOWEST else merit
            row_sum = float32(1)
        if groups > 1:
            _keep_best_groups(
                merits, count // groups, groups, top_groups, floats(scratch + 8 * padded(count))
            )
        for pair in range(first, first + top_k):
            best = _take_best(merits, count)
            ints(topk_ids)[pair], weights[pair] = best, scores[best]
            chosen_sum += scores[best]
        for pair in range(first, first + top_k):
            weights[pair] /= chosen_sum if renormalise else row_sum
            if gains:
                weights[pair] *= floats(gains)[ints(topk_ids)[pair]]


@kernel
def group(arguments: int, task: int, scratch: int) -> None:
    """Give each pair its place in the order of experts, each place its token, and each block its rows.

    Only the experts from `low` to `high` are held here. The others get no block, and their pairs no place.
    """
    topk_ids, pairs, top_k, num_experts, block_rows, places, sources, schedule, blocks, low, high = words(
        arguments, 11
    )
    cursors, entries, place, word = ints(scratch), ints(schedule), 0, 0
    for expert in range(num_experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ints(topk_ids)[pair]] += 1
    for expert in range(num_experts):
        count = cursors[expert]
        pieces = (count + block_rows - 1) // block_rows if low <= expert < high else 0
        for piece in range(pieces):
            entries[word] = place + count * piece // pieces
            entries[word + 1] = place + count * (piece + 1) // pieces
            entries[word + 2] = expert - low
            word += BLOCK_WORDS
        cursors[expert], place = place, place + count
    for spare in range(word, blocks * BLOCK_WORDS):
        entries[spare] = 0
    for pair in range(pairs):
        expert = ints(topk_ids)[pair]
        ints(places)[pair] = cursors[expert] if low <= expert < high else -1
        ints(sources)[cursors[expert]] = pair // top_k
        cursors[expert] += 1


@kernel
def combine(arguments: int, task: int, scratch: int) -> None:
    """A token's experts are added in the order of its own choice, whatever else is in the batch."""
    outputs, stride, rows, hidden_size, top_k, places, topk_weights, add, y = words(arguments, 9)
    for row in rows_of(task, rows):
        for index in range(0, hidden_size, LANES):
            total = splat(0.0)
            for pair in range(row * top_k, (row + 1) * top_k):
                if ints(places)[pair] >= 0:
                    output = load(floats(outputs), ints(places)[pair] * stride + index)
                    total = fma(splat(floats(topk_weights)[pair]), output, total)
            if add:
                total = total + load(floats(add), row * stride + index)
            store(floats(y), row * stride + index, total)
