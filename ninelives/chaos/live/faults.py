"""Injects faults one at a time, and holds the server to what it must make of each.

A fault waits until the last one is over, which takes a useful step. So the budget of restarts is always
full when one begins, none spends more than four, and no solo replay is hit twice: both would rightly
fail requests that this harness calls innocent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count, cycle
from random import Random
from signal import SIGKILL, SIGSEGV, SIGSTOP, SIGUSR1, Signals
from typing import NamedTuple

from ninelives.chaos.live.catalogue import FAULT_CALL, Call
from ninelives.chaos.live.client import Reply
from ninelives.chaos.live.marks import NO_FAULT, FaultType, Mark
from ninelives.chaos.live.record import Fault, Record
from ninelives.chaos.live.server import Server
from ninelives.chaos.live.traffic import Traffic
from ninelives.core.recovery import MAX_QUARANTINES, QUARANTINE_WINDOW_S
from ninelives.messages.reports import Incident
from ninelives.observe.status import Status, WorkerStatus

RECOVERY_TIMEOUT_S = 300.0
# Any faster, and suspects are refused without a solo replay.
POISON_INTERVAL_S = QUARANTINE_WINDOW_S / (MAX_QUARANTINES - 2)
FITTING_STEP_TOKENS = 40

KILLED = "worker killed"
CRASHED = "worker crashed"
HUNG = "worker hung"
START_FAILED = "worker failed to start"
OUT_OF_MEMORY = "out of memory"
SPOILT = "cache spoilt"
_POISONS: dict[FaultType, str] = {"segfault": CRASHED, "sigkill": KILLED, "hang": HUNG, "raise": CRASHED}


class FaultKind(NamedTuple):
    name: str
    inject: Callable[[Fault], Awaitable[None]]
    causes: tuple[str, ...]  # of the incidents that it may lead to
    max_incidents: int
    max_replicas: int = 1  # that may have one


class Injector:
    def __init__(self, server: Server, traffic: Traffic, record: Record) -> None:
        self._server = server
        self._traffic = traffic
        self._record = record
        self._random = Random(f"{record.options.seed} faults")
        self._salts = count()
        self._replica = 0  # that the fault under way strikes
        self._seen: list[Incident] = []
        self._timeout_s = RECOVERY_TIMEOUT_S + record.options.step_timeout_s

    async def run(self) -> None:
        record, options = self._record, self._record.options
        for kind in self._kinds():
            await asyncio.sleep(options.fault_interval_s * self._random.uniform(0.5, 1.5))
            await self.check_no_incidents()
            if record.now_s() >= options.duration_s:
                return
            self._replica = self._random.randrange(options.replicas)
            fault = Fault(kind.name, record.now_s())
            record.faults.append(fault)
            await kind.inject(fault)
            fault.incidents = await self._wait_for_recovery()
            fault.ended_s = record.now_s()
            check_incidents(kind, fault, record)

    async def check_no_incidents(self) -> None:
        """Recovery must not hide a bug, so an incident that nobody asked for is a violation."""
        for incident in await self._wait_for_recovery():
            self._record.add_violation("unexplained", f"{incident.cause}: {incident.detail}")

    def _kinds(self) -> Iterator[FaultKind]:
        """Rounds of every kind in a seeded order, so that a run of any length is evenly mixed."""
        kinds = [
            FaultKind("SIGKILL", partial(self._signal_worker, SIGKILL), (KILLED,), 1),
            FaultKind("SIGSEGV", partial(self._signal_worker, SIGSEGV), (CRASHED,), 1),
            FaultKind("SIGSTOP", partial(self._signal_worker, SIGSTOP), (HUNG,), 1),
            FaultKind("scribble and SIGKILL", partial(self._signal_worker, SIGUSR1), (KILLED,), 1),
            FaultKind("kill during a reload", self._kill_during_reload, (KILLED, START_FAILED), 2),
            FaultKind("kill during a solo replay", self._kill_during_solo_replay, (CRASHED, KILLED), 2),
            FaultKind("kill of spare and worker", self._kill_spare_and_worker, ("spare lost", KILLED), 2),
            FaultKind(
                "out of memory", partial(self._inject_out_of_memory, "out of memory"), (OUT_OF_MEMORY,), 8
            ),
            FaultKind("non-finite logits", self._inject_non_finite, ("request failed",), 1),
        ]
        if self._record.options.ranks > 1:
            inject = partial(self._inject_out_of_memory, "rank out of memory")
            kinds.append(FaultKind("one rank out of memory", inject, (OUT_OF_MEMORY, KILLED), 16))
        poisons, poison_due_s = cycle(self._random.sample(list(_POISONS.items()), len(_POISONS))), 0.0
        while True:
            for kind in self._random.sample(kinds, len(kinds)):
                yield kind
                if self._record.now_s() >= poison_due_s:
                    fault_type, cause = next(poisons)
                    poison_due_s = self._record.now_s() + POISON_INTERVAL_S
                    causes = (cause, "request quarantined")
                    reach = 2 if cause == KILLED else 1  # its first kill looks like one from outside
                    yield FaultKind(
                        f"poison: {fault_type}", partial(self._inject_poison, fault_type), causes, 5, reach
                    )

    async def _wait_for_recovery(self) -> list[Incident]:
        """Wait until no recovery is under way, and return the incidents since the last call."""
        status = await self._server.wait_for("recover", _is_recovered, self._timeout_s)
        seen, self._seen = self._seen, status.incidents
        new = [incident for incident in status.incidents if incident not in seen]
        # What was scribbled on is found when it is next hit, which may be long after.
        has_scribbled = any(fault.name.startswith(("scribble", "poison")) for fault in self._record.faults)
        return [incident for incident in new if not (has_scribbled and incident.cause == SPOILT)]

    async def _signal_worker(self, number: Signals, fault: Fault) -> None:
        """Signal one rank, and return once its group has a successor."""
        wait_for = partial(self._server.wait_for, timeout_s=self._timeout_s)
        ranks = self._replica_pids(
            (await wait_for("start a worker", lambda now: self._replica_pids(now.workers))).workers
        )
        rank = self._random.randrange(len(ranks))
        if self._server.signal(ranks[rank], number):
            fault.hits += 1
            fault.targets.append((self._replica, rank))
            await wait_for(
                "replace its worker", lambda now: self._replica_pids(now.workers) not in ([], ranks)
            )

    def _replica_pids(self, workers: list[WorkerStatus]) -> list[int]:
        return [worker.pid for worker in workers if worker.replica == self._replica]

    async def _kill_during_reload(self, fault: Fault) -> None:
        await self._signal_worker(SIGKILL, fault)
        await self._signal_worker(SIGKILL, fault)

    async def _kill_during_solo_replay(self, fault: Fault) -> None:
        await self._signal_worker(SIGSEGV, fault)
        await self._server.wait_for(
            "run a suspect",
            lambda now: now.replicas[self._replica].running or _is_recovered(now),
            self._timeout_s,
        )
        await self._signal_worker(SIGKILL, fault)

    async def _kill_spare_and_worker(self, fault: Fault) -> None:
        wait_for = partial(self._server.wait_for, timeout_s=self._timeout_s)
        ranks = self._replica_pids(
            (await wait_for("start a spare", lambda now: self._replica_pids(now.spares))).spares
        )
        self._server.signal(self._random.choice(ranks), SIGKILL)
        await wait_for("miss its spare", lambda now: self._replica_pids(now.spares) != ranks)
        await self._signal_worker(SIGKILL, fault)

    async def _inject_out_of_memory(self, fault_type: FaultType, fault: Fault) -> None:
        call = self._marked(Mark(fault_type, FITTING_STEP_TOKENS))
        self._traffic.require_success(call, await self._traffic.send_and_compare(call, stream=True))

    async def _inject_non_finite(self, fault: Fault) -> None:
        call = self._marked(Mark("non-finite", self._random.randrange(5)))._replace(replica=self._replica)
        self._expect(
            fault, await self._traffic.send_and_compare(call, stream=self._random.random() < 0.5), 500
        )
        duplicate = call.with_fields(**NO_FAULT)  # it would hit any page that was kept
        self._traffic.require_success(
            duplicate, await self._traffic.send_and_compare(duplicate, stream=False)
        )

    async def _inject_poison(self, fault_type: FaultType, fault: Fault) -> None:
        call = self._marked(Mark(fault_type, self._random.randrange(5)))
        fault.hits += 1
        self._expect(
            fault, await self._traffic.send_and_compare(call, stream=self._random.random() < 0.5), 422
        )
        before = await self._server.wait_for("recover", _is_recovered, self._timeout_s)
        self._expect(fault, await self._traffic.send_and_compare(call, stream=False), 422)
        if (await self._server.status()).worker_restarts != before.worker_restarts:
            self._record.add_violation("mishandled", f"the repeat of {fault.name} crashed a worker")

    def _marked(self, mark: Mark) -> Call:
        """With a new salt, neither the cache nor the quarantine has seen it. It goes to the queue's head."""
        return FAULT_CALL.with_fields(**mark.fields(), cache_salt=f"mark {next(self._salts)}", priority=-1)

    def _expect(self, fault: Fault, reply: Reply, code: int) -> None:
        is_final = reply.status == 200 or reply.should_retry == "false"
        if reply.broken or not reply.error or reply.error["code"] != code or not is_final:
            got = f"{reply.failure or 'an answer'} (x-should-retry: {reply.should_retry})"
            self._record.add_violation("mishandled", f"{fault.name} got {got}, not a final {code}")


def check_incidents(kind: FaultKind, fault: Fault, record: Record) -> None:
    """A fault must lead to the incidents of its kind, and stay on the replica that it struck."""
    causes = [incident.cause for incident in fault.incidents]
    replicas = {one.replica for one in fault.incidents} | {replica for replica, _ in fault.targets}
    if (
        len(causes) > kind.max_incidents
        or not set(causes) <= set(kind.causes)
        or len(replicas) > kind.max_replicas
    ):
        told = "; ".join(f"{one.cause} on replica {one.replica} ({one.detail})" for one in fault.incidents)
        record.add_violation("unexplained", f"{kind.name} led to {told}")
    # A fault must leave a trace. Only a shortage may miss, if an earlier one has made the steps small.
    is_throttled = any(one.cause == OUT_OF_MEMORY for earlier in record.faults for one in earlier.incidents)
    if len(causes) < max(fault.hits, not (is_throttled and OUT_OF_MEMORY in kind.causes)):
        record.add_violation("mishandled", f"{kind.name} hit {fault.hits} workers, but led to {causes}")


def _is_recovered(status: Status) -> bool:
    are_serving = all(replica.state == "serving" for replica in status.replicas)
    return are_serving and all(incident.recovery_s is not None for incident in status.incidents)
