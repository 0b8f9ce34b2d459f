"""The worker's life: warm up, wait for a model, load it, then execute plans until the host goes."""

import gc
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn, Protocol

import msgspec

from ninelives import machine
from ninelives.actors.child import attach_to_parent
from ninelives.actors.report import describe
from ninelives.errors import PeerLost, StartupError
from ninelives.gpu import wire
from ninelives.messages.base import Message
from ninelives.messages.steps import OutOfMemory, Plan, StepResult
from ninelives.messages.workers import (
    Dying,
    Join,
    Load,
    Loaded,
    Neighbours,
    Ping,
    Starting,
    Stranded,
    ToWorker,
)
from ninelives.specs.worker import WorkerSpec

if TYPE_CHECKING:
    from ninelives.gpu.worker.peers import ProcessGroup

HEARTBEAT_S = 0.25
POLL_S = 5e-5  # between looks at the socket and at a running step, since no one call waits for both


class Device(Protocol):
    """A loaded model. `Runner` is the real one, and says what each of these does."""

    def launch(self, plan: Plan) -> None: ...
    def is_ready(self) -> bool: ...
    def collect(self) -> StepResult: ...
    def use_threads(self, count: int) -> None: ...


OpenDevice = Callable[[WorkerSpec, Callable[[int, int], None]], tuple[Device, Loaded]]
"""Loads a model, reports its progress, and returns it with its report."""


class Executor:
    """Answers plans in their order. No step is retried in place, so running out of memory ends an epoch."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._ended_epoch = -1
        self._owed: deque[OutOfMemory | None] = deque()  # None is a step on the device

    @property
    def in_flight(self) -> int:
        return len(self._owed)

    def launch(self, plan: Plan) -> None:
        if plan.epoch == self._ended_epoch:
            return
        try:
            self.device.launch(plan)
        except MemoryError:
            self._ended_epoch = plan.epoch
            self._owed.append(OutOfMemory(plan.epoch))
        else:
            self._owed.append(None)

    def should_collect(self) -> bool:
        """With one step running, wait for the next plan instead. With two, the device has enough work."""
        return self.in_flight > 1 or (self.in_flight == 1 and (bool(self._owed[0]) or self.device.is_ready()))

    def collect(self) -> StepResult | OutOfMemory:
        return self._owed.popleft() or self.device.collect()


class HostSocket:
    """The worker's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = wire.FrameReader(wire.TO_WORKER)
        self._inbox: deque[ToWorker] = deque()  # at most the plans in flight
        self._progress = Starting(0, 0)

    def send(self, message: Message) -> None:
        self._socket.sendall(wire.frame(message))

    def receive(self, *, wait: bool) -> ToWorker | None:
        """Raises ConnectionError once the host has gone."""
        while not self._inbox:
            try:
                data = self._socket.recv(wire.READ_BYTES, 0 if wait else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None
            if not data:
                raise ConnectionError
            self._inbox += self._reader.feed(data)
        return self._inbox.popleft()

    def report(self, done_bytes: int, total_bytes: int) -> None:
        self._progress = Starting(done_bytes, total_bytes)

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Show that a long start is not a frozen one. Nothing else may send meanwhile."""
        done = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                while not done.wait(HEARTBEAT_S):
                    self.send(self._progress)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def run(warm_up: Callable[[], OpenDevice]) -> NoReturn:
    """Be a worker. `warm_up` does the slow imports, which a spare gets done before it has a model."""
    host = HostSocket(attach_to_parent())
    try:
        _serve(host, warm_up)
    except ConnectionError:
        pass
    except Exception as error:
        with suppress(OSError):
            host.send(_exit_message(error))
        os._exit(1)
    os._exit(0)


def _exit_message(error: Exception) -> Message:
    if isinstance(error, PeerLost):
        return Stranded(str(error))
    if isinstance(error, StartupError):
        return Dying(str(error), is_startup_error=True)
    return Dying(describe(error))


def _serve(host: HostSocket, warm_up: Callable[[], OpenDevice]) -> None:
    with host.heartbeat():
        open_device, threads = warm_up(), machine.thread_count()
    executor: Executor | None = None
    group: ProcessGroup | None = None
    while True:
        if executor and executor.should_collect():
            answer = executor.collect()
            if group and isinstance(answer, OutOfMemory):
                group.drain()
            host.send(answer)
        elif (message := host.receive(wait=not (executor and executor.in_flight))) is None:
            time.sleep(POLL_S)
        elif isinstance(message, Join):
            group = _join(host, message)
        elif isinstance(message, Load):
            spec = msgspec.msgpack.decode(message.spec, type=WorkerSpec)
            os.environ["OMP_NUM_THREADS"] = str(max(1, threads // spec.neighbours))
            with host.heartbeat():
                if group and message.rendezvous:
                    group.connect(message.rendezvous, spec)
                device, loaded = open_device(spec, host.report)
            gc.freeze()  # a full collection over torch's objects would stall a step
            executor = Executor(device)
            host.send(loaded)
        elif isinstance(message, Ping):
            host.send(message)
        elif executor and isinstance(message, Neighbours):
            executor.device.use_threads(max(1, threads // message.count))
        elif executor and isinstance(message, Plan):
            executor.launch(message)


def _join(host: HostSocket, join: Join) -> "ProcessGroup":
    with host.heartbeat():
        from ninelives.gpu.worker.peers import ProcessGroup  # only a rank with peers pays for torch

        group = ProcessGroup(join)
    if group.rendezvous:
        host.send(group.rendezvous)
    return group
