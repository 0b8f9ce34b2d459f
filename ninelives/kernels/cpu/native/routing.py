"""Sends tokens to experts and back: the choice, the sort by expert, and the weighted sum."""

import math

from ninelives.kernels.cpu.encoding import BLOCK_WORDS
from ninelives.kernels.cpu.native.language import floats, ints, kernel, words
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    exp,
    fma,
    lane_sum,
    largest,
    load,
    load_first,
    splat,
    store,
)


@kernel
def route(arguments: int, task: int, scratch: int) -> None:
    """Among equals the lower expert wins. A row of NaN still names real experts, with weights of NaN."""
    x, stride, rows, experts, per_token, renormalise, chosen, weights = words(arguments, 8)
    shares = floats(scratch)
    for row in rows_of(task, rows):
        logits, first = floats(x + 4 * row * stride), row * per_token
        top, sums, taken = splat(largest(logits, experts)), splat(0.0), 0.0
        for index in range(0, experts, LANES):
            store(shares, index, exp(load_first(logits, index, experts - index, -math.inf) - top))
            sums = sums + load(shares, index)
        for pair in range(first, first + per_token):
            best, share = 0, -1.0
            for expert in range(experts):
                if not shares[expert] <= share:
                    best, share = expert, shares[expert]
                    if share != share:
                        break
            ints(chosen)[pair], floats(weights)[pair], shares[best] = best, share, -1.0
            taken += share
        for pair in range(first, first + per_token):
            floats(weights)[pair] /= taken if renormalise else lane_sum(sums)


@kernel
def group(arguments: int, task: int, scratch: int) -> None:
    """Give each pair its place in the order of experts, each place its token, and each block its rows.

    Only the experts from `low` to `high` are held here. The others get no block, and their pairs no place.
    """
    chosen, pairs, per_token, experts, block_rows, places, sources, schedule, blocks, low, high = words(
        arguments, 11
    )
    cursors, entries, place, word = ints(scratch), ints(schedule), 0, 0
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ints(chosen)[pair]] += 1
    for expert in range(experts):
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
        expert = ints(chosen)[pair]
        ints(places)[pair] = cursors[expert] if low <= expert < high else -1
        ints(sources)[cursors[expert]] = pair // per_token
        cursors[expert] += 1


@kernel
def combine(arguments: int, task: int, scratch: int) -> None:
    """A token's experts are added in the order of its own choice, whatever else is in the batch."""
    outputs, stride, rows, width, per_token, places, weights, add, y = words(arguments, 9)
    for row in rows_of(task, rows):
        for index in range(0, width, LANES):
            total = splat(0.0)
            for pair in range(row * per_token, (row + 1) * per_token):
                if ints(places)[pair] >= 0:
                    output = load(floats(outputs), ints(places)[pair] * stride + index)
                    total = fma(splat(floats(weights)[pair]), output, total)
            store(floats(y), row * stride + index, total + load(floats(add), row * stride + index))
