"""Runs plans on a loaded model: `launch` queues a step, and `collect` reads it, usually a launch later.

The ranks of a replica must launch the same shapes, though each reads its steps in its own time. So the shape
of a step depends only on the results of those that every rank is sure to have read, up to the `horizon`.
"""

import heapq
import time
from collections import deque
from functools import partial
from typing import Any

from ninelives.gpu.worker.constraint import Grammars
from ninelives.gpu.worker.contract import check_plan
from ninelives.gpu.worker.drafts import open_drafter
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.masks import Agree, compute_masks
from ninelives.gpu.worker.media import MediaInputs
from ninelives.gpu.worker.results import Launched, read_rows, result_after_end
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.gpu.worker.slots import SlotTags
from ninelives.gpu.worker.step import PromptScore, Stepper
from ninelives.gpu.worker.tables import PageTables
from ninelives.gpu.worker.verifier import Hit, Verifier
from ninelives.kernels.batch import ForwardBatch, Ints, StepOutputs
from ninelives.kernels.buffers import (
    COUNT,
    DRAFTS,
    LOGPROBS,
    PICKS,
    REACH,
    BatchRow,
    NewLease,
    Save,
    row_table,
    shape_of,
)
from ninelives.kernels.draw import Mask
from ninelives.kernels.interface import Fetch
from ninelives.messages.steps import Plan, Row, RowResult, StepResult
from ninelives.specs.worker import WorkerSpec


