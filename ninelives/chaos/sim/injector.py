"""Injects faults at random, also during recovery, but never so many that a replica may give up."""

import asyncio
import signal
from collections.abc import Iterable
from contextlib import suppress
from random import Random

from ninelives.chaos.sim.host_faults import HOST_FAULTS, HostFaults
from ninelives.chaos.sim.workers import FakeGroup, Machine
from ninelives.core.supervisor import Core
from ninelives.errors import EngineBusy, RequestFailed
from ninelives.gpu.supervisor import Worker
from ninelives.messages.workers import Loaded
from ninelives.tree import Tree

_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV, signal.SIGSTOP)


class FaultInjector:
    def __init__(self, random: Random, tree: Tree, machine: Machine, host_faults: HostFaults) -> None:
        self._random = random
        self._tree = tree
        self._cores = tree.cores
        self._machine = machine
        self._host_faults = host_faults
        self._ledger = machine.ledger

    async def run(self, duration_s: float) -> None:
        loop = asyncio.get_running_loop()
        end, interval_s = loop.time() + duration_s, self._random.choice([0.1, 0.4, 1.5])
        while loop.time() < end:
            await asyncio.sleep(self._random.expovariate(1 / interval_s))
            core = self._random.choice(self._cores)
            if self._random.random() < 0.3:
                core = await self._wait_for_solo_replay() or core
            self._inject_minor_fault(core)
            if self._may_inject() and core in self._cores:
                self._inject_fault(core)
        self._host_faults.armed = None
        for conditions in self._machine.conditions.values():
            conditions.max_step_tokens, conditions.rank_disagrees = None, False

    async def scale_at_random(self, duration_s: float) -> None:
        """It ends with the replicas that it began with."""
        for count in (self._random.randint(1, 3), self._random.randint(1, 3), len(self._cores)):
            await asyncio.sleep(self._random.uniform(0, duration_s / 2))
            while count != len(self._cores) and not self._tree.failure:
                self._ledger.note(f"scaling to {count}")
                self._ledger.reach("replica added" if count > len(self._cores) else "replica removed")
                try:
                    with suppress(RequestFailed, TimeoutError):
                        await self._tree.scale(count, drain_timeout_s=1.0)
                except EngineBusy:
                    await asyncio.sleep(0.5)

    def mend(self, replica: int) -> None:
        conditions = self._machine.conditions[replica]
        conditions.bad_starts, conditions.fatal = 0, None

    def break_for_good(self, replicas: Iterable[int]) -> None:
        """Break these for good."""
        for replica in replicas:
            conditions = self._machine.conditions[replica]
            number = self._random.choice([signal.SIGKILL, signal.SIGSEGV, signal.SIGSEGV])
            if self._random.random() < 0.5:
                self._ledger.note(f"no worker of replica {replica} will start again")
                conditions.bad_starts = 1 << 30
                supervisor = self._cores[replica].worker_supervisor
                for group in filter(None, map(self._group, (supervisor.spare, supervisor.worker))):
                    self._random.choice(group.ranks).receive_signal(number)
            else:
                self._ledger.note(f"workers of replica {replica} will pass the canary, and die at every step")
                conditions.fatal = number

    async def _wait_for_solo_replay(self) -> Core | None:
        """Solo replays are brief, and chance alone would seldom hit one."""
        for _ in range(100):
            recovering = [core for core in self._cores if core.state == "recovering"]
            if not recovering or recovering[0].running:
                return next(iter(recovering), None)
            await asyncio.sleep(0.01)
        return None

    def _group(self, worker: Worker | None) -> FakeGroup | None:
        rank = self._machine.workers.get(worker.pid) if worker else None
        return rank.group if rank else None

    def _may_inject(self) -> bool:
        """At most one stray fault falls into a recovery, and only once the last has shown itself."""
        machine = self._machine
        is_dying = not all(core.worker_supervisor.worker for core in self._cores) or not all(
            rank.group.is_running for rank in machine.workers.values()
        )
        is_pending = self._host_faults.armed or any(
            one.bad_starts or one.rank_disagrees for one in machine.conditions.values()
        )
        is_broken = any(core.epoch.pool is self._host_faults.broken_pool for core in self._cores)
        return not (is_dying or is_pending or is_broken) and self._unrecovered() <= 1

    def _unrecovered(self) -> int:
        return sum(max(len(core.open_incidents()), core.restarts_in_a_row) for core in self._cores)

    def _inject_fault(self, core: Core) -> None:
        random, group = self._random, self._group(core.worker_supervisor.worker)
        conditions, roll = self._machine.conditions[core.replica], random.random()
        if group is None or roll < 0.35:
            self._host_faults.armed = random.choice(HOST_FAULTS)
        elif roll < 0.45 and len(group.ranks) > 1:
            conditions.rank_disagrees = True
        elif roll > 0.88 and not self._unrecovered():
            self._lose_node(random.choice([[core], self._cores]), random.randrange(len(group.ranks)))
        else:
            if core.state == "recovering" and core.running:
                self._ledger.reach("fault during a solo replay")
            random.choice(group.ranks).receive_signal(random.choice(_SIGNALS))
            if not self._unrecovered() and random.random() < 0.15:
                conditions.bad_starts = 1

    def _lose_node(self, cores: list[Core], rank: int) -> None:
        """It holds this rank of each of these replicas, and of their spares."""
        self._ledger.reach("node lost")
        for core in cores:
            if group := self._group(core.worker_supervisor.worker):
                group.expect_incident("worker killed")
                group.ranks[rank].lose_node()
            if spare := self._group(core.worker_supervisor.spare):
                spare.expect_incident("worker killed")
                spare.ranks[rank].lose_node()
            self._machine.drop_memory(core.replica)

    def _inject_minor_fault(self, core: Core) -> None:
        """Faults that spend no restart."""
        random, group = self._random, self._group(core.worker_supervisor.worker)
        conditions = self._machine.conditions[core.replica]
        match random.randrange(12):
            case 0:
                conditions.max_step_tokens = random.choice([1, 2, 5, 20])
                self._ledger.note(f"replica {core.replica} fits {conditions.max_step_tokens} tokens a step")
            case 1 | 2:
                conditions.max_step_tokens, conditions.one_rank_runs_out = None, random.random() < 0.5
            case 3:
                conditions.glitches = 1
            case 4 | 5 if group and group.is_running and not isinstance(group.last_reply, Loaded | None):
                self._ledger.note("the last reply comes again")
                self._ledger.reach("stale reply")
                group.reply(group.last_reply)
            case 6 if self._may_inject() and (spare := self._group(core.worker_supervisor.spare)):
                self._ledger.reach(
                    "spare frozen" if (number := random.choice(_SIGNALS)) == signal.SIGSTOP else "spare died"
                )
                random.choice(spare.ranks).receive_signal(number)
