"""Runs plans on a decoder that pools. A row that reaches its log's end gives a vector and no sample."""

from typing import Any, cast

import numpy as np
from msgspec.structs import replace

from ninelives.errors import StartupError
from ninelives.gpu.worker.lease import Lease
from ninelives.gpu.worker.results import Launched
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.gpu.worker.step import Stepper
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.buffers import PICKS
from ninelives.kernels.interface import Floats, T
from ninelives.messages.steps import RowResult, StepResult
from ninelives.models.pooling import PooledDecoder
from ninelives.specs.worker import WorkerSpec

_CANARY_VALUES = 16


def pooled_results(rows: Floats) -> list[RowResult]:
    failed = set(np.nonzero(~np.isfinite(rows))[0].tolist())
    return [
        RowResult(fault="non-finite logits") if index in failed else RowResult((0,), pooled=row.tobytes())
        for index, row in enumerate(rows)
    ]


def canary_of(result: RowResult, spec: WorkerSpec) -> list[float]:
    """A few of its values, on the scale of logprobs. Raises StartupError."""
    if not result.pooled:
        raise StartupError(
            f"The model gives non-finite values in {spec.dtype}; check its weights and --dtype."
        )
    values = np.frombuffer(result.pooled, np.float32)[:_CANARY_VALUES]
    return list(map(float, values / max(np.abs(values).max(), 1.0)))


class _PoolingStepper(Stepper[T]):
    pooled: list[RowResult]  # of the last step, by pick

    def _sample(self, batch: ForwardBatch, hidden: T) -> None:
        kernels, model = self._kernels, cast(PooledDecoder[T], self._model)
        kernels.fill(batch.outputs.sampled, 0)
        kernels.accept(batch)
        if self._writes_checksums:
            self._caches.checksum_cells(batch)
        lasts = (
            kernels.take(hidden, batch.inputs.picks[some]) for some in self._loaded.slices(batch.shape.picks)
        )
        self.pooled = [result for last in lasts for result in pooled_results(model.pool(last))]


class PoolingRunner(Runner):
    stepper: _PoolingStepper[Any]

    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[Any]) -> None:
        super().__init__(spec, loaded)
        self.stepper = _PoolingStepper(
            loaded, None, writes_checksums=spec.device.outlives, logprobs_mode=spec.logprobs_mode
        )
        self._pooled: dict[Launched, dict[Lease, RowResult]] = {}  # of the steps in flight

    def collect(self) -> StepResult:
        step = self._in_flight[0]
        result, pooled = super().collect(), self._pooled.pop(step, {})
        rows = [
            pooled[lease] if row.tokens else row for lease, row in zip(step.owners, result.rows, strict=True)
        ]
        return replace(result, rows=rows)

    def _run(self, step: Launched) -> None:
        super()._run(step)
        ending = np.flatnonzero(cast(Any, step.table)[PICKS]).tolist()
        self._pooled[step] = {
            step.leases[at]: one for at, one in zip(ending, self.stepper.pooled, strict=True)
        }
