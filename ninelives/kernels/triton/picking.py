"""The kernels of keyed sampling, as `draw` defines it, and of scores.

Which kernels run, and on what grid, depends only on the number of picks. A program reads its pick's settings,
and skips what they turn off. Nothing is sorted: top_k and top_p each come to a cut, which is searched for.

`draw` defines penalties and noise in fp64, which most chips do slowly. So only the tokens that have been seen
are penalised in it. Noise is first drawn in fp32, and then exactly for the blocks that are near the best.
"""

import triton.language as tl

from ninelives.kernels import draw
from ninelives.kernels.triton.language import inline, kernel

_LIMIT = tl.constexpr(draw.LOGIT_LIMIT)
_DROPPED = tl.constexpr(draw.DROPPED)
_NON_FINITE, _NO_TOKEN = tl.constexpr(draw.NON_FINITE), tl.constexpr(draw.NO_TOKEN)
_GOLDEN, _LAST_SHIFT = tl.constexpr(draw.GOLDEN), tl.constexpr(draw.MIX_LAST_SHIFT)
_SHIFT_1, _FACTOR_1, _SHIFT_2, _FACTOR_2 = (tl.constexpr(one) for pair in draw.MIX_ROUNDS for one in pair)
_INTS, _FLOATS = tl.constexpr(draw.INT_SETTINGS), tl.constexpr(draw.FLOAT_SETTINGS)
_SEED_KEY, _TOP_K, _MIN_LENGTH = map(tl.constexpr, (draw.SEED_KEY, draw.TOP_K, draw.MIN_LENGTH))
_IS_PENALISED, _IS_BIASED = tl.constexpr(draw.IS_PENALISED), tl.constexpr(draw.IS_BIASED)
_TEMPERATURE, _TOP_P, _LOG_MIN_P = map(tl.constexpr, (draw.TEMPERATURE, draw.TOP_P, draw.LOG_MIN_P))
_REPETITION, _PRESENCE, _FREQUENCY = map(tl.constexpr, (draw.REPETITION, draw.PRESENCE, draw.FREQUENCY))
_IS_STOP, _COUNT_MASK = tl.constexpr(draw.IS_STOP), tl.constexpr(draw.COUNT_MASK)
_NO_ID = tl.constexpr(2**31 - 1)
_NO_RANKING = tl.constexpr(-(2**63) + 1)
_LOWEST_KEY = tl.constexpr(-0x7F7FFFFF)  # that of the least finite float
_PIVOTS = tl.constexpr(16)  # tried in one pass over the logits, so a search takes at most eight
_MARGIN = tl.constexpr(2e-3)  # ten times what fp32 can be off by, in a score that might win
_PENALISED = tl.constexpr(128)  # tokens at a time


@inline
def _clamped(values: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(values.to(tl.float32), -_LIMIT), _LIMIT)


@inline
def _key(values: tl.tensor) -> tl.tensor:
    """Number the floats in rising order, with zero at 0."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & _NO_ID), bits)


@inline
def _times_seen(
    ids: tl.tensor, entries: tl.tensor, log: tl.tensor, length: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Add the drafts before a pick to its token counts."""
    seen = entries & (_IS_STOP - 1)
    for place in range(length, position):
        seen += (ids == tl.load(log + place)).to(tl.int32)
    return seen


@inline
def _penalised(values: tl.tensor, seen: tl.tensor, floats: tl.tensor) -> tl.tensor:
    wide, count, penalty = values.to(tl.float64), seen & _COUNT_MASK, tl.load(floats + _REPETITION)
    wide = tl.where(wide > 0, wide / penalty, wide * penalty)
    return _clamped(
        wide - (count * tl.load(floats + _FREQUENCY) + tl.minimum(count, 1) * tl.load(floats + _PRESENCE))
    )


