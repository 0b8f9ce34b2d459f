"""The real runner, made to fail on marked requests."""

import ctypes
import os
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from ninelives.chaos.live.marks import FaultType, read_mark
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.work import RowState
from ninelives.messages.steps import Plan, Row, StepResult
from ninelives.specs.worker import WorkerSpec

STEP_COST_TOKENS = 128  # as on a card; at a CPU's costs a busy batch would hardly draft at all
MARKED_DRAFTS = 3  # any more could carry a short request from before its mark to its end in one step


class FaultyRunner(Runner):
    def __init__(self, pace_s: float, spec: WorkerSpec, on_progress: Callable[[int, int], None]) -> None:
        device = replace(spec.device, step_cost_tokens=STEP_COST_TOKENS)
        super().__init__(replace(spec, device=device), on_progress)
        self._pace_s = pace_s
        self._step_tokens = 0
        self._is_struck = spec.rank == spec.ranks - 1  # one rank fails, and leaves the rest in a collective

    def execute(self, plan: Plan) -> StepResult:
        time.sleep(self._pace_s)
        self._step_tokens = sum(row.end - row.start for row in plan.rows)
        return super().execute(plan)

    def _begin(self, row: Row) -> RowState:
        work = super()._begin(row)
        mark = read_mark(work.lease.sampling)
        if mark is None:
            return work
        work.allowance = min(work.allowance, MARKED_DRAFTS)
        if not self._is_struck and mark.fault_type not in ("out of memory", "non-finite"):
            return work
        if mark.fault_type in ("out of memory", "rank out of memory"):
            if self._step_tokens > mark.amount:
                raise MemoryError
        elif work.end >= work.lease.prompt_length + mark.amount:
            _strike(mark.fault_type, work)
        return work


def _strike(fault_type: FaultType, work: RowState) -> None:
    match fault_type:
        case "segfault":
            ctypes.string_at(0)
        case "hang":
            while True:  # until the watchdog kills it
                time.sleep(60)
        case "sigkill":  # as the kernel does to a process that outgrows its memory
            os.kill(os.getpid(), signal.SIGKILL)
        case "raise":
            raise RuntimeError("a poison request")
        case "non-finite":  # the row is not computed, so its pages hold junk that nobody may reuse
            work.fault = "non-finite logits"
