"""Worker processes as the host sees them: started by exec, spoken to over a socket pair."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from typing import Any

import anyio
import msgspec

from ninelives.actors.child import EXIT_WAIT_S, child_environment, module_command, socket_arguments
from ninelives.errors import InvariantError
from ninelives.gpu import oom, wire
from ninelives.gpu.group import group_ranks
from ninelives.gpu.supervisor import Worker
from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds, Vaults, VaultStore
from ninelives.messages.base import Message
from ninelives.messages.workers import Dying, Exited

POLL_S = 0.005


class WorkerProcess:
    """One child. Its listener gets its messages, and last of all one `Exited`."""

    def __init__(
        self,
        arguments: Sequence[str],
        decoder: msgspec.msgpack.Decoder[Any] = wire.FROM_WORKER,
        vaults: Vaults | None = None,
    ) -> None:
        """`arguments` are a module and its own arguments. Raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._reader = wire.FrameReader(decoder)
        self._unsent = bytearray()  # at most the plans in flight
        self._listener: Callable[[Message], None] = lambda message: None
        self._oom = oom.OomWatcher()
        self._was_killed = False
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs, contextlib.ExitStack() as on_error:
            on_error.enter_context(self._socket)
            self._process = subprocess.Popen(
                module_command(*arguments, *socket_arguments(theirs.fileno())),
                env={**child_environment(), **(vaults.environment if vaults else {})},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(vaults.descriptors if vaults else ())],
                # Its own group, because Ctrl-C is for the host to handle. But the host's session, because the
                # kernel then wakes and hangs up a frozen worker when the host dies, even before `die_with`.
                process_group=0,
            )
            on_error.pop_all()
        self.pid = self._process.pid

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener
        self._loop.add_reader(self._socket, self._read)

    def send(self, message: Message) -> None:
        if self._is_connected:
            self._unsent += wire.frame(message)
            self._write()
            if self._unsent:
                self._loop.add_writer(self._socket, self._write_rest)

    def kill(self) -> None:
        if not self.has_exited:  # until it is reaped, its id cannot be another's
            self._was_killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self._disconnect()

    @property
    def _is_connected(self) -> bool:
        return self._socket.fileno() >= 0

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # it is dead, and the reader is about to find out how

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._socket)

    def _read(self) -> None:
        try:
            data = self._socket.recv(wire.READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._disconnect()
            return
        self._oom.note_alive()
        try:
            messages = list(self._reader.feed(data))
        except (msgspec.DecodeError, InvariantError) as error:
            self._listener(Dying(f"it sent a damaged message: {error}"))
            self.kill()
            return
        for message in messages:
            self._listener(message)

    def _disconnect(self) -> None:
        if self._is_connected:
            self._loop.remove_reader(self._socket)
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._loop.call_soon(self._reap, self._loop.time() + EXIT_WAIT_S)

    def _reap(self, due: float) -> None:
        if self.has_exited:
            code = self._process.returncode
            is_oom = not self._was_killed and self._oom.explains(code)
            self._listener(Exited(code, oom.LOSS if is_oom else None, drops_memory=is_oom))
        elif self._loop.time() < due:
            self._loop.call_later(POLL_S, self._reap, due)
        else:
            self.kill()
            self._listener(Exited(-signal.SIGKILL, drops_memory=True))


class Processes:
    """The launcher for this machine. It leaves no worker behind, and none of their memory."""

    def __init__(self, *arguments: str, ranks: int = 1, shares_weights: bool = True) -> None:
        """Replicas can share their weights if they share a device."""
        self._arguments = arguments
        self._ranks = ranks
        self._store = VaultStore(shares_weights=shares_weights)
        self._started: list[WorkerProcess] = []
        self._early: WorkerProcess | None = None

    def launch_early(self) -> None:
        """Let the first worker do its imports while the host reads the model's files."""
        with contextlib.suppress(OSError):  # `launch` tries again, and its caller reports the failure
            self._early = self._launch_rank(0, 0, FIRST_MEMORY)

    def launch(self, replica: int, memory: MemoryIds = FIRST_MEMORY) -> Worker:
        """Raises OSError, and then leaves no rank running."""
        workers: list[WorkerProcess] = []
        with contextlib.ExitStack() as on_error:
            for rank in range(self._ranks):
                workers.append(self._launch_rank(replica, rank, memory))
                on_error.callback(workers[-1].kill)
            on_error.pop_all()
        return group_ranks(workers)

    def drop_memory(self, replica: int) -> None:
        self._store.drop(replica)

    def release(self, *numbers: int) -> None:
        self._store.release(numbers)

    def remove(self, replica: int) -> None:
        self.drop_memory(replica)

    def _launch_rank(self, replica: int, rank: int, memory: MemoryIds) -> WorkerProcess:
        if self._early and replica == rank == 0:
            worker, self._early = self._early, None
            return worker
        worker = WorkerProcess(self._arguments, vaults=self._store.vaults(memory, replica, rank))
        self._started = [other for other in self._started if not other.has_exited] + [worker]
        return worker

    async def aclose(self) -> None:
        for worker in self._started:
            worker.kill()
        self._store.close()
        with anyio.move_on_after(EXIT_WAIT_S, shield=True):
            for worker in self._started:
                while not worker.has_exited:  # noqa: ASYNC110 (a child's exit has no portable event)
                    await anyio.sleep(POLL_S)
