"""Shares the requests among the replicas, and moves them off one that cannot serve.

A request is a log, so moving it is what preemption is: one core forgets it, and another computes it again.
What needs care is that poison must not spread. A request's twins are those with its fingerprint, and

- the choices of one prompt live and move together;
- nothing leaves a replica while a step that names it may yet crash there;
- a suspect stays where it is, and its twins stay or go there too;
- after a first kill from outside everyone may leave, but a strike goes with its request, and so do its twins.
"""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, groupby, islice
from operator import attrgetter

from ninelives.config.resolve import Deployment
from ninelives.core.affinity import Affinity, block_tokens, prefix_keys
from ninelives.core.quarantine import Quarantine, fingerprint
from ninelives.core.supervisor import Core
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.requests import CoreFailed, Deliver, GaveUp, Job, Refusal, Submit, Withdraw

REQUEST_TOKENS = 256  # a cached prefix of this length is worth the company of one more request
SESSION_TOKENS = 4 * REQUEST_TOKENS  # what a session's replica is worth, beyond its cached prefix
MAX_SESSIONS = 1 << 16
PATIENCE_S = 1.0  # a request that has waited this long is better off on a replica with no queue
MAX_CANDIDATES = 256  # of a queue, looked at for each message


@dataclass(eq=False)
class _Party:
    """The choices of one prompt."""

    job: Job  # of the first, as it arrived
    members: dict[int, None]
    core: Core = field(init=False)
    placed_at: float = field(init=False)

    @cached_property
    def fingerprint(self) -> bytes:
        return fingerprint(self.job)


@dataclass
class _Ties:
    """Where the twins of implicated requests belong, by fingerprint."""

    detained: dict[bytes, Core]  # they wait for that replica
    struck: dict[bytes, Core]  # they go there only if it is open


