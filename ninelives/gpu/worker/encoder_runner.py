"""Runs plans on an encoder. Each row is a whole input, so nothing of a lease outlasts its step."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

import numpy as np

from ninelives.errors import InvariantError
from ninelives.gpu.worker.pooling_runner import pooled_results
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.kernels.encoders import EncoderShape
from ninelives.messages.steps import Opening, Plan, RowResult, StepResult
from ninelives.models.interface import EncoderBatch
from ninelives.models.pooling import PooledEncoder
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import TUNED_ROWS, fewest_rows
from ninelives.specs.worker import WorkerSpec


class EncoderRunner:
    """It has the calls of `Runner`, but a step is over when `launch` returns."""

    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[Any]) -> None:
        self.spec = spec
        self.loaded = loaded
        self._model = cast(PooledEncoder[Any], loaded.model)
        heads, head_dim = spec.model.num_heads, spec.model.head_dim
        self._shape = EncoderShape(num_heads=heads, num_kv_heads=heads, head_dim=head_dim, dtype=spec.dtype)
        self._results: deque[StepResult] = deque()

    def launch(self, plan: Plan) -> None:
        began, openings = time.perf_counter(), self._checked(plan)
        rows = self.encode([one.tokens for one in openings], [one.pair_start for one in openings])
        self._results.append(StepResult(plan.epoch, plan.step, rows, elapsed_s=time.perf_counter() - began))

    def is_ready(self) -> bool:
        return True

    def collect(self) -> StepResult:
        return self._results.popleft()

    def use_threads(self, count: int) -> None:
        self.loaded.kernels.use_threads(count)

    def encode(self, inputs: Sequence[Sequence[int]], pair_starts: Sequence[int] = ()) -> list[RowResult]:
        kernels, lengths = self.loaded.kernels, np.array(list(map(len, inputs)), np.int32)
        tokens = np.fromiter(chain.from_iterable(inputs), np.int32)
        if not 0 <= tokens.min() <= tokens.max() < self.spec.model.vocab_size:
            raise InvariantError(
                f"An input has a token outside the vocabulary of {self.spec.model.vocab_size}."
            )
        starts = np.cumsum(lengths, dtype=np.int32) - lengths
        pairs = np.array(pair_starts or [0] * len(inputs), np.int32)
        with kernels.guard():
            batch = EncoderBatch(
                tokens, starts, lengths, pairs, kernels.encoder_kv(self._shape, lengths.tolist())
            )
            return pooled_results(kernels.download(self._model.pool(batch)))

    def warm_up(self) -> None:
        """Run a step of each size that has kernels of its own, and the largest, in long and short inputs."""
        spec = self.spec
        most = max(spec.max_step_tokens, spec.max_length)
        for size in sorted({min(size, most) for size in (*map(fewest_rows, TUNED_ROWS), most)}):
            for length in {
                min(size, spec.max_length),
                min(cdiv(size, spec.device.max_rows), spec.max_length),
            }:
                self.encode([[0] * min(length, size - first) for first in range(0, size, length)])

    def _checked(self, plan: Plan) -> list[Opening]:
        """Return each row's opening."""
        spec, openings = self.spec, {opening.lease: opening for opening in plan.openings}
        for row in plan.rows:
            length = len(openings[row.lease].tokens) if row.lease in openings else 0
            if (row.start, row.end) != (0, length) or not 0 < length <= spec.max_length:
                raise InvariantError(
                    f"Step {plan.step}: lease {row.lease} has a row from {row.start} to {row.end}, which "
                    f"is not a whole input of at most {spec.max_length} tokens."
                )
        if len(plan.rows) > 1 and (count := sum(row.end for row in plan.rows)) > spec.max_step_tokens:
            raise InvariantError(
                f"Step {plan.step}: {count} tokens exceed the limit of {spec.max_step_tokens}."
            )
        return [openings[row.lease] for row in plan.rows]
