"""The real tree, held to its promises about replicas whenever its mailbox comes to rest."""

from collections.abc import Sequence

from ninelives.chaos.sim.ledger import Ledger
from ninelives.core.quarantine import are_twins, fingerprint
from ninelives.core.supervisor import Core
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import ENDED, State
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.requests import Job
from ninelives.tree import Tree


class WatchedTree(Tree):
    ledger: Ledger
    _homes: Sequence[tuple[Request, Core | None]] = ()

    def submit(self, valids: Sequence[ValidRequest]) -> list[Request]:
        requests = super().submit(valids)
        if len(self.cores) > 1:
            self._homes = [*self._homes, *((request, None) for request in requests)]
        return requests

    def post(self, *messages: Message) -> None:
        super().post(*messages)
        if len(self.cores) > 1 and not self.failure:
            self._follow()
            if any(core.is_open for core in self.cores):
                for core in self.cores:
                    self._check_left_behind(core)

    def _follow(self) -> None:
        """Each request is on one replica, and knows which one it runs on."""
        homes: list[tuple[Request, Core | None]] = []
        for request, core in self._homes:
            if request.state in ENDED:
                continue
            if core is None or request.id not in core.roster.jobs:
                was, cores = core, [one for one in self.cores if request.id in one.roster.jobs]
                self.ledger.require(len(cores) == 1, f"request {request.id} is on {len(cores)} replicas")
                core = next(iter(cores), None)
                if was:
                    self.ledger.reach("queue shared" if was.is_open else "request moved")
                    is_clear = request.id not in was.epoch.spans()
                    self.ledger.require(
                        is_clear, f"request {request.id} moved while it might yet crash a step"
                    )
            if core and request.state is State.RUNNING and request.replica != core.replica:
                self.ledger.require(False, f"request {request.id} names another replica than its own")
            homes.append((request, core))
        self._homes = homes

    def _check_left_behind(self, core: Core) -> None:
        """While some replica serves, only suspects and their twins may wait for another."""
        if core.is_open or not core.roster.lobby:
            return
        self.ledger.reach("suspect held")
        held = self._held() + [core.roster.jobs[one] for one in core.epoch.spans() if one in core.roster.jobs]
        confined = core._quarantine.confinements(core._clock())
        for job in core.roster.lobby.values():
            if not (job in held or any(are_twins(job, one) for one in held) or fingerprint(job) in confined):
                self.ledger.require(False, f"request {job.request} waits for replica {core.replica} in vain")

    def _held(self) -> list[Job]:
        return [
            core.roster.jobs[request]
            for core in self.cores
            for request, case in core.inquest.cases.items()
            if case.is_detained
        ]
