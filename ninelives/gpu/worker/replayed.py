"""A model on the `cpu` kernels whose small steps are replayed from recordings."""

from collections.abc import Callable
from functools import partial

from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.stream import Rows
from ninelives.models.interface import Batch, Model, Pools


class Replayed:
    """For one rank alone: a collective waits for the queue in mid-pass."""

    def __init__(self, model: Model[Rows], kernels: CpuKernels) -> None:
        self.draft_head = model.draft_head
        self._model = model
        self._recordings = kernels.recordings()

    def stage(self, batch: Batch[Rows], pools: Pools[Rows]) -> Callable[[], Rows]:
        return self._recordings.replayed(partial(self._model.stage, batch, pools), batch.tokens, batch.spans)

    def logits(self, hidden: Rows) -> Rows:
        return self._model.logits(hidden)
