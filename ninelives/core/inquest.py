"""Finds the request that crashes a core.

Errors surface late, so every request in an unretired step is implicated in a fault. That is a strike. A
request becomes a suspect at its second strike, or at once if the fault came from within. Suspects are then
replayed alone, one after another, through the position of the fault. Passing that position, in a probe or
in ordinary service, closes its case. There is no bisection: a probe that passes costs a step or two,
and one that fails costs a reload.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ninelives.core.quarantine import Quarantine, are_twins
from ninelives.messages.requests import Conviction, Job

MAX_LONE_CRASHES = 3  # convicts a request whose crashes move from one position to the next

Span = tuple[int, int] | None
"""Where a request's first unretired row ends and its drafts may reach, or None for a fault in no step."""


@dataclass(slots=True)
class Case:
    """What is held against one request."""

    must_reach: int | None = None  # the position that clears it; None until its log is seen again
    strikes: int = 0
    lone_crashes: int = 0
    lone_position: int | None = None  # of the last fault that struck while it ran alone
    is_detained: bool = False  # on its replica, because it may be the cause

    def extend(self, span: Span) -> None:
        self.must_reach = None if span is None else max(span[1], self.must_reach or 0)


class Inquest:
    """The open cases of one replica."""

    def __init__(self, quarantine: Quarantine, replica: int) -> None:
        self.cases: dict[int, Case] = {}
        self._suspects: dict[int, None] = {}  # an ordered set; the first is being probed
        self._quarantine = quarantine
        self._replica = replica

    @property
    def suspect(self) -> int | None:
        """The only request that may run now, if there is one."""
        return next(iter(self._suspects), None)

    def implicate(self, spans: Mapping[int, Span], *, at_once: bool, may_leave: bool = False) -> None:
        """Give each a strike. With `may_leave`, those that are not yet suspects may go to another replica."""
        for request, span in spans.items():
            case = self.cases.setdefault(request, Case())
            case.strikes += 1
            case.extend(span)
            if at_once or case.strikes > 1:
                self._suspects[request] = None
            case.is_detained |= not may_leave or request in self._suspects

    def detain(self, spans: Mapping[int, Span]) -> None:
        """Keep them from other replicas until they have passed, but hold nothing against them."""
        for request, span in spans.items():
            case = self.cases.setdefault(request, Case())
            case.extend(span)
            case.is_detained = True

    def is_detained(self, request: int) -> bool:
        return request in self.cases and self.cases[request].is_detained

    def judge(self, job: Job, span: Span, now: float, *, from_outside: bool) -> Conviction | None:
        """The suspect was alone when a fault struck. Once may be chance; twice at one position is not."""
        case = self.cases[job.request]
        position = span[0] if span else len(job.tokens)
        case.lone_crashes += not from_outside
        if position == case.lone_position or case.lone_crashes >= MAX_LONE_CRASHES:
            self._quarantine.bar(job, self._replica, now)
            return Conviction(job.request, proven=True)
        case.lone_position = position
        if not from_outside and self._quarantine.convictions.is_reached(now):
            self._quarantine.confine(job, self._replica, now)
            return Conviction(job.request, proven=False)  # under attack, no reload is spent on proof
        return None

    def extend_to_twins(self, conviction: Conviction, jobs: Mapping[int, Job]) -> list[Conviction]:
        """A convict's twins share its fate, or each would crash a worker in its turn."""
        convict = jobs[conviction.request]
        twins = [job for job in jobs.values() if job is not convict and are_twins(job, convict)]
        return [conviction, *(Conviction(job.request, conviction.proven, is_repeat=True) for job in twins)]

    def see(self, job: Job) -> None:
        """A replay is a prefill. If the fault came later than that, passing takes a decode step as well."""
        case = self.cases.get(job.request)
        if case and (case.must_reach is None or case.must_reach >= job.prompt_length):
            case.must_reach = max(case.must_reach or 0, len(job.tokens) + 1)

    def has_passed(self, request: int, end: int) -> bool:
        case = self.cases.get(request)
        return case is not None and case.must_reach is not None and end >= case.must_reach

    def forget(self, request: int) -> bool:
        """Return whether the request had a case."""
        self._suspects.pop(request, None)
        return self.cases.pop(request, None) is not None
