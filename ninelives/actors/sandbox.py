"""The host's side of a sandbox: a process that runs native code on clients' input, each job in a fork.

A fork has a socket of its own, so a job that crashes, hangs or is cancelled costs no other job anything.
"""

import asyncio
import io
import itertools
import os
import signal
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Literal
from weakref import WeakValueDictionary

from ninelives.actors.child import EXIT_WAIT_S, child_environment, module_command, socket_arguments
from ninelives.actors.forks import HEADER, ORDER
from ninelives.errors import EngineFailed, NoRoom

FORK_TIMEOUT_S = 10.0  # for a process that has forked before; past it, that counts as frozen
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # a process with threads cannot fork

Cause = Literal["unstarted", "killed", "frozen", "timeout", "crashed"]


class ForkFailed(Exception):
    """A job gave no whole answer. `timeout` is by processor time, and `frozen` by the clock."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause


class FairQueue:
    """Who may run a job next. Tenants take turns, as each has only `per_tenant` jobs running or in line."""

    def __init__(self, places: int = 1, per_tenant: int = 1) -> None:
        self._places = asyncio.Semaphore(places)
        self._per_tenant = per_tenant
        self._turns = WeakValueDictionary[str, asyncio.Semaphore]()
        self._waiting = Counter[tuple[str, str]]()

    @asynccontextmanager
    async def turn(
        self, tenant: str, noun: str, verb: str, most_waiting: int, wait_s: float
    ) -> AsyncIterator[None]:
        """Raises NoRoom, which says that a `noun` waits to be `verb`."""
        if self._waiting[tenant, noun] >= most_waiting:
            raise NoRoom(f"{most_waiting} {noun}s are waiting to be {verb}; try again shortly.")
        self._waiting[tenant, noun] += 1
        turn = self._turns.setdefault(tenant, asyncio.Semaphore(self._per_tenant))
        try:
            async with asyncio.timeout(wait_s) as waiting, turn, self._places:
                waiting.reschedule(None)
                yield
        except TimeoutError:
            raise NoRoom(f"The {noun} waited {wait_s:g} s to be {verb}; try again shortly.") from None
        finally:
            self._waiting -= Counter([(tenant, noun)])


class Fork:
    """One job's connection. It lets the event loop run between the parts of a large frame."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._loop = asyncio.get_running_loop()

    async def send(self, frame: bytes) -> None:
        await self.send_parts(len(frame), [frame])

    async def send_parts(self, size_bytes: int, parts: Iterable[bytes | memoryview]) -> None:
        await self._loop.sock_sendall(self._connection, HEADER.pack(size_bytes))
        for part in parts:
            await self._loop.sock_sendall(self._connection, part)
            await asyncio.sleep(0)

    async def receive(self, most_bytes: int) -> bytes:
        (size,) = HEADER.unpack(await self._read(HEADER.size))
        if size > most_bytes:
            raise ForkFailed("crashed")
        return await self._read(size)

    async def _read(self, size: int) -> bytes:
        buffer, done = io.BytesIO(bytes(size)), 0  # unlike a bytearray, it becomes bytes with no copy
        with buffer.getbuffer() as view:
            while done < size:
                if done:
                    await asyncio.sleep(0)
                with view[done:] as rest:
                    if not (count := await self._loop.sock_recv_into(self._connection, rest)):
                        raise ConnectionResetError
                done += count
        return buffer.getvalue()


class _Process:
    def __init__(self, process: asyncio.subprocess.Process, control: socket.socket) -> None:
        self._process = process
        self._control = control
        self.has_forked = False

    @property
    def is_stopped(self) -> bool:
        return self._control.fileno() < 0

    @contextmanager
    def order(self, number: int, *, is_start: bool) -> Iterator[socket.socket]:
        """Yield the socket on which the fork talks, or on which its exit code comes. Raises OSError."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                socket.send_fds(self._control, [ORDER.pack(is_start, number)], [theirs.fileno()])
            ours.setblocking(False)
            yield ours

    async def stop(self) -> None:
        if not self.is_stopped and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._control.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), EXIT_WAIT_S)


class Sandbox:
    """Runs a module that calls `serve_forks`. It starts when it is first needed, and again if it has died."""

    def __init__(self, module: str, setup: bytes) -> None:
        self._module = module
        self._setup = setup
        self._process: _Process | None = None
        self._starting = asyncio.Lock()
        self._numbers = itertools.count()
        self._is_closed = False

    @asynccontextmanager
    async def fork(self, start_s: float, run_s: float) -> AsyncIterator[Fork]:
        """The fork is killed when the block ends. Raises ForkFailed, or EngineFailed once it is closed."""
        process, number = await self._running(), next(self._numbers)
        has_started = has_ended = False
        try:
            with process.order(number, is_start=True) as connection:
                fork = Fork(connection)
                async with asyncio.timeout(min(start_s, FORK_TIMEOUT_S) if process.has_forked else start_s):
                    await fork.receive(0)
                has_started = process.has_forked = True
                async with asyncio.timeout(run_s):
                    yield fork
        except OSError as error:  # which a timeout is
            if not has_started:
                await process.stop()
                raise ForkFailed("unstarted") from None
            if isinstance(error, TimeoutError):
                raise ForkFailed("frozen") from None
            has_ended = True
            raise ForkFailed(await _cause_of_end(process, number)) from None
        finally:
            if not has_ended:
                with suppress(OSError), process.order(number, is_start=False):
                    pass

    async def aclose(self) -> None:
        self._is_closed = True
        async with self._starting:
            if self._process:
                await self._process.stop()

    async def _running(self) -> _Process:
        async with self._starting:
            if self._is_closed:
                raise EngineFailed("The engine was closed.")
            if self._process is None or self._process.is_stopped:
                try:
                    self._process = await self._start()
                except OSError:
                    raise ForkFailed("unstarted") from None
            return self._process

    async def _start(self) -> _Process:
        control, theirs = socket.socketpair()
        with theirs:
            try:
                process = await asyncio.create_subprocess_exec(
                    *module_command(self._module, *socket_arguments(theirs.fileno())),
                    env=child_environment() | _ONE_THREAD,
                    stdin=asyncio.subprocess.PIPE,
                    stdout=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is for the host, and killing the group takes the forks too
                )
            except BaseException:
                control.close()
                raise
        control.setblocking(False)
        if process.stdin:
            process.stdin.write(self._setup)
            process.stdin.close()
        return _Process(process, control)


async def _cause_of_end(process: _Process, number: int) -> Cause:
    with suppress(OSError, ValueError), process.order(number, is_start=False) as connection:
        async with asyncio.timeout(EXIT_WAIT_S):
            code = int(await asyncio.get_running_loop().sock_recv(connection, 16))
        return "timeout" if code == -signal.SIGPROF else "killed" if code == -signal.SIGKILL else "crashed"
    await process.stop()
    return "killed"
