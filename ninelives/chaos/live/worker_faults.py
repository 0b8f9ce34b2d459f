"""The faults of a worker: signals from outside, and requests that are marked to fail."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle
from random import Random
from signal import SIGKILL, SIGSEGV, SIGSTOP, SIGUSR1, Signals

from ninelives.chaos.live.catalogue import FAULT_CALL, Call
from ninelives.chaos.live.client import Reply
from ninelives.chaos.live.faults import CRASHED, HUNG, KILLED, OUT_OF_MEMORY, START_FAILED, FaultKind
from ninelives.chaos.live.fleet import Fleet, Host, is_recovered
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.marks import NO_FAULT, FaultType, Mark
from ninelives.chaos.live.record import Fault
from ninelives.chaos.live.server import Server
from ninelives.observe.status import Status, WorkerStatus

FITTING_STEP_TOKENS = 40

_POISONS: dict[FaultType, str] = {"segfault": CRASHED, "sigkill": KILLED, "hang": HUNG, "raise": CRASHED}


class WorkerFaults:
    host: Host  # that the fault under way strikes

    def __init__(self, fleet: Fleet, judge: Judge, random: Random) -> None:
        self._fleet = fleet
        self._judge = judge
        self._random = random
        self._salts = count()
        self._poisoners = count()
        self._replica = 0  # of that host

    async def aim(self) -> None:
        self.host = await self._fleet.busy_host(self._random)
        self._replica = self._random.randrange(self._fleet.options.replicas)

    def kinds(self) -> list[FaultKind]:
        options, run_out = self._fleet.options, self._inject_out_of_memory
        kinds = [
            FaultKind("SIGKILL", partial(self.signal_worker, SIGKILL), (KILLED,), 1),
            FaultKind("SIGSEGV", partial(self.signal_worker, SIGSEGV), (CRASHED,), 1),
            FaultKind("SIGSTOP", partial(self.signal_worker, SIGSTOP), (HUNG,), 1),
            FaultKind("scribble and SIGKILL", partial(self.signal_worker, SIGUSR1), (KILLED,), 1),
            FaultKind("kill during a reload", self._kill_during_reload, (KILLED, START_FAILED), 2),
            FaultKind("kill during a solo replay", self._kill_during_solo_replay, (CRASHED, KILLED), 2),
            FaultKind("out of memory", partial(run_out, "out of memory"), (OUT_OF_MEMORY,), 8),
            FaultKind("non-finite logits", self._inject_non_finite, ("request failed",), 1),
        ]
        if "--no-warm-spare" not in options.serve_args:
            causes = ("spare lost", KILLED)
            kinds.append(FaultKind("kill of spare and worker", self._kill_spare_and_worker, causes, 2))
        if options.ranks > 1:
            inject = partial(run_out, "rank out of memory")
            kinds.append(FaultKind("one rank out of memory", inject, (OUT_OF_MEMORY, KILLED), 16))
        return kinds

    def poisons(self) -> Iterator[FaultKind]:
        for fault_type, cause in cycle(self._random.sample(list(_POISONS.items()), len(_POISONS))):
            inject = partial(self._inject_poison, fault_type)
            reach = 2 if cause == KILLED else 1  # its first kill looks like one from outside
            yield FaultKind(f"poison: {fault_type}", inject, (cause, "request quarantined"), 5, reach)

    async def signal_worker(self, number: Signals, fault: Fault) -> None:
        """Signal one rank, and return once its group has a successor."""
        ranks = self._pids(
            (await self._wait_for("start a worker", lambda now: self._pids(now.workers))).workers
        )
        rank = self._random.randrange(len(ranks))
        if self.host.server.signal(ranks[rank], number):
            fault.hits += 1
            fault.targets.append((self._fleet.first_replica(self.host) + self._replica, rank))
            await self._wait_for("replace its worker", lambda now: self._pids(now.workers) not in ([], ranks))

    async def _wait_for(self, what: str, condition: Callable[[Status], object]) -> Status:
        return await self.host.server.wait_for(what, condition, self._fleet.timeout_s)

    def _pids(self, workers: list[WorkerStatus]) -> list[int]:
        return [worker.pid for worker in workers if worker.replica == self._replica]

    async def _kill_during_reload(self, fault: Fault) -> None:
        await self.signal_worker(SIGKILL, fault)
        await self.signal_worker(SIGKILL, fault)

    async def _kill_during_solo_replay(self, fault: Fault) -> None:
        await self.signal_worker(SIGSEGV, fault)
        await self._wait_for(
            "run a suspect", lambda now: now.replicas[self._replica].running or is_recovered(now)
        )
        await self.signal_worker(SIGKILL, fault)

    async def _kill_spare_and_worker(self, fault: Fault) -> None:
        ranks = self._pids((await self._wait_for("start a spare", lambda now: self._pids(now.spares))).spares)
        self.host.server.signal(self._random.choice(ranks), SIGKILL)
        await self._wait_for("miss its spare", lambda now: self._pids(now.spares) != ranks)
        await self.signal_worker(SIGKILL, fault)

    async def _inject_out_of_memory(self, fault_type: FaultType, fault: Fault) -> None:
        await self._judge.require_answer(self._marked(Mark(fault_type, FITTING_STEP_TOKENS)), stream=True)

    async def _inject_non_finite(self, fault: Fault) -> None:
        call = self._marked(Mark("non-finite", self._random.randrange(5)))._replace(replica=self._replica)
        self._expect(fault, await self._judge.send(call, stream=self._random.random() < 0.5), 500)
        await self._judge.require_answer(
            call.with_fields(**NO_FAULT), stream=False
        )  # it would hit a kept page

    async def _inject_poison(self, fault_type: FaultType, fault: Fault) -> None:
        call = self._marked(Mark(fault_type, self._random.randrange(5)))
        call = call._replace(key=self._fleet.keys.get(f"poisoner-{next(self._poisoners)}", ""))
        fault.hits += 1
        servers = [host.server for host in self._fleet.hosts]
        before = [await server.status() for server in servers]
        self._expect(fault, await self._judge.send(call, stream=self._random.random() < 0.5), 422)
        for server, old in zip(servers, before, strict=True):
            new = await server.wait_for("recover", is_recovered, self._fleet.timeout_s)
            if new.requests_quarantined > old.requests_quarantined:  # no other server knows of it
                await self._repeat_poison(call, server, fault)

    async def _repeat_poison(self, call: Call, server: Server, fault: Fault) -> None:
        restarts = (await server.status()).worker_restarts
        self._expect(fault, await self._judge.send(call, stream=False, to=server), 422)
        if (await server.status()).worker_restarts != restarts:
            self._judge.record.add_violation("mishandled", f"the repeat of {fault.name} crashed a worker")

    def _marked(self, mark: Mark) -> Call:
        """With a new salt, neither the cache nor the quarantine has seen it. It goes to the queue's head."""
        return FAULT_CALL.with_fields(**mark.fields(), cache_salt=f"mark {next(self._salts)}", priority=-1)

    def _expect(self, fault: Fault, reply: Reply, code: int) -> None:
        is_final = reply.status == 200 or reply.should_retry == "false"
        if reply.broken or not reply.error or reply.error["code"] != code or not is_final:
            got = f"{reply.failure or 'an answer'} (x-should-retry: {reply.should_retry})"
            self._judge.record.add_violation("mishandled", f"{fault.name} got {got}, not a final {code}")
