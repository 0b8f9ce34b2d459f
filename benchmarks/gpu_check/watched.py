"""The real runner, with a record of its steps. A file in its folder makes the next step meet real trouble."""

import ctypes
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import torch

from ninelives.gpu.worker import runner
from ninelives.gpu.worker.setup import set_up
from ninelives.kernels.mixed import Wrapper
from ninelives.messages.steps import Plan, StepResult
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
    period_s: float  # from the start of its forward pass to the start of the next step's, on the device
    busy_s: float  # from that start until its last token was sampled


class _HostEvent:
    """Stands in for a CUDA event."""

    def record(self) -> None:
        self.moment = time.perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return 1e3 * (later.moment - self.moment)


class _Model(Wrapper):
    def __init__(self, model: Any, before_pass: Callable[[], None]) -> None:
        super().__init__(model)
        self._before_pass = before_pass

    def stage(self, *arguments: Any) -> Callable[[], Any]:
        forward = self._inner.stage(*arguments)
        self._before_pass()
        return forward


class _Kernels(Wrapper):
    def __init__(self, kernels: Any, mark: Callable[[], Any]) -> None:
        super().__init__(kernels)
        self._mark = mark
        self.last_read = None

    def read(self, tokens: Any) -> Any:
        later = self._inner.read(tokens)
        self.last_read = self._mark()
        return later


class WatchedRunner(runner.Runner):
    def __init__(self, folder: Path, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> None:
        self._folder, self._has_gpu = folder, is_on_cuda(spec.kernels)
        self._file = (folder / STEPS_FILE).open("ab", buffering=0)
        self._is_strict = self._has_gpu and (folder / NO_WAITING).exists()
        self._began = self._last = self._trouble = None
        with (
            mock.patch.object(runner, "set_up", self._set_up),
            mock.patch.object(Drawn, "read", reusing_read()),
        ):
            super().__init__(spec, on_progress)

    def execute(self, plan: Plan) -> StepResult:
        cues = [self._folder / name for name in (ILLEGAL_ACCESS, OUT_OF_MEMORY)] if len(plan.rows) > 1 else []
        self._trouble = next((cue for cue in cues if cue.exists()), None)
        replays, self._began, self._watched.last_read = self._replays(), None, None
        if self._is_strict:
            torch.cuda.set_sync_debug_mode("error")
        result, began, ended = super().execute(plan), self._began, self._watched.last_read
        if self._last and began:  # the device has passed all three marks, as this step's result is here
            counts, last_began, last_ended = self._last
            step = Step(
                *counts, last_began.elapsed_time(began) / 1e3, last_began.elapsed_time(last_ended) / 1e3
            )
            self._file.write(msgspec.json.encode(step) + b"\n")
        counts = (len(plan.rows), sum(row.end - row.start for row in plan.rows), self._replays() > replays)
        self._last = (counts, began, ended) if began and ended else None
        return result

    def _set_up(self, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> Any:
        loaded = set_up(spec, on_progress)
        self._replays = lambda: getattr(loaded.model, "replayed_steps", 0)
        self._watched = _Kernels(loaded.kernels, self._mark)
        return dataclasses.replace(
            loaded, kernels=self._watched, model=_Model(loaded.model, self._before_pass)
        )

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True) if self._has_gpu else _HostEvent()
        event.record()
        return event

    def _before_pass(self) -> None:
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
