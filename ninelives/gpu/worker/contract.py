"""Checks a plan before any of it is applied. The kernels trust every index that passes here."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from ninelives.errors import InvariantError
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.slots import SlotTags
from ninelives.messages.steps import Opening, Plan, Row
from ninelives.specs.worker import WorkerSpec


def check_plan(plan: Plan, leases: Mapping[int, Lease], tags: SlotTags, spec: WorkerSpec) -> dict[int, Lease]:
    """Return the leases that the plan opens, or raise InvariantError. No message holds a token id."""
    opened: dict[int, Lease] = {}
    for opening in plan.openings:
        is_open = opening.lease in leases or opening.lease in opened
        if problem := "is already open" if is_open else _opening_problem(opening, spec):
            raise InvariantError(f"Step {plan.step}: lease {opening.lease} {problem}.")
        opened[opening.lease] = Lease(opening)
    for row in plan.rows:
        lease = opened.get(row.lease) or leases.get(row.lease)
        if problem := "is unknown" if lease is None else _row_problem(row, lease, spec):
            raise InvariantError(f"Step {plan.step}: lease {row.lease} {problem}.")
    if len({row.lease for row in plan.rows}) < len(plan.rows):
        raise InvariantError(f"Step {plan.step}: a lease has more than one row.")
    if (count := sum(row.end - row.start + row.drafts for row in plan.rows)) > spec.max_step_tokens:
        raise InvariantError(f"Step {plan.step}: {count} tokens exceed the limit of {spec.max_step_tokens}.")
    if problem := tags.problem([(row, opened.get(row.lease) or leases[row.lease]) for row in plan.rows]):
        raise InvariantError(f"Step {plan.step}: {problem}.")
    return opened


def _opening_problem(opening: Opening, spec: WorkerSpec) -> str | None:
    sampling, vocab_size = opening.sampling, spec.model.vocab_size
    if not 0 < opening.prompt_length <= len(opening.tokens):
        return f"has a prompt of {opening.prompt_length} tokens in a log of {len(opening.tokens)}"
    named = {
        "log": opening.tokens,
        "allowed ids": sampling.allowed_token_ids,
        "stop ids": sampling.stop_token_ids,
        "logit bias": [token for token, _ in sampling.logit_bias],
    }
    for name, tokens in named.items():
        if not _all_below(tokens, vocab_size):
            return f"has a token outside the vocabulary of {vocab_size} in its {name}"
    if min(sampling.top_k, sampling.logprobs or 0, sampling.prompt_logprobs or 0) < 0:
        return "asks for a negative number of tokens"
    count = _usable_slots(spec)
    if spec.model.recurrent.layers:
        if not (0 <= opening.slot < count and -1 <= opening.snapshot < count):
            return f"has slot {opening.slot} and snapshot {opening.snapshot} in a pool of {count}"
    elif (opening.slot, opening.snapshot) != (-1, -1):
        return "names a slot, but the model has no recurrent state"
    return None


def _row_problem(row: Row, lease: Lease, spec: WorkerSpec) -> str | None:
    if min(row.slack, row.drafts) < 0 or not 0 <= row.start < row.end <= row.reach <= spec.max_length:
        return f"has a row from {row.start} to {row.reach}, which is empty or outside 0 to {spec.max_length}"
    if not lease.is_over and (problem := _place_problem(row, lease)):
        return problem
    if not _all_below(row.new_pages, spec.num_pages):
        return f"has a page outside the pool of {spec.num_pages}"
    if (count := len(lease.pages.values) + len(row.new_pages)) * spec.page_size < row.reach:
        return f"has {count} pages of {spec.page_size} tokens, too few for {row.reach} positions"
    if row.saves:
        positions, slots = zip(*row.saves, strict=True)
        floor = lease.saves[-1][0] if lease.saves else row.start if lease.is_over else lease.start_of(row)
        if positions[-1] > row.reach or any(a >= b for a, b in pairwise((floor, *positions))):
            return (
                f"saves at {list(positions)}, which do not rise "
                f"within its row from {row.start} to {row.reach}"
            )
        if not _all_below(slots, _usable_slots(spec)):
            return f"saves to a slot outside the pool of {_usable_slots(spec)}"
    return None


def _place_problem(row: Row, lease: Lease) -> str | None:
    start = lease.start_of(row)
    end = start + row.end - row.start
    if not row.start <= start <= row.start + row.slack:
        return f"has a row that starts at {row.start}, but its last row ended at {lease.end}"
    if end > len(lease.tokens):
        return f"has a row from {start} to {end}, which is empty or outside 0 to {len(lease.tokens)}"
    if row.drafts and not (end == start + 1 == len(lease.tokens) > lease.prompt_length):
        return f"has drafts in a row from {start} to {end}, which does not follow a sampled token"
    return None


def _usable_slots(spec: WorkerSpec) -> int:
    return spec.num_slots if spec.model.recurrent.layers else 0


def _all_below(values: Sequence[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)
