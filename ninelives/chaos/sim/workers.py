"""Fake worker processes. They take virtual time, speak through the real codec, and die in every way."""

import asyncio
import signal
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import count
from random import Random

import msgspec

from ninelives.chaos.sim.audit import PlanAudit
from ninelives.chaos.sim.checkpoints import Checkpoints
from ninelives.chaos.sim.device import Conditions, FakeDevice, WorkerDeath
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.memory import Memory
from ninelives.config.resolve import Deployment
from ninelives.errors import InvariantError, StartupError
from ninelives.gpu import wire
from ninelives.gpu.group import group_ranks
from ninelives.gpu.supervisor import Worker
from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds
from ninelives.gpu.worker.loop import Executor
from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan, RowResult, StepResult
from ninelives.messages.workers import (
    Dying,
    Exited,
    Join,
    Load,
    Loaded,
    Neighbours,
    Ping,
    PoolsOrigin,
    Rendezvous,
    Stranded,
    ToWorker,
    WorkerLost,
)
from ninelives.specs.worker import WorkerSpec

LAG_S = 0.0005  # of the last rank's answer; less than any step takes

_CAUSES = {signal.SIGKILL: "worker killed", signal.SIGSEGV: "worker crashed", signal.SIGSTOP: "worker hung"}


class Machine:
    """Launches the workers, and holds what they have in common."""

    def __init__(self, random: Random, ledger: Ledger, deployment: Deployment) -> None:
        self.random = random
        self.ledger = ledger
        self.ranks = deployment.worker.ranks
        self.glitched_seeds: set[int] = set()
        self.conditions = defaultdict[int, Conditions](lambda: Conditions(self.glitched_seeds))
        # By their replica, and their number among `MemoryIds`.
        self.memories = defaultdict[tuple[int, int], Memory](lambda: Memory(deployment.worker))
        self.checkpoints = Checkpoints(deployment.worker.folder)
        self.workers: dict[int, FakeRank] = {}  # until the host has heard of their exit
        self.on_poisoned: Callable[[int, int], None] = lambda seed, replica: None  # once the host knows
        self.on_removed: Callable[[int], None] = lambda replica: None
        self.is_retired: Callable[[FakeGroup], bool] = lambda group: False  # by an update or a sleep
        self.pids = count(1)

    def launch(self, replica: int, memory: MemoryIds = FIRST_MEMORY) -> Worker:
        return group_ranks(FakeGroup(self, replica, memory).ranks)

    def drop_memory(self, replica: int) -> None:
        for key in [key for key in self.memories if key[0] == replica]:
            del self.memories[key]

    def release(self, *numbers: int) -> None:
        self.checkpoints.release(numbers)
        for key in [key for key in self.memories if key[1] in numbers]:
            del self.memories[key]

    def remove(self, replica: int) -> None:
        self.drop_memory(replica)
        self.on_removed(replica)
        for rank in self.workers.values():
            rank.group.is_removed |= rank.group.replica == replica


class FakeRank:
    """One process."""

    def __init__(self, group: "FakeGroup", rank: int) -> None:
        self.group = group
        self.pid = next(group.machine.pids)
        self.is_running = True
        self.is_dead = False
        self.received = 0  # loads and plans
        self._rank = rank
        self._machine = group.machine
        self._loop = asyncio.get_running_loop()
        self._listener: Callable[[Message], None] = lambda message: None
        self._to_worker = wire.FrameReader(wire.TO_WORKER)
        self._to_host = wire.FrameReader(wire.FROM_WORKER)
        self._machine.workers[self.pid] = self

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener

    def send(self, message: ToWorker) -> None:
        if isinstance(message, Neighbours):
            return
        if isinstance(message, Join):
            if message.rank == 0:
                self._soon(0.1, lambda: self.emit(Rendezvous("127.0.0.1", self.pid)))
            return
        self.received += 1
        if isinstance(message, Load):
            self._check_load(message)
        if self._rank == 0:
            for received in self._to_worker.feed(wire.frame(message)):
                self.group.receive(received)

    def kill(self) -> None:
        self.exit(Exited(-signal.SIGKILL))

    def receive_signal(self, number: signal.Signals) -> None:
        """A signal that the host did not send."""
        self._machine.ledger.note(f"worker {self.pid} (replica {self.group.replica}) gets {number.name}")
        self.group.expect_incident(_CAUSES[number])
        self.is_running = False
        if len(self.group.ranks) > 1:
            self._machine.ledger.reach("one rank frozen" if number == signal.SIGSTOP else "one rank died")
        if number != signal.SIGSTOP:
            self.exit(Exited(-number))
            self.group.fail_collectives()

    def lose_node(self) -> None:
        """Nobody is left to tell, so the host hears of it late."""
        self._machine.ledger.note(f"worker {self.pid} (replica {self.group.replica}) loses its node")
        self.exit(Exited(-signal.SIGKILL, WorkerLost("worker killed", "its node was lost")), within_s=1.0)
        self.group.fail_collectives()

    def fail_collective(self) -> None:
        if self.is_running:
            self._machine.ledger.reach("collective failed")
            self.emit(Stranded("a peer hung up"))
            self.exit(Exited(1))

    def emit(self, message: Message) -> None:
        if self.is_running:
            for received in self._to_host.feed(wire.frame(message)):
                self._listener(received)

    def exit(self, exited: Exited, within_s: float = 0.05) -> None:
        if not self.is_dead:
            self.is_dead, self.is_running = True, False
            self._soon(within_s, lambda: self._reap(exited))

    def _reap(self, exited: Exited) -> None:
        del self._machine.workers[self.pid]
        self.group.scribble()
        self._listener(exited)
        if not any(rank.pid in self._machine.workers for rank in self.group.ranks):
            self.group.report_culprit()

    def _check_load(self, load: Load) -> None:
        spec, ranks = msgspec.msgpack.decode(load.spec, type=WorkerSpec), self.group.ranks
        device = self.group.replica * len(ranks) + self._rank
        port = load.rendezvous.port if load.rendezvous else None
        require = self._machine.ledger.require
        require((spec.rank, spec.device_index) == (self._rank, device), "a rank got another's device")
        require(port == (ranks[0].pid if len(ranks) > 1 else None), "a rank got another group's rendezvous")

    def _soon(self, within_s: float, act: Callable[[], None]) -> None:
        self._loop.call_later(self._machine.random.uniform(0.001, within_s), act)


