"""Keyed sampling and scoring, as `draw` defines them. A task is one row, and nothing is sorted.

Every filter keeps the logits at or above some cut, and a cut is found by bisection on the floats' bits.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from ninelives.kernels.cpu.encoding import DRAW_REALS, DRAW_WORDS
from ninelives.kernels.cpu.native.language import (
    Pointer,
    doubles,
    floats,
    from_bits,
    ints,
    kernel,
    longs,
    padded,
    words,
)
from ninelives.kernels.cpu.native.vectors import (
    LANES,
    bits_of,
    exp,
    is_finite,
    lane_sum,
    larger,
    largest,
    load,
    load_first,
    splat,
    store,
    where,
)
from ninelives.kernels.draw import GOLDEN, LOGIT_LIMIT, MIX_LAST_SHIFT, MIX_ROUNDS, NO_TOKEN, NON_FINITE

_MAX_FLOAT, _MAX_FLOAT_BITS = float(np.finfo(np.float32).max), 0x7F7FFFFF
_GOLDEN = np.uint64(GOLDEN)
_ROUNDS = tuple((np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in MIX_ROUNDS)
_BELOW_ANY_NOISE = -4.0  # the least Gumbel noise from 52 bits is -3.61


class Desk(NamedTuple):
    """Scratch arrays of the vocabulary's size. Lists of logits end in -inf, up to a whole vector."""

    logits: Pointer
    values: Pointer  # the shortlist's logits
    weights: Pointer
    ids: Pointer  # the shortlist's tokens, rising


@kernel
def _lay_out(raw: Pointer, vocab: int, limit: float, scratch: int) -> Desk:
    step = 4 * padded(vocab)
    desk = Desk(floats(scratch), floats(scratch + step), floats(scratch + 2 * step), ints(scratch + 3 * step))
    high, low = splat(limit), splat(-limit)
    for index in range(0, vocab, LANES):
        values = larger(load(raw, index), low)
        store(desk.logits, index, where(values < high, values, high))
    store(desk.logits, vocab, splat(-math.inf))
    return desk


@kernel
def _held(value: float) -> float:
    return min(max(value, -LOGIT_LIMIT), LOGIT_LIMIT)


@kernel
def _adjust(desk: Desk, vocab: int, draw: int) -> None:
    _, _, allowed, allows, banned, bans, biased, bias, biases, seen, counts, sightings, mask = words(
        draw, DRAW_WORDS
    )
    reals, logits = doubles(draw + 8 * DRAW_WORDS), desk.logits
    repetition, presence, frequency = reals[3], reals[4], reals[5]
    for i in range(biases):
        logits[ints(biased)[i]] = _held(logits[ints(biased)[i]] + doubles(bias)[i])
    for i in range(sightings):
        value, count = logits[ints(seen)[i]], ints(counts)[i]
        value = value / repetition if value > 0 else value * repetition
        logits[ints(seen)[i]] = _held(value - (count * frequency + min(count, 1) * presence))
    if allows:
        for index in range(0, vocab, LANES):
            store(desk.values, index, load(logits, index))
            store(logits, index, splat(-math.inf))
        for i in range(allows):
            logits[ints(allowed)[i]] = desk.values[ints(allowed)[i]]
    for token in range(vocab if mask else 0):
        if not longs(mask)[token >> 5] >> (token & 31) & 1:
            logits[token] = -math.inf
    for i in range(bans):
        logits[ints(banned)[i]] = -math.inf


@kernel
def _ordered(rung: int) -> float:
    """The finite floats, numbered in rising order with zero at 0."""
    return float(from_bits(rung) if rung >= 0 else -from_bits(-rung))


@kernel
def _mass_from(desk: Desk, count: int, cut: float) -> float:
    zero = mass = splat(0.0)
    for index in range(0, count, LANES):
        mass = mass + where(load(desk.values, index) >= splat(cut), load(desk.weights, index), zero)
    return float(lane_sum(mass))


@kernel
def _cut_for(desk: Desk, count: int, need: float) -> float:
    """The highest cut that keeps `need` of the shortlist's weight, or else the lowest float."""
    low, high = -_MAX_FLOAT_BITS, _MAX_FLOAT_BITS
    while low < high:
        middle = (low + high + 1) >> 1
        if _mass_from(desk, count, _ordered(middle)) >= need:
            low = middle
        else:
            high = middle - 1
    return _ordered(low)


@kernel
def _kth_largest(desk: Desk, count: int, k: int) -> float:
    for index in range(0, count, LANES):
        store(desk.weights, index, splat(1.0))
    return _cut_for(desk, count, float(k))


@kernel
def _list_from(desk: Desk, vocab: int, cut: float) -> int:
    count = 0
    for index in range(0, vocab, LANES):
        passing = bits_of(load(desk.logits, index) >= splat(cut))
        while passing:
            token = index + trailing_zeros(passing)
            desk.values[count], desk.ids[count] = desk.logits[token], token
            passing &= passing - 1
            count += 1
    store(desk.values, count, splat(-math.inf))
    return count


