"""Keyed sampling and scoring, as `draw` defines them. A task is one row, and nothing is sorted.

Every filter keeps the logits at or above some cut, and a cut is found by bisection on the floats' bits.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from ninelives.kernels import draw
from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.native.batch import array, entry, int_setting, log_of
from ninelives.kernels.cpu.native.language import (
    Pointer,
    doubles,
    floats,
    from_bits,
    int32s,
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
from ninelives.kernels.draw import (
    DROPPED,
    GOLDEN,
    LOGIT_LIMIT,
    MIX_LAST_SHIFT,
    MIX_ROUNDS,
    NO_TOKEN,
    NON_FINITE,
)

_MAX_FLOAT, _MAX_FLOAT_BITS = float(np.finfo(np.float32).max), 0x7F7FFFFF
_GOLDEN = np.uint64(GOLDEN)
_ROUNDS = tuple((np.uint64(shift), np.uint64(multiplier)) for shift, multiplier in MIX_ROUNDS)
_BELOW_ANY_NOISE = -4.0  # the least Gumbel noise from 52 bits is -3.61


class Workspace(NamedTuple):
    """Scratch arrays of the vocabulary's size. Lists of logits end in -inf, up to a whole vector."""

    logits: Pointer
    values: Pointer  # the shortlist's logits
    weights: Pointer
    ids: Pointer  # the shortlist's tokens, rising


@kernel
def _open_workspace(raw: Pointer, vocab: int, limit: float, scratch: int) -> Workspace:
    step = 4 * padded(vocab)
    work = Workspace(
        floats(scratch), floats(scratch + step), floats(scratch + 2 * step), ints(scratch + 3 * step)
    )
    high, low = splat(limit), splat(-limit)
    for index in range(0, vocab, LANES):
        values = larger(load(raw, index), low)
        store(work.logits, index, where(values < high, values, high))
    store(work.logits, vocab, splat(-math.inf))
    return work


@kernel
def _held(value: float) -> float:
    return min(max(value, -LOGIT_LIMIT), LOGIT_LIMIT)


@kernel
def _float_settings(batch: int, seat: int) -> Pointer:
    return doubles(ints(batch)[at.FLOAT_SETTINGS] + 8 * seat * draw.FLOAT_SETTINGS)


@kernel
def _penalise(work: Workspace, vocab: int, batch: int, seat: int, position: int) -> None:
    """The drafts are counted in a copy, since other tasks read the same seat."""
    settings, held = _float_settings(batch, seat), int32s(ints(batch)[at.TOKEN_COUNTS] + 4 * seat * vocab)
    presence, frequency = settings[draw.PRESENCE], settings[draw.FREQUENCY]
    repetition = settings[draw.REPETITION]
    for token in range(vocab):
        work.ids[token] = held[token] & ~draw.IS_STOP
    for place in range(entry(batch, at.LENGTHS, seat), position):
        work.ids[log_of(batch, seat)[place]] += 1
    for token in range(vocab):
        if work.ids[token] and work.logits[token] > -math.inf:
            value, count = work.logits[token], work.ids[token] & draw.COUNT_MASK
            value = value / repetition if value > 0 else value * repetition
            work.logits[token] = _held(value - (count * frequency + min(count, 1) * presence))


@kernel
def _adjust(work: Workspace, vocab: int, batch: int, pick: int) -> None:
    seat, position = entry(batch, at.PICK_SEATS, pick), entry(batch, at.PICK_POSITIONS, pick)
    logits = work.logits
    if int_setting(batch, seat, draw.IS_BIASED):
        bias = floats(ints(batch)[at.BIAS] + 4 * seat * vocab)
        for token in range(vocab):
            logits[token] = _held(logits[token] + bias[token]) if bias[token] > -math.inf else -math.inf
    if int_setting(batch, seat, draw.IS_PENALISED):
        _penalise(work, vocab, batch, seat, position)
    if position < int_setting(batch, seat, draw.MIN_LENGTH):
        held = int32s(ints(batch)[at.TOKEN_COUNTS] + 4 * seat * vocab)
        for token in range(vocab):
            logits[token] = -math.inf if held[token] & draw.IS_STOP else logits[token]
    row = entry(batch, at.MASK_ROWS, pick)
    if row >= 0:
        mask = longs(ints(batch)[at.MASKS] + 4 * row * ints(batch)[at.MASK_WIDTH])
        for token in range(vocab):
            if not mask[token >> 5] >> (token & 31) & 1:
                logits[token] = -math.inf


