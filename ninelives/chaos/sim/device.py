"""A fake device with memory. It reads and writes through page tables and slots, as a real one does."""

import signal
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ninelives.chaos.sim import model, pictures
from ninelives.chaos.sim.adapters import FakeSlots
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.memory import Memory
from ninelives.chaos.sim.model import Mark
from ninelives.gpu.worker.encodings import Encodings
from ninelives.gpu.worker.verifier import Hit, Verifier
from ninelives.messages.media import span_around
from ninelives.messages.steps import GrammarCost, Opening, Plan, Row, RowResult, Score, StepResult
from ninelives.specs.encoder import whole_span_tokens
from ninelives.specs.worker import WorkerSpec

CANARY = [-1.0, -2.0]
STEP_S, TOKEN_S, COSTLY_MASK_S = 0.01, 0.002, 0.02  # as it reports them


class WorkerDeath(Exception):
    """The worker's process ends with this signal, or with SIGSTOP hangs."""

    def __init__(self, number: signal.Signals) -> None:
        self.signal = number


@dataclass
class Conditions:
    """What is wrong with one replica's machine just now. It outlives any one worker."""

    glitched_seeds: set[int]
    glitches: int = 0  # rows that will come out non-finite
    max_step_tokens: int | None = None
    one_rank_runs_out: bool = False  # only one rank runs out of memory
    rank_disagrees: bool = False  # one rank will get the next step wrong
    fatal: signal.Signals | None = None  # ends the worker at every step
    bad_starts: int = 0  # the next so many loads crash, or answer the canary wrongly
    loads: int = 0


@dataclass(slots=True)
class _Lease:
    opening: Opening
    tokens: list[int]
    mark: int | None  # where the prompt's mark is
    addresses: list[int] = field(default_factory=list)  # of each position's cell
    window_addresses: list[int] = field(default_factory=list)  # likewise; any before its first window
    end: int | None = None
    saves: dict[int, int] = field(default_factory=dict)  # slots by position, until a row gets there
    last_result: RowResult | None = None  # of every further row, once the log has ended or failed
    encoded: dict[int, int] = field(default_factory=dict)  # what takes the place of each pad token so far

    def seen(self, position: int) -> int:
        return self.encoded.get(position) or self.tokens[position]


