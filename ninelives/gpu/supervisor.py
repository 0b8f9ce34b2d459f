"""Keeps one loaded worker and one spare, and says how a worker was lost."""

import asyncio
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import msgspec
from msgspec.structs import replace

from ninelives.actors.deadline import Deadline
from ninelives.gpu.first_load import FirstLoad
from ninelives.gpu.vault import FIRST_MEMORY, MemoryIds
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.steps import Plan
from ninelives.messages.workers import (
    Dying,
    Exited,
    Load,
    Loaded,
    Neighbours,
    Ping,
    Starting,
    ToWorker,
    WorkerLost,
    WorkerReady,
    reported_loss,
)
from ninelives.specs.worker import MAX_START_S, WorkerSpec

MIN_HEARTBEAT_TIMEOUT_S = 20.0  # imports can hold back a heartbeat for seconds
PING_S = 3.0
PING_TIMEOUT_S = 10.0
STORAGE_WAIT_S = 600.0  # for the weights files, once they have been read before
# A standby reads no file. It may take this many times as long as the slowest load so far, finished or not.
STANDBY_LOAD_FACTOR = 4.0
MIN_STANDBY_LOAD_S = 120.0
SPARE_RETRY_S = 2.0
MAX_SPARE_RETRY_S = 300.0
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Worker(Protocol):
    """A worker at the far end of some transport. It never calls its listener from within these methods."""

    @property
    def pid(self) -> int: ...
    def listen(self, listener: Callable[[Message], None]) -> None: ...
    def send(self, message: ToWorker) -> None: ...
    def kill(self) -> None: ...


class Launcher(Protocol):
    """Starts workers, and keeps for each replica the memory that outlives them."""

    def launch(self, replica: int, memory: MemoryIds) -> Worker:
        """Start all the ranks. Raises OSError."""

    def drop_memory(self, replica: int) -> None:
        """Later workers get none of it. It is freed once those that have it are gone."""

    def release(self, *numbers: int) -> None:
        """Give up, for every replica, the memory that has these `MemoryIds`."""

    def remove(self, replica: int) -> None:
        """Its workers have been killed. Give back all that it held."""


@dataclass(eq=False)
class _Child:
    worker: Worker
    silence: Deadline = field(init=False)
    load_began: float | None = None  # once it has been sent a `Load`
    load_limit_s: float = math.inf
    loaded: Loaded | None = None  # once that has passed its checks
    loss: WorkerLost | None = None  # known before the process is gone
    is_serving: bool = False
    has_bad_memory: bool = False


