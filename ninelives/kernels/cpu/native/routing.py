"""Sends tokens to experts and back: the choice, the sort by expert, and the weighted sum."""

import math

from ninelives.kernels.cpu.encoding import BLOCK_WORDS, SOFTMAX
from ninelives.kernels.cpu.native.language import floats, ints, kernel, padded, words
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
def route(arguments: int, task: int, scratch: int) -> None:
    """Among equals the lower expert wins. A row of NaN still names real experts, with weights of NaN.

    The logits decide, since the scores of unequal ones may round to the same number.
    """
    x, stride, rows, num_experts, top_k, scoring, renormalise, topk_ids, topk_weights = words(arguments, 9)
    scores, left = floats(scratch), floats(scratch + 4 * padded(num_experts))
    for row in rows_of(task, rows):
        logits, first = floats(x + 4 * row * stride), row * top_k
        row_max, row_sums, chosen_sum = splat(largest(logits, num_experts)), splat(0.0), RENORMALISE_EPS
        for index in range(0, num_experts, LANES):
            values = load_first(logits, index, num_experts - index, -math.inf)
            store(left, index, larger(splat(_LOWEST), values))
            store(scores, index, exp(values - row_max) if scoring == SOFTMAX else gated(splat(1.0), values))
            row_sums = row_sums + load(scores, index)
        for pair in range(first, first + top_k):
            best, logit = 0, -math.inf
            for expert in range(num_experts):
                if not left[expert] <= logit:
                    best, logit = expert, left[expert]
                    if logit != logit:
                        break
            ints(topk_ids)[pair], floats(topk_weights)[pair], left[best] = best, scores[best], -math.inf
            chosen_sum += scores[best]
        if renormalise or scoring == SOFTMAX:
            for pair in range(first, first + top_k):
                floats(topk_weights)[pair] /= chosen_sum if renormalise else lane_sum(row_sums)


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
            store(floats(y), row * stride + index, total + load(floats(add), row * stride + index))
