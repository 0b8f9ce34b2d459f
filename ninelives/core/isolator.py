"""Finds the request that crashes a core.

Errors surface late, so every request in an unretired step is charged with a fault. A request becomes a
suspect at its second fault, or at once unless the worker was killed from outside. Suspects are then
replayed alone, one after another, through the position of the fault. Passing that position, in a solo
replay or in ordinary service, clears it. There is no bisection: a solo replay that passes costs a step or
two, and one that fails costs a reload.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ninelives.core.quarantine import Quarantine, are_duplicates
from ninelives.messages.requests import Job, PoisonDetected

MAX_SOLO_CRASHES = 3  # quarantines a request whose crashes move from one position to the next

RowRange = tuple[int, int] | None
"""Where a request's first unretired row ends and its drafts may reach, or None for a fault in no step."""


@dataclass(slots=True)
class FaultRecord:
    """The faults that one request was in flight for."""

    must_reach: int | None = None  # the position that clears it; None until its log is seen again
    faults: int = 0
    solo_crashes: int = 0
    solo_crash_position: int | None = None  # of the last fault that struck while it ran alone
    is_pinned: bool = False  # on its replica, because it may be the cause

    def extend(self, rows: RowRange) -> None:
        self.must_reach = None if rows is None else max(rows[1], self.must_reach or 0)


class CrashIsolator:
    """The fault records of one replica's requests."""

    def __init__(self, quarantine: Quarantine, replica: int) -> None:
        self.records: dict[int, FaultRecord] = {}
        self._suspects: dict[int, None] = {}  # an ordered set; the first is being replayed alone
        self._quarantine = quarantine
        self._replica = replica

    @property
    def suspect(self) -> int | None:
        """The only request that may run now, if there is one."""
        return next(iter(self._suspects), None)

    def record_fault(
        self, in_flight: Mapping[int, RowRange], *, at_once: bool, may_leave: bool = False
    ) -> None:
        """Charge each with the fault. With `may_leave`, those that are not suspects may change replica."""
        for request, rows in in_flight.items():
            record = self.records.setdefault(request, FaultRecord())
            record.faults += 1
            record.extend(rows)
            if at_once or record.faults > 1:
                self._suspects[request] = None
            record.is_pinned |= not may_leave or request in self._suspects

    def pin_to_replica(self, in_flight: Mapping[int, RowRange]) -> None:
        """Keep them from other replicas until they have passed, but charge them with no fault."""
        for request, rows in in_flight.items():
            record = self.records.setdefault(request, FaultRecord())
            record.extend(rows)
            record.is_pinned = True

    def is_pinned(self, request: int) -> bool:
        return request in self.records and self.records[request].is_pinned

    def record_solo_crash(
        self, job: Job, rows: RowRange, now: float, *, from_outside: bool
    ) -> PoisonDetected | None:
        """The suspect was alone when a fault struck. Once may be chance; twice at one position is not."""
        record = self.records[job.request]
        position = rows[0] if rows else len(job.tokens)
        record.solo_crashes += not from_outside
        if position == record.solo_crash_position or record.solo_crashes >= MAX_SOLO_CRASHES:
            self._quarantine.block(job, self._replica, now)
            return PoisonDetected(job.request, confirmed=True)
        record.solo_crash_position = position
        if not from_outside and self._quarantine.detections.is_reached(now):
            self._quarantine.pin_to_replica(job, self._replica, now)
            return PoisonDetected(job.request, confirmed=False)  # under attack, no reload is spent on proof
        return None

    def with_duplicates(self, poison: PoisonDetected, jobs: Mapping[int, Job]) -> list[PoisonDetected]:
        """A poison request's duplicates fail with it, or each would crash a worker in its turn."""
        culprit = jobs[poison.request]
        duplicates = [job for job in jobs.values() if job is not culprit and are_duplicates(job, culprit)]
        return [
            poison,
            *(PoisonDetected(job.request, poison.confirmed, is_duplicate=True) for job in duplicates),
        ]

    def note_submission(self, job: Job) -> None:
        """A replay is a prefill. If the fault came later than that, passing takes a decode step as well."""
        record = self.records.get(job.request)
        if record and (record.must_reach is None or record.must_reach >= job.prompt_length):
            record.must_reach = max(record.must_reach or 0, len(job.tokens) + 1)

    def has_passed(self, request: int, end: int) -> bool:
        record = self.records.get(request)
        return record is not None and record.must_reach is not None and end >= record.must_reach

    def forget(self, request: int) -> bool:
        """Return whether the request had a record."""
        self._suspects.pop(request, None)
        return self.records.pop(request, None) is not None
