"""Checks a plan before any of it is applied. The kernels trust every index that passes here."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from ninelives.errors import InvariantError
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.slots import SlotTags
from ninelives.messages.media import MediaSpan, span_around
from ninelives.messages.steps import Opening, Plan, Row
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.worker import WorkerSpec


def check_plan(
    plan: Plan, leases: Mapping[int, Lease], tags: SlotTags, spec: WorkerSpec
) -> tuple[dict[int, Lease], list[Lease]]:
    """Return the leases that the plan opens, and each row's. No InvariantError holds a token id."""
    opened: dict[int, Lease] = {}
    for opening in plan.openings:
        is_open = opening.lease in leases or opening.lease in opened
        if problem := "is already open" if is_open else _opening_problem(opening, spec):
            raise InvariantError(f"Step {plan.step}: lease {opening.lease} {problem}.")
        opened[opening.lease] = Lease(opening)
    if (count := len(leases) + len(opened)) > spec.device.max_leases:
        raise InvariantError(
            f"Step {plan.step}: {count} leases exceed the limit of {spec.device.max_leases}."
        )
    owners, count = [], 0
    for row in plan.rows:
        lease = leases.get(row.lease) or opened.get(row.lease)
        if lease is None:
            raise InvariantError(f"Step {plan.step}: lease {row.lease} is unknown.")
        owners.append(lease)
        # Most rows are one token that follows the last, in a page that the lease already has.
        if 0 <= lease.start == row.start == row.end - 1 < lease.capacity and not (
            row.new_pages or row.saves or row.slack or row.drafts or row.window_pages
        ):
            count += 1
        elif problem := _row_problem(row, lease, spec):
            raise InvariantError(f"Step {plan.step}: lease {row.lease} {problem}.")
        else:
            count += row.end - row.start + row.drafts
    if len(set(owners)) < len(owners):
        raise InvariantError(f"Step {plan.step}: a lease has more than one row.")
    if count > spec.max_batch_tokens:
        raise InvariantError(f"Step {plan.step}: {count} tokens exceed the limit of {spec.max_batch_tokens}.")
    for encode in plan.encodes:
        span = encode.span
        size_bytes = 3 * span.frames * span.height * span.width
        if not _is_span(span, spec) or len(encode.pixels) not in (0, size_bytes):
            raise InvariantError(f"Step {plan.step}: lease {encode.lease} has pixels unlike their span.")
    if spec.num_slots and (problem := tags.problem(plan.rows, owners)):
        raise InvariantError(f"Step {plan.step}: {problem}.")
    return opened, owners


def _opening_problem(opening: Opening, spec: WorkerSpec) -> str | None:
    sampling, vocab_size = opening.sampling, spec.model.vocab_size
    if not 0 < opening.prompt_length <= len(opening.tokens):
        return f"has a prompt of {opening.prompt_length} tokens in a log of {len(opening.tokens)}"
    if len(opening.tokens) > spec.max_length:
        return f"has a log of {len(opening.tokens)} tokens, above the limit of {spec.max_length}"
    edges = [0, *(edge for span in opening.media for edge in (span.start, span.end)), opening.prompt_length]
    if opening.media and (edges != sorted(edges) or not all(_is_span(span, spec) for span in opening.media)):
        return "has spans that overlap, lie outside its prompt or do not suit the tower"
    if opening.adapter and not spec.lora:
        return "has an adapter, but the worker has no slots for one"
    named = {
        "log": opening.tokens,
        "allowed ids": sampling.allowed_token_ids,
        "stop ids": sampling.stop_token_ids,
        "logit bias": [token for token, _ in sampling.logit_bias],
    }
    for name, tokens in named.items():
        if not _all_below(tokens, vocab_size):
            return f"has a token outside the vocabulary of {vocab_size} in its {name}"
    logprobs = (sampling.logprobs or 0, sampling.prompt_logprobs or 0)
    if min(sampling.top_k, *logprobs) < 0:
        return "asks for a negative number of tokens"
    if max(logprobs) > spec.max_logprobs:
        return f"asks for {max(logprobs)} logprobs, above the limit of {spec.max_logprobs}"
    count = _usable_slots(spec)
    if spec.model.recurrent.layers:
        if not (0 <= opening.slot < count and -1 <= opening.snapshot < count):
            return f"has slot {opening.slot} and snapshot {opening.snapshot} in a pool of {count}"
    elif (opening.slot, opening.snapshot) != (-1, -1):
        return "names a slot, but the model has no recurrent state"
    return None


