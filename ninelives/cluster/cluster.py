"""A Ray cluster as the host sees it: workers like any other, behind one driver process."""

import asyncio
import importlib.util
import os
import signal
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

import anyio
import msgspec

from ninelives.actors.child import EXIT_WAIT_S
from ninelives.actors.deadline import Deadline
from ninelives.cluster import messages
from ninelives.cluster.messages import (
    ChildData,
    ChildExited,
    Connect,
    Connected,
    Drop,
    Kill,
    Placed,
    Release,
    Spawn,
    Spawned,
)
from ninelives.config.backend import choose_kernels
from ninelives.config.settings import DEFAULT_STEP_TIMEOUT_S, EngineSettings
from ninelives.errors import InvariantError, StartupError
from ninelives.gpu import wire
from ninelives.gpu.group import group_ranks
from ninelives.gpu.process import POLL_S, WorkerProcess
from ninelives.gpu.supervisor import Worker, explain_exit
from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds
from ninelives.messages.base import Message
from ninelives.messages.workers import Dying, Exited, Load, ToWorker, WorkerLost
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

DRIVER = "ninelives.cluster.driver"
CONNECT_TIMEOUT_S = 60.0
KILL_TIMEOUT_S = 30.0  # a driver that has not confirmed a kill by then is itself stuck
MAX_RANKS = 4096
SHARED_VARIABLES = ("NCCL_", "GLOO_", "TRITON_", "NINELIVES_")


