"""`python -m benchmarks.host.worker LOG PACE KERNELS SOCKET HOST_PID`: a worker that computes nothing."""

import struct
import sys
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from benchmarks.host.model import clock_token
from ninelives.gpu.worker.loop import run
from ninelives.messages.steps import Plan, RowResult, StepResult
from ninelives.messages.workers import Loaded

PACE_S = 0.005
_ENTRY = struct.Struct("ddq")


def command(log: Path | str, pace_s: float = PACE_S) -> tuple[str, ...]:
    return "benchmarks.host.worker", str(log), str(pace_s)


class Step(NamedTuple):
    began: float
    idle_s: float  # since the end of the step before
    rows: int


def count_steps(log: Path) -> int:
    return log.stat().st_size // _ENTRY.size


def read_steps(log: Path) -> list[Step]:
    whole = count_steps(log) * _ENTRY.size
    return [Step(*entry) for entry in _ENTRY.iter_unpack(log.read_bytes()[:whole])]


class PacedDevice:
    """Each step takes the same time, and is logged. All the time between steps counts as idle.

    That includes the time in which this process sends a result and reads a plan, which a real device hides.
    """

    def __init__(self) -> None:
        self._log = Path(sys.argv[1]).open("ab", buffering=0)  # noqa: SIM115 (it lasts as long as the process)
        self._pace_s = float(sys.argv[2])
        self._ended = time.monotonic()
        self._prompt_lengths: dict[int, int] = {}
        self._results: deque[StepResult] = deque()

    def is_ready(self) -> bool:
        return True

    def collect(self) -> StepResult:
        return self._results.popleft()

    def launch(self, plan: Plan) -> None:
        began, lengths = time.monotonic(), self._prompt_lengths
        self._log.write(_ENTRY.pack(began, began - self._ended, len(plan.rows)))
        for lease in plan.closings:
            lengths.pop(lease, None)
        lengths |= {opening.lease: len(opening.tokens) for opening in plan.openings}
        samples = [row.end >= lengths[row.lease] for row in plan.rows]
        time.sleep(max(0.0, began + self._pace_s - time.monotonic()))
        results = (RowResult(), RowResult((clock_token(),)))
        answer = StepResult(plan.epoch, plan.step, [results[has_token] for has_token in samples])
        self._results.append(answer)
        self._ended = time.monotonic()


if __name__ == "__main__":
    run(lambda: lambda spec, on_progress: (PacedDevice(), Loaded([0.0])))
