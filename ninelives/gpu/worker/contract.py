"""Checks a plan before any of it is applied. The kernels trust every index that passes here."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from ninelives.errors import InvariantError
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.slots import SlotTags
from ninelives.messages import Opening, Plan, Row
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
    if (count := sum(row.end - row.start for row in plan.rows)) > spec.max_step_tokens:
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
        if not (0 <= opening.slot < count and -1 <= opening.checkpoint < count):
            return f"has slot {opening.slot} and checkpoint {opening.checkpoint} in a pool of {count}"
    elif (opening.slot, opening.checkpoint) != (-1, -1):
        return "names a slot, but the model has no recurrent state"
    return None


def _row_problem(row: Row, lease: Lease, spec: WorkerSpec) -> str | None:
    if lease.end is not None and row.start != lease.end:
        return f"has a row that starts at {row.start}, but its last row ended at {lease.end}"
    # A faulted lease's log stops growing, while the host may already have planned beyond it.
    limit = spec.max_length if lease.fault else min(spec.max_length, len(lease.tokens))
    if not 0 <= row.start < row.end <= limit:
        return f"has a row from {row.start} to {row.end}, which is empty or outside 0 to {limit}"
    if not _all_below(row.new_pages, spec.num_pages):
        return f"has a page outside the pool of {spec.num_pages}"
    if (count := len(lease.pages.values) + len(row.new_pages)) * spec.page_size < row.end:
        return f"has {count} pages of {spec.page_size} tokens, too few for {row.end} positions"
    if row.saves:
        positions, slots = zip(*row.saves, strict=True)
        if positions[-1] > row.end or any(a >= b for a, b in pairwise((row.start, *positions))):
            return (
                f"saves at {list(positions)}, which do not rise within its row from {row.start} to {row.end}"
            )
        if not _all_below(slots, _usable_slots(spec)):
            return f"saves to a slot outside the pool of {_usable_slots(spec)}"
    return None


def _usable_slots(spec: WorkerSpec) -> int:
    return spec.num_slots if spec.model.recurrent.layers else 0


def _all_below(values: Sequence[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)
