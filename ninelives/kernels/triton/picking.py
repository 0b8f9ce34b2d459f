"""The kernels of keyed sampling, as `draw` defines it, and of scores.

A row's `settings` are its temperature, top_p, log(min_p) and repetition penalty. Its `keys` are its noise
key, its top_k, and its place among the masks or -1.
"""

import triton.language as tl

from ninelives.kernels import draw
from ninelives.kernels.triton.language import inline, kernel

_LIMIT = tl.constexpr(draw.LOGIT_LIMIT)
_NON_FINITE, _NO_TOKEN = tl.constexpr(draw.NON_FINITE), tl.constexpr(draw.NO_TOKEN)
_GOLDEN, _LAST_SHIFT = tl.constexpr(draw.GOLDEN), tl.constexpr(draw.MIX_LAST_SHIFT)
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(one) for pair in draw.MIX_ROUNDS for one in pair)
_NO_ID = tl.constexpr(2**31 - 1)


@kernel()
def mask_logits(
    logits: tl.tensor,
    keys: tl.tensor,
    masks: tl.tensor,
    work: tl.tensor,
    sound: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy the logits into fp32, with -inf for a dropped token, and flag each block that is all finite."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * vocab + ids, ids < vocab, 0.0).to(tl.float32)
    is_finite, mask = tl.abs(values) < float("inf"), tl.load(keys + 3 * row + 2)
    words = tl.load(masks + mask * ((vocab + 31) // 32) + ids // 32, ids < tl.where(mask >= 0, vocab, 0), -1)
    is_kept = is_finite & ((words >> (ids % 32)) & 1 != 0)
    held = tl.minimum(tl.maximum(values, -_LIMIT), _LIMIT)
    tl.store(work + row * vocab + ids, tl.where(is_kept, held, float("-inf")), ids < vocab)
    tl.store(sound + row * tl.num_programs(1) + tl.program_id(1), tl.min(is_finite.to(tl.int32), 0))


@kernel("count", "is_penalty")
def edit_logits(
    work: tl.tensor,
    places: tl.tensor,
    shifts: tl.tensor,
    settings: tl.tensor,
    count: tl.tensor,
    is_penalty: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Add shifts at distinct places, after the repetition penalty if `is_penalty`."""
    edits = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    place = tl.load(places + edits, edits < count, 0)
    old = tl.load(work + place, edits < count, float("-inf")).to(tl.float64)
    penalty = tl.load(settings + 4 * (place // vocab) + 3, edits < count * is_penalty, 1.0)
    new = tl.where(old > 0, old / penalty, old * penalty) + tl.load(shifts + edits, edits < count, 0.0)
    tl.debug_barrier()
    tl.store(work + place, tl.minimum(tl.maximum(new.to(tl.float32), -_LIMIT), _LIMIT), old > float("-inf"))


@inline
def _masses(values: tl.tensor, floor: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    return tl.where((values >= floor) & (values > float("-inf")), tl.exp((values - peak) * sharpness), 0.0)


@kernel("count")
def find_floors(
    work: tl.tensor,
    ordered: tl.tensor,
    rows: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    floors: tl.tensor,
    count: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Find the least logit that top_k and top_p keep, from a row's `count` largest in falling order."""
    row, lanes = tl.load(rows + tl.program_id(0)), tl.arange(0, BLOCK)
    own = ordered + tl.program_id(0).to(tl.int64) * count
    top_k, top_p, peak = tl.load(keys + 3 * row + 1), tl.load(settings + 4 * row + 1), tl.load(own)
    floor = tl.load(own + top_k - 1, top_k > 0, float("-inf"))
    if top_p < 1:
        sharpness = tl.minimum((1 / tl.load(settings + 4 * row)).to(tl.float32), _LIMIT)
        # Tokens that tie with the k-th may lie beyond `ordered`, so the whole row is weighed.
        masses = tl.full([BLOCK], 0, tl.float32)
        for start in range(0, vocab, BLOCK):
            values = tl.load(work + row * vocab + start + lanes, start + lanes < vocab, float("-inf"))
            masses += _masses(values, floor, peak, sharpness)
        left, least, done = top_p * tl.sum(masses.to(tl.float64), 0), peak, 0
        while (done < count) & (left > 0):
            values = tl.load(own + done + lanes, done + lanes < count, float("-inf"))
            mass = _masses(values, floor, peak, sharpness).to(tl.float64)
            is_kept = (tl.cumsum(mass, 0) - mass < left) & (done + lanes < count)
            least = tl.minimum(least, tl.min(tl.where(is_kept, values, peak), 0))
            left, done = left - tl.sum(mass, 0), done + BLOCK
        floor = tl.maximum(floor, least)
    tl.store(floors + row, floor)


@inline
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = key.to(tl.uint64, bitcast=True) + (ids + 1).to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    bits ^= bits >> _LAST_SHIFT
    return -tl.log(-tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52))


@kernel()
def pick_in_blocks(
    work: tl.tensor,
    settings: tl.tensor,
    keys: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    merits: tl.tensor,
    picks: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A block with no token left does none of the fp64 work, which is slow on most chips."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(work + row * vocab + ids, ids < vocab, float("-inf"))
    temperature, largest, floor = tl.load(settings + 4 * row), tl.max(values, 0), tl.load(floors + row)
    if temperature == 0:
        merit, pick = largest.to(tl.float64), tl.min(tl.where(values == largest, ids, _NO_ID), 0)
    elif (largest >= floor) & (largest > float("-inf")):
        z = (values.to(tl.float64) - tl.load(peaks + row).to(tl.float64)) / temperature
        is_kept = (values >= floor) & (values > float("-inf")) & (z >= tl.load(settings + 4 * row + 2))
        noisy = tl.where(is_kept, z + _gumbel(tl.load(keys + 3 * row), ids), float("-inf"))
        merit = tl.max(noisy, 0)
        pick = tl.min(tl.where(noisy == merit, ids, _NO_ID), 0)
    else:
        merit, pick = tl.full([], float("-inf"), tl.float64), tl.full([], _NO_ID, tl.int32)
    tl.store(merits + row * tl.num_programs(1) + tl.program_id(1), merit)
    tl.store(picks + row * tl.num_programs(1) + tl.program_id(1), pick)


@kernel()
def pick_tokens(
    merits: tl.tensor,
    picks: tl.tensor,
    sound: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    own = tl.load(merits + row * COUNT + each, each < COUNT, float("-inf"))
    best = tl.max(own, 0)
    token = tl.min(
        tl.where(own == best, tl.load(picks + row * COUNT + each, each < COUNT, _NO_ID), _NO_ID), 0
    )
    is_sound = tl.min(tl.load(sound + row * COUNT + each, each < COUNT, 1), 0) != 0
    tl.store(tokens + row, tl.where(is_sound, tl.where(best > float("-inf"), token, _NO_TOKEN), _NON_FINITE))


@kernel()
def score_rows(
    logits: tl.tensor,
    tokens: tl.tensor,
    sums: tl.tensor,
    ranks: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`sums` gets the token's logit, the largest, and log Σ exp(logit - largest). Rank 0 is for no score."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.load(tokens + row)
    own = tl.load(logits + row * vocab + token, token >= 0, 0.0).to(tl.float32)
    peaks, masses = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], 0, tl.float32)
    above, sound = tl.full([BLOCK], 0, tl.int32), tl.full([BLOCK], 1, tl.int32)
    for start in range(0, vocab, BLOCK):
        inside = start + lanes < vocab
        values = tl.load(logits + row * vocab + start + lanes, inside, 0.0).to(tl.float32)
        higher = tl.where(inside, tl.maximum(peaks, values), peaks)
        masses = tl.where(inside, masses * tl.exp(peaks - higher) + tl.exp(values - higher), masses)
        above += (inside & (values > own)).to(tl.int32)
        peaks, sound = higher, sound & (tl.abs(values) < float("inf")).to(tl.int32)
    peak = tl.max(peaks, 0)
    tl.store(sums + 3 * row, own)
    tl.store(sums + 3 * row + 1, peak)
    tl.store(sums + 3 * row + 2, tl.log(tl.sum(masses * tl.exp(peaks - peak), 0)))
    tl.store(ranks + row, tl.where((token >= 0) & (tl.min(sound, 0) != 0), 1 + tl.sum(above, 0), 0))


@kernel()
def order_logits(logits: tl.tensor, merits: tl.tensor, vocab: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Give each token an integer that rises with its logit and, among equals, falls with its id."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bits = tl.load(logits + row * vocab + ids, ids < vocab, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
    signed = tl.where(bits < 0, -(bits & _NO_ID), bits)
    tl.store(merits + row * vocab + ids, (signed.to(tl.int64) << 32) + (_NO_ID - ids), ids < vocab)
