"""Shares one step's tokens among the running requests and those that could start."""

from collections import Counter
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.messages.scheduling import ExtendLease, PrefillBudget
from ninelives.scheduler.policy import Policy
from ninelives.scheduler.sequence import Sequence

STEPS_PER_TURN = 4  # of one call's prefill; short prompts thus finish in their order, and not all at the end


class Shares(NamedTuple):
    decoding: list[Sequence]  # their rows neither begin a page nor fill one, so the pool has no part in them
    extensions: list[ExtendLease]
    spare_tokens: int  # for new leases, as is the budget
    prefill_budget: PrefillBudget | None


def share_tokens(
    running: list[Sequence], starting: list[Sequence], step_tokens: int, policy: Policy
) -> Shares:
    """Rows of one token go first, so that a long prompt never starves the streams.

    Prompts then take turns: tenants step by step, and a tenant's calls every few steps. Only the pool knows
    how much of a new prompt is cached, so all of it is set aside.
    """
    decoding, extensions, prefills, page_size = [], [], [], policy.page_size
    for sequence in running:
        end = sequence.length
        if end - sequence.planned > 1 or sequence.spans:
            prefills.append(sequence)
        elif end >= sequence.max_length:
            continue
        elif end % page_size > 1 and not sequence.drafts and sequence.output:
            decoding.append(sequence)
        else:
            extensions.append(sequence.extend_lease(end))
    left = spare = step_tokens - len(decoding) - len(extensions)
    budget = spare_budget = policy.prefill_budget if decoding or extensions else None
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
    return Shares(decoding, extensions, spare, spare_budget)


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


def fitting(sequences: list[Sequence], tokens: int) -> list[Sequence]:
    """The first of them, as far as their logs fit."""
    ends = accumulate(one.length for one in sequences)
    return [one for one, end in zip(sequences, ends, strict=True) if end <= tokens]


def in_turns(sequences: list[Sequence], count: int) -> list[Sequence]:
    """So many of them. Tenants get rows evenly, each for those of its requests that have waited longest."""
    taken, ranked = Counter[str](), []
    for one in sorted((one for one in sequences if not one.is_finishing), key=attrgetter("last_step")):
        taken[name := one.call.tenant.name] += 1
        ranked.append((taken[name], one))
    return [one for _, one in sorted(ranked, key=itemgetter(0))[:count]]


def note_prefills(sequences: list[Sequence], step: int) -> None:
    for call in {sequence.call for sequence in sequences}:
        call.tenant.turn = step
        call.prefill_steps += 1
        if call.prefill_steps % STEPS_PER_TURN == 0:
            call.turn = step + 1


def _turn(sequence: Sequence) -> tuple[int, str, int, int, int]:
    call = sequence.call
    return call.tenant.turn, call.tenant.name, call.priority, call.turn, sequence.request