@kernel("first", "log_width")
def process_logits(
    logits: tl.tensor,
    pick_seats: tl.tensor,
    pick_positions: tl.tensor,
    mask_rows: tl.tensor,
    masks: tl.tensor,
    logs: tl.tensor,
    lengths: tl.tensor,
    int_settings: tl.tensor,
    float_settings: tl.tensor,
    token_counts: tl.tensor,
    bias: tl.tensor,
    work: tl.tensor,
    block_maxima: tl.tensor,
    block_is_finite: tl.tensor,
    first: tl.tensor,
    log_width: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy a block of logits into fp32, with its bias and penalties, and with -inf for a dropped token."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat = tl.load(pick_seats + first + row).to(tl.int64)
    if seat >= 0:
        ints, floats = int_settings + seat * _INTS, float_settings + seat * _FLOATS
        position, mask = tl.load(pick_positions + first + row), tl.load(mask_rows + first + row).to(tl.int64)
        values = tl.load(logits + row * vocab + ids, ids < vocab, 0.0).to(tl.float32)
        is_finite = tl.abs(values) < float("inf")
        words = tl.load(
            masks + mask * ((vocab + 31) // 32) + ids // 32, ids < tl.where(mask >= 0, vocab, 0), -1
        )
        biased = tl.where(tl.load(ints + _IS_BIASED) != 0, vocab, 0)
        shifts = tl.load(bias + seat * vocab + ids, ids < biased, 0.0)
        is_early, is_penalised = position < tl.load(ints + _MIN_LENGTH), tl.load(ints + _IS_PENALISED) != 0
        entries = tl.load(
            token_counts + seat * vocab + ids, ids < tl.where(is_early | is_penalised, vocab, 0), 0
        )
        is_kept = (ids < vocab) & is_finite & ((words >> (ids % 32)) & 1 != 0) & (shifts > float("-inf"))
        is_kept &= entries & tl.where(is_early, _IS_STOP, 0) == 0
        values = _clamped(_clamped(values) + shifts)
        if is_penalised:
            log, length = logs + seat * log_width, tl.load(lengths + seat)
            is_seen = (ids < vocab) & (_times_seen(ids, entries, log, length, position) > 0)
            # The block's place in `work` first lists the tokens that were seen, and then their new logits.
            listed, ranks = work + row * vocab + tl.program_id(1) * BLOCK, tl.cumsum(is_seen.to(tl.int32), 0)
            tl.store(listed + ranks - 1, ids.to(tl.float32), is_seen)
            tl.debug_barrier()
            total = tl.max(ranks, 0)
            for start in range(0, total, _PENALISED):
                each = start + tl.arange(0, _PENALISED)
                own = tl.load(listed + each, each < total, 0.0).to(tl.int32)
                raw = _clamped(tl.load(logits + row * vocab + own)) + tl.load(
                    bias + seat * vocab + own, own < biased, 0.0
                )
                seen = _times_seen(own, tl.load(token_counts + seat * vocab + own), log, length, position)
                tl.debug_barrier()
                tl.store(listed + each, _penalised(_clamped(raw), seen, floats), each < total)
            tl.debug_barrier()
            values = tl.where(is_seen, tl.load(listed + ranks - 1, is_seen, 0.0), values)
            tl.debug_barrier()
        values = tl.where(is_kept, values, float("-inf"))
        block = row * tl.num_programs(1) + tl.program_id(1)
        tl.store(work + row * vocab + ids, values, ids < vocab)
        tl.store(block_maxima + block, tl.max(values, 0))
        tl.store(block_is_finite + block, tl.min(is_finite.to(tl.int32), 0))


@inline
def _weights_from(
    pivots: tl.tensor,
    values: tl.tensor,
    maxima: tl.tensor,
    row_max: tl.tensor,
    sharpness: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum the weights of the logits at or above each key. With no sharpness, that counts them."""
    sums, least = tl.full([_PIVOTS, BLOCK], 0, tl.float32), tl.min(pivots, 0)
    for block in range((vocab + BLOCK - 1) // BLOCK):
        if _key(tl.load(maxima + block)) >= least:
            ids = block * BLOCK + tl.arange(0, BLOCK)
            own = tl.load(values + ids, ids < vocab, float("-inf"))
            weights = tl.exp((tl.maximum(own, -_LIMIT) - row_max) * sharpness)
            sums += tl.where(_key(own)[None, :] >= pivots[:, None], weights[None, :], 0.0)
    return tl.sum(sums, 1)


@inline
def _find_cut(
    least: tl.tensor,
    need: tl.tensor,
    values: tl.tensor,
    maxima: tl.tensor,
    row_max: tl.tensor,
    sharpness: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest key from `least` up that keeps `need` of the weight, or else `least`."""
    low, high, each = least.to(tl.int64), _key(row_max).to(tl.int64), tl.arange(0, _PIVOTS)
    while low < high:
        step = (high - low + _PIVOTS) // _PIVOTS
        pivots = tl.minimum(low + step * each, high)
        weights = _weights_from(pivots.to(tl.int32), values, maxima, row_max, sharpness, vocab, BLOCK)
        low = tl.max(tl.where(weights >= need, pivots, low), 0)
        high = tl.minimum(high, low + step - 1)
    return low.to(tl.int32)


@inline
def _min_p_cut(row_max: tl.tensor, temperature: tl.tensor, log_min_p: tl.tensor) -> tl.tensor:
    """Return the least key that min_p keeps, by the very test of `draw`."""
    low, high, each = tl.full([], _LOWEST_KEY, tl.int64), _key(row_max).to(tl.int64), tl.arange(0, _PIVOTS)
    while low < high:
        step = (high - low + _PIVOTS) // _PIVOTS
        pivots = tl.maximum(high - step * each, low)
        keys = pivots.to(tl.int32)
        values = tl.abs(keys).to(tl.float32, bitcast=True) * tl.where(keys < 0, -1.0, 1.0)
        is_kept = (values.to(tl.float64) - row_max.to(tl.float64)) / temperature >= log_min_p
        high = tl.min(tl.where(is_kept, pivots, high), 0)
        low = tl.maximum(low, high - step + 1)
    return high.to(tl.int32)


@kernel("first")
def find_cuts(
    work: tl.tensor,
    block_maxima: tl.tensor,
    pick_seats: tl.tensor,
    int_settings: tl.tensor,
    float_settings: tl.tensor,
    row_maxima: tl.tensor,
    cuts: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find a row's largest logit, and the key of the least that top_k, min_p and top_p keep."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    seat = tl.load(pick_seats + first + row).to(tl.int64)
    if seat >= 0:
        values, maxima = work + row * vocab, block_maxima + row * BLOCKS
        row_max = tl.max(tl.load(maxima + each, each < BLOCKS, float("-inf")), 0)
        top_k, floats = tl.load(int_settings + seat * _INTS + _TOP_K), float_settings + seat * _FLOATS
        temperature, top_p = tl.load(floats + _TEMPERATURE), tl.load(floats + _TOP_P)
        cut = tl.full([], _LOWEST_KEY, tl.int32)
        if (temperature > 0) & (row_max > float("-inf")):
            if (top_k > 0) & (top_k < vocab):
                flat = tl.full([], 0, tl.float32)
                cut = _find_cut(cut, top_k.to(tl.float32), values, maxima, row_max, flat, vocab, BLOCK)
            if tl.load(floats + _LOG_MIN_P) > float("-inf"):
                cut = tl.maximum(cut, _min_p_cut(row_max, temperature, tl.load(floats + _LOG_MIN_P)))
            if top_p < 1:
                sharpness = tl.minimum((1 / temperature).to(tl.float32), _LIMIT)
                pivots = tl.full([_PIVOTS], 0, tl.int32) + cut
                total = tl.max(_weights_from(pivots, values, maxima, row_max, sharpness, vocab, BLOCK), 0)
                need = (top_p * total).to(tl.float32)
                cut = _find_cut(cut, need, values, maxima, row_max, sharpness, vocab, BLOCK)
        tl.store(row_maxima + row, row_max)
        tl.store(cuts + row, cut)


@inline
def _hash(key: tl.tensor, counters: tl.tensor) -> tl.tensor:
    bits = key + (counters + 1).to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> _SHIFT_1)) * _FACTOR_1
    bits = (bits ^ (bits >> _SHIFT_2)) * _FACTOR_2
    return bits ^ (bits >> _LAST_SHIFT)


@inline
def _noise_bits(ints: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The 52 bits of each token's uniform number."""
    return _hash(_hash(tl.load(ints + _SEED_KEY).to(tl.uint64, bitcast=True), position), ids) >> 12


@inline
def _rough_noise(bits: tl.tensor) -> tl.tensor:
    """The noise in fp32. It is largest where u is nearly 1, so there it comes from 1 - u, by a series."""
    high, low = (bits >> 26).to(tl.int32), bits.to(tl.int32) & (2**26 - 1)
    u = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-26) * 2.0**-26
    w = ((2**26 - 1 - high).to(tl.float32) + ((2**26 - 1 - low).to(tl.float32) + 0.5) * 2.0**-26) * 2.0**-26
    return -tl.log(tl.where(w < 2.0**-6, w * (1 + w * (0.5 + w / 3)), -tl.log(u)))


@kernel("first")
def score_blocks(
    work: tl.tensor,
    pick_seats: tl.tensor,
    pick_positions: tl.tensor,
    int_settings: tl.tensor,
    float_settings: tl.tensor,
    row_maxima: tl.tensor,
    cuts: tl.tensor,
    block_scores: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Turn a block's largest logit into its best score, in fp32. For a greedy pick they are the same."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat = tl.load(pick_seats + first + row).to(tl.int64)
    own = block_scores + row * tl.num_programs(1) + tl.program_id(1)
    temperature = tl.load(float_settings + seat * _FLOATS + _TEMPERATURE, seat >= 0, 0.0)
    if temperature > 0:
        cut, best = tl.load(cuts + row), tl.full([], float("-inf"), tl.float32)
        if _key(tl.load(own)) >= cut:
            values = tl.load(work + row * vocab + ids, ids < vocab, float("-inf"))
            root = tl.sqrt(1 / temperature).to(tl.float32)  # 1 / temperature itself may not fit fp32
            bits = _noise_bits(int_settings + seat * _INTS, tl.load(pick_positions + first + row), ids)
            noisy = (values - tl.load(row_maxima + row)) * root * root + _rough_noise(bits)
            best = tl.max(tl.where(_key(values) >= cut, noisy, float("-inf")), 0)
        tl.debug_barrier()
        tl.store(own, best)


@kernel("first")
def pick_tokens(
    work: tl.tensor,
    pick_seats: tl.tensor,
    pick_positions: tl.tensor,
    int_settings: tl.tensor,
    float_settings: tl.tensor,
    row_maxima: tl.tensor,
    cuts: tl.tensor,
    block_scores: tl.tensor,
    block_is_finite: tl.tensor,
    sampled: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    BLOCKS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Score exactly the blocks that may hold the pick. Nearly always there is one."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    seat = tl.load(pick_seats + first + row).to(tl.int64)
    places, inside = row * BLOCKS + each, each < tl.where(seat >= 0, BLOCKS, 0)
    temperature = tl.load(float_settings + seat * _FLOATS + _TEMPERATURE, seat >= 0, 0.0)
    rough = tl.load(block_scores + places, inside, float("-inf"))
    is_close = (rough > float("-inf")) & (rough >= tl.max(rough, 0) - tl.where(temperature > 0, _MARGIN, 0.0))
    best, token = tl.full([], float("-inf"), tl.float64), tl.full([], _NO_TOKEN, tl.int32)
    block = tl.min(tl.where(is_close, each, BLOCKS), 0)
    while block < BLOCKS:
        ids = block * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(work + row * vocab + ids, ids < vocab, float("-inf"))
        if temperature > 0:
            bits = _noise_bits(int_settings + seat * _INTS, tl.load(pick_positions + first + row), ids)
            z = (values.to(tl.float64) - tl.load(row_maxima + row).to(tl.float64)) / temperature
            noise = -tl.log(-tl.log((bits.to(tl.float64) + 0.5) * 2.0**-52))
            scores = tl.where(_key(values) >= tl.load(cuts + row), z + noise, float("-inf"))
        else:
            scores = values.to(tl.float64)
        own = tl.max(scores, 0)
        token = tl.where(own > best, tl.min(tl.where(scores == own, ids, _NO_ID), 0), token)
        best, block = tl.maximum(best, own), tl.min(tl.where(is_close & (each > block), each, BLOCKS), 0)
    is_finite = tl.min(tl.load(block_is_finite + places, inside, 1), 0) != 0
    tl.store(sampled + first + row, tl.where(is_finite, token, _NON_FINITE))


@kernel("first")
def keep_processed(
    work: tl.tensor,
    pick_seats: tl.tensor,
    float_settings: tl.tensor,
    cuts: tl.tensor,
    first: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Once the tokens are picked, turn a block of `work` into processed logits."""
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat = tl.load(pick_seats + first + row).to(tl.int64)
    if seat >= 0:
        values = tl.load(work + row * vocab + ids, ids < vocab, 0.0)
        is_kept, values = _key(values) >= tl.load(cuts + row), _clamped(values)
        temperature = tl.load(float_settings + seat * _FLOATS + _TEMPERATURE)
        if temperature > 0:
            root = tl.sqrt(1 / temperature).to(tl.float32)  # 1 / temperature itself may not fit fp32
            values = _clamped(_clamped(values * root) * root)
        tl.store(work + row * vocab + ids, tl.where(is_kept, values, _DROPPED), ids < vocab)


@inline
def _ranking(values: tl.tensor, ids: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Give each token an integer that rises with its logit and, among equals, falls with its id."""
    return tl.where(inside, (_key(values).to(tl.int64) << 32) + (_NO_ID - ids), _NO_RANKING)


@kernel("columns")
def score_rows(
    logits: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    top_ids: tl.tensor,
    logprobs: tl.tensor,
    columns: tl.tensor,
    vocab: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    NORMALISES: tl.constexpr,
) -> None:
    """Each lane keeps the likeliest of its tokens, at most TILE, and finds its next when that is listed."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    count, token, raw = tl.load(counts + row), tl.load(tokens + row), logits + row * vocab
    if count >= 0:
        own = tl.load(raw + token, token >= 0, 0.0).to(tl.float32)
        maxima, sums = tl.full([BLOCK], float("-inf"), tl.float32), tl.full([BLOCK], 0, tl.float32)
        above, is_finite = tl.full([BLOCK], 0, tl.int32), tl.full([BLOCK], 1, tl.int32)
        likeliest = tl.full([BLOCK], _NO_RANKING, tl.int64)
        for start in range(0, vocab, BLOCK):
            inside = start + lanes < vocab
            values = tl.load(raw + start + lanes, inside, 0.0).to(tl.float32)
            new_max = tl.where(inside, tl.maximum(maxima, values), maxima)
            sums = tl.where(inside, sums * tl.exp(maxima - new_max) + tl.exp(values - new_max), sums)
            above += (inside & (values > own)).to(tl.int32)
            maxima, is_finite = new_max, is_finite & (tl.abs(values) < float("inf")).to(tl.int32)
            likeliest = tl.maximum(likeliest, _ranking(values, start + lanes, inside))
        row_max = tl.max(maxima, 0)
        log_sum = tl.log(tl.sum(sums * tl.exp(maxima - row_max), 0))
        if not NORMALISES:
            row_max, log_sum = tl.full([], 0, tl.float32), tl.full([], 0, tl.float32)
        is_scored = (token >= 0) & (tl.min(is_finite, 0) != 0)
        tl.store(top_ids + row * columns, tl.where(is_scored, 1 + tl.sum(above, 0), 0))
        tl.store(logprobs + row * columns, own - row_max - log_sum)
        for place in range(1, 1 + tl.where(is_scored, count, 0)):
            best = tl.max(likeliest, 0)
            listed = _NO_ID - best.to(tl.int32)
            tl.store(top_ids + row * columns + place, listed)
            tl.store(
                logprobs + row * columns + place, tl.load(raw + listed).to(tl.float32) - row_max - log_sum
            )
            ids = listed % BLOCK + BLOCK * tl.arange(0, TILE)
            rest = _ranking(tl.load(raw + ids, ids < vocab, 0.0).to(tl.float32), ids, ids < vocab)
            following = tl.max(tl.where(rest < best, rest, _NO_RANKING), 0)
            likeliest = tl.where(likeliest == best, following, likeliest)