class FakeDevice:
    def __init__(self, spec: WorkerSpec, conditions: Conditions, memory: Memory, ledger: Ledger) -> None:
        self.memory = memory
        self.cells, self.states = memory.cells.values, memory.states
        self.has_run = False
        self.weights = 0
        self._verifier = Verifier(memory, spec)
        self.window = (
            max(group.window for group in spec.model.attention_groups) if spec.num_window_pages else 0
        )
        self._ledger = ledger
        self._adapters = FakeSlots(ledger)
        self.culprit: int | None = None  # the seed of the poison that stopped its last step
        self._page_size = spec.page_size
        self._conditions = conditions
        self._epoch = 0
        self._leases: dict[int, _Lease] = {}
        self._encodings = Encodings(_tower)
        self.has_whole_spans = whole_span_tokens(spec.model) > 0 or spec.model.is_encoder
        self._model = spec.model
        self._results: deque[StepResult] = deque()
        self.is_running_ahead = False  # the next plan is there before the last step has finished
        self.grammars: dict[int, int] = {}  # of leases that are not open: the steps until each is compiled

    def canary(self) -> list[float]:
        return CANARY

    def is_ready(self) -> bool:
        return not self.is_running_ahead

    def collect(self) -> StepResult:
        return self._results.popleft()

    def launch(self, plan: Plan) -> None:
        self.culprit, self.has_run = None, True
        if self._conditions.fatal:
            raise WorkerDeath(self._conditions.fatal)
        if plan.epoch != self._epoch:
            self._epoch, self._leases, self.grammars = plan.epoch, {}, {}
            self._encodings.clear()
        for lease in plan.closings:
            self._leases.pop(lease, None)
        if fatal := self._adapters.receive(plan.adapter_pieces):
            raise WorkerDeath(fatal)
        compiled = self._compile(plan)
        for opening in plan.openings:
            mark = next((i for i, token in enumerate(opening.tokens) if token >= model.BYTES), None)
            self._leases[opening.lease] = _Lease(opening, list(opening.tokens), mark)
        self._verify_hits(plan)
        restored = [
            self.weights + self._adapters.root(one.adapter) if one.snapshot < 0 else self.states[one.snapshot]
            for one in plan.openings
        ]
        for opening, state in zip(plan.openings, restored, strict=True):
            if self.states:
                self.states[opening.slot] = state
        limit = self._conditions.max_step_tokens
        if limit and (len(plan.rows) if self.has_whole_spans else plan.tokens) > limit:
            raise MemoryError
        self._encode(plan)
        rows = [self._compute(row) for row in plan.rows]
        costs = tuple(filter(None, map(self._grammar_cost, plan.rows)))
        tokens = plan.tokens - sum(row.drafts for row in plan.rows)
        elapsed_s = STEP_S + TOKEN_S * tokens + sum(cost.mask_s for cost in costs)
        self._results.append(StepResult(plan.epoch, plan.step, rows, compiled, elapsed_s, costs))

    def use_threads(self, count: int) -> None:
        pass

    def _encode(self, plan: Plan) -> None:
        self._encodings.apply(replace(plan, encodes=()))
        for encode in plan.encodes:
            self.culprit = self._leases[encode.lease].opening.sampling.seed
            self._encodings.advance(encode)
        self.culprit = None

    def _read_spans(self, lease: _Lease, start: int, end: int) -> None:
        if self.has_whole_spans and span_around(lease.opening.media, end):
            raise ValueError(f"a row of lease {lease.opening.lease} ends inside a span that cannot be cut")
        for span in lease.opening.media:
            if span.start < end and start < span.end:
                lease.encoded.update(enumerate(self._encodings[span], span.start))

    def _verify_hits(self, plan: Plan) -> None:
        """As the real runner does."""
        size, openings = self._page_size, {opening.lease: opening for opening in plan.openings}
        rows = [row for row in plan.rows if row.lease in openings and row.start]
        hits = [Hit(openings[row.lease].tokens, row, openings[row.lease].snapshot) for row in rows]
        for row, hit, spoilt_from in zip(rows, hits, self._verifier.verify(hits), strict=True):
            if spoilt_from is not None:
                self._leases[row.lease].last_result = RowResult(fault="cache spoilt", spoilt_from=spoilt_from)
                self._ledger.injected["cache spoilt"] += self._is_spoilt(hit, spoilt_from)
        for row in plan.rows:
            fresh = len(row.new_pages) - (-(-row.start // size) if row.lease in openings else 0)
            if fresh:
                self._verifier.claim_pages(row.new_pages[-fresh:])
            if fresh and self.window:
                self._verifier.claim_pages(row.window_pages[-fresh:], in_window=True)
            self._verifier.claim_slots(slot for _, slot in row.saves)
        self._verifier.claim_slots(opening.slot for opening in plan.openings)

    def _is_spoilt(self, hit: Hit, position: int) -> bool:
        """Whether the verifier is right to fail a hit there."""
        row, memory = hit.row, self.memory
        if position == row.start:
            self._ledger.reach("snapshot spoilt")
            return hit.snapshot in memory.spoilt_slots
        if memory.cells.addresses(row.new_pages)[position] in memory.cells.spoilt:
            return True
        self._ledger.reach("window page spoilt")
        return bool(self.window) and self.window_addresses(row)[position] in memory.window_cells.spoilt

    def window_addresses(self, row: Row) -> list[int]:
        """Beside those of its new pages. An entry that the host has left out names page 0."""
        left_out = [0] * (len(row.new_pages) - len(row.window_pages))
        return self.memory.window_cells.addresses([*left_out, *row.window_pages])

    def _grammar_cost(self, row: Row) -> GrammarCost | None:
        lease = self._leases[row.lease]
        if lease.opening.sampling.grammar is None:
            return None
        mark = None if lease.mark is None else lease.tokens[lease.mark]
        mask_s = 1.0 if mark == Mark.SLOW_GRAMMAR else COSTLY_MASK_S if lease.tokens[0] % 2 else 0.0
        return GrammarCost(row.lease, mask_s, mask_s, 1 << 40 if mark == Mark.LARGE_GRAMMAR else 1000)

    def _compile(self, plan: Plan) -> tuple[int, ...]:
        """Return the leases whose grammars finish in this step."""
        for lease in (*plan.closings, *(opening.lease for opening in plan.openings)):
            self.grammars.pop(lease, None)
        if any(ahead.grammar.spec == model.CRASHING_GRAMMAR for ahead in plan.grammars):
            raise WorkerDeath(signal.SIGSEGV)
        self.grammars |= {ahead.lease: 1 + ahead.lease % 4 for ahead in plan.grammars}
        self.grammars = {lease: steps - 1 for lease, steps in self.grammars.items()}
        return tuple(lease for lease, steps in self.grammars.items() if steps == 0)

    def _compute(self, row: Row) -> RowResult:
        lease = self._leases[row.lease]
        if row.new_pages:
            lease.addresses += self.memory.cells.addresses(row.new_pages)
            lease.window_addresses += self.window_addresses(row)
        if lease.last_result or row.start == row.end:
            return lease.last_result or RowResult()
        start = row.start if lease.end is None else lease.end
        end = start + row.end - row.start
        if not row.start <= start <= row.start + row.slack or not start < end <= len(lease.tokens):
            raise ValueError(f"lease {row.lease} ended at {lease.end}, and its next row is {row}")
        if row.reach > min(len(lease.addresses), lease.opening.max_length - 1):
            raise ValueError(f"{row} reaches past its pages or its log")
        if not all(start < position <= row.reach for position, _ in row.saves):
            raise ValueError(f"{row} saves outside its span")
        lease.saves.update(row.saves)
        self._read_spans(lease, start, end)
        if lease.mark is not None and lease.mark < end:
            self.culprit = lease.opening.sampling.seed
            _take_poison(lease.tokens[lease.mark], is_decode=start >= len(lease.opening.tokens))
            self.culprit = None
        if lease.opening.sampling.grammar and hash((row.lease, end)) % 61 == 0:
            lease.last_result = RowResult(fault="mask skipped")
            return lease.last_result
        is_glitched = self._conditions.glitches > 0
        if is_glitched:
            self._conditions.glitches -= 1
            self._conditions.glitched_seeds.add(lease.opening.sampling.seed)
        result = self._advance(lease, start, end, is_glitched)
        return self._verify(lease, row.drafts, result) if row.drafts and result.tokens else result

    def _verify(self, lease: _Lease, max_drafts: int, first: RowResult) -> RowResult:
        """Some requests draft well and some never do. Every draft leaves a cell, accepted or not."""
        end, seed = len(lease.tokens) - 1, lease.opening.sampling.seed
        if model.has_non_finite_drafts(seed):
            self._leave(lease, end, model.NAN)
            lease.last_result = RowResult(fault="draft failed")
            return lease.last_result
        roll = hash((seed, end, lease.opening.lease)) // 7
        drafted = max(1, max_drafts - roll % 2)
        tokens, scores = first.tokens, first.scores
        for _ in range(min(drafted, roll // 2 % (1 + seed % 8))):
            if not lease.last_result:
                more = self._advance(lease, len(lease.tokens) - 1, len(lease.tokens), False)
                tokens, scores = tokens + more.tokens, scores + more.scores
        for position in range(len(lease.tokens) - 1, end + drafted):
            self._leave(lease, position, model.REJECTED)
        return RowResult(tokens, scores, drafted=drafted)

    def _leave(self, lease: _Lease, position: int, value: int) -> None:
        self.cells[lease.addresses[position]] = value
        if self.window:
            self.memory.window_cells.values[lease.window_addresses[position]] = value

    def _advance(self, lease: _Lease, start: int, end: int, is_glitched: bool) -> RowResult:
        memory, lease.end = self.cells, end
        root = self.weights + self._adapters.root(lease.opening.adapter)
        cell = model.NAN if is_glitched else memory[lease.addresses[start - 1]] if start else root
        if self.window:
            cell = self._attend_to_window(lease, start, end, cell)
        for position in range(start, end):
            cell = model.next_cell(cell, lease.seen(position))
            self.memory.cells.store(lease.addresses[position], cell, lease.tokens[position], position)
        cells = [memory[address] for address in lease.addresses[:end]]
        if self.states:
            self._recur(lease, start, cells)
        if self._model.is_encoder and (start, end) != (0, len(lease.tokens)):
            raise ValueError(f"the input of lease {lease.opening.lease} is cut, from {start} to {end}")
        result = _read_out(lease, start, cells)
        if self._model.pooling and result.tokens:
            return RowResult((0,), pooled=np.float32(model.pooled(cells, lease.opening.pair_start)).tobytes())
        return result

    def _attend_to_window(self, lease: _Lease, start: int, end: int, previous: int) -> int:
        """Store the row's window cells, which repeat the other cells, and then read all that it can see.

        Return the cell that the row goes on from: `previous`, unless one of those is not what it should be.
        """
        cells, addresses, first = self.memory.window_cells, lease.window_addresses, start + 1 - self.window
        expected, cell = [self.cells[at] for at in lease.addresses[max(first, 0) : start]], previous
        for position in range(start, end):
            expected.append(cell := model.next_cell(cell, lease.seen(position)))
            cells.store(addresses[position], cell, lease.tokens[position], position)
        found = [cells.values[at] for at in addresses[max(first, 0) : end]]
        if found == expected:
            return previous
        return model.NAN if model.NAN in found else model.next_cell(previous, hash(tuple(found)))

    def _recur(self, lease: _Lease, start: int, cells: list[int]) -> None:
        """The state runs the same chain as the cells, from its own past. The row reads it in their place."""
        state = self.states[lease.opening.slot]
        for position in range(start, len(cells)):
            state = model.next_cell(state, lease.seen(position))
            if cells[position] == model.NAN:
                state = model.NAN
            cells[position] = state
            if position + 1 in lease.saves:
                self.memory.save(lease.saves.pop(position + 1), state, position + 1)
        self.states[lease.opening.slot] = state


def _tower(pixels: NDArray[np.uint8], piece_flops: float) -> Generator[float, None, list[int]]:
    """Its poison shows only late, so that a suspect has run some steps alone by then."""
    yield from (0.3, 0.7)
    _take_poison(pictures.mark_of(pixels.tobytes()), is_decode=False)
    if pixels.size % 2:  # a last piece may end the span without a word
        yield 1.0
    return pictures.encoding_of(pixels.tobytes())


def _take_poison(mark: int | None, *, is_decode: bool) -> None:
    match mark:
        case Mark.CRASH | Mark.CRASH_IN_GRAMMAR:
            raise WorkerDeath(signal.SIGSEGV)
        case Mark.CRASH_IN_DECODE if is_decode:
            raise WorkerDeath(signal.SIGSEGV)
        case Mark.HANG:
            raise WorkerDeath(signal.SIGSTOP)
        case Mark.KILL:
            raise WorkerDeath(signal.SIGKILL)
        case Mark.OUT_OF_MEMORY:
            raise MemoryError


def _read_out(lease: _Lease, start: int, cells: list[int]) -> RowResult:
    opening, sampling, end = lease.opening, lease.opening.sampling, len(cells)
    if model.NAN in cells:
        lease.last_result = RowResult(fault="non-finite logits")
        return lease.last_result
    wanted = range(max(start + 1, opening.score_from), min(end + 1, opening.prompt_length))
    scores = [Score(model.logprob_after(cells[position - 1]), 1, [], []) for position in wanted]
    if end < len(lease.tokens):
        return RowResult(prompt_scores=scores or None)
    is_early = end - opening.prompt_length < sampling.min_tokens
    token = model.pick(cells, sampling.seed, sampling.stop_token_ids if is_early else ())
    lease.tokens.append(token)
    if token in sampling.stop_token_ids or len(lease.tokens) == opening.max_length:
        lease.last_result = RowResult()
    own = () if sampling.logprobs is None else (Score(model.logprob_after(cells[-1]), 1, [], []),)
    return RowResult((token,), own, scores or None)