class WorkerSupervisor:
    """Posts `WorkerReady`, then the worker's results, then `WorkerLost` once its process is gone.

    Where memory outlives a worker, the spare is a *standby*: it has built its model over that memory. It gets
    no plan before the worker is gone, so two never write to the same pages.

    All its workers have the same weights. One that is *on trial* loads beside the replica's own, so it starts
    no spare, waits for no file, and drops none of the replica's memory.
    """

    def __init__(
        self,
        replica: int,
        spec: WorkerSpec,
        launcher: Launcher,
        post: Callable[[Message], None],
        first_load: FirstLoad,
        *,
        warm_spare: bool,
        step_timeout_s: float,
        memory: MemoryIds = FIRST_MEMORY,
        is_on_trial: bool = False,
    ) -> None:
        self._memory = memory
        self._is_on_trial = is_on_trial
        self._children: set[_Child] = set()  # until their processes have gone
        self._replica = replica
        self._spec = spec
        self._launcher = launcher
        self._post = post
        self._first_load = first_load
        self._warm_spare = warm_spare
        self._longest_silence_s = max(step_timeout_s, MIN_HEARTBEAT_TIMEOUT_S)
        self._silence_s = self._longest_silence_s  # of a start; the first compiles, and may take any time
        self._loop = asyncio.get_running_loop()
        self._active: _Child | None = None
        self._spare: _Child | None = None
        self._next_ping = Deadline(self._ping)
        self._spare_retry = Deadline(self._start_spare)
        self._spare_retry_s = SPARE_RETRY_S
        self._spare_lost_at = 0.0
        self._has_loaded = False
        self._slowest_load_s = 0.0
        self._is_first_step_due = False  # of a standby that has taken over

    @property
    def worker(self) -> Worker | None:
        return self._active.worker if self._active else None

    @property
    def spare(self) -> Worker | None:
        return self._spare.worker if self._spare else None

    @property
    def has_standby(self) -> bool:
        return self._spare is not None and self._spare.loaded is not None

    @property
    def has_processes(self) -> bool:
        return bool(self._children)

    def end_trial(self, post: Callable[[Message], None]) -> None:
        """From now on it serves a core, with the worker that it has loaded, or else with a new one."""
        self._post, self._is_on_trial = post, False
        if self._active is None:
            self.start()
        elif self._active.loaded:
            self._announce(self._active, self._active.loaded)
            self._start_spare()

    def start(self) -> None:
        """Make the spare the worker, if there is one, and else start a new one."""
        self._next_ping.clear()
        self._spare_retry.clear()
        self._spare_retry_s = SPARE_RETRY_S
        if self._spare and self._spare.loss:
            self._drop_spare()
        try:
            self._active, self._spare = (child := self._spare or self._launch()), None
        except OSError as error:
            detail = f"A worker process cannot be started: {error}."
            loss = WorkerLost("worker failed to start", detail, is_startup_error=True)
            self._loop.call_soon(self._post, loss)
            return
        if child.loaded:
            child.silence.set(MIN_HEARTBEAT_TIMEOUT_S)
            child.worker.send(Ping())  # had it frozen since the last, its first step would be blamed
        elif child.load_began is None:
            self._load(child, MAX_START_S)

    def send(self, plan: Plan) -> None:
        if self._active:
            self._active.worker.send(plan)

    def set_neighbours(self, count: int) -> None:
        self._spec = replace(self._spec, neighbours=count)
        for child in filter(None, (self._active, self._spare)):
            child.worker.send(Neighbours(count))

    def abandon(self, loss: WorkerLost) -> None:
        """Kill the worker. The loss is posted when it has gone."""
        if self._active:
            self._kill(self._active, loss)

    def close(self) -> None:
        self._drop_spare()
        self._spare_retry.clear()
        if child := self._active:
            self._active = None
            child.silence.clear()
            child.worker.kill()

    def _launch(self) -> _Child:
        child = _Child(self._launcher.launch(self._replica, self._memory))
        self._children.add(child)
        child.silence = Deadline(partial(self._on_silence, child))
        child.worker.listen(partial(self._on_message, child))
        child.silence.set(self._silence_s)
        return child

    def _load(self, child: _Child, limit_s: float) -> None:
        child.load_began, child.load_limit_s = self._loop.time(), limit_s
        child.silence.set(self._silence_s)
        waits = self._first_load.is_known and not self._is_on_trial
        spec = replace(self._spec, storage_wait_s=STORAGE_WAIT_S if waits else 0.0)
        child.worker.send(Load(msgspec.msgpack.encode(spec)))

    def _kill(self, child: _Child, loss: WorkerLost) -> None:
        child.loss = child.loss or loss
        child.silence.clear()
        child.worker.kill()

    def _on_silence(self, child: _Child) -> None:
        if child.loaded is None:  # it may only have been slow
            self._silence_s = min(2 * self._silence_s, self._longest_silence_s)
        self._kill(child, WorkerLost("worker hung", "it fell silent"))

    def _on_message(self, child: _Child, message: Message) -> None:
        if isinstance(message, Exited):
            self._children.discard(child)
        if child is not self._active and child is not self._spare:
            return
        match message:
            case Exited():
                self._on_exit(child, message)
            case _ if child.loss:
                pass  # messages from an abandoned worker are dropped
            case Dying():
                child.loss = reported_loss(message)
            case Starting() if child.loaded is None:
                child.silence.set(self._silence_s)
                self._time_load(child)
                if child is self._active:
                    self._post(message)
            case Loaded():
                self._on_loaded(child, message)
            case Ping():
                if child is self._spare:
                    self._note_idle(child)
                elif child.loaded and not child.is_serving:
                    self._is_first_step_due = True  # a new spare's imports would slow it
                    self._spare_retry.set(SPARE_RETRY_S)
                    self._announce(child, child.loaded)
            case _ if child is self._active:
                self._post(message)
                if self._is_first_step_due:
                    self._start_spare()

    def _time_load(self, child: _Child) -> None:
        """A heartbeat comes from a thread of its own, and so goes on when the load hangs."""
        if child.load_began is not None:
            elapsed_s = self._loop.time() - child.load_began
            self._slowest_load_s = max(self._slowest_load_s, elapsed_s)
            if elapsed_s > (limit_s := child.load_limit_s):
                self._kill(child, WorkerLost("worker hung", f"it took over {limit_s:.0f} s to load"))

    def _on_loaded(self, child: _Child, loaded: Loaded) -> None:
        if loss := self._first_load.check(loaded):
            child.has_bad_memory = True
            self._kill(child, loss)
            return
        if not self._has_loaded:
            self._has_loaded, self._silence_s = True, MIN_HEARTBEAT_TIMEOUT_S
        child.loaded = loaded
        if child is self._active:
            self._announce(child, loaded)
            self._start_spare()
        else:
            self._note_idle(child)

    def _announce(self, child: _Child, loaded: Loaded) -> None:
        child.is_serving = True
        child.silence.clear()
        self._post(WorkerReady(loaded.memory == "inherited", loaded.canary_s))

    def _on_exit(self, child: _Child, exited: Exited) -> None:
        child.silence.clear()
        loss = child.loss or explain_exit(exited)
        if child is self._spare:
            self._lose_spare(loss.detail)
            return
        self._active = None
        if (exited.drops_memory or child.has_bad_memory) and not self._is_on_trial:
            self._drop_spare()
            self._launcher.drop_memory(self._replica)
        if not child.is_serving:
            loss = WorkerLost("worker failed to start", loss.detail, is_startup_error=loss.is_startup_error)
        self._post(loss)

    # The spare

    def _start_spare(self) -> None:
        active, self._is_first_step_due = self._active, False
        is_wanted = self._warm_spare and self._spare is None and not self._is_on_trial
        if not (is_wanted and active and active.loaded and active.is_serving):
            return
        try:
            self._spare = self._launch()
        except OSError as error:
            self._lose_spare(f"it cannot be started: {error}")
            return
        if active.loaded.memory == "own":
            self._spare.worker.send(Ping())  # it is answered after the imports
        else:
            limit_s = max(MIN_STANDBY_LOAD_S, STANDBY_LOAD_FACTOR * self._slowest_load_s)
            self._load(self._spare, min(limit_s, MAX_START_S))

    def _note_idle(self, spare: _Child) -> None:
        spare.silence.set(PING_S + PING_TIMEOUT_S)
        self._next_ping.set(PING_S)

    def _ping(self) -> None:
        if self._spare:
            self._spare.silence.set(PING_TIMEOUT_S)
            self._spare.worker.send(Ping())

    def _drop_spare(self) -> None:
        self._next_ping.clear()
        if spare := self._spare:
            self._spare = None
            spare.silence.clear()
            spare.worker.kill()

    def _lose_spare(self, detail: str) -> None:
        """Each try costs seconds of imports, so a spare that keeps dying is tried ever less often."""
        if self._loop.time() - self._spare_lost_at > 2 * MAX_SPARE_RETRY_S:
            self._spare_retry_s = SPARE_RETRY_S
        self._spare, self._spare_lost_at = None, self._loop.time()
        self._next_ping.clear()
        self._spare_retry.set(self._spare_retry_s)
        self._spare_retry_s = min(2 * self._spare_retry_s, MAX_SPARE_RETRY_S)
        self._post(Incident("spare lost", detail, []))


def explain_exit(exited: Exited) -> WorkerLost:
    if exited.loss:
        return exited.loss
    if (code := exited.code) >= 0:
        return WorkerLost("worker crashed", f"it exited with status {code}")
    cause = f"it got signal {-code} ({signal.strsignal(-code)})"
    return WorkerLost("worker killed" if -code in OUTSIDE_SIGNALS else "worker crashed", cause)
