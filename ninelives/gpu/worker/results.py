"""A step that has been launched, and how its arrays become the rows of a result."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ninelives.errors import InvariantError
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.slots import SlotTags
from ninelives.kernels.batch import BatchShape, Ints, StepOutputs
from ninelives.kernels.buffers import PICKS
from ninelives.kernels.draw import LEAST_KEPT_SCORE, NO_TOKEN
from ninelives.kernels.interface import Fetch
from ninelives.messages.steps import Fault, GrammarCost, Plan, Row, RowResult, Score

_NOTHING = RowResult()


@dataclass(slots=True, eq=False)
class Launched:
    number: int  # counts this worker's launches, over all epochs
    plan: Plan
    owners: list[Lease]  # of the plan's rows
    tags: SlotTags
    # The rest is of the batch, which leaves out the empty rows and those whose leases were known to be over.
    rows: list[Row]
    leases: list[Lease]
    shape: BatchShape | None = None
    table: Ints | None = None  # see `row_table`
    offer: Ints | None = None  # see `Drafter.choose`
    outputs: Fetch | None = None
    scores: Fetch | None = None
    prompt_scores: list[Fetch] = field(default_factory=list)
    unmasked: set[Lease] = field(default_factory=set)  # their grammars have failed
    skipped: set[Lease] = field(default_factory=set)  # there was no time for their masks
    grammar_costs: list[GrammarCost] = field(default_factory=list)
    launched_at: float = field(default_factory=time.perf_counter)
    elapsed_s: float = 0.0
    results: list[RowResult] | None = None  # by the plan's rows, once it has been read


def read_rows(
    step: Launched, table: Ints, outputs: StepOutputs, taint: Callable[[Lease], None]
) -> list[RowResult]:
    """Return a result for each row of the batch, and bring its lease up to date.

    A lease that fails is handed to `taint`.
    """
    sampled = outputs.sampled.tolist()
    results = []
    pick = 0
    scores = step.scores.wait() if step.scores else []
    prompt_scores = (pair for fetch in step.prompt_scores for pair in zip(*fetch.wait(), strict=True))
    columns = (outputs.starts, outputs.faults, outputs.num_sampled, table[PICKS])
    for row, lease, start, code, count, picks in zip(
        step.rows, step.leases, *(column.tolist() for column in columns), strict=False
    ):
        first, pick = pick, pick + picks
        is_plain = picks == count == 1 and start == row.start >= lease.score_until and lease.logprobs < 0
        if is_plain and not (code or lease.saves or lease.constraint) and lease.ended_at > step.number:
            results.append(RowResult((token := sampled[first],)))
            lease.length += 1
            if token in lease.stops or lease.length >= lease.max_length:
                lease.ended_at = step.number
            continue
        drafts, tokens = max(picks - 1, 0), sampled[first : first + count]
        lease.slack -= drafts
        top = lease.opening.sampling.prompt_logprobs or 0
        own_prompt = [_score(next(prompt_scores), top) for _ in lease.scored_positions(row.start, row.end)]
        if not lease.is_over:
            _check_start(step, row, start)
            lease.fault = _fault(code, drafts, lease in step.unmasked, None in own_prompt)
            if lease in step.skipped:
                lease.fault = "mask skipped"
        if lease.fault:
            lease.ended_at = min(lease.ended_at, step.number)
            step.tags.forget([lease.slot, *(slot for _, slot in lease.saves)])
            taint(lease)
        if lease.is_over:
            results.append(result_after_end(lease))
            continue
        tokens = _extend(step, lease, tokens)
        _note_saves(step.tags, lease, start + row.end - row.start + max(len(tokens) - 1, 0))
        scored = range(first, first + len(tokens)) if lease.logprobs >= 0 else ()
        own = filter(None, (_score((scores[0][at], scores[1][at]), lease.logprobs) for at in scored))
        results.append(
            RowResult(tuple(tokens), tuple(own), [*filter(None, own_prompt)] or None, None, drafts)
        )
    return results


def result_after_end(lease: Lease) -> RowResult:
    return RowResult(fault=lease.fault, spoilt_from=lease.spoilt_from) if lease.fault else _NOTHING


def _check_start(step: Launched, row: Row, start: int) -> None:
    if not row.start <= start <= row.start + row.slack:
        raise InvariantError(
            f"Step {step.plan.step}: lease {row.lease} has a row that starts at {row.start}, "
            f"but its last row ended at {start}."
        )


def _fault(code: int, drafts: int, has_no_mask: bool, has_bad_prompt_score: bool) -> Fault | None:
    if code == NO_TOKEN:
        return "grammar failed" if has_no_mask else "no token to pick"
    if code and drafts:
        return "draft failed"
    return "non-finite logits" if code or has_bad_prompt_score else None


def _extend(step: Launched, lease: Lease, tokens: list[int]) -> list[int]:
    """Return the tokens that join the log. The device knows no stop token, and may have gone past one."""
    for count, token in enumerate(tokens, 1):
        if token in lease.stops or lease.length + count >= lease.max_length:
            lease.ended_at, tokens = step.number, tokens[:count]
            break
    if tokens and lease.constraint:
        # A grammar's fuel must run out where it would without drafts.
        kept = lease.constraint.result().advance(tokens)
        if kept < len(tokens):
            lease.fault, lease.ended_at, tokens = "grammar failed", step.number, tokens[:kept]
    lease.length += len(tokens)
    lease.start += max(len(tokens) - 1, 0)
    return tokens


def _note_saves(tags: SlotTags, lease: Lease, computed: int) -> None:
    saved = [save for save in lease.saves if save[0] <= computed]
    tags.record(saved)
    del lease.saves[: len(saved)]


def _score(row: Sequence[NDArray[Any]], count: int) -> Score | None:
    """Read one row of `Scores`. The tokens that sampling dropped are no alternatives."""
    (rank, *top_ids), (own, *top) = (column[: 1 + count].tolist() for column in row)
    while top and top[-1] < LEAST_KEPT_SCORE:
        del top[-1], top_ids[-1]
    return Score(own, rank, top_ids, top) if rank else None
