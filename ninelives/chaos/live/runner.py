"""The real runner, made to fail on marked requests."""

import ctypes
import os
import signal
import time
from collections.abc import Callable

from msgspec.structs import replace

from ninelives.chaos.live.marks import FaultType, read_mark
from ninelives.chaos.live.scribble import scribble
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.results import Launched
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import set_up
from ninelives.gpu.worker.startup import prepare, report
from ninelives.messages.steps import Row
from ninelives.messages.workers import Loaded
from ninelives.specs.worker import WorkerSpec

STEP_COST_TOKENS = 128  # as on a GPU; at a CPU's costs a busy batch would hardly draft at all
MARKED_DRAFTS = 3  # any more could carry a short request from before its mark to its end in one step


class FaultyRunner(Runner):
    pace_s = 0.0

    def _admit(self, step: Launched, horizon: int) -> None:
        time.sleep(self.pace_s)
        tokens = sum(row.end - row.start for row in step.rows)
        step.rows = [
            self._obey(row, lease, tokens) for row, lease in zip(step.rows, step.leases, strict=True)
        ]
        super()._admit(step, horizon)

    def _obey(self, row: Row, lease: Lease, step_tokens: int) -> Row:
        mark = read_mark(lease.opening.sampling)
        if mark is None:
            return row
        # One rank fails, and leaves the rest in a collective.
        if self.spec.rank == self.spec.ranks - 1 or mark.fault_type in ("out of memory", "non-finite"):
            if mark.fault_type in ("out of memory", "rank out of memory"):
                if step_tokens > mark.amount:
                    raise MemoryError
            elif (
                max(lease.start, row.start) + row.end - row.start >= lease.opening.prompt_length + mark.amount
            ):
                _strike(mark.fault_type, lease)
        return replace(row, drafts=min(row.drafts, MARKED_DRAFTS))


def start_faulty(
    pace_s: float, spec: WorkerSpec, on_progress: Callable[[int, int], None]
) -> tuple[Runner, Loaded]:
    spec = replace(spec, device=replace(spec.device, step_cost_tokens=STEP_COST_TOKENS))
    runner = FaultyRunner(spec, set_up(spec, on_progress))
    prepare(runner)
    answer, runner.pace_s = report(runner), pace_s
    return runner, answer


def _strike(fault_type: FaultType, lease: Lease) -> None:
    if fault_type != "non-finite":
        scribble()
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
            lease.fault, lease.ended_at = "non-finite logits", -1
