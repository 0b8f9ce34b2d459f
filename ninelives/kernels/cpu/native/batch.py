"""What a step does to the batch and the logs around its forward pass. `reference/batch.py` is its model."""

from numba import int64

from ninelives.kernels import draw
from ninelives.kernels.cpu import encoding as at
from ninelives.kernels.cpu.native.language import Pointer, floats, int32s, ints, kernel, words
from ninelives.kernels.cpu.native.rowwise import rows_of
from ninelives.kernels.cpu.native.vectors import is_finite


@kernel
def array(batch: int, name: int) -> Pointer:
    return int32s(ints(batch)[name])


@kernel
def entry(batch: int, name: int, index: int) -> int:
    return int(int64(array(batch, name)[index]))


@kernel
def log_of(batch: int, seat: int) -> Pointer:
    return int32s(ints(batch)[at.LOGS] + 4 * seat * ints(batch)[at.LOG_WIDTH])


@kernel
def int_setting(batch: int, seat: int, column: int) -> int:
    return int(ints(ints(batch)[at.INT_SETTINGS])[seat * draw.INT_SETTINGS + column])


@kernel
def prepare(arguments: int, task: int, scratch: int) -> None:
    batch, ahead = words(arguments, 2)
    rows, tokens, picks, longest, max_drafts = words(batch, 5)
    positions, save_slots = array(batch, at.POSITIONS), array(batch, at.SAVE_SLOTS)
    for token in range(tokens):
        array(batch, at.TOKENS)[token], positions[token], save_slots[token] = 0, -1, -1
    for row in range(rows):
        seat, first = entry(batch, at.SEATS, row), entry(batch, at.QUERY_STARTS, row)
        start = entry(batch, at.COMPUTED, seat) + ahead
        count = min(
            entry(batch, at.PLANNED_COUNTS, row) - ahead, entry(batch, at.REACHES, row) - start, longest
        )
        array(batch, at.STARTS)[row], array(batch, at.COUNTS)[row] = start, max(count, 0)
        array(batch, at.FAULTS)[row] = 0
        saves = first + row * max_drafts + max(start - entry(batch, at.PLANNED_STARTS, row), 0)
        for index in range(count):
            array(batch, at.TOKENS)[first + index] = log_of(batch, seat)[start + index]
            positions[first + index] = start + index
            if ints(batch)[at.SAVES]:
                save_slots[first + index] = entry(batch, at.SAVES, saves + index)
    for pick in range(picks):
        token = entry(batch, at.PICKS, pick)
        array(batch, at.PICK_SEATS)[pick] = -1
        if token >= 0 and positions[token] >= 0:
            array(batch, at.PICK_SEATS)[pick] = entry(batch, at.SEATS, entry(batch, at.TOKEN_ROWS, token))
            array(batch, at.PICK_POSITIONS)[pick] = positions[token] + 1


@kernel
def flag_non_finite(arguments: int, task: int, scratch: int) -> None:
    """Several tasks may flag one row, and they write the same value."""
    batch, x, stride, width = words(arguments, 4)
    for token in rows_of(task, ints(batch)[at.NUM_TOKENS]):
        if entry(batch, at.POSITIONS, token) >= 0 and not is_finite(floats(x + 4 * token * stride), width):
            array(batch, at.FAULTS)[entry(batch, at.TOKEN_ROWS, token)] = draw.NON_FINITE


@kernel
def _append_picks(batch: int, row: int, drafts: int, vocab: int) -> int:
    seat, first = entry(batch, at.SEATS, row), entry(batch, at.FIRST_PICKS, row)
    log, length, picked = log_of(batch, seat), entry(batch, at.LENGTHS, seat), array(batch, at.SAMPLED)
    count = 1
    while (
        count <= drafts
        and picked[first + count - 1] == log[length + count - 1]
        and picked[first + count] >= 0
    ):
        count += 1
    if not entry(batch, at.FAULTS, row):
        array(batch, at.FAULTS)[row] = min(picked[first], 0)
    for index in range(count):
        log[length + index] = token = max(picked[first + index], 0)
        if int_setting(batch, seat, draw.IS_PENALISED):
            array(batch, at.TOKEN_COUNTS)[seat * vocab + token] += 1
    array(batch, at.LENGTHS)[seat] = length + count
    return count


@kernel
def accept(arguments: int, task: int, scratch: int) -> None:
    batch, vocab = words(arguments, 2)
    for row in range(ints(batch)[at.NUM_ROWS]):
        count, first = entry(batch, at.COUNTS, row), entry(batch, at.QUERY_STARTS, row)
        array(batch, at.NUM_SAMPLED)[row], array(batch, at.LAST_TOKENS)[row] = 0, 0
        if count:
            drafts = min(entry(batch, at.DRAFTS, row), count - 1)
            sampled = (
                _append_picks(batch, row, drafts, vocab) if entry(batch, at.FIRST_PICKS, row) >= 0 else 0
            )
            kept = count - drafts + max(sampled - 1, 0)
            array(batch, at.NUM_SAMPLED)[row], array(batch, at.LAST_TOKENS)[row] = sampled, first + kept - 1
            array(batch, at.COMPUTED)[entry(batch, at.SEATS, row)] = entry(batch, at.STARTS, row) + kept
            for token in range(first + kept, first + count):
                array(batch, at.SAVE_SLOTS)[token] = -1


@kernel
def append_drafts(arguments: int, task: int, scratch: int) -> None:
    batch = ints(arguments)[0]
    for row in range(ints(batch)[at.NUM_ROWS]):
        if entry(batch, at.COUNTS, row):
            log = log_of(batch, entry(batch, at.SEATS, row))
            log[entry(batch, at.STARTS, row) + 1] = max(entry(batch, at.SAMPLED, row), 0)


@kernel
def match_ngrams(arguments: int, row: int, scratch: int) -> None:
    batch, shortest, longest = words(arguments, 3)
    array(batch, at.MATCHES)[row] = 0
    if not entry(batch, at.NUM_SAMPLED, row):
        return
    seat, drafts = entry(batch, at.SEATS, row), ints(batch)[at.MAX_DRAFTS]
    log, length = log_of(batch, seat), entry(batch, at.LENGTHS, seat)
    best, after, end = shortest - 1, length - 1, length - 1
    while end > best and best < longest:
        size = 0
        while size < min(longest, end) and log[end - 1 - size] == log[length - 1 - size]:
            size += 1
        if size > best:
            best, after = size, end
        end -= 1
    array(batch, at.MATCHES)[row] = best if best >= shortest else 0
    for index in range(drafts):
        log[length + index] = guess = log[after + index % (length - after)]
        array(batch, at.GUESSES)[row * drafts + index] = guess
