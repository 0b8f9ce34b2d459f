"""Finds the request that crashes a core.

Errors surface late, so every request in an unretired step is implicated in a fault. That is a strike. A
request becomes a suspect at its second strike, or at once if the fault came from within. Suspects are then
replayed alone, one after another, through the position of the fault. Passing that position, in a probe or
in ordinary service, clears the record. There is no bisection: a probe that passes costs a step or two,
and one that fails costs a reload.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ninelives.core.quarantine import Quarantine
from ninelives.messages.requests import Conviction, Job

MAX_LONE_CRASHES = 3  # convicts a request whose crashes move from one position to the next

Span = tuple[int, int] | None
"""Where a request's first unretired row ends and its drafts may reach, or None for a fault in no step."""


@dataclass(slots=True)
class _Record:
    through: int | None = None  # the position to pass; None until the log is seen again
    strikes: int = 0
    lone_crashes: int = 0
    lone_position: int | None = None
    stays: bool = False  # on its replica, because it may be the cause


class Inquest:
    def __init__(self, quarantine: Quarantine, replica: int) -> None:
        self.records: dict[int, _Record] = {}
        self._suspects: dict[int, None] = {}  # an ordered set; the first is being probed
        self._quarantine = quarantine
        self._replica = replica

    @property
    def suspect(self) -> int | None:
        """The only request that may run now, if there is one."""
        return next(iter(self._suspects), None)

    def implicate(self, spans: Mapping[int, Span], *, at_once: bool, may_leave: bool = False) -> None:
        for request, span in spans.items():
            record = self.records.setdefault(request, _Record())
            record.strikes += 1
            record.through = span and max(span[1], record.through or 0)
            if at_once or record.strikes > 1:
                self._suspects[request] = None
            record.stays |= not may_leave or request in self._suspects

    def detain(self, spans: Mapping[int, Span]) -> None:
        """Keep them from other replicas until they have passed, but hold nothing against them."""
        for request, span in spans.items():
            record = self.records.setdefault(request, _Record())
            record.through, record.stays = span and max(span[1], record.through or 0), True

    def judge(self, job: Job, span: Span, now: float, *, from_outside: bool) -> Conviction | None:
        """The suspect was alone when a fault struck. Once may be chance; twice at one position is not."""
        record = self.records[job.request]
        position = span[0] if span else len(job.tokens)
        record.lone_crashes += not from_outside
        if position == record.lone_position or record.lone_crashes >= MAX_LONE_CRASHES:
            self._quarantine.bar(job, self._replica, now)
            return Conviction(job.request, proven=True)
        record.lone_position = position
        if not from_outside and self._quarantine.convictions.is_reached(now):
            return Conviction(job.request, proven=False)  # under attack, no reload is spent on proof
        return None

    def see(self, job: Job) -> None:
        """A replay is a prefill. If the fault came later than that, passing takes a decode step as well."""
        record = self.records.get(job.request)
        if record and (record.through is None or record.through >= job.prompt_length):
            record.through = max(record.through or 0, len(job.tokens) + 1)

    def has_passed(self, request: int, end: int) -> bool:
        record = self.records.get(request)
        return record is not None and record.through is not None and end >= record.through

    def forget(self, request: int) -> bool:
        """Return whether the request had a record."""
        self._suspects.pop(request, None)
        return self.records.pop(request, None) is not None
