"""Keeps one loaded worker and one warm spare, and says how a worker was lost."""

import asyncio
import math
import signal
from collections.abc import Callable
from functools import partial
from typing import Protocol

import msgspec

from ninelives.actors.deadline import Deadline
from ninelives.messages.base import Message
from ninelives.messages.reports import Incident
from ninelives.messages.steps import Plan
from ninelives.messages.workers import (
    Dying,
    Exited,
    Load,
    Loaded,
    Starting,
    ToWorker,
    WorkerLost,
    WorkerReady,
)
from ninelives.specs.device import CUDA_BACKENDS
from ninelives.specs.worker import MAX_START_S, WorkerSpec

MIN_HEARTBEAT_TIMEOUT_S = 20.0  # imports can hold back a heartbeat for seconds
SPARE_RETRY_S = 2.0
MAX_SPARE_RETRY_S = 300.0
CANARY_TOLERANCE = 0.05
GPU_CANARY_TOLERANCE = 0.5  # a GPU may sum in another order at each start; bf16 logits step by 0.125
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Worker(Protocol):
    """A worker at the far end of some transport. It never calls its listener from within these methods."""

    @property
    def pid(self) -> int: ...
    def listen(self, listener: Callable[[Message], None]) -> None: ...
    def send(self, message: ToWorker) -> None: ...
    def kill(self) -> None: ...


class WorkerSupervisor:
    """Posts `WorkerReady`, then the worker's results, then `WorkerLost` once its process is gone."""

    def __init__(
        self,
        spec: WorkerSpec,
        launch: Callable[[], Worker],
        post: Callable[[Message], None],
        *,
        warm_spare: bool,
        step_timeout_s: float,
    ) -> None:
        self.worker: Worker | None = None
        self.spare: Worker | None = None
        self._load = Load(msgspec.msgpack.encode(spec))
        self._tolerance = GPU_CANARY_TOLERANCE if spec.kernels in CUDA_BACKENDS else CANARY_TOLERANCE
        self._launch = launch
        self._post = post
        self._warm_spare = warm_spare
        self._heartbeat_timeout_s = max(step_timeout_s, MIN_HEARTBEAT_TIMEOUT_S)
        self._loop = asyncio.get_running_loop()
        self._heartbeat_deadline = Deadline(lambda: self.abandon(WorkerLost("worker hung", "it fell silent")))
        self._spare_retry = Deadline(self._start_spare)
        self._spare_retry_s = SPARE_RETRY_S
        self._spare_error = ""
        self._start_due = 0.0
        self._is_loaded = False
        self._loss: WorkerLost | None = None  # known before the process is gone
        self._canary: list[float] | None = None

    def start(self) -> None:
        """Load a worker: the spare if there is one."""
        self._is_loaded, self._loss = False, None
        self._spare_retry.clear()
        self._spare_retry_s = SPARE_RETRY_S
        try:
            self.worker, self.spare = self.spare or self._listen_to_new(), None
        except OSError as error:
            loss = WorkerLost("worker failed to start", f"A worker process cannot be started: {error}.")
            self._loop.call_soon(self._post, loss)
            return
        self._start_due = self._loop.time() + MAX_START_S
        self._heartbeat_deadline.set(self._heartbeat_timeout_s)
        self.worker.send(self._load)

    def send(self, plan: Plan) -> None:
        if self.worker is not None:
            self.worker.send(plan)

    def abandon(self, loss: WorkerLost) -> None:
        """Kill the worker. The loss is posted when it has gone, and its memory with it."""
        if self.worker is not None:
            self._loss = self._loss or loss
            self.worker.kill()

    def close(self) -> None:
        self._heartbeat_deadline.clear()
        self._spare_retry.clear()
        workers, self.worker, self.spare = (self.worker, self.spare), None, None
        for worker in workers:
            if worker is not None:
                worker.kill()

    def _listen_to_new(self) -> Worker:
        worker = self._launch()
        worker.listen(partial(self._on_message, worker))
        return worker

    def _start_spare(self) -> None:
        if self._warm_spare and self.spare is None:
            self._spare_error = ""
            try:
                self.spare = self._listen_to_new()
            except OSError as error:
                self._lose_spare(f"it cannot be started: {error}")

    def _lose_spare(self, detail: str) -> None:
        """Each try costs seconds of imports, so a spare that keeps dying is tried ever less often."""
        self.spare = None
        self._spare_retry.set(self._spare_retry_s)
        self._spare_retry_s = min(2 * self._spare_retry_s, MAX_SPARE_RETRY_S)
        self._post(Incident("spare lost", detail, []))

    def _on_message(self, worker: Worker, message: Message) -> None:
        if worker is self.spare and isinstance(message, Dying):
            self._spare_error = message.reason
        if worker is self.spare and isinstance(message, Exited):
            self._lose_spare(self._spare_error or explain_exit(message).detail)
        if worker is not self.worker:
            return
        match message:
            case Exited():
                self._lose(message)
            case _ if self._loss:
                pass  # messages from an abandoned worker are dropped
            case Dying():
                self._loss = WorkerLost("worker crashed", message.reason)
            case Starting():
                self._heartbeat_deadline.set(self._heartbeat_timeout_s)
                if self._loop.time() > self._start_due:
                    self.abandon(WorkerLost("worker hung", f"it took over {MAX_START_S:.0f} s to load"))
                self._post(message)
            case Loaded():
                self._check_canary(message.canary)
            case _:
                self._post(message)

    def _check_canary(self, canary: list[float]) -> None:
        self._heartbeat_deadline.clear()
        known = self._canary or canary
        if not all(map(math.isfinite, canary)):
            self.abandon(WorkerLost("worker crashed", "The model's output is not finite; check its weights."))
        elif len(known) != len(canary) or math.dist(known, canary) > self._tolerance:
            self.abandon(WorkerLost("worker crashed", "its answer to the canary is not the first worker's"))
        else:
            self._canary, self._is_loaded = known, True
            self._post(WorkerReady())
            if self.worker is not None:
                self._start_spare()

    def _lose(self, exited: Exited) -> None:
        self._heartbeat_deadline.clear()
        self.worker = None
        loss = self._loss or explain_exit(exited)
        self._post(loss if self._is_loaded else WorkerLost("worker failed to start", loss.detail))


def explain_exit(exited: Exited) -> WorkerLost:
    if exited.loss:
        return exited.loss
    if (code := exited.code) >= 0:
        return WorkerLost("worker crashed", f"it exited with status {code}")
    cause = f"it got signal {-code} ({signal.strsignal(-code)})"
    return WorkerLost("worker killed" if -code in OUTSIDE_SIGNALS else "worker crashed", cause)