def _row_problem(row: Row, lease: Lease, spec: WorkerSpec) -> str | None:
    reach, media = row.reach, lease.opening.media
    least = 0 if media and row.start < media[-1].end else 1
    if (
        min(row.start, row.slack, row.drafts) < 0
        or not row.start + least <= row.end <= reach <= spec.max_length
    ):
        return f"has a row from {row.start} to {reach}, which is empty or outside 0 to {spec.max_length}"
    if not least and row.start < row.end and whole_span_tokens(spec.model) and span_around(media, row.end):
        return f"has a row that ends at {row.end}, inside a span whose tokens see one another"
    if not lease.is_over and (problem := _place_problem(row, lease)):
        return problem
    if max(row.slack, row.drafts) > spec.max_drafts:
        return f"has {max(row.slack, row.drafts)} drafts in a row, above the limit of {spec.max_drafts}"
    if not _all_below(row.new_pages, spec.pool_pages):
        return f"has a page outside the pool of {spec.pool_pages}"
    if (count := len(lease.pages) + len(row.new_pages)) * spec.page_size < reach:
        return f"has {count} pages of {spec.page_size} tokens, too few for {reach} positions"
    if (count - 1) * spec.page_size >= spec.max_length:
        return f"has {count} pages of {spec.page_size} tokens, too many for {spec.max_length} positions"
    if (row.new_pages or row.window_pages) and (problem := _window_problem(row, lease, spec)):
        return problem
    if row.saves:
        positions, slots = zip(*row.saves, strict=True)
        floor = max(lease.saves[-1][0] if lease.saves else 0, row.start, 0 if lease.is_over else lease.start)
        if positions[-1] > reach or any(a >= b for a, b in pairwise((floor, *positions))):
            return f"saves at {list(positions)}, which do not rise within its row from {row.start} to {reach}"
        if not _all_below(slots, _usable_slots(spec)):
            return f"saves to a slot outside the pool of {_usable_slots(spec)}"
    return None


def _window_problem(row: Row, lease: Lease, spec: WorkerSpec) -> str | None:
    if not _all_below(row.window_pages, spec.pool_window_pages):
        return f"has a window page outside the pool of {spec.pool_window_pages}"
    if not spec.num_window_pages:
        return None
    # Only a first row may leave pages out, and only those before its window.
    spare = 0 if lease.pages else max(row.start + 1 - spec.model.largest_window, 0) // spec.page_size
    if not 0 <= len(row.new_pages) - len(row.window_pages) <= spare:
        return f"has {len(row.window_pages)} window pages beside {len(row.new_pages)} pages, from {row.start}"
    return None


def _place_problem(row: Row, lease: Lease) -> str | None:
    """The host and the worker may each be unsure of the start. It is checked again when the step is read."""
    start, pending = lease.start, lease.pending
    if start < 0:
        start, pending = row.start, lease.length - row.start
    end = start + row.end - row.start
    if not row.start - lease.slack <= start <= row.start + row.slack:
        return f"has a row that starts at {row.start}, but its last row ended at {start}"
    if end > start + pending:
        return f"has a row from {start} to {end}, which is empty or outside 0 to {start + pending}"
    if row.drafts and not (pending == 1 and start >= lease.opening.prompt_length):
        return f"has drafts in a row from {start} to {end}, which does not follow a sampled token"
    return None


def _is_span(span: MediaSpan, spec: WorkerSpec) -> bool:
    if (vision := spec.model.vision) is None:
        return False
    if span.height % vision.token_size or span.width % vision.token_size:
        return False
    rows, columns = span.height // vision.token_size, span.width // vision.token_size
    return rows > 0 and 0 < span.length == rows * columns <= vision.max_span_tokens


def _usable_slots(spec: WorkerSpec) -> int:
    return spec.pool_slots if spec.model.recurrent.layers else 0


def _all_below(values: Sequence[int], limit: int) -> bool:
    return not values or (min(values) >= 0 and max(values) < limit)
