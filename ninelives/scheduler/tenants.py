"""Who holds the seats and the pages: which request starts next, and which gives way.

Both are shared evenly among tenants, and within a tenant among its calls. Whoever has the fewest seats is
served first, and the oldest among equals. A client's priority orders only its own tenant's requests.
"""

import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import attrgetter

from ninelives.messages.requests import Job
from ninelives.scheduler.holders import Call, Tenant
from ninelives.scheduler.sequence import Sequence

MIN_OUTPUT_PER_LEASE = 64  # before a tenant's only request gives way for a second time

_request, _rank = attrgetter("request"), attrgetter("rank")


class Tenants:
    """The waiting and the running requests, by tenant and by call.

    An encoder's seat lasts one step, so most holders have none, and the oldest would get them all. With
    `in_turns`, the first among equals is the one that has waited through the most admissions.
    """

    def __init__(self, *, by_priority: bool, in_turns: bool = False) -> None:
        self._in_turns, self._admissions = in_turns, 0
        self.running: dict[int, Sequence] = {}  # by lease, in the order of admission
        self.tenants: dict[str, Tenant] = {}  # those that have a request here, as with the calls
        self.calls: dict[int, Call] = {}
        self._by_priority = by_priority
        self._queues: dict[Tenant, list[Call]] = {}  # the calls with a waiting request, by rank
        self._waiting: dict[Call, list[Sequence]] = {}  # by request id
        self._seated: dict[Call, list[Sequence]] = {}
        self._next: dict[int, list[Sequence]] = {}  # the answers of `next_in_line`, while no request moves

    def call_of(self, job: Job, step: int) -> Call:
        if (tenant := self.tenants.get(job.tenant)) is None:
            tenant = self.tenants[job.tenant] = Tenant(job.tenant, turn=step, waits_since=self._admissions)
        if (call := self.calls.get(number := job.call or job.request)) is None:
            call = self.calls[number] = Call(number, tenant, job.priority if self._by_priority else 0)
            self._waiting[call], self._seated[call], call.waits_since = [], [], self._admissions
            tenant.calls += 1
        return call

    def enqueue(self, sequence: Sequence) -> None:
        self._unlist(call := sequence.call)
        insort(self._waiting[call], sequence, key=_request)
        self._list(call)

    def admit(self, sequence: Sequence) -> None:
        self._unlist(call := sequence.call)
        _remove(self._waiting[call], sequence)
        insort(self._seated[call], sequence, key=_request)
        self.running[sequence.lease] = sequence
        call.tenant.seats += 1
        if self._in_turns:
            self._admissions += 1
            call.waits_since = call.tenant.waits_since = self._admissions
        self._list(call)

    def remove(self, sequence: Sequence) -> None:
        self._unlist(call := sequence.call)
        if self.running.pop(sequence.lease, None):
            _remove(self._seated[call], sequence)
            call.tenant.seats -= 1
        else:
            _remove(self._waiting[call], sequence)
        self._list(call)
        if not (self._waiting[call] or self._seated[call]):
            del self.calls[call.number], self._waiting[call], self._seated[call]
            call.tenant.calls -= 1
            if not call.tenant.calls:
                del self.tenants[call.tenant.name]

    def next_in_line(self, count: int) -> list[Sequence]:
        """The first waiting requests, in the order in which they should get seats."""
        if count not in self._next:
            lines = (self._line(tenant, calls[:count]) for tenant, calls in self._queues.items())
            self._next[count] = [sequence for *_, sequence in islice(heapq.merge(*lines), count)]
        return self._next[count]

    def seat_victims(self, newcomers: Iterable[Sequence]) -> list[Sequence]:
        """The requests that should give up their seats to these, for which none is free."""
        victims: list[Sequence] = []
        moved = Counter[Tenant | Call]()  # the seats that each has won or lost so far

        def seats(holder: Tenant | Call) -> int:
            return holder.seats + moved[holder]

        largest = max(self.tenants.values(), key=seats)
        is_any_shared = any(one.call.seats > 1 for one in self.running.values())
        for newcomer in newcomers:
            own, tenant = newcomer.call, max(self.tenants.values(), key=seats) if victims else largest
            if seats(tenant) < seats(own.tenant) + 2:
                if not is_any_shared:
                    continue
                tenant = own.tenant
            calls = {one.call for one in self.running.values() if one.call.tenant is tenant}
            if tenant is own.tenant:
                calls = {
                    one for one in calls if one.priority >= own.priority and seats(one) >= seats(own) + 2
                }
            if left := [one for call in calls for one in self._seated[call] if one not in victims]:
                victims.append(max(left, key=lambda one: (one.call.priority, seats(one.call), one.request)))
                call = victims[-1].call
                moved.update((own, own.tenant))
                moved.subtract((call, tenant))
        return victims

    def page_victims(self, newcomer: Sequence, missing_tokens: int, window_tokens: int) -> list[Sequence]:
        """The requests that should make room in the pool, or none if that would not even out the shares."""
        own, need, victims = newcomer.call, _share(newcomer, window_tokens), list[Sequence]()
        running, least = self.running.values(), own.seats + 2
        left = [one for one in running if one.call.seats >= least or one.call.tenant is not own.tenant]
        if not left:
            return []
        held = self._held_tokens(window_tokens)
        seats = Counter[Tenant | Call](holder for one in running for holder in (one.call, one.call.tenant))

        def may_give_way(one: Sequence) -> bool:
            call, tenant = one.call, one.call.tenant
            if tenant is own.tenant:
                is_larger = seats[call] >= seats[own] + 2 and held[call] > held[own] + need
                return is_larger and call.priority >= own.priority
            has_had_a_run = not one.has_given_way or len(one.output) >= MIN_OUTPUT_PER_LEASE
            is_spare = seats[tenant] > 1 or (has_had_a_run and not seats[own.tenant])
            return is_spare and held[tenant] > held[own.tenant] + need

        while missing_tokens > 0:
            if (victim := _largest(filter(may_give_way, left), held)) is None:
                return []
            left.remove(victim)
            victims.append(victim)
            missing_tokens -= (freed := _share(victim, window_tokens))
            for holder in (victim.call, victim.call.tenant):
                held[holder] -= freed
                seats[holder] -= 1
        return victims

    def shortage_victim(self, window_tokens: int) -> Sequence | None:
        """It is never the oldest, so that some request always finishes."""
        oldest = min(self.running.values(), key=_request, default=None)
        others = (one for one in self.running.values() if one is not oldest)
        return _largest(others, self._held_tokens(window_tokens))

    def _held_tokens(self, window_tokens: int) -> Counter[Tenant | Call]:
        held = Counter[Tenant | Call]()
        for sequence in self.running.values():
            held[sequence.call] += (tokens := _share(sequence, window_tokens))
            held[sequence.call.tenant] += tokens
        return held

    def _line(self, tenant: Tenant, calls: list[Call]) -> Iterator[tuple[int, int, int, Sequence]]:
        """Each request comes with the seats that its tenant would have before it."""
        for seats, (*_, one) in enumerate(heapq.merge(*map(self._call_line, calls)), tenant.seats):
            yield seats, tenant.waits_since, one.request, one

    def _call_line(self, call: Call) -> Iterator[tuple[int, int, int, int, Sequence]]:
        for seats, one in enumerate(self._waiting[call], call.seats):
            yield call.priority, seats, call.waits_since, one.request, one

    def _list(self, call: Call) -> None:
        self._next.clear()
        call.seats = len(self._seated[call])
        if self._waiting[call]:
            insort(self._queues.setdefault(call.tenant, []), call, key=_rank)

    def _unlist(self, call: Call) -> None:
        """A call's rank changes with its seats."""
        if self._waiting[call]:
            queue = self._queues[call.tenant]
            del queue[bisect_left(queue, call.rank, key=_rank)]
            if not queue:
                del self._queues[call.tenant]


def _share(sequence: Sequence, window_tokens: int) -> int:
    """The tokens that it has in the pool that is short. See `Reserved.window_tokens`."""
    return min(sequence.length, window_tokens or sequence.length)


def _largest(sequences: Iterable[Sequence], held: Counter[Tenant | Call]) -> Sequence | None:
    """Of the tenant that holds the most: the least urgent, then of the call with most seats, the newest."""
    return max(
        sequences,
        key=lambda one: (held[one.call.tenant], one.call.priority, one.call.seats, one.request),
        default=None,
    )


def _remove(sequences: list[Sequence], sequence: Sequence) -> None:
    del sequences[bisect_left(sequences, sequence.request, key=_request)]