@kernel
def _ordered(key: int) -> float:
    """The finite floats, numbered in rising order with zero at 0."""
    return float(from_bits(key) if key >= 0 else -from_bits(-key))


@kernel
def _sum_from(work: Workspace, count: int, cut: float) -> float:
    zero = row_sum = splat(0.0)
    for index in range(0, count, LANES):
        row_sum = row_sum + where(load(work.values, index) >= splat(cut), load(work.weights, index), zero)
    return float(lane_sum(row_sum))


@kernel
def _cut_for(work: Workspace, count: int, need: float) -> float:
    """The highest cut that keeps `need` of the shortlist's weight, or else the lowest float."""
    low, high = -_MAX_FLOAT_BITS, _MAX_FLOAT_BITS
    while low < high:
        middle = (low + high + 1) >> 1
        if _sum_from(work, count, _ordered(middle)) >= need:
            low = middle
        else:
            high = middle - 1
    return _ordered(low)


@kernel
def _kth_largest(work: Workspace, count: int, k: int) -> float:
    for index in range(0, count, LANES):
        store(work.weights, index, splat(1.0))
    return _cut_for(work, count, float(k))


@kernel
def _list_from(work: Workspace, vocab: int, cut: float) -> int:
    count = 0
    for index in range(0, vocab, LANES):
        passing = bits_of(load(work.logits, index) >= splat(cut))
        while passing:
            token = index + trailing_zeros(passing)
            work.values[count], work.ids[count] = work.logits[token], token
            passing &= passing - 1
            count += 1
    store(work.values, count, splat(-math.inf))
    return count


@kernel
def _shortlist(work: Workspace, vocab: int, k: int) -> int:
    """List the k largest logits with their ties, or all that were not dropped if k is 0."""
    if not 0 < k < vocab:
        return _list_from(work, vocab, -_MAX_FLOAT)
    # The k-th largest of the maxima of a few buckets is a cheap bound, which little more than k logits pass.
    buckets = (min(4 * k, vocab) + LANES - 1) // LANES * LANES
    for index in range(0, buckets, LANES):
        store(work.values, index, splat(-math.inf))
    bucket = 0
    for index in range(0, vocab, LANES):
        store(work.values, bucket, larger(load(work.logits, index), load(work.values, bucket)))
        bucket = bucket + LANES if bucket + LANES < buckets else 0
    count = _list_from(work, vocab, _kth_largest(work, buckets, k))
    return count if count <= k else _list_from(work, vocab, _kth_largest(work, count, k))


@kernel
def _hash(key: int, counter: int) -> int:
    bits = uint64(key) + _GOLDEN * uint64(counter + 1)
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ (bits >> shift)) * multiplier
    return int(int64(bits ^ (bits >> uint64(MIX_LAST_SHIFT))))


@kernel
def _uniform(key: int, token: int) -> float:
    return (float(uint64(_hash(key, token)) >> uint64(12)) + 0.5) * 2.0**-52


