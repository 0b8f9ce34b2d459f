"""The real runner, with a record of its steps. A file in its folder makes the next step meet real trouble."""

import ctypes
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import msgspec
import torch

from ninelives.gpu.worker.startup import start
from ninelives.messages.steps import Plan, StepResult
from ninelives.messages.workers import Loaded
from ninelives.models.dummy import Drawn
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

STEPS_FILE = "steps.jsonl"
ILLEGAL_ACCESS, OUT_OF_MEMORY, NO_WAITING = "illegal-access", "out-of-memory", "no-waiting"
REUSED_BYTES = 1 << 16  # a larger made-up tensor is drawn once for all of its shape


class Step(msgspec.Struct):
    rows: int
    tokens: int
    is_replayed: bool
    period_s: float  # from its start to the next step's, on the device
    busy_s: float  # from that start until its results had been copied
    python_s: float  # that the worker took to launch and to collect it, without the wait between


class _HostEvent:
    """Stands in for a CUDA event."""

    def record(self) -> None:
        self.moment = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1e3 * (later.moment - self.moment)


class _Launched(NamedTuple):
    counts: tuple[int, int, bool]  # as `Step` begins
    began: Any  # an event, or None if every row was left out
    ended: Any
    python_s: float


class WatchedRunner:
    def __init__(self, folder: Path, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> None:
        self._folder, self._has_gpu = folder, is_on_cuda(spec.kernels)
        self._file = (folder / STEPS_FILE).open("ab", buffering=0)
        self._began = self._trouble = None
        self._in_flight: deque[_Launched] = deque()
        self._last: _Launched | None = None
        with mock.patch.object(Drawn, "read", reusing_read()):
            self._runner, self.report = start(spec, on_progress)
        stepper = self._runner.stepper
        self._plan, stepper.plan = stepper.plan, self._before_pass
        self.is_ready = self._runner.is_ready
        if self._has_gpu and (folder / NO_WAITING).exists():
            torch.cuda.set_sync_debug_mode("error")

    def launch(self, plan: Plan) -> None:
        cues = [self._folder / name for name in (ILLEGAL_ACCESS, OUT_OF_MEMORY)] if len(plan.rows) > 1 else []
        self._trouble = next((cue for cue in cues if cue.exists()), None)
        replays, self._began, began_s = self._replays(), None, time.perf_counter()
        self._runner.launch(plan)
        python_s, ended = time.perf_counter() - began_s, self._mark()
        counts = (len(plan.rows), sum(row.end - row.start for row in plan.rows), self._replays() > replays)
        self._in_flight.append(_Launched(counts, self._began, ended, python_s))

    def collect(self) -> StepResult:
        step, last = self._in_flight.popleft(), self._last
        step.ended.synchronize()
        began_s, result = time.perf_counter(), self._runner.collect()
        self._last = step._replace(python_s=step.python_s + time.perf_counter() - began_s)
        if last and last.began and step.began:
            times = (last.began.elapsed_time(mark) / 1e3 for mark in (step.began, last.ended))
            self._file.write(msgspec.json.encode(Step(*last.counts, *times, last.python_s)) + b"\n")
        return result

    def _replays(self) -> int:
        return getattr(self._runner.stepper.replays, "replayed_steps", 0)

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._has_gpu else _HostEvent()
        event.record()
        return event

    def _before_pass(self, batch: Any) -> None:
        self._plan(batch)
        self._began, cue, self._trouble = self._mark(), self._trouble, None
        if cue is None:
            return
        cue.unlink()
        if cue.name == OUT_OF_MEMORY:
            torch.empty(1 << 50, dtype=torch.uint8, device="cuda" if self._has_gpu else "cpu")
        elif self._has_gpu:
            from benchmarks.gpu_check.wild import write_wildly

            write_wildly()
        else:
            ctypes.string_at(0)


def open_watched(
    folder: Path, spec: WorkerSpec, on_progress: Callable[[int, int], None]
) -> tuple[WatchedRunner, Loaded]:
    runner = WatchedRunner(folder, spec, on_progress)
    return runner, runner.report


def reusing_read() -> Callable[..., Any]:
    """Drawing 35 GB would take most of a minute. Each copy has its own place on the GPU all the same."""
    read, drawn = Drawn.read, {}

    def reuse(tensor: Drawn, *part: slice | None) -> Any:
        if tensor.size_bytes < REUSED_BYTES:
            return read(tensor, *part)
        if (key := (tensor.shape, tensor.dtype, tensor.tensor.role, repr(part))) not in drawn:
            drawn[key] = read(tensor, *part)
        return drawn[key]

    return reuse