class Router:
    """With one replica, it only passes messages on."""

    accepts = (Submit, Withdraw, CoreFailed)

    def __init__(
        self,
        deployment: Deployment,
        cores: Sequence[Core],
        quarantine: Quarantine,
        clock: Callable[[], float],
    ) -> None:
        self._cores = cores
        self._quarantine = quarantine
        self._clock = clock
        self._seats = deployment.max_running
        self._has_caches = deployment.settings.enable_prefix_caching
        self._block_tokens = block_tokens(deployment.capacity)
        self._affinities = {core: Affinity(deployment.capacity) for core in cores}
        self._sessions: OrderedDict[int, Core] = OrderedDict()
        self._parties: dict[int, _Party] = {}  # by member
        self._loads: Counter[Core] = Counter()  # in requests
        self._placements = count(1)
        self._last_placement: Counter[Core] = Counter()

    def handle(self, message: Message) -> list[Message]:
        if isinstance(message, CoreFailed):
            return self._lose_replica(message)
        if len(self._cores) == 1:
            return self._cores[0].handle(message)
        effects: list[Message] = []
        match message:
            case Submit():
                self._place_arrivals([job for job in message.jobs if job.request not in self._parties])
                effects = self._submit(message.jobs)
            case Withdraw():
                effects = self._withdraw(message.requests)
        return effects + self._rebalance()

    def hear(self, core: Core, message: Message) -> list[Message]:
        """Hand a core the news of its worker or its watchdog."""
        if len(self._cores) == 1:
            return core.handle(message)
        was_open = core.is_open
        effects = core.handle(message)
        return effects if was_open and core.is_open else effects + self._rebalance()

    def _lose_replica(self, failure: CoreFailed) -> list[Message]:
        """The engine starts with every replica, and carries on with any."""
        if failure.at_start or all(core.has_failed for core in self._cores):
            return [GaveUp(failure.reason)]
        return [Incident("replica gave up", failure.reason, [], replica=failure.replica), *self._rebalance()]

    def _place_arrivals(self, jobs: list[Job]) -> None:
        parties: dict[tuple[int, ...], _Party] = {}
        for tokens, choices in groupby(jobs, attrgetter("tokens")):
            first, *others = choices
            party = parties.setdefault(tokens, _Party(first, {}))
            party.members.update(dict.fromkeys(job.request for job in (first, *others)))
        ties = self._find_ties() if parties else _Ties({}, {})
        for party in parties.values():
            self._place(party, party.job, self._options(party, ties) or self._cores)
            self._parties.update(dict.fromkeys(party.members, party))

    def _submit(self, jobs: Iterable[Job]) -> list[Message]:
        shares: defaultdict[Core, list[Job]] = defaultdict(list)
        for job in jobs:
            shares[self._parties[job.request].core].append(job)
        return [effect for core, share in shares.items() for effect in core.handle(Submit(share))]

    def _withdraw(self, requests: list[int]) -> list[Message]:
        shares: defaultdict[Core, list[int]] = defaultdict(list)
        for request in requests:
            if party := self._parties.pop(request, None):
                del party.members[request]
                self._loads[party.core] -= 1
                shares[party.core].append(request)
        return [effect for core, share in shares.items() for effect in core.handle(Withdraw(share))]

    def _find_ties(self) -> _Ties:
        ties = _Ties({}, {})
        for core in self._cores:
            if core.has_failed:
                continue
            for request, case in core.inquest.cases.items():
                bound = ties.detained if case.is_detained else ties.struck
                bound[self._parties[request].fingerprint] = core
        return ties

    def _tie(self, party: _Party, ties: _Ties) -> Core | None:
        """The replica that a twin binds this party to."""
        confined = self._quarantine.confinements(self._clock())
        if not (ties.detained or ties.struck or confined):
            return None
        if core := ties.detained.get(party.fingerprint):
            return core
        if (entry := confined.get(party.fingerprint)) and not self._cores[entry.replica].has_failed:
            return self._cores[entry.replica]
        core = ties.struck.get(party.fingerprint)
        return core if core and core.is_open else None

    def _options(self, party: _Party, ties: _Ties) -> list[Core]:
        """Where a party may go: to replicas that serve or, if none does, to those that will."""
        if core := self._tie(party, ties):
            return [core]
        if party.job.replica is not None and self._cores[party.job.replica].is_open:
            return [self._cores[party.job.replica]]
        living = [core for core in self._cores if not core.has_failed]
        return [core for core in living if core.is_open] or living

    def _place(self, party: _Party, job: Job, options: Sequence[Core]) -> None:
        """Choose the least work: a replica's load, less what it has cached. Equals take turns."""
        keys = prefix_keys(job, self._block_tokens) if self._has_caches else []
        session = hash((job.salt, job.session))

        def cost(core: Core) -> tuple[int, int]:
            saved = self._affinities[core].cached_tokens(keys, core.epoch.number)
            saved += SESSION_TOKENS * (self._sessions.get(session) is core)
            return REQUEST_TOKENS * self._loads[core] - saved, self._last_placement[core]

        core = party.core = min(options, key=cost)
        party.placed_at = self._clock()
        self._loads[core] += len(party.members)
        self._last_placement[core] = next(self._placements)
        self._affinities[core].note(keys, core.epoch.number)
        if job.session:
            self._sessions[session] = core
            self._sessions.move_to_end(session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)

    def _rebalance(self) -> list[Message]:
        effects: list[Message] = []
        for core in self._cores:
            if core.is_open:
                effects += self._relieve(core)
            elif core.roster.lobby and (core.has_failed or any(other.is_open for other in self._cores)):
                effects += self._evacuate(core)
        return effects

    def _evacuate(self, core: Core) -> list[Message]:
        """Move all that may leave a replica that is not serving. The struck go first; twins follow."""
        ties, cases = self._find_ties(), core.inquest.cases
        moving: list[Job] = []
        refusals: list[int] = []
        parties = self._idle_parties(core, core.roster.lobby)
        for party in sorted(parties, key=lambda party: cases.keys().isdisjoint(party.members)):
            own_cases = [cases[member] for member in party.members if member in cases]
            if any(case.is_detained for case in own_cases):
                refusals += party.members if core.has_failed else ()
            elif (options := self._options(party, ties)) and core not in options:
                moving += self._move(party, options)
                if own_cases:
                    ties.struck[party.fingerprint] = party.core
        effects = self._hand_over(core, moving)
        if refusals:
            reason = "A replica crashed while this request ran, and could not be restarted; try again."
            effects.append(Deliver([Refusal(request, reason) for request in refusals]))
        return effects

    def _relieve(self, core: Core) -> list[Message]:
        """Give the head of a standing queue to replicas that have seats and no queue of their own."""
        if not core.roster.waiting:
            return []
        takers = [other for other in self._cores if other.is_open and not other.roster.waiting]
        if not any(self._loads[taker] < min(self._seats, self._loads[core] - 1) for taker in takers):
            return []
        ties, due, moving = self._find_ties(), self._clock() - PATIENCE_S, []
        for party in self._idle_parties(core, islice(core.roster.waiting, MAX_CANDIDATES)):
            room = min(self._seats, self._loads[core] - len(party.members))
            options = [taker for taker in takers if self._loads[taker] < room]
            is_bound = party.job.replica == core.replica or self._tie(party, ties)
            if options and party.placed_at <= due and not is_bound:
                moving += self._move(party, options)
        return self._hand_over(core, moving)

    def _idle_parties(self, core: Core, requests: Iterable[int]) -> list[_Party]:
        """Those of these requests' parties that wait as a whole, with no row left on the device."""
        roster, on_device = core.roster, core.epoch.spans()
        return [
            party
            for party in dict.fromkeys(self._parties[request] for request in requests)
            if all(
                (one in roster.lobby or one in roster.waiting) and one not in on_device
                for one in party.members
            )
        ]

    def _move(self, party: _Party, options: Sequence[Core]) -> list[Job]:
        jobs = [party.core.roster.jobs[member] for member in party.members]
        self._loads[party.core] -= len(jobs)
        self._place(party, jobs[0], options)
        return jobs

    def _hand_over(self, source: Core, jobs: list[Job]) -> list[Message]:
        if not jobs:
            return []
        for job in jobs:
            source.hand_over(job.request, self._parties[job.request].core)
        return source.handle(Withdraw([job.request for job in jobs])) + self._submit(jobs)
