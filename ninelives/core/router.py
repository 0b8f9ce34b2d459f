"""Shares the requests among the replicas, and moves them off one that cannot serve.

A request is a log, so moving it is what preemption is: one core forgets it, and another computes it again.
Poison must not spread that way; core/recovery.py gives the rules for which requests may move.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, groupby, islice
from operator import attrgetter

from msgspec.structs import replace

from ninelives.config.resolve import Deployment
from ninelives.core.affinity import Affinity, block_tokens
from ninelives.core.quarantine import Quarantine, fingerprint
from ninelives.core.supervisor import Core
from ninelives.messages.base import Message
from ninelives.messages.prompt_key import PromptKey
from ninelives.messages.reports import Incident
from ninelives.messages.requests import CoreFailed, Deliver, GaveUp, Job, Refusal, Submit, Withdraw

REQUEST_TOKENS = 256  # one open request weighs as much as a cached prefix of this length
SESSION_TOKENS = 4 * REQUEST_TOKENS  # what a session's replica is worth, beyond its cached prefix
MAX_SESSIONS = 1 << 16
MIGRATE_AFTER_S = 1.0  # a request that has waited this long is better off on a replica with no queue
MAX_CANDIDATES = 256  # how much of a queue is looked at for each message


@dataclass(eq=False)
class _ChoiceGroup:
    """The choices of one prompt."""

    job: Job  # of the first, as it arrived
    members: dict[int, None]
    core: Core = field(init=False)
    placed_at: float = field(init=False)

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.job)


@dataclass
class _Bindings:
    """Where the duplicates of requests with a fault record must go, by fingerprint."""

    pinned: dict[bytes, Core]  # they wait for that replica
    preferred: dict[bytes, Core]  # they go there only if it is accepting requests


class Router:
    """While there has only ever been one replica, it only passes messages on."""

    accepts = (Submit, Withdraw)

    def __init__(
        self,
        deployment: Deployment,
        cores: Sequence[Core],
        quarantine: Quarantine,
        clock: Callable[[], float],
    ) -> None:
        self.cores = list(cores)
        self._capacity = deployment.capacity
        self._is_routing = len(cores) > 1
        self._quarantine = quarantine
        self._clock = clock
        self._max_running = deployment.max_running
        self._has_caches = deployment.settings.enable_prefix_caching
        self._block_tokens = block_tokens(deployment.capacity)
        self._affinities = {core: Affinity(deployment.capacity) for core in cores}
        self._sessions: OrderedDict[int, Core] = OrderedDict()
        self._groups: dict[int, _ChoiceGroup] = {}  # by member
        self._loads: Counter[Core] = Counter()  # in requests
        self._placements = count(1)
        self._last_placement: Counter[Core] = Counter()

    def handle(self, message: Message) -> list[Message]:
        if isinstance(message, CoreFailed):
            return self._lose_replica(message)
        if not self._is_routing:
            return self.cores[0].handle(message)
        effects: list[Message] = []
        match message:
            case Submit():
                self._place_arrivals([job for job in message.jobs if job.request not in self._groups])
                effects = self._submit(message.jobs)
            case Withdraw():
                effects = self._withdraw(message)
        return effects + self._rebalance()

    def on_core_message(self, core: Core, message: Message) -> list[Message]:
        """Pass a core a message from its worker supervisor or its watchdog."""
        if not self._is_routing:
            return core.handle(message)
        was_accepting = core.is_accepting
        effects = core.handle(message)
        return effects if was_accepting and core.is_accepting else effects + self._rebalance()

    def add(self, core: Core) -> list[Message]:
        """It takes the place of the one with its number that gave up, or the next place."""
        if not self._is_routing:
            self._is_routing = True
            for group in _choice_groups(self.cores[0].table.jobs.values()):
                self._add_group(group, self.cores)
        for old in self.cores[core.replica : core.replica + 1]:
            self._forget(old)
        self.cores[core.replica : core.replica + 1] = [core]
        self._affinities[core] = Affinity(self._capacity)
        return self._rebalance()

    def remove_last(self) -> None:
        """It has left, and its requests have moved."""
        self._forget(self.cores.pop())

    def _forget(self, core: Core) -> None:
        del self._affinities[core], self._loads[core], self._last_placement[core]
        self._sessions = OrderedDict((key, one) for key, one in self._sessions.items() if one is not core)

    def _serving(self, replica: int | None) -> Core | None:
        """The replica with this number, unless it has gone or given up."""
        cores = [] if replica is None else self.cores[replica : replica + 1]
        return next((core for core in cores if not core.has_failed), None)

    def _lose_replica(self, failure: CoreFailed) -> list[Message]:
        """The engine starts with every replica, and carries on with any."""
        if failure.at_start or all(core.has_failed for core in self.cores):
            is_only = len(self.cores) == 1
            return [
                GaveUp(failure.reason.replace("Replica 0", "The engine", 1) if is_only else failure.reason)
            ]
        return [Incident("replica gave up", failure.reason, [], replica=failure.replica), *self._rebalance()]

    def _place_arrivals(self, jobs: list[Job]) -> None:
        groups = _choice_groups(jobs)
        bindings = self._find_bindings() if groups else _Bindings({}, {})
        for group in groups:
            self._add_group(group, self._candidates(group, bindings) or self.cores)

    def _add_group(self, group: _ChoiceGroup, candidates: Sequence[Core]) -> None:
        self._place(group, group.job, candidates)
        self._groups.update(dict.fromkeys(group.members, group))

    def _submit(self, jobs: Iterable[Job]) -> list[Message]:
        shares: defaultdict[Core, list[Job]] = defaultdict(list)
        for job in jobs:
            shares[self._groups[job.request].core].append(job)
        return [effect for core, share in shares.items() for effect in core.handle(Submit(share))]

    def _withdraw(self, message: Withdraw) -> list[Message]:
        shares: defaultdict[Core, list[int]] = defaultdict(list)
        for request in message.requests:
            if group := self._groups.pop(request, None):
                del group.members[request]
                self._loads[group.core] -= 1
                shares[group.core].append(request)
        parts = ((core, replace(message, requests=share)) for core, share in shares.items())
        return [effect for core, part in parts for effect in core.handle(part)]

    def _find_bindings(self) -> _Bindings:
        bindings = _Bindings({}, {})
        for core in self.cores:
            if core.has_failed:
                continue
            for request, record in core.isolator.records.items():
                bound = bindings.pinned if record.is_pinned else bindings.preferred
                bound[self._groups[request].fingerprint] = core
        return bindings

    def _bound_replica(self, group: _ChoiceGroup, bindings: _Bindings) -> Core | None:
        """The replica that a duplicate binds this group to."""
        pins = self._quarantine.pins(self._clock())
        if not (bindings.pinned or bindings.preferred or pins):
            return None
        if core := bindings.pinned.get(group.fingerprint):
            return core
        if (entry := pins.get(group.fingerprint)) and (core := self._serving(entry.replica)):
            return core
        core = bindings.preferred.get(group.fingerprint)
        return core if core and core.is_accepting else None

    def _candidates(self, group: _ChoiceGroup, bindings: _Bindings) -> list[Core]:
        """Where a group may go: to replicas that serve or, if none does, to those that will."""
        if core := self._bound_replica(group, bindings):
            return [core]
        if (core := self._serving(group.job.replica)) and core.is_accepting:
            return [core]
        alive = [core for core in self.cores if not core.has_failed]
        return [core for core in alive if core.is_accepting] or alive

    def _place(self, group: _ChoiceGroup, job: Job, candidates: Sequence[Core]) -> None:
        """Choose the least work: a replica's load, less what it has cached. Equals take turns."""
        hashes = job.key.page_hashes(self._block_tokens) if self._has_caches else []
        session = hash((job.key.scope(), job.session))

        def cost(core: Core) -> tuple[int, int]:
            saved = self._affinities[core].cached_tokens(hashes, core.epoch.cache_epoch)
            saved += SESSION_TOKENS * (self._sessions.get(session) is core)
            return REQUEST_TOKENS * self._loads[core] - saved, self._last_placement[core]

        core = group.core = min(candidates, key=cost)
        group.placed_at = self._clock()
        self._loads[core] += len(group.members)
        self._last_placement[core] = next(self._placements)
        self._affinities[core].note(hashes, core.epoch.cache_epoch)
        if job.session:
            self._sessions[session] = core
            self._sessions.move_to_end(session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)

    def _rebalance(self) -> list[Message]:
        effects: list[Message] = []
        for core in self.cores:
            if core.is_accepting:
                effects += self._share_queue(core)
            elif core.is_taking_over:
                continue
            elif core.table.held and (core.has_failed or any(other.is_accepting for other in self.cores)):
                effects += self._fail_over(core)
        return effects

    def _fail_over(self, core: Core) -> list[Message]:
        """Move all that may leave. Those with a fault record go first, so that duplicates can follow."""
        bindings, records = self._find_bindings(), core.isolator.records
        moving: list[Job] = []
        refusals: list[int] = []
        groups = self._movable_groups(core, core.table.held)
        for group in sorted(groups, key=lambda group: records.keys().isdisjoint(group.members)):
            own_records = [records[member] for member in group.members if member in records]
            if any(record.is_pinned for record in own_records):
                refusals += group.members if core.has_failed else ()
            elif (candidates := self._candidates(group, bindings)) and core not in candidates:
                moving += self._move(group, candidates)
                if own_records:
                    bindings.preferred[group.fingerprint] = group.core
        effects = self._migrate(core, moving)
        if refusals:
            reason = "A replica crashed while this request ran, and could not be restarted; try again."
            effects.append(Deliver([Refusal(request, reason, core.replica) for request in refusals]))
        return effects

    def _share_queue(self, core: Core) -> list[Message]:
        """Move the head of a standing queue to replicas that have room and no queue of their own."""
        if not core.table.waiting:
            return []
        targets = [other for other in self.cores if other.is_accepting and not other.table.waiting]
        if not any(self._loads[target] < min(self._max_running, self._loads[core] - 1) for target in targets):
            return []
        bindings, due, moving = self._find_bindings(), self._clock() - MIGRATE_AFTER_S, []
        for group in self._movable_groups(core, islice(core.table.waiting, MAX_CANDIDATES)):
            room = min(self._max_running, self._loads[core] - len(group.members))
            candidates = [target for target in targets if self._loads[target] < room]
            is_bound = group.job.replica == core.replica or self._bound_replica(group, bindings)
            if candidates and group.placed_at <= due and not is_bound:
                moving += self._move(group, candidates)
        return self._migrate(core, moving)

    def _movable_groups(self, core: Core, requests: Iterable[int]) -> list[_ChoiceGroup]:
        """The groups of these requests in which every choice waits, and has no row on the device."""
        table, on_device = core.table, core.epoch.in_flight()
        return [
            group
            for group in dict.fromkeys(self._groups[request] for request in requests)
            if all(
                (one in table.held or one in table.waiting) and one not in on_device for one in group.members
            )
        ]

    def _move(self, group: _ChoiceGroup, candidates: Sequence[Core]) -> list[Job]:
        jobs = [group.core.table.jobs[member] for member in group.members]
        self._loads[group.core] -= len(jobs)
        self._place(group, jobs[0], candidates)
        return jobs

    def _migrate(self, source: Core, jobs: list[Job]) -> list[Message]:
        if not jobs:
            return []
        for job in jobs:
            source.migrate(job.request, self._groups[job.request].core)
        return source.handle(Withdraw([job.request for job in jobs])) + self._submit(jobs)


def _choice_groups(jobs: Iterable[Job]) -> list[_ChoiceGroup]:
    groups: dict[tuple[PromptKey, int], _ChoiceGroup] = {}
    for key, choices in groupby(jobs, attrgetter("key", "call")):
        first, *others = choices
        group = groups.setdefault(key, _ChoiceGroup(first, {}))
        group.members.update(dict.fromkeys(job.request for job in (first, *others)))
    return list(groups.values())
