"""The real tree, held to its promises about replicas whenever its mailbox comes to rest."""

from collections.abc import Sequence

from ninelives.chaos.sim.ledger import Ledger
from ninelives.core.quarantine import are_duplicates, fingerprint
from ninelives.core.supervisor import Core
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import ENDED, State
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.base import Message
from ninelives.messages.requests import Job
from ninelives.tree import Tree


class WatchedTree(Tree):
    ledger: Ledger
    _placements: Sequence[tuple[Request, Core | None]] = ()

    def submit(
        self, valids: Sequence[ValidRequest], tenant: str = "", replayed: Sequence[Request] = ()
    ) -> list[Request]:
        requests = super().submit(valids, tenant, replayed)
        if len(self.cores) > 1:
            self._placements = [*self._placements, *((request, None) for request in requests)]
        return requests

    def post(self, *messages: Message) -> None:
        super().post(*messages)
        if len(self.cores) > 1 and not self.failure:
            self._follow()
            if any(core.is_accepting for core in self.cores):
                for core in self.cores:
                    self._check_left_behind(core)

    def _follow(self) -> None:
        """Each request is on one replica, and knows which one it runs on."""
        placements: list[tuple[Request, Core | None]] = []
        for request, core in self._placements:
            if request.state in ENDED:
                continue
            if core is None or request.id not in core.table.jobs:
                was, cores = core, [one for one in self.cores if request.id in one.table.jobs]
                self.ledger.require(len(cores) == 1, f"request {request.id} is on {len(cores)} replicas")
                core = next(iter(cores), None)
                if was:
                    self.ledger.reach("queue shared" if was.is_accepting else "request moved")
                    is_clear = request.id not in was.epoch.in_flight()
                    self.ledger.require(
                        is_clear, f"request {request.id} moved while it might yet crash a step"
                    )
            if core and request.state is State.RUNNING and request.replica != core.replica:
                self.ledger.require(False, f"request {request.id} names another replica than its own")
            placements.append((request, core))
        self._placements = placements

    def _check_left_behind(self, core: Core) -> None:
        """While some replica serves, only suspects and their duplicates may wait for another."""
        if core.is_accepting or core.is_taking_over or not core.table.held:
            return
        self.ledger.reach("suspect held")
        excused = self._pinned_jobs() + [
            core.table.jobs[one] for one in core.epoch.in_flight() if one in core.table.jobs
        ]
        pins = core._recovery._quarantine.pins(core._clock())
        for job in core.table.held.values():
            if not (
                job in excused or any(are_duplicates(job, one) for one in excused) or fingerprint(job) in pins
            ):
                self.ledger.require(False, f"request {job.request} waits for replica {core.replica} in vain")

    def _pinned_jobs(self) -> list[Job]:
        return [
            core.table.jobs[request]
            for core in self.cores
            for request, record in core.isolator.records.items()
            if record.is_pinned
        ]
