"""Finds the request that crashes a worker, by the first rule of core/recovery.py."""

from collections.abc import Mapping
from dataclasses import dataclass

from ninelives.core.epoch import RowRange
from ninelives.core.quarantine import Quarantine, are_duplicates
from ninelives.messages.requests import Job, PoisonDetected

MAX_SOLO_CRASHES = 3  # quarantines a request whose crashes move from one position to the next


@dataclass(slots=True)
class FaultRecord:
    """The faults that one request was in flight for."""

    must_reach: int | None = None  # the position that clears it; None until its log is seen again
    faults: int = 0
    solo_crashes: int = 0
    solo_crash_rows: RowRange = None  # of the last fault while it ran alone
    slow_rows: RowRange = None  # likewise of an alarm, which counts only if it hangs again at the limit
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

    def record_solo_alarm(self, job: Job, rows: RowRange) -> None:
        """The suspect was alone in a step that may have been only slow."""
        self.records[job.request].slow_rows = _row_range(job, rows)

    def confirm_hang(self) -> None:
        """The deadline was at its limit, so the suspect's last alarm was not a false one."""
        if self.suspect is not None:
            record = self.records[self.suspect]
            record.solo_crash_rows = record.solo_crash_rows or record.slow_rows

    def record_solo_crash(
        self, job: Job, rows: RowRange, now: float, *, from_outside: bool
    ) -> PoisonDetected | None:
        """The suspect was alone at a fault. Once may be chance; twice at one position is not.

        The step before the fatal one may or may not have been read, so it is enough that the rows overlap.
        """
        record = self.records[job.request]
        first, last = _row_range(job, rows)
        before = record.solo_crash_rows
        is_repeat = before is not None and first <= before[1] and before[0] <= last
        record.solo_crashes += not from_outside
        if is_repeat or record.solo_crashes >= MAX_SOLO_CRASHES:
            self._quarantine.block(job, self._replica, now)
            return PoisonDetected(job.request, confirmed=True, replica=self._replica)
        record.solo_crash_rows = first, last
        if not from_outside and self._quarantine.rate_limit.is_reached(now):
            self._quarantine.pin_to_replica(job, self._replica, now)
            return PoisonDetected(job.request, confirmed=False, replica=self._replica)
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
            record.must_reach = max(record.must_reach or 0, len(job.key.tokens) + 1)

    def has_passed(self, request: int, end: int) -> bool:
        record = self.records.get(request)
        return record is not None and record.must_reach is not None and end >= record.must_reach

    def forget(self, request: int) -> bool:
        """Return whether the request had a record."""
        self._suspects.pop(request, None)
        return self.records.pop(request, None) is not None


def _row_range(job: Job, rows: RowRange) -> tuple[int, int]:
    return rows or (len(job.key.tokens), len(job.key.tokens))
