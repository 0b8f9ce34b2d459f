"""What a step does to the batch and the logs around its forward pass. `reference/batch.py` is its model."""

import triton.language as tl
from torch import Tensor

from ninelives.kernels import draw
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.triton.language import inline, kernel, next_power_of_2
from ninelives.specs.rounding import cdiv

_BLOCK = 1024
_NON_FINITE = tl.constexpr(draw.NON_FINITE)
_INT_SETTINGS, _IS_PENALISED = tl.constexpr(draw.INT_SETTINGS), tl.constexpr(draw.IS_PENALISED)


@inline
def _locate(
    rows: tl.tensor,
    seats: tl.tensor,
    planned_counts: tl.tensor,
    reaches: tl.tensor,
    computed: tl.tensor,
    ahead: tl.tensor,
    longest: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return each row's seat, start and count of tokens. Row -1 has none."""
    seat = tl.load(seats + rows, rows >= 0, 0)
    start = tl.load(computed + seat) + ahead
    planned = tl.load(planned_counts + rows, rows >= 0, 0) - ahead
    count = tl.minimum(tl.minimum(planned, longest), tl.load(reaches + rows, rows >= 0, 0) - start)
    return seat, start, tl.maximum(count, 0)


@kernel("num_rows", "num_tokens", "num_picks", "ahead", "longest", "max_drafts", "log_width")
def prepare_inputs(
    logs: tl.tensor,
    computed: tl.tensor,
    seats: tl.tensor,
    query_starts: tl.tensor,
    planned_counts: tl.tensor,
    planned_starts: tl.tensor,
    reaches: tl.tensor,
    token_rows: tl.tensor,
    saves: tl.tensor,
    picks: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    faults: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    save_slots: tl.tensor,
    pick_seats: tl.tensor,
    pick_positions: tl.tensor,
    num_rows: tl.tensor,
    num_tokens: tl.tensor,
    num_picks: tl.tensor,
    ahead: tl.tensor,
    longest: tl.tensor,
    max_drafts: tl.tensor,
    log_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Each lane does one row, one token and one pick, and reads nothing that another writes."""
    each = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.where(each < num_rows, each, -1)
    seat, start, count = _locate(row, seats, planned_counts, reaches, computed, ahead, longest)
    tl.store(starts + each, start, row >= 0)
    tl.store(counts + each, count, row >= 0)
    tl.store(faults + each, 0, row >= 0)

    row = tl.load(token_rows + each, each < num_tokens, -1)
    seat, start, count = _locate(row, seats, planned_counts, reaches, computed, ahead, longest)
    index = each - tl.load(query_starts + row, row >= 0, 0)
    is_live = index < count
    token = tl.load(logs + seat.to(tl.int64) * log_width + start + index, is_live, 0)
    tl.store(tokens + each, token, each < num_tokens)
    tl.store(positions + each, tl.where(is_live, start + index, -1), each < num_tokens)
    if saves is None:
        tl.store(save_slots + each, -1, each < num_tokens)
    else:
        moved = tl.maximum(start - tl.load(planned_starts + row, is_live, 0), 0)
        tl.store(
            save_slots + each,
            tl.load(saves + each + row * max_drafts + moved, is_live, -1),
            each < num_tokens,
        )

    place = tl.load(picks + each, each < num_picks, -1)
    row = tl.load(token_rows + place, place >= 0, -1)
    seat, start, count = _locate(row, seats, planned_counts, reaches, computed, ahead, longest)
    index = place - tl.load(query_starts + row, row >= 0, 0)
    tl.store(pick_seats + each, tl.where((row >= 0) & (index < count), seat, -1), each < num_picks)
    tl.store(pick_positions + each, start + index + 1, each < num_picks)


@kernel()
def flag_rows(
    x: tl.tensor,
    positions: tl.tensor,
    token_rows: tl.tensor,
    faults: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Several programs may flag one row, and they write the same value."""
    token = tl.program_id(0).to(tl.int64)
    if tl.load(positions + token) >= 0:
        is_finite = tl.full([BLOCK], 1, tl.int32)
        for start in range(0, width, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            values = tl.load(x + token * width + columns, columns < width, 0.0).to(tl.float32)
            is_finite &= (tl.abs(values) < float("inf")).to(tl.int32)
        tl.store(faults + tl.load(token_rows + token), _NON_FINITE, tl.min(is_finite, 0) == 0)


@kernel("log_width", "vocab")
def accept_picks(
    logs: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    int_settings: tl.tensor,
    token_counts: tl.tensor,
    seats: tl.tensor,
    query_starts: tl.tensor,
    drafts: tl.tensor,
    first_picks: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    sampled: tl.tensor,
    faults: tl.tensor,
    num_sampled: tl.tensor,
    save_slots: tl.tensor,
    last_tokens: tl.tensor,
    log_width: tl.tensor,
    vocab: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """TILE covers a row's picks."""
    row, lanes = tl.program_id(0), tl.arange(0, TILE)
    seat, count, first = tl.load(seats + row).to(tl.int64), tl.load(counts + row), tl.load(first_picks + row)
    num_drafts = tl.minimum(tl.load(drafts + row), tl.maximum(count - 1, 0))
    num_picks = tl.where((count > 0) & (first >= 0), 1 + num_drafts, 0)
    length, fault = tl.load(lengths + seat), tl.load(faults + row)
    log = logs + seat * log_width + length
    picked = tl.load(sampled + first + lanes, lanes < num_picks, 0)
    follows = (lanes > 0) & (lanes < num_picks)
    is_guessed = tl.load(sampled + first + lanes - 1, follows, 0) == tl.load(log + lanes - 1, follows, 0)
    stands = (lanes < num_picks) & ((lanes == 0) | (is_guessed & (picked >= 0)))
    taken = tl.min(tl.where(stands, TILE, lanes), 0)
    kept, token = count - num_drafts + tl.maximum(taken - 1, 0), tl.load(query_starts + row)
    tl.debug_barrier()
    tl.store(log + lanes, tl.maximum(picked, 0), lanes < taken)
    counted = tl.where(tl.load(int_settings + seat * _INT_SETTINGS + _IS_PENALISED) != 0, taken, 0)
    tl.atomic_add(token_counts + seat * vocab + tl.maximum(picked, 0), 1, lanes < counted)
    tl.store(save_slots + token + lanes, -1, (lanes >= kept) & (lanes < count))
    tl.store(faults + row, tl.where(fault != 0, fault, tl.min(tl.where(lanes == 0, picked, 0), 0)))
    tl.store(num_sampled + row, taken)
    tl.store(last_tokens + row, tl.where(count > 0, token + kept - 1, 0))
    tl.store(lengths + seat, length + taken, count > 0)
    tl.store(computed + seat, tl.load(starts + row) + kept, count > 0)


@kernel("num_rows", "log_width")
def store_drafts(
    logs: tl.tensor,
    pick_seats: tl.tensor,
    pick_positions: tl.tensor,
    sampled: tl.tensor,
    num_rows: tl.tensor,
    log_width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    seat = tl.load(pick_seats + rows, rows < num_rows, -1).to(tl.int64)
    place = logs + seat * log_width + tl.load(pick_positions + rows, seat >= 0, 0)
    tl.store(place, tl.maximum(tl.load(sampled + rows, seat >= 0, 0), 0), seat >= 0)


@kernel("shortest", "longest", "max_drafts", "log_width")
def find_ngrams(
    logs: tl.tensor,
    lengths: tl.tensor,
    seats: tl.tensor,
    num_sampled: tl.tensor,
    matches: tl.tensor,
    guesses: tl.tensor,
    shortest: tl.tensor,
    longest: tl.tensor,
    max_drafts: tl.tensor,
    log_width: tl.tensor,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A match's key is its length, and below that the position that follows it."""
    row = tl.program_id(0)
    if tl.load(num_sampled + row) > 0:
        seat = tl.load(seats + row).to(tl.int64)
        log, length = logs + seat * log_width, tl.load(lengths + seat)
        keys = tl.full([BLOCK], 0, tl.int64)
        for start in range(0, length, BLOCK):
            ends = start + tl.arange(0, BLOCK)
            sizes = tl.full([BLOCK], 0, tl.int64)
            for back in range(tl.minimum(longest, length)):
                earlier = tl.load(
                    log + ends - 1 - back, (sizes == back) & (ends > back) & (ends < length), -1
                )
                sizes += (earlier == tl.load(log + length - 1 - back)).to(tl.int64)
            keys = tl.maximum(keys, tl.where(sizes >= shortest, (sizes << 32) + ends, 0))
        best, lanes = tl.max(keys, 0), tl.arange(0, TILE)
        after = tl.where(best > 0, best.to(tl.int32), length - 1)
        guess = tl.load(log + after + lanes % (length - after))
        tl.store(log + length + lanes, guess, lanes < max_drafts)
        tl.store(guesses + row * max_drafts + lanes, guess, lanes < max_drafts)
        tl.store(matches + row, (best >> 32).to(tl.int32))
    else:
        tl.store(matches + row, 0)


def prepare(batch: ForwardBatch, ahead: int) -> None:
    shape, leases, inputs = batch.shape, batch.leases, batch.inputs
    prepare_inputs[cdiv(shape.tokens, _BLOCK),](
        logs=leases.tokens,
        computed=leases.computed,
        seats=inputs.seats,
        query_starts=inputs.query_starts,
        planned_counts=inputs.planned_counts,
        planned_starts=inputs.planned_starts,
        reaches=inputs.reaches,
        token_rows=inputs.token_rows,
        saves=inputs.saves if len(inputs.saves) else None,
        picks=inputs.picks,
        starts=batch.outputs.starts,
        counts=batch.counts,
        faults=batch.outputs.faults,
        tokens=batch.tokens,
        positions=batch.positions,
        save_slots=batch.save_slots,
        pick_seats=batch.pick_seats,
        pick_positions=batch.pick_positions,
        num_rows=shape.rows,
        num_tokens=shape.tokens,
        num_picks=shape.picks,
        ahead=ahead,
        longest=shape.longest,
        max_drafts=batch.max_drafts,
        log_width=leases.tokens.shape[1],
        BLOCK=_BLOCK,
    )


def flag_non_finite(x: Tensor, batch: ForwardBatch) -> None:
    flag_rows[len(x),](
        x=x.contiguous(),
        positions=batch.positions,
        token_rows=batch.inputs.token_rows,
        faults=batch.outputs.faults,
        width=x.shape[1],
        BLOCK=_BLOCK,
    )


def accept(batch: ForwardBatch) -> None:
    leases, inputs, outputs = batch.leases, batch.inputs, batch.outputs
    accept_picks[batch.shape.rows,](
        logs=leases.tokens,
        lengths=leases.lengths,
        computed=leases.computed,
        int_settings=leases.int_settings,
        token_counts=leases.token_counts,
        seats=inputs.seats,
        query_starts=inputs.query_starts,
        drafts=inputs.drafts,
        first_picks=inputs.first_picks,
        starts=outputs.starts,
        counts=batch.counts,
        sampled=outputs.sampled,
        faults=outputs.faults,
        num_sampled=outputs.num_sampled,
        save_slots=batch.save_slots,
        last_tokens=batch.last_tokens,
        log_width=leases.tokens.shape[1],
        vocab=leases.token_counts.shape[1],
        TILE=next_power_of_2(1 + batch.max_drafts, 2),
        num_warps=1,
    )


def append_drafts(batch: ForwardBatch) -> None:
    store_drafts[cdiv(batch.shape.rows, _BLOCK),](
        logs=batch.leases.tokens,
        pick_seats=batch.pick_seats,
        pick_positions=batch.pick_positions,
        sampled=batch.outputs.sampled,
        num_rows=batch.shape.rows,
        log_width=batch.leases.tokens.shape[1],
        BLOCK=_BLOCK,
    )


def match_ngrams(batch: ForwardBatch, shortest: int, longest: int) -> None:
    find_ngrams[batch.shape.rows,](
        logs=batch.leases.tokens,
        lengths=batch.leases.lengths,
        seats=batch.inputs.seats,
        num_sampled=batch.outputs.num_sampled,
        matches=batch.outputs.matches,
        guesses=batch.outputs.guesses,
        shortest=shortest,
        longest=longest,
        max_drafts=batch.max_drafts,
        log_width=batch.leases.tokens.shape[1],
        BLOCK=_BLOCK,
        TILE=next_power_of_2(batch.max_drafts, 2),
    )