class Runner:
    takes_every_draft = False  # a dummy run verifies every draft that is allowed, even if it does not pay

    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[Any]) -> None:
        self.spec = spec
        self.loaded = loaded
        self.agree: Agree | None = None  # set for a rank that has peers
        self._drafter = open_drafter(spec, loaded)
        self.stepper = Stepper(
            loaded, self._drafter, writes_checksums=spec.device.outlives, logprobs_mode=spec.logprobs_mode
        )
        self.verifier = Verifier(loaded.caches, spec) if spec.device.outlives else None
        self._tables = PageTables(spec, loaded, self.verifier)
        self._grammars = Grammars(spec)
        vision, tower = spec.model.vision, loaded.model.tower
        self.media = MediaInputs(vision, tower, loaded) if vision and tower else None
        self._epoch: int | None = None
        self._leases: dict[int, Lease] = {}
        self._free_seats: list[int] = []  # a heap, so that little of the seats' memory is touched
        self._tags = SlotTags()
        self._launches = 0
        self._read_at = 0.0
        self._in_flight: deque[Launched] = deque()  # launched, and not yet collected
        self._unlearned: deque[tuple[Launched, Ints, StepOutputs]] = deque()  # read, and past the horizon

    def launch(self, plan: Plan) -> None:
        """Queue a step. It waits for the one before only if a grammar needs that step's tokens.

        After a failed check, only the plan's epoch and closings have taken effect. After MemoryError, the
        leases of its rows are forgotten, since their pages and slots are half written.
        """
        self._close(plan)
        opened, owners = check_plan(plan, self._leases, self._tags, self.spec)
        self._leases |= opened
        self._launches += 1
        horizon = self._launches - 1 - self.loaded.kernels.is_asynchronous
        self._catch_up(horizon)
        step = Launched(self._launches, plan, owners, self._tags, plan.rows, owners)
        try:
            with self.loaded.kernels.guard():
                if plan.adapter_pieces and self.loaded.adapters:
                    self.loaded.adapters.receive(plan.adapter_pieces)
                if self.verifier and plan.openings:
                    self._verify(step, self.verifier)
                self._admit(step, horizon)
                for ahead in plan.grammars:  # they queue behind the step's own grammars
                    self._grammars.compile_ahead(ahead)
                if self.media:
                    self.media.encodings.apply(plan)
                if step.rows:
                    self._run(step)
                elif plan.encodes:  # any fetch will do, since it only shows when they have run
                    step.outputs = self.loaded.kernels.fetch(self.loaded.buffers.leases.lengths[:1])
        except MemoryError:
            for row, lease in zip(plan.rows, owners, strict=True):
                self._tags.forget([lease.slot, *(slot for _, slot in (*lease.saves, *row.saves))])
                self._forget(row.lease)
            raise
        self._in_flight.append(step)

    def is_ready(self) -> bool:
        """Whether `collect` would return without waiting."""
        outputs = self._in_flight[0].outputs
        return outputs is None or outputs.is_ready()

    def collect(self) -> StepResult:
        """Wait for the oldest step that has been launched, and return its result."""
        step = self._in_flight.popleft()
        rows = self._read(step)
        compiled = self._grammars.newly_compiled() if step.plan.epoch == self._epoch else []
        leases, costs = tuple(cost.lease for cost in compiled), (*compiled, *step.grammar_costs)
        return StepResult(step.plan.epoch, step.plan.step, rows, leases, step.elapsed_s, costs)

    def execute(self, plan: Plan) -> StepResult:
        self.launch(plan)
        return self.collect()

    def use_threads(self, count: int) -> None:
        self.loaded.kernels.use_threads(count)

    def _close(self, plan: Plan) -> None:
        if plan.epoch != self._epoch:
            self._epoch, self._leases = plan.epoch, {}
            self._tags = SlotTags(self.verifier.unverified_slots if self.verifier else ())
            self._free_seats = list(range(self.spec.device.max_leases))
            self._grammars.clear()
            if self.media:
                self.media.clear()
        for closed in plan.closings:
            self._forget(closed)

    def _forget(self, lease_id: int) -> None:
        self._grammars.forget(lease_id)
        if (lease := self._leases.pop(lease_id, None)) and lease.seat >= 0:
            heapq.heappush(self._free_seats, lease.seat)
            if self.media:
                self.media.close(lease.seat)

    def _catch_up(self, horizon: int) -> None:
        for step in self._in_flight:
            if step.number <= horizon:
                self._read(step)
        while self._drafter and self._unlearned and self._unlearned[0][0].number <= horizon:
            step, table, outputs = self._unlearned.popleft()
            self._drafter.learn(step.number, table, step.offer, outputs)

    def _verify(self, step: Launched, verifier: Verifier) -> None:
        """End the new leases whose cached prefixes an earlier worker has spoilt."""
        pairs = zip(step.rows, step.leases, strict=True)
        new = [(row, lease) for row, lease in pairs if lease.seat < 0 and row.start]
        hits = [Hit(lease.opening.tokens, row, lease.opening.snapshot) for row, lease in new]
        for (row, lease), spoilt_from in zip(new, verifier.verify(hits), strict=True):
            if spoilt_from is not None:
                lease.fault, lease.spoilt_from, lease.ended_at = "cache spoilt", spoilt_from, -1
            elif lease.slot >= 0:
                self._tags.record([(row.start, lease.opening.snapshot)])

    def _admit(self, step: Launched, horizon: int) -> None:
        """Write the new leases and pages to the device, and leave out the rows that are empty or over."""
        new: list[tuple[Lease, NewLease]] = []
        growing = []
        has_idle_rows = False
        for row, lease in zip(step.rows, step.leases, strict=True):
            if lease.seat < 0:
                new.append((lease, lease.take_seat(heapq.heappop(self._free_seats), row.start)))
            if row.new_pages:
                growing.append((row, lease))
            if row.saves:
                lease.saves += row.saves
                self._tags.forget(slot for _, slot in row.saves)
                if self.verifier:
                    self.verifier.claim_slots(slot for _, slot in row.saves)
            if lease.ended_at <= horizon or row.start == row.end:
                has_idle_rows = True
        if growing:
            self._tables.extend(growing)
        if new:
            self._open(step.number, new)
        if has_idle_rows:
            pairs = zip(step.rows, step.leases, strict=True)
            live = [(row, lease) for row, lease in pairs if lease.ended_at > horizon and row.start < row.end]
            step.rows, step.leases = [row for row, _ in live], [lease for _, lease in live]

    def _open(self, number: int, new: list[tuple[Lease, NewLease]]) -> None:
        self.loaded.buffers.open([seated for _, seated in new])
        sources = {lease.slot: lease.opening.snapshot for lease, _ in new if lease.slot >= 0}
        if sources:
            self.loaded.caches.initialise(sources)
            if self.verifier:
                self.verifier.claim_slots(sources)
        if self._drafter:
            self._drafter.open(number, [lease.seat for lease, _ in new], sources)
        for lease, _ in new:
            self._tags.claim(lease)
            if self.media and lease.opening.media:
                self.media.open(lease.seat, lease.opening.media)
            if grammar := lease.opening.sampling.grammar:
                lease.constraint = self._grammars.open(lease.opening, grammar)

    def _run(self, step: Launched) -> None:
        loaded, kernels = self.loaded, self.loaded.kernels
        rows: list[BatchRow] = []
        unusual: list[tuple[int, Row, Lease]] = []
        for row, lease in zip(step.rows, step.leases, strict=True):
            start, end = row.start, row.end
            lease.start += end - start
            left = lease.pending - (end - start)
            lease.pending = left or 1
            if lease.saves or lease.constraint or start < lease.score_until:
                unusual.append((len(rows), row, lease))
            # A plain tuple is cheaper than a named one. `BatchRow` gives the order of its fields.
            rows.append(
                (
                    lease.seat,
                    end - start,
                    row.drafts,
                    start,
                    end + row.slack,
                    lease.slot,
                    not left,
                    lease.logprobs,
                )
            )
        step.table = table = row_table(rows)
        if self._drafter:
            self._choose_drafts(step, table)
        shape = self.media.shape_for(shape_of(table), table) if self.media else shape_of(table)
        if loaded.adapters and any(lease.opening.adapter for lease in step.leases):
            shape = shape._replace(has_adapters=True)
        step.shape = shape = self.stepper.replays.shape_for(shape)
        loaded.model.extend_to(int(table[REACH].max()))
        batch = loaded.buffers.fill(shape, table, saves := _saves(unusual, table))
        if self.media:
            batch = self.media.fill(batch, table)
        if loaded.adapters and shape.has_adapters:
            loaded.adapters.fill(batch, step.leases)
        grammars = [index for index, _, lease in unusual if lease.constraint and table[PICKS, index]]
        hidden = self.stepper.launch(batch, partial(self._masks, step, batch, grammars) if grammars else None)
        if saves and self.verifier:
            loaded.caches.checksum_snapshots(saves)
        if wanted := _prompt_scores(unusual, batch):
            step.prompt_scores = list(self.stepper.score_prompts(batch, hidden, wanted))
        if shape.picks and table[LOGPROBS].max() >= 0:
            step.scores = kernels.fetch(*batch.scores)
        step.outputs = kernels.fetch(loaded.buffers.packed_outputs(shape))

    def _choose_drafts(self, step: Launched, table: Ints) -> None:
        """The table's drafts are those that the host allows. They become those that will be verified."""
        if self._drafter and not self.takes_every_draft:
            table[DRAFTS], step.offer = self._drafter.choose(table)
        drafts = table[DRAFTS]
        table[[COUNT, REACH, PICKS]] += drafts
        for index in drafts.nonzero()[0].tolist():
            step.leases[index].slack += int(drafts[index])

    def _masks(
        self, step: Launched, batch: ForwardBatch, rows: list[int], tokens: Fetch | None
    ) -> dict[int, Mask]:
        for earlier in self._in_flight:
            self._read(earlier)
        values = tokens.wait()[0].tolist() if tokens else []
        return compute_masks(step, batch, rows, values, self._grammars.nothing, self.agree)

    def _read(self, step: Launched) -> list[RowResult]:
        if step.results is None:
            step.results = []
            if step.outputs and step.shape and step.table is not None:
                outputs = self.loaded.buffers.unpack_outputs(step.shape, step.outputs.wait()[0])
                step.results = read_rows(step, step.table, outputs, self._tables.taint)
                if self._drafter and not self.takes_every_draft:
                    self._unlearned.append((step, step.table, outputs))
            elif step.outputs:
                step.outputs.wait()
            if step.outputs:
                began, self._read_at = max(step.launched_at, self._read_at), time.perf_counter()
                step.elapsed_s = self._read_at - began
            if len(step.results) < len(step.owners):
                live = dict(zip(step.leases, step.results, strict=True))
                step.results = [live[one] if one in live else result_after_end(one) for one in step.owners]
        return step.results


def _saves(unusual: list[tuple[int, Row, Lease]], table: Ints) -> list[Save]:
    return [
        (index, position, slot)
        for index, row, lease in unusual
        for position, slot in lease.saves
        if row.start < position <= table[REACH, index]
    ]


def _prompt_scores(unusual: list[tuple[int, Row, Lease]], batch: ForwardBatch) -> list[PromptScore]:
    return [
        PromptScore(
            batch.host.query_starts[index] + position - 1 - row.start,
            lease.opening.tokens[position],
            lease.opening.sampling.prompt_logprobs or 0,
        )
        for index, row, lease in unusual
        for position in lease.scored_positions(row.start, row.end)
    ]
