"""Shares one step's tokens among the running requests and those that could start."""

from typing import NamedTuple

from msgspec.structs import replace

from ninelives.messages.scheduling import ExtendLease, PrefillBudget
from ninelives.scheduler.sequence import Sequence

STEPS_PER_TURN = 4  # of one call's prefill; short prompts thus finish in their order, and not all at the end


class Shares(NamedTuple):
    extensions: list[ExtendLease]
    spare_tokens: int  # for new leases, as is the budget
    prefill_budget: PrefillBudget | None


def share_tokens(
    running: list[Sequence], starting: list[Sequence], step_tokens: int, prefill_budget: PrefillBudget | None
) -> Shares:
    """Rows of one token go first, so that a long prompt never starves the streams.

    Prompts then take turns: tenants step by step, and a tenant's calls every few steps. Only the pool knows
    how much of a new prompt is cached, so all of it is set aside.
    """
    extensions, prefills = [], []
    for sequence in running:
        if sequence.length - sequence.planned > 1 or sequence.spans:
            prefills.append(sequence)
        elif sequence.length < sequence.max_length:
            extensions.append(sequence.extend_lease(sequence.length))
    left = spare = step_tokens - len(extensions)
    budget = spare_budget = prefill_budget if extensions else None
    for sequence in sorted(prefills + starting, key=_turn) if prefills else ():
        if not left or (budget and budget.is_spent):
            break
        before = budget
        end, tokens, budget = _next_chunk(sequence, left, budget)
        left -= tokens
        if sequence.last_step:
            extensions.append(sequence.extend_lease(end))
            spare -= tokens
            if spare_budget and before and budget:
                flops_left = spare_budget.flops_left - (before.flops_left - budget.flops_left)
                spare_budget = replace(spare_budget, flops_left=flops_left)
    return Shares(extensions, spare, spare_budget)


def _next_chunk(
    sequence: Sequence, left: int, budget: PrefillBudget | None
) -> tuple[int, int, PrefillBudget | None]:
    """Return where its row ends, the tokens that this takes, and the prefill budget left after it.

    A span that cannot be cut may overdraw both budgets, and no prompt follows it in that step.
    """
    start, spans = sequence.planned, sequence.spans
    if spans and spans.work:
        spans.work = min(spans.work, left)
        if budget:
            spans.work, budget = budget.take(0, spans.work)
        return start, spans.work, budget
    end = min(sequence.length, start + left)
    if budget:
        end, budget = budget.take(start, spans.chunk_end(end) if spans else end)
    end = spans.chunk_end(end) if spans else end
    return end, min(end - start, left), budget


def note_prefills(sequences: list[Sequence], step: int) -> None:
    for call in {sequence.call for sequence in sequences}:
        call.tenant.turn = step
        call.prefill_steps += 1
        if call.prefill_steps % STEPS_PER_TURN == 0:
            call.turn = step + 1


def _turn(sequence: Sequence) -> tuple[int, str, int, int, int]:
    call = sequence.call
    return call.tenant.turn, call.tenant.name, call.priority, call.turn, sequence.request