class FakeGroup:
    """The ranks of one launch. They work in lockstep on one device, so none gets on while another cannot."""

    def __init__(self, machine: Machine, replica: int, memory_ids: MemoryIds) -> None:
        self.memory_ids = memory_ids
        self.machine = machine
        self.replica = replica
        self.ranks = [FakeRank(self, rank) for rank in range(machine.ranks)]
        self.last_reply: Message | None = None
        self.is_removed = False  # with its replica, so that a poison which it held has cost nothing
        self.is_stuck = False  # in a collective that one rank has left
        self._conditions = machine.conditions[replica]
        self._memory = machine.memories[replica, memory_ids.pools]
        self._ledger = machine.ledger
        self._loop = asyncio.get_running_loop()
        self._launched_at = self._loop.time()
        self._inbox: deque[Load | Plan | Ping] = deque()
        self._unanswered: deque[Plan] = deque()  # launched
        self._is_scheduled = False
        self._is_asynchronous = machine.random.random() < 0.5  # as on a GPU
        self._loaded: tuple[Executor, PlanAudit, FakeDevice] | None = None

    @property
    def is_running(self) -> bool:
        return not self.is_stuck and all(rank.is_running for rank in self.ranks)

    def receive(self, message: ToWorker) -> None:
        if isinstance(message, Join | Neighbours):
            return
        if isinstance(message, Load):
            self._conditions.loads += 1
            if self._conditions.loads > 1 and self._launched_at + 0.1 < self._loop.time():
                self._ledger.reach("spare promoted")
        elif self._loaded and isinstance(message, Plan):
            self._loaded[1].check(message, (*self._unanswered, *self._inbox))
        self._inbox.append(message)
        self._schedule()

    def expect_incident(self, cause: str) -> None:
        """One that has run no step may be a spare, or may have been promoted since."""
        if self._loaded and self._loaded[2].has_run:
            self._ledger.injected[cause] += 1
        else:
            self._ledger.injected.update([cause, "worker failed to start", "spare lost"])

    def scribble(self) -> None:
        """A process may write to its pools up to the moment that it is gone."""
        if self._loaded and self._loaded[2].has_run:
            self._loaded[2].memory.scribble(self.machine.random)

    def fail_collectives(self) -> None:
        """The peers of a dead rank fail or hang in their collective. The host may hear of them first."""
        for rank in self.ranks:
            if rank.is_running and self._inbox and self.machine.random.random() < 0.6:
                self._loop.call_later(self.machine.random.uniform(0, 0.02), rank.fail_collective)

    def reply(self, message: Message) -> None:
        self.last_reply = message
        for rank in self.ranks:
            rank.emit(message)

    def report_culprit(self) -> None:
        is_spent = self.is_removed or self.machine.is_retired(self)
        if self._loaded and not is_spent and (seed := self._loaded[2].culprit) is not None:
            self.machine.on_poisoned(seed, self.replica)

    def _schedule(self) -> None:
        if not self._is_scheduled and (self._inbox or (self._loaded and self._loaded[0].in_flight)):
            longest_s = 0.5 if self._inbox and isinstance(self._inbox[0], Load) else 0.02
            self._loop.call_later(self.machine.random.uniform(0.001, longest_s), self._work)
            self._is_scheduled = True

    def _work(self) -> None:
        self._is_scheduled = False
        if not self.is_running:
            return
        try:
            answer = self._collect() or self._take_message()
        except WorkerDeath as death:
            self.machine.random.choice(self.ranks).receive_signal(death.signal)
        except StartupError as error:
            self.ranks[0].emit(Dying(str(error), is_startup_error=True))
            self.ranks[0].exit(Exited(1))
        except (InvariantError, LookupError, ValueError) as error:
            self._ledger.require(False, f"the device cannot run a plan: {error!r}")
            self.ranks[0].exit(Exited(-signal.SIGABRT))
        else:
            self._schedule()
            if answer and len(self.ranks) > 1:
                self._answer_by_rank(answer)
            elif answer:
                self.reply(answer)

    def _take_message(self) -> Message | None:
        """A message that kills the worker stays in the inbox, since the other ranks are still at it."""
        if isinstance(message := self._inbox[0], Load):
            answer = self._load(message)
            self._inbox.popleft()
            return answer
        if isinstance(message, Ping):
            return self._inbox.popleft()
        self._launch(message)
        self._inbox.popleft()
        return self._collect()

    def _answer_by_rank(self, answer: Message) -> None:
        self._ledger.require(len({rank.received for rank in self.ranks}) == 1, "a rank missed a message")
        odd, own = self.machine.random.choice(self.ranks), answer
        if isinstance(answer, OutOfMemory) and self._conditions.one_rank_runs_out:
            self._ledger.reach("one rank out of memory")
            self._ledger.injected["worker killed"] += 1
            self.is_stuck = True
            odd.emit(answer)
            return
        if isinstance(answer, StepResult) and answer.rows and self._conditions.rank_disagrees:
            self._ledger.reach("ranks disagreed")
            self._ledger.injected["worker crashed"] += 1
            self._conditions.rank_disagrees, self.is_stuck = False, True
            own = StepResult(answer.epoch, answer.step, [RowResult((1, 1))] * len(answer.rows))
        self.last_reply = None
        for rank in self.ranks:
            if rank is not odd:
                rank.emit(answer)
        self._loop.call_later(LAG_S, self._finish_answer, odd, own)

    def _finish_answer(self, last: FakeRank, answer: Message) -> None:
        self.last_reply = answer
        last.emit(answer)

    def _load(self, load: Load) -> Message:
        spec = msgspec.msgpack.decode(load.spec, type=WorkerSpec)
        memory = self._memory if spec.device.outlives else Memory(spec)
        device = FakeDevice(spec, self._conditions, memory, self._ledger)
        device.weights = self.machine.checkpoints.load(spec, self.memory_ids)
        kind: PoolsOrigin = (
            "inherited" if memory.has_been_loaded else "kept" if spec.device.outlives else "own"
        )
        memory.has_been_loaded = True
        if self._conditions.loads > 1:
            self._ledger.reach("memory inherited" if kind == "inherited" else "cold restart")
        if self._conditions.bad_starts:
            self._conditions.bad_starts -= 1
            if not spec.storage_wait_s or self.machine.random.random() < 0.5:  # a first sets the canary
                raise WorkerDeath(signal.SIGSEGV)
            self._ledger.injected.update(["worker failed to start", "spare lost"])
            self.is_stuck = True
            return Loaded([value - 1 for value in device.canary()])
        self._loaded = Executor(device), PlanAudit(spec, device, self._ledger), device
        self._ledger.note(f"worker {self.ranks[0].pid} (replica {self.replica}) is loaded")
        return Loaded(device.canary(), fingerprints={"all": device.weights}, memory=kind)

    def _launch(self, plan: Plan) -> None:
        if self._loaded is None:
            raise ValueError("it came to a worker that has not passed the canary")
        self._ledger.steps += 1
        if self._ledger.trace is not None:
            rows = " ".join(
                f"{row.lease}:{row.start}-{row.end}{list(row.new_pages) or ''}{list(row.window_pages) or ''}"
                for row in plan.rows
            )
            where = f"replica {self.replica} epoch {plan.epoch} step {plan.step}"
            self._ledger.note(f"{where} runs lease:span[pages][window pages] {rows}")
        executor, before = self._loaded[0], self._loaded[0].in_flight
        if before:
            self._ledger.reach("launched before the last step was read")
        executor.launch(plan)
        if executor.in_flight > before:
            self._unanswered.append(plan)

    def _collect(self) -> Message | None:
        if self._loaded is None:
            return None
        executor, _, device = self._loaded
        device.is_running_ahead = self._is_asynchronous and bool(self._inbox)
        if not executor.should_collect():
            return None
        answer, plan = executor.collect(), self._unanswered.popleft()
        if isinstance(answer, OutOfMemory):
            self._ledger.injected["out of memory"] += plan.tokens > 1
            self._ledger.injected["worker crashed"] += plan.tokens <= 1 or device.has_whole_spans
        return answer
