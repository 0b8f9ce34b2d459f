"""A fake device with memory. It reads and writes through page tables and slots, as a real one does."""

import signal
from dataclasses import dataclass, field

from ninelives.chaos.sim import model
from ninelives.chaos.sim.model import Mark
from ninelives.messages.steps import Opening, Plan, Row, RowResult, Score, StepResult
from ninelives.specs.worker import WorkerSpec

CANARY = [-1.0, -2.0]


class Death(Exception):
    """The worker's process ends with this signal, or with SIGSTOP hangs."""

    def __init__(self, number: signal.Signals) -> None:
        self.signal = number


@dataclass
class Conditions:
    """What is wrong with the machine just now. It outlives any one worker."""

    max_step_tokens: int | None = None
    fatal: signal.Signals | None = None  # ends the worker at every step
    glitches: int = 0  # rows that will come out non-finite
    glitched_seeds: set[int] = field(default_factory=set)


@dataclass(slots=True)
class _Lease:
    opening: Opening
    tokens: list[int]
    mark: int | None  # where the prompt's mark is
    addresses: list[int] = field(default_factory=list)  # of each position's cell
    end: int | None = None


class FakeDevice:
    def __init__(self, spec: WorkerSpec, conditions: Conditions) -> None:
        self.cells = [model.NAN] * (spec.num_pages * spec.page_size)
        self.states = [model.NAN] * spec.num_slots
        self._page_size = spec.page_size
        self._conditions = conditions
        self._epoch = 0
        self._leases: dict[int, _Lease] = {}

    def canary(self) -> list[float]:
        return CANARY

    def execute(self, plan: Plan) -> StepResult:
        if self._conditions.fatal:
            raise Death(self._conditions.fatal)
        if plan.epoch != self._epoch:
            self._epoch, self._leases = plan.epoch, {}
        for lease in plan.closings:
            self._leases.pop(lease, None)
        for opening in plan.openings:
            mark = next((i for i, token in enumerate(opening.tokens) if token >= model.BYTES), None)
            self._leases[opening.lease] = _Lease(opening, list(opening.tokens), mark)
        restored = [0 if one.checkpoint < 0 else self.states[one.checkpoint] for one in plan.openings]
        for opening, state in zip(plan.openings, restored, strict=True):
            if self.states:
                self.states[opening.slot] = state
        limit = self._conditions.max_step_tokens
        if limit and sum(row.end - row.start for row in plan.rows) > limit:
            raise MemoryError
        return StepResult(plan.epoch, plan.step, [self._compute(row) for row in plan.rows])

    def _compute(self, row: Row) -> RowResult:
        lease, memory, size = self._leases[row.lease], self.cells, self._page_size
        if lease.end not in (None, row.start) or not row.start < row.end:
            raise ValueError(f"lease {row.lease} ended at {lease.end}, and its next row is {row}")
        lease.end = row.end
        for page in row.new_pages:
            lease.addresses += range(page * size, (page + 1) * size)
        if lease.mark is not None and lease.mark < row.end:
            _take_poison(lease, row)

        cell = memory[lease.addresses[row.start - 1]] if row.start else 0
        if self._conditions.glitches:
            self._conditions.glitches -= 1
            self._conditions.glitched_seeds.add(lease.opening.sampling.seed)
            cell = model.NAN
        for position in range(row.start, row.end):
            cell = memory[lease.addresses[position]] = model.next_cell(cell, lease.tokens[position])
        cells = [memory[address] for address in lease.addresses[: row.end]]
        if self.states:
            self._recur(lease, row, cells)
        return _read_out(lease, row, cells)

    def _recur(self, lease: _Lease, row: Row, cells: list[int]) -> None:
        """The state runs the same chain as the cells, from its own past. The row reads it in their place."""
        state, saves = self.states[lease.opening.slot], dict(row.saves)
        for position in range(row.start, row.end):
            state = model.next_cell(state, lease.tokens[position])
            if cells[position] == model.NAN:
                state = model.NAN
            cells[position] = state
            if position + 1 in saves:
                self.states[saves.pop(position + 1)] = state
        self.states[lease.opening.slot] = state
        if saves:
            raise ValueError(f"{row} saves outside its span")


def _take_poison(lease: _Lease, row: Row) -> None:
    match lease.tokens[lease.mark or 0]:
        case Mark.CRASH:
            raise Death(signal.SIGSEGV)
        case Mark.CRASH_IN_DECODE if row.start >= len(lease.opening.tokens):
            raise Death(signal.SIGSEGV)
        case Mark.HANG:
            raise Death(signal.SIGSTOP)
        case Mark.KILL:
            raise Death(signal.SIGKILL)
        case Mark.OUT_OF_MEMORY:
            raise MemoryError


def _read_out(lease: _Lease, row: Row, cells: list[int]) -> RowResult:
    opening, sampling = lease.opening, lease.opening.sampling
    is_last = row.end == len(lease.tokens)
    if model.NAN in cells:
        if is_last:
            lease.tokens.append(model.END_OF_TEXT)  # for the row that may be in flight already
        return RowResult(fault="non-finite logits")
    wanted = range(max(row.start + 1, opening.score_from), min(row.end + 1, opening.prompt_length))
    scores = [Score(model.logprob_after(cells[position - 1]), 1, [], []) for position in wanted]
    if not is_last:
        return RowResult(prompt_scores=scores or None)
    is_early = row.end - opening.prompt_length < sampling.min_tokens
    token = model.pick(cells, sampling.seed, sampling.stop_token_ids if is_early else ())
    lease.tokens.append(token)
    score = None if sampling.logprobs is None else Score(model.logprob_after(cells[-1]), 1, [], [])
    return RowResult((token,), (score,) if score else (), scores or None)