class RemoteWorker:
    """One rank. What it is sent waits in the driver until it has a place."""

    def __init__(self, child: int, driver: WorkerProcess) -> None:
        self.pid = 0  # on its node, once it has one
        self.node = ""
        self._child = child
        self._driver = driver
        self._reader = wire.FrameReader(wire.FROM_WORKER)
        self._listener: Callable[[Message], None] = lambda message: None
        self._unconfirmed = Deadline(driver.kill)
        self._is_ending = False

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener

    def send(self, message: ToWorker) -> None:
        if isinstance(message, Load):  # the relay shows a rank only its own GPU
            spec = msgspec.structs.replace(
                msgspec.msgpack.decode(message.spec, type=WorkerSpec), device_index=0
            )
            message = Load(msgspec.msgpack.encode(spec), message.rendezvous)
        self._driver.send(ChildData(self._child, wire.frame(message)))

    def kill(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._unconfirmed.set(KILL_TIMEOUT_S)
            self._driver.send(Kill(self._child))

    def on_message(self, data: bytes) -> None:
        try:
            received: list[Message] = [] if self._is_ending else list(self._reader.feed(data))
        except (msgspec.DecodeError, InvariantError) as error:
            received = [Dying(f"it sent a damaged message: {error}")]
            self.kill()
        for message in received:
            self._listener(message)

    def on_exit(self, exited: Exited) -> None:
        self._is_ending = True
        self._unconfirmed.clear()
        self._listener(exited)


class _Command(RemoteWorker):
    """A child whose stream is plain output."""

    output = b""

    def on_message(self, data: bytes) -> None:
        self.output += data


Child = TypeVar("Child", bound=RemoteWorker)


class Cluster:
    """If the driver is lost, so is every worker, and the next launch starts another."""

    def __init__(
        self, settings: EngineSettings, arguments: Sequence[str], warn: Callable[[str], None]
    ) -> None:
        if importlib.util.find_spec("ray") is None:
            raise StartupError("--distributed-executor-backend ray needs Ray; install ninelives[ray].")
        self._needs = _needs(settings)
        if (ranks := self._needs.ranks * self._needs.replicas) > MAX_RANKS:
            raise StartupError(f"These sizes make {ranks} ranks; one server places at most {MAX_RANKS}.")
        self._arguments = list(arguments)
        self._warn = warn
        self._numbers = count()
        self._children: dict[int, RemoteWorker] = {}
        self._driver: WorkerProcess | None = None
        self._answer_deadline = Deadline(self._give_up_on_driver)
        self._problem = ""
        self._answered = asyncio.Event()
        self._was_placed = False

    async def join(self) -> None:
        """Raises StartupError if there is no cluster. The places are reserved while the model is fetched."""
        try:
            self._connect()
        except OSError as error:
            raise StartupError(f"The Ray driver's process cannot be started: {error}.") from None
        await self._answered.wait()
        if self._problem:
            raise StartupError(self._problem)

    def launch(self, replica: int, memory: MemoryIds = FIRST_MEMORY) -> Worker:
        ranks = range(self._needs.ranks)
        return group_ranks(
            [self._spawn(RemoteWorker, replica, rank, self._arguments, None, memory) for rank in ranks]
        )

    def drop_memory(self, replica: int) -> None:
        if self._driver:
            self._driver.send(Drop(replica, is_for_good=False))

    def release(self, *numbers: int) -> None:
        if self._driver:
            self._driver.send(Release(numbers))

    def remove(self, replica: int) -> None:
        self._needs = msgspec.structs.replace(self._needs, replicas=min(self._needs.replicas, replica))
        if self._driver:
            self._driver.send(Drop(replica, is_for_good=True))

    async def run(self, arguments: Sequence[str], data: bytes) -> tuple[int, bytes]:
        """Run a module on `data` where the first rank will run. Return its exit code and its output."""
        command, ended = self._spawn(_Command, 0, 0, list(arguments), data), asyncio.Queue[Any]()
        command.listen(ended.put_nowait)
        try:
            exited: Exited = await ended.get()
        finally:
            command.kill()
        if exited.loss and (self._problem or not command.pid):
            raise StartupError(self._problem or f"Ray cannot run {arguments[0]}: {exited.loss.detail}.")
        return exited.code, command.output

    async def aclose(self) -> None:
        """The workers go first, so that their devices are free when this returns."""
        with anyio.move_on_after(EXIT_WAIT_S, shield=True):
            for child in self._children.values():
                child.kill()
            while self._children:  # noqa: ASYNC110 (they end one by one)
                await anyio.sleep(POLL_S)
        with anyio.move_on_after(EXIT_WAIT_S, shield=True):
            while self._driver:
                self._driver.kill()
                await anyio.sleep(POLL_S)

    def _connect(self) -> WorkerProcess:
        if self._driver is None:
            self._driver, self._problem = WorkerProcess([DRIVER], messages.FROM_DRIVER), ""
            self._driver.listen(self._on_message)
            self._driver.send(self._needs)
            self._answer_deadline.set(CONNECT_TIMEOUT_S)
        return self._driver

    def _spawn(
        self,
        kind: type[Child],
        replica: int,
        rank: int,
        arguments: list[str],
        stdin: bytes | None,
        memory: MemoryIds = FIRST_MEMORY,
    ) -> Child:
        driver, number = self._connect(), next(self._numbers)
        self._children[number] = child = kind(number, driver)
        driver.send(Spawn(number, replica, rank, arguments, stdin, memory))
        return child

    def _on_message(self, message: Message) -> None:
        match message:
            case ChildData():
                self._children[message.child].on_message(message.data)
            case Spawned():
                child = self._children[message.child]
                child.pid, child.node = message.pid, message.node
            case ChildExited():
                self._children.pop(message.child).on_exit(message.exited)
            case Connected():
                self._answered.set()
                self._answer_deadline.set(self._needs.timeout_s + CONNECT_TIMEOUT_S)
                if message.shortfall:
                    self._warn(
                        f"The ranks wait {self._needs.timeout_s:g} s for a place: {message.shortfall}."
                    )
            case Placed():
                self._answer_deadline.clear()
                if not message.problem:
                    self._was_placed = True
                elif not (message.has_joined and self._was_placed):  # later, those that have a place carry on
                    self._drop_driver(message.problem)
            case Exited():
                self._lose_driver(message)

    def _give_up_on_driver(self) -> None:
        silence = f"No Ray cluster answered at {messages.cluster_address()} within {CONNECT_TIMEOUT_S:g} s."
        self._drop_driver(f"{silence} {messages.JOIN_ADVICE}")

    def _drop_driver(self, problem: str) -> None:
        self._problem = problem
        if self._driver:
            self._driver.kill()

    def _lose_driver(self, exited: Exited) -> None:
        self._answer_deadline.clear()
        self._problem = self._problem or f"The Ray driver was lost: {explain_exit(exited).detail}."
        self._answered.set()
        loss = WorkerLost("worker killed", self._problem, is_startup_error=True)
        orphans, self._children, self._driver = self._children, {}, None
        for orphan in orphans.values():
            orphan.on_exit(Exited(-signal.SIGKILL, loss))


def _needs(settings: EngineSettings) -> Connect:
    """A rank takes one GPU, or as many CPUs as this process was told to use threads."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(1, int(asked)) if asked.isdecimal() else 1
    on_cuda = is_on_cuda(choose_kernels(settings))
    return Connect(
        replicas=settings.data_parallel_size,
        ranks=settings.tensor_parallel_size,
        bundle={"GPU": 1} if on_cuda else {"CPU": threads},
        timeout_s=settings.step_timeout or DEFAULT_STEP_TIMEOUT_S,
        environment={name: value for name, value in os.environ.items() if name.startswith(SHARED_VARIABLES)},
        threads=threads,
    )
