"""Injects faults at random, also during recovery, but never so many that the engine may give up."""

import asyncio
import signal
from random import Random

from ninelives.chaos.sim.saboteurs import HOST_FAULTS, Saboteurs
from ninelives.chaos.sim.workers import FakeWorker, Machine
from ninelives.messages.workers import Loaded
from ninelives.tree import Tree

_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)


class Storm:
    def __init__(self, random: Random, tree: Tree, machine: Machine, saboteurs: Saboteurs) -> None:
        self._random = random
        self._tree = tree
        self._machine = machine
        self._saboteurs = saboteurs
        self._ledger = machine.ledger

    async def blow(self, duration_s: float) -> None:
        loop = asyncio.get_running_loop()
        end, gap_s = loop.time() + duration_s, self._random.choice([0.1, 0.4, 1.5])
        while loop.time() < end:
            await asyncio.sleep(self._random.expovariate(1 / gap_s))
            if self._random.random() < 0.3:
                await self._wait_for_a_probe()
            self._disturb()
            if self._may_strike():
                self._strike()
        self._saboteurs.armed = None
        self._machine.conditions.max_step_tokens = None

    def doom(self) -> None:
        """Break the machine for good."""
        if self._random.random() < 0.5:
            self._ledger.note("no worker will start again")
            self._machine.bad_starts = 1 << 30
        else:
            self._ledger.note("workers will pass the canary, and die at every step")
            self._machine.conditions.fatal = self._random.choice([signal.SIGKILL, signal.SIGSEGV])
        if worker := self._worker():
            worker.strike(signal.SIGKILL)

    async def _wait_for_a_probe(self) -> None:
        """Probes are brief, and chance alone would seldom hit one."""
        for _ in range(100):
            status = self._tree.status()
            if status.state != "recovering" or status.requests["running"]:
                return
            await asyncio.sleep(0.01)

    def _worker(self) -> FakeWorker | None:
        return next((self._machine.workers[one.pid] for one in self._tree.status().workers), None)

    def _may_strike(self) -> bool:
        """At most one stray fault falls into a recovery, and only once the last has shown itself."""
        is_dying = not self._worker() or not all(one.is_running for one in self._machine.workers.values())
        is_pending = self._saboteurs.armed or self._machine.bad_starts or is_dying
        is_sick = self._saboteurs.sick_epoch == self._tree.core.epoch.number
        return not is_pending and not is_sick and self._unrecovered() <= 1

    def _unrecovered(self) -> int:
        return max(len(self._tree.core.open_incidents()), self._tree.core.restarts_in_a_row)

    def _strike(self) -> None:
        random, worker, status = self._random, self._worker(), self._tree.status()
        if worker is None or random.random() < 0.4:
            self._saboteurs.armed = random.choice(HOST_FAULTS)
            return
        if status.state == "recovering" and status.requests["running"]:
            self._ledger.reach("fault during a probe")
        worker.strike(random.choice(_SIGNALS))
        if not self._unrecovered() and random.random() < 0.15:
            self._machine.bad_starts = 1

    def _disturb(self) -> None:
        """Faults that cost no restart."""
        random, machine, worker = self._random, self._machine, self._worker()
        match random.randrange(12):
            case 0:
                machine.conditions.max_step_tokens = random.choice([1, 2, 5, 20])
                self._ledger.note(f"memory fits {machine.conditions.max_step_tokens} tokens a step")
            case 1 | 2:
                machine.conditions.max_step_tokens = None
            case 3:
                machine.conditions.glitches = 1
            case 4 | 5 if worker and worker.is_running and not isinstance(worker.last_reply, Loaded | None):
                self._ledger.note("the last reply comes again")
                self._ledger.reach("stale reply")
                worker.reply(worker.last_reply)
            case 6 if self._may_strike():
                for spare in self._tree.status().spares:
                    self._ledger.provoked.update(["spare lost", "worker failed to start"])  # if promoted
                    machine.workers[spare.pid].kill()