@kernel
def _shortlist(desk: Desk, vocab: int, k: int) -> int:
    """List the k largest logits with their ties, or all that were not dropped if k is 0."""
    if not 0 < k < vocab:
        return _list_from(desk, vocab, -_MAX_FLOAT)
    # The k-th largest of the maxima of a few buckets is a cheap bound, which little more than k logits pass.
    buckets = (min(4 * k, vocab) + LANES - 1) // LANES * LANES
    for index in range(0, buckets, LANES):
        store(desk.values, index, splat(-math.inf))
    bucket = 0
    for index in range(0, vocab, LANES):
        store(desk.values, bucket, larger(load(desk.logits, index), load(desk.values, bucket)))
        bucket = bucket + LANES if bucket + LANES < buckets else 0
    count = _list_from(desk, vocab, _kth_largest(desk, buckets, k))
    return count if count <= k else _list_from(desk, vocab, _kth_largest(desk, count, k))


@kernel
def _uniform(key: int, token: int) -> float:
    bits = uint64(key) + _GOLDEN * uint64(token + 1)
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier
    bits ^= bits >> uint64(MIX_LAST_SHIFT)
    return (float(bits >> uint64(12)) + 0.5) * 2.0**-52


@kernel
def _pick(desk: Desk, vocab: int, top: float, draw: int) -> int:
    (key, top_k), reals = words(draw, 2), doubles(draw + 8 * DRAW_WORDS)
    temperature, top_p, min_p = reals[0], reals[1], reals[2]
    count = _shortlist(desk, vocab, top_k)
    for index in range(0, count, LANES):
        store(desk.weights, index, exp((load(desk.values, index) - splat(top)) * splat(1 / temperature)))
    cut = -_MAX_FLOAT
    if top_p < 1:
        cut = _cut_for(desk, count, top_p * _mass_from(desk, count, cut))
    floor = math.log(min_p) if min_p > 0 else -math.inf
    winner, best, bar = NO_TOKEN, _BELOW_ANY_NOISE, math.exp(-_BELOW_ANY_NOISE)
    for i in range(count):
        if desk.values[i] < cut:
            continue
        u = _uniform(key, desk.ids[i])
        # The noise is below -log(1 - u), so most tokens are seen to lose without taking a logarithm.
        if desk.weights[i] * bar * 1.001 < 1 - u:
            continue
        z = (np.float64(desk.values[i]) - top) / temperature
        total = z - math.log(-math.log(u))
        if z >= floor and total > best:
            winner, best, bar = desk.ids[i], total, math.exp(-total)
    return winner


@kernel
def sample(arguments: int, row: int, scratch: int) -> None:
    logits, stride, vocab, draws, tokens = words(arguments, 5)
    raw, draw = floats(logits + 4 * row * stride), draws + 8 * row * (DRAW_WORDS + DRAW_REALS)
    picked = floats(tokens + 4 * row * padded(1))
    if not is_finite(raw, vocab):
        picked[0] = NON_FINITE
        return
    desk = _lay_out(raw, vocab, LOGIT_LIMIT, scratch)
    _adjust(desk, vocab, draw)
    top = largest(desk.logits, vocab)
    if top == -math.inf:
        picked[0] = NO_TOKEN
    elif doubles(draw + 8 * DRAW_WORDS)[0] == 0:
        _list_from(desk, vocab, top)
        picked[0] = desk.ids[0]
    else:
        picked[0] = _pick(desk, vocab, top, draw)


@kernel
def _list_top(desk: Desk, vocab: int, count: int, ids: Pointer) -> None:
    """Insert the shortlist into `ids`, likeliest first."""
    for i in range(_shortlist(desk, vocab, count)):
        place = min(i, count)
        while place and desk.logits[ids[place - 1]] < desk.values[i]:
            if place < count:
                ids[place] = ids[place - 1]
            place -= 1
        if place < count:
            ids[place] = desk.ids[i]


@kernel
def score(arguments: int, row: int, scratch: int) -> None:
    logits, stride, vocab, tokens, counts, all_ids, all_logprobs, columns = words(arguments, 8)
    raw, token, count = (
        floats(logits + 4 * row * stride),
        int(floats(tokens)[row * padded(1)]),
        ints(counts)[row],
    )
    ids, logprobs = ints(all_ids + 8 * row * columns), floats(all_logprobs + 4 * row * columns)
    if token < 0 or not is_finite(raw, vocab):
        return
    top, own = largest(raw, vocab), splat(raw[token])
    mass = above = splat(0.0)
    for index in range(0, vocab, LANES):
        values = load_first(raw, index, vocab - index, -math.inf)
        mass = mass + exp(values - splat(top))
        above = above + where(values > own, splat(1.0), splat(0.0))
    if count:
        _list_top(
            _lay_out(raw, vocab, _MAX_FLOAT, scratch), vocab, count, ints(all_ids + 8 * (row * columns + 1))
        )
    ids[0], log_mass = 1 + int(lane_sum(above)), math.log(np.float64(lane_sum(mass)))
    for column in range(count + 1):
        logprobs[column] = np.float64(raw[ids[column] if column else token]) - top - log_mass
