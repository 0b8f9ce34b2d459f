"""Checks each plan as it is sent, for the errors that a device which runs its steps in order would hide."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from ninelives.chaos.sim import model
from ninelives.chaos.sim.adapters import root_of
from ninelives.chaos.sim.device import FakeDevice
from ninelives.chaos.sim.encoder_audit import EncoderAudit
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.scenario import LAST_PROMPT
from ninelives.messages.steps import Opening, Plan, Row
from ninelives.messages.workers import ToWorker
from ninelives.specs.worker import WorkerSpec


class PlanAudit:
    def __init__(self, spec: WorkerSpec, device: FakeDevice, ledger: Ledger) -> None:
        self._spec = spec
        self._device = device
        self._ledger = ledger
        self._encoder = EncoderAudit(ledger)
        self._tables: dict[int, list[int]] = {}  # by lease; an opening starts one afresh
        self._window_tables: dict[int, dict[int, int]] = {}  # likewise, with each page by its place
        self._last_positions: dict[int, int] = {}
        self._slots: dict[int, int] = {}
        self._epoch = 0
        self._open: set[int] = set()  # the leases that have seats
        self._ahead: set[int] = set()  # those that have only a grammar

    def check(self, plan: Plan, waiting: Iterable[ToWorker]) -> None:
        require = self._ledger.require
        unfinished = [other for other in waiting if isinstance(other, Plan) and other.epoch == plan.epoch]
        require(len(unfinished) < 2, "more than two steps are in flight")
        is_stretched = self._spec.model.is_encoder and len(plan.rows) == 1
        require(is_stretched or plan.tokens <= self._spec.max_batch_tokens, "a step is too big")
        branch = "step stretched for an input" if is_stretched else "step overdrawn for a span"
        self._ledger.branches[branch] += plan.tokens > self._spec.max_step_tokens
        self._encoder.check(plan)
        in_flight = [row for other in unfinished for row in other.rows]
        openings = {opening.lease: opening for opening in plan.openings}
        if growing := [row for row in plan.rows if row.new_pages or row.lease in openings]:
            busy = set(chain.from_iterable(self._tables[row.lease] for row in in_flight))
            for row in growing:
                cached = self._check_hit(row, openings[row.lease]) if row.lease in openings else 0
                require(busy.isdisjoint(row.new_pages[cached:]), f"lease {row.lease} got a page still in use")
                self._tables[row.lease] += row.new_pages
            if self._device.window:
                starts = [(row.lease, self._latest_start(row)) for row in in_flight]
                self._check_window_pages(growing, starts + [(row.lease, row.start) for row in plan.rows])
        if self._spec.num_slots:
            self._check_slots(plan, in_flight)
        self._check_grammars(plan)

    def _latest_start(self, row: Row) -> int:
        """Of a row in flight. The host has seen the step before, whose drafts may even have ended the log."""
        may_have_ended = self._spec.max_drafts > 0 and row.end + row.slack == self._last_positions[row.lease]
        return row.start + row.slack + may_have_ended

    def _check_window_pages(self, growing: list[Row], starts: list[tuple[int, int]]) -> None:
        """A fresh page must be in no other's window."""
        size, window = self._spec.page_size, self._device.window
        for row in growing:
            first = len(self._tables[row.lease]) - len(row.window_pages)
            self._window_tables[row.lease].update(enumerate(row.window_pages, first))
            self._ledger.branches["hit past a window"] += len(row.window_pages) < len(row.new_pages)
        uses: defaultdict[int, set[tuple[int, int]]] = defaultdict(set)
        for lease, start in starts:
            for place, page in self._window_tables[lease].items():
                if (place + 1) * size > start + 1 - window:
                    uses[page].add((lease, place))
        for row in growing:
            table, count = self._window_tables[row.lease], len(self._tables[row.lease])
            for place in range(max(count - len(row.window_pages), -(-row.start // size)), count):
                is_alone = uses[table[place]] == {(row.lease, place)}
                self._ledger.require(is_alone, f"lease {row.lease} got a window page still in use")
            self._ledger.branches["window page used again"] += len(set(table.values())) < len(table)

    def _check_grammars(self, plan: Plan) -> None:
        require = self._ledger.require
        if plan.epoch != self._epoch:
            self._epoch, self._open, self._ahead = plan.epoch, set(), set()
        self._open.difference_update(plan.closings)
        self._ahead.difference_update(plan.closings)
        for opening in plan.openings:
            if opening.sampling.grammar and self._open:
                is_compiled = (
                    opening.lease in self._ahead and self._device.grammars.get(opening.lease, 1) <= 0
                )
                require(is_compiled, f"the running rows wait for the grammar of lease {opening.lease}")
                self._ledger.reach("grammar compiled ahead")
        self._open.update(opening.lease for opening in plan.openings)
        self._ahead = (self._ahead | {ahead.lease for ahead in plan.grammars}) - self._open
        require(len(self._open) <= self._spec.device.max_leases, "more leases are open than there are seats")
        if any(opening.tokens == LAST_PROMPT for opening in plan.openings):
            require(not self._ahead, "the worker keeps the grammar of a request that has gone")

    def _check_hit(self, row: Row, opening: Opening) -> int:
        """What a hit reads must be there already: only retired steps are published. Returns its pages."""
        size, require = self._spec.page_size, self._ledger.require
        self._tables[row.lease], self._window_tables[row.lease], self._slots[row.lease] = [], {}, opening.slot
        pages, memory = row.new_pages[: -(-row.start // size)], self._device.memory
        self._last_positions[row.lease] = opening.max_length - 1
        expected = model.cells_of(
            self._encoder.hit_as_seen(opening, row.start), self._device.weights + root_of(opening.adapter)
        )
        reads = [(memory.cells, memory.cells.addresses(pages), 0)]
        if window := self._device.window:
            reads.append((memory.window_cells, self._device.window_addresses(row), row.start + 1 - window))
        sound = [
            (cells.values[addresses[position]], expected[position])
            for cells, addresses, first in reads
            for position in range(max(first, 0), row.start)
            if addresses[position] not in cells.spoilt
        ]
        require(
            all(found == one for found, one in sound),
            f"lease {row.lease} hit pages that do not hold its prefix",
        )
        require(all(found != model.NAN for found, _ in sound), f"lease {row.lease} hit non-finite pages")
        self._ledger.branches["unfinished page kept"] += row.start % size > 0
        if opening.snapshot >= 0:
            self._ledger.reach(
                "snapshot consumed" if opening.snapshot == opening.slot else "snapshot restored"
            )
            is_right = (
                opening.snapshot in memory.spoilt_slots or memory.states[opening.snapshot] == expected[-1]
            )
            require(is_right, f"lease {row.lease} hit a snapshot that is not of its prefix")
        return len(pages)

    def _check_slots(self, plan: Plan, in_flight: list[Row]) -> None:
        saves = [slot for row in plan.rows for _, slot in row.saves]
        fresh = saves + [opening.slot for opening in plan.openings]
        if not fresh:
            return
        self._ledger.branches["snapshot saved"] += len(saves)
        busy = {slot for row in in_flight for _, slot in row.saves}
        busy.update(self._slots[row.lease] for row in in_flight)
        is_apart = busy.isdisjoint(fresh) and len(set(fresh)) == len(fresh)
        self._ledger.require(is_apart, f"step {plan.step} got a slot that is still in use")
