"""Fake worker processes. They take virtual time, speak through the real codec, and die in every way."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable
from itertools import count
from random import Random

import msgspec

from ninelives.chaos.sim.audit import PlanAudit
from ninelives.chaos.sim.device import Conditions, Death, FakeDevice
from ninelives.chaos.sim.ledger import Ledger
from ninelives.gpu import wire
from ninelives.gpu.worker.loop import Executor
from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan
from ninelives.messages.workers import Exited, Load, Loaded, ToWorker
from ninelives.specs.worker import WorkerSpec

_CAUSES = {signal.SIGKILL: "worker killed", signal.SIGSEGV: "worker crashed", signal.SIGSTOP: "worker hung"}


class Machine:
    """Launches the workers, and holds what they have in common."""

    def __init__(self, random: Random, ledger: Ledger) -> None:
        self.random = random
        self.ledger = ledger
        self.conditions = Conditions()
        self.workers: dict[int, FakeWorker] = {}  # until the host has heard of their exit
        self.bad_starts = 0  # the next so many loads crash, or answer the canary wrongly
        self.loads = 0
        self._pids = count(1)

    def launch(self) -> "FakeWorker":
        worker = FakeWorker(next(self._pids), self)
        self.workers[worker.pid] = worker
        return worker


class FakeWorker:
    def __init__(self, pid: int, machine: Machine) -> None:
        self.pid = pid
        self.is_running = True
        self.last_reply: Message | None = None
        self._machine = machine
        self._ledger = machine.ledger
        self._loop = asyncio.get_running_loop()
        self._launched_at = self._loop.time()
        self._listener: Callable[[Message], None] = lambda message: None
        self._to_worker = wire.FrameReader(wire.TO_WORKER)
        self._to_host = wire.FrameReader(wire.FROM_WORKER)
        self._inbox: deque[ToWorker] = deque()
        self._is_dead = False
        self._loaded: tuple[Executor, PlanAudit] | None = None

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener

    def send(self, message: ToWorker) -> None:
        for received in self._to_worker.feed(wire.frame(message)):
            if isinstance(received, Load):
                self._machine.loads += 1
                if self._machine.loads > 1:
                    was_warm = self._launched_at < self._loop.time()
                    self._ledger.reach("spare promoted" if was_warm else "cold restart")
            elif self._loaded:
                self._loaded[1].check(received, self._inbox)
            self._inbox.append(received)
            if len(self._inbox) == 1:
                self._schedule()

    def kill(self) -> None:
        self._exit(signal.SIGKILL)

    def strike(self, number: signal.Signals) -> None:
        """A signal that the host did not send."""
        self._ledger.note(f"worker {self.pid} gets {number.name}")
        self._ledger.provoked[_CAUSES[number] if self._loaded else "worker failed to start"] += 1
        self.is_running = False
        if number != signal.SIGSTOP:
            self._exit(number)

    def reply(self, message: Message) -> None:
        self.last_reply = message
        for received in self._to_host.feed(wire.frame(message)):
            self._listener(received)

    def _exit(self, number: signal.Signals) -> None:
        if not self._is_dead:
            self._is_dead, self.is_running = True, False
            self._loop.call_later(self._machine.random.uniform(0.001, 0.05), self._be_reaped, number)

    def _be_reaped(self, number: signal.Signals) -> None:
        del self._machine.workers[self.pid]
        self._listener(Exited(-number))

    def _schedule(self) -> None:
        longest_s = 0.5 if isinstance(self._inbox[0], Load) else 0.02
        self._loop.call_later(self._machine.random.uniform(0.001, longest_s), self._work)

    def _work(self) -> None:
        if not self.is_running:
            return
        message = self._inbox.popleft()
        if self._inbox:
            self._schedule()
        try:
            answer = self._load(message) if isinstance(message, Load) else self._execute(message)
        except Death as death:
            self.strike(death.signal)
        except (LookupError, ValueError) as error:
            self._ledger.require(False, f"the device cannot run a plan: {error!r}")
            self._exit(signal.SIGABRT)
        else:
            if answer:
                self.reply(answer)

    def _load(self, load: Load) -> Message:
        spec = msgspec.msgpack.decode(load.spec, type=WorkerSpec)
        device = FakeDevice(spec, self._machine.conditions)
        if self._machine.bad_starts:
            self._machine.bad_starts -= 1
            if self._machine.random.random() < 0.5:
                raise Death(signal.SIGSEGV)
            self._ledger.provoked["worker failed to start"] += 1
            return Loaded([value - 1 for value in device.canary()])
        self._loaded = Executor(device), PlanAudit(spec, device, self._ledger)
        self._ledger.note(f"worker {self.pid} is loaded")
        return Loaded(device.canary())

    def _execute(self, plan: Plan) -> Message | None:
        if self._loaded is None:
            raise ValueError("it came to a worker that has not passed the canary")
        self._ledger.steps += 1
        if self._ledger.trace is not None:
            rows = " ".join(
                f"{row.lease}:{row.start}-{row.end}{list(row.new_pages) or ''}" for row in plan.rows
            )
            self._ledger.note(f"epoch {plan.epoch} step {plan.step} runs lease:span[pages] {rows}")
        answer = self._loaded[0].answer(plan)
        if isinstance(answer, OutOfMemory):
            tokens = sum(row.end - row.start for row in plan.rows)
            self._ledger.provoked["out of memory" if tokens > 1 else "worker crashed"] += 1
        return answer
