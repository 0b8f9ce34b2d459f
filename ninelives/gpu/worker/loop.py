"""The worker's life: warm up, wait for a model, load it, then execute plans until the host goes."""

import gc
import os
import socket
import threading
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
from ninelives.messages.workers import Dying, Join, Load, Loaded, Starting, Stranded, ToWorker
from ninelives.specs.worker import WorkerSpec

if TYPE_CHECKING:
    from ninelives.gpu.worker.peers import Meeting

HEARTBEAT_S = 0.25


class Device(Protocol):
    """A loaded model. `Runner` is the real one."""

    def canary(self) -> list[float]: ...
    def execute(self, plan: Plan) -> StepResult: ...


OpenDevice = Callable[[WorkerSpec, Callable[[int, int], None]], Device]


class Executor:
    """Answers plans. A step is never retried in place, so one that runs out of memory ends its epoch."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._ended_epoch = -1

    def answer(self, plan: Plan) -> StepResult | OutOfMemory | None:
        if plan.epoch == self._ended_epoch:
            return None
        try:
            return self._device.execute(plan)
        except MemoryError:
            self._ended_epoch = plan.epoch
            return OutOfMemory(plan.epoch)


class HostSocket:
    """The worker's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._progress = Starting(0, 0)

    def send(self, message: Message) -> None:
        self._socket.sendall(wire.frame(message))

    def messages(self) -> Iterator[ToWorker]:
        reader = wire.FrameReader(wire.TO_WORKER)
        while data := self._socket.recv(wire.READ_BYTES):
            yield from reader.feed(data)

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
            host.send(_last_words(error))
        os._exit(1)
    os._exit(0)


def _last_words(error: Exception) -> Message:
    if isinstance(error, PeerLost):
        return Stranded(str(error))
    return Dying(str(error) if isinstance(error, StartupError) else describe(error))


def _serve(host: HostSocket, warm_up: Callable[[], OpenDevice]) -> None:
    with host.heartbeat():
        open_device, threads = warm_up(), machine.thread_count()
    executor, meeting = None, None
    for message in host.messages():
        if isinstance(message, Join):
            meeting = _join(host, message)
        elif isinstance(message, Load):
            spec = msgspec.msgpack.decode(message.spec, type=WorkerSpec)
            os.environ["OMP_NUM_THREADS"] = str(max(1, threads // spec.neighbours))
            with host.heartbeat():
                if meeting and message.rendezvous:
                    meeting.connect(message.rendezvous, spec)
                device = open_device(spec, host.report)
                canary = device.canary()
            gc.freeze()  # a full collection over torch's objects would stall a step
            executor = Executor(device)
            host.send(Loaded(canary))
        elif executor and (answer := executor.answer(message)):
            if meeting and isinstance(answer, OutOfMemory):
                meeting.drain()
            host.send(answer)


def _join(host: HostSocket, join: Join) -> "Meeting":
    with host.heartbeat():
        from ninelives.gpu.worker.peers import Meeting  # only a rank with peers pays for torch

        meeting = Meeting(join)
    if meeting.rendezvous:
        host.send(meeting.rendezvous)
    return meeting
