"""Injects faults one at a time, and holds the servers to what they must make of each.

A fault waits until the last one is over, which takes a useful step. So the budget of restarts is always
full when one begins, none spends more than four, and no solo replay is hit twice: both would rightly
fail requests that this harness calls innocent.
"""

import asyncio
from collections.abc import Iterator
from random import Random

from ninelives.chaos.live.admin import Admin
from ninelives.chaos.live.faults import POISON_INTERVAL_S, SPOILT, FaultKind, check_incidents
from ninelives.chaos.live.fleet import Fleet
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.record import Fault
from ninelives.chaos.live.server_faults import ServerFaults
from ninelives.chaos.live.worker_faults import WorkerFaults
from ninelives.messages.reports import Incident


class Injector:
    def __init__(self, fleet: Fleet, judge: Judge) -> None:
        self._fleet = fleet
        self._record = judge.record
        self._random = Random(f"{fleet.options.seed} faults")
        self._workers = WorkerFaults(fleet, judge, self._random)
        self.admin = Admin(fleet, judge, self._workers)
        self._servers = ServerFaults(fleet, judge, self.admin, self._random)
        self._seen: list[Incident] = []

    async def run(self) -> None:
        record = self._record
        for kind in self._kinds():
            await asyncio.sleep(record.options.fault_interval_s * self._random.uniform(0.5, 1.5))
            await self.check_no_incidents()
            await self._workers.aim()
            fault = Fault(kind.name, record.now_s())
            record.faults.append(fault)
            await kind.inject(fault)
            fault.incidents = await self._new_incidents()
            fault.ended_s = record.now_s()
            check_incidents(kind, fault, record)

    async def check_no_incidents(self) -> None:
        """Recovery must not hide a bug, so an incident that nobody asked for is a violation."""
        for incident in await self._new_incidents():
            self._record.add_violation("unexplained", f"{incident.cause}: {incident.detail}")

    def _kinds(self) -> Iterator[FaultKind]:
        """Rounds of every kind in a seeded order, so that a run of any length is evenly mixed.

        The kinds that a flag asked for come at least once, even if that takes longer than the duration.
        """
        record, asked_for = self._record, self._servers.kinds() + self.admin.kinds()
        kinds, poisons, poison_due_s = self._workers.kinds() + asked_for, self._workers.poisons(), 0.0
        while True:
            for kind in self._random.sample(kinds, len(kinds)):
                if record.now_s() < record.options.duration_s or kind in asked_for:
                    asked_for = [other for other in asked_for if other is not kind]
                    yield kind
                elif not asked_for:
                    return
                if poison_due_s <= record.now_s() < record.options.duration_s:
                    poison_due_s = record.now_s() + POISON_INTERVAL_S
                    yield next(poisons)

    async def _new_incidents(self) -> list[Incident]:
        seen, self._seen = self._seen, await self._fleet.wait_for_recovery()
        new = [incident for incident in self._seen if incident not in seen]
        # What was scribbled on is found when it is next hit, which may be long after.
        has_scribbled = any(fault.name.startswith(("scribble", "poison")) for fault in self._record.faults)
        return [incident for incident in new if not (has_scribbled and incident.cause == SPOILT)]