@kernel
def _pick(
    work: Workspace, vocab: int, top: float, batch: int, pick: int, raw: Pointer, processes: int
) -> int:
    seat = entry(batch, at.PICK_SEATS, pick)
    key = _hash(int_setting(batch, seat, draw.SEED_KEY), entry(batch, at.PICK_POSITIONS, pick))
    top_k, settings = int_setting(batch, seat, draw.TOP_K), _float_settings(batch, seat)
    temperature, top_p, floor = settings[draw.TEMPERATURE], settings[draw.TOP_P], settings[draw.LOG_MIN_P]
    count = _shortlist(work, vocab, top_k)
    for index in range(0, count, LANES):
        store(work.weights, index, exp((load(work.values, index) - splat(top)) * splat(1 / temperature)))
    cut = -_MAX_FLOAT
    if top_p < 1:
        row_sum = _sum_from(work, count, max(top + temperature * floor, cut))
        cut = _cut_for(work, count, top_p * row_sum)
    if processes:
        for token in range(vocab):
            raw[token] = DROPPED
        for i in range(count):
            value = np.float64(work.values[i])
            if value >= cut and (value - top) / temperature >= floor:
                raw[work.ids[i]] = _held(value / temperature)
    winner, best, bar = NO_TOKEN, _BELOW_ANY_NOISE, math.exp(-_BELOW_ANY_NOISE)
    for i in range(count):
        if work.values[i] < cut:
            continue
        u = _uniform(key, work.ids[i])
        # The noise is below -log(1 - u), so most tokens are seen to lose without taking a logarithm.
        if work.weights[i] * bar * 1.001 < 1 - u:
            continue
        z = (np.float64(work.values[i]) - top) / temperature
        total = z - math.log(-math.log(u))
        if z >= floor and total > best:
            winner, best, bar = work.ids[i], total, math.exp(-total)
    return winner


@kernel
def _sample(raw: Pointer, vocab: int, batch: int, pick: int, scratch: int, processes: int) -> int:
    """If it `processes`, the processed logits replace the raw ones."""
    seat = entry(batch, at.PICK_SEATS, pick)
    if seat < 0:
        return NO_TOKEN
    if not is_finite(raw, vocab):
        return NON_FINITE
    work = _open_workspace(raw, vocab, LOGIT_LIMIT, scratch)
    _adjust(work, vocab, batch, pick)
    top = largest(work.logits, vocab)
    if top == -math.inf:
        return NO_TOKEN
    if _float_settings(batch, seat)[draw.TEMPERATURE] == 0:
        for token in range(vocab if processes else 0):
            raw[token] = max(work.logits[token], DROPPED)
        _list_from(work, vocab, top)
        return int(work.ids[0])
    return _pick(work, vocab, top, batch, pick, raw, processes)


@kernel
def sample(arguments: int, row: int, scratch: int) -> None:
    batch, first, logits, stride, vocab, processes = words(arguments, 6)
    raw = floats(logits + 4 * row * stride)
    array(batch, at.SAMPLED)[first + row] = _sample(raw, vocab, batch, first + row, scratch, processes)


@kernel
def _list_top(work: Workspace, vocab: int, count: int, ids: Pointer) -> None:
    """Insert the shortlist into `ids`, likeliest first."""
    for i in range(_shortlist(work, vocab, count)):
        place = min(i, count)
        while place and work.logits[ids[place - 1]] < work.values[i]:
            if place < count:
                ids[place] = ids[place - 1]
            place -= 1
        if place < count:
            ids[place] = work.ids[i]


@kernel
def score(arguments: int, row: int, scratch: int) -> None:
    logits, stride, vocab, tokens, counts, all_ids, all_logprobs, columns, normalises = words(arguments, 9)
    raw, token, count = floats(logits + 4 * row * stride), int32s(tokens)[row], int64(int32s(counts)[row])
    ids, logprobs = int32s(all_ids + 4 * row * columns), floats(all_logprobs + 4 * row * columns)
    if count < 0:
        return
    if token < 0 or not is_finite(raw, vocab):
        ids[0] = 0
        return
    top, own = largest(raw, vocab), splat(raw[token])
    row_sum = above = splat(0.0)
    for index in range(0, vocab, LANES):
        values = load_first(raw, index, vocab - index, -math.inf)
        row_sum = row_sum + exp(values - splat(top))
        above = above + where(values > own, splat(1.0), splat(0.0))
    if count:
        _list_top(
            _open_workspace(raw, vocab, _MAX_FLOAT, scratch),
            vocab,
            count,
            int32s(all_ids + 4 * (row * columns + 1)),
        )
    ids[0], log_sum = 1 + int(lane_sum(above)), math.log(np.float64(lane_sum(row_sum)))
    for column in range(count + 1):
        value = np.float64(raw[ids[column] if column else token])
        logprobs[column] = value - top - log_sum if normalises else value
