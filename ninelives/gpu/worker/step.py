"""Computes one step: the forward pass, then prompt scores and new tokens. It changes no lease."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from ninelives.gpu.kernels.draw import NO_TOKEN, NON_FINITE, Ids
from ninelives.gpu.kernels.interface import Kernels, Span, T
from ninelives.gpu.models.interface import Batch, Model, Pools
from ninelives.gpu.worker.lease import Fault, Lease
from ninelives.messages import RowResult, Score

_LOGITS_BYTES = 32 << 20  # held at a time
_FAULTS: dict[int, Fault] = {NON_FINITE: "non-finite logits", NO_TOKEN: "no token to pick"}
_Item = TypeVar("_Item")


@dataclass(slots=True)
class Work:
    """A row, and its result as that takes shape."""

    lease: Lease
    start: int
    end: int
    saves: Sequence[tuple[int, int]] = ()
    offset: int = 0  # position p lies in the batch's row p + offset
    token: int | None = None
    score: Score | None = None
    prompt_scores: list[Score] = field(default_factory=list)
    fault: Fault | None = None

    def result(self) -> RowResult:
        if self.fault:
            return RowResult(fault=self.fault)
        return RowResult(self.token, self.score, self.prompt_scores or None)


class Stepper(Generic[T]):
    def __init__(self, kernels: Kernels[T], model: Model[T], pools: Pools[T], vocab_size: int) -> None:
        self._kernels = kernels
        self._model = model
        self._pools = pools
        self._vocab_size = vocab_size

    def compute(self, rows: Sequence[Work]) -> None:
        hidden = self._model.forward(_gather(rows), self._pools)
        finite = self._kernels.finite(hidden)
        if not finite.all():
            for row in rows:
                if not finite[row.start + row.offset : row.end + row.offset].all():
                    row.fault = "non-finite logits"
        wanted = [(row, p) for row in rows for p in row.lease.scored_positions(row.start, row.end)]
        for positions in self._slices(wanted):
            self._score_prompts(hidden, positions)
        for last in self._slices([row for row in rows if row.end == len(row.lease.tokens) and not row.fault]):
            self._sample(hidden, last)

    def _score_prompts(self, hidden: T, positions: Sequence[tuple[Work, int]]) -> None:
        logits = self._logits(hidden, [row.offset + position - 1 for row, position in positions])
        tokens = [row.lease.tokens[position] for row, position in positions]
        counts = [row.lease.sampling.prompt_logprobs for row, _ in positions]
        for (row, _), score in zip(positions, self._scores(logits, tokens, counts), strict=True):
            if score is None:
                row.fault = "non-finite logits"
            else:
                row.prompt_scores.append(score)

    def _sample(self, hidden: T, rows: Sequence[Work]) -> None:
        logits = self._logits(hidden, [row.offset + row.end - 1 for row in rows])
        tokens = self._kernels.sample(logits, [row.lease.next_draw() for row in rows])
        for row, token in zip(rows, tokens, strict=True):
            row.token, row.fault = token, _FAULTS.get(token)
        asked = [i for i, row in enumerate(rows) if row.lease.sampling.logprobs is not None and not row.fault]
        if asked:
            if len(asked) < len(rows):
                logits = self._kernels.take(logits, _ids(asked))
            counts = [rows[i].lease.sampling.logprobs for i in asked]
            for i, score in zip(asked, self._scores(logits, [tokens[i] for i in asked], counts), strict=True):
                rows[i].score = score

    def _logits(self, hidden: T, rows: list[int]) -> T:
        return self._model.logits(self._kernels.take(hidden, _ids(rows)))

    def _scores(self, logits: T, tokens: list[int], counts: list[int | None]) -> list[Score | None]:
        held = [min(count or 0, self._vocab_size) for count in counts]
        return self._kernels.score(logits, _ids(tokens), _ids(held))

    def _slices(self, items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
        size = max(1, _LOGITS_BYTES // (4 * self._vocab_size))
        return (items[first : first + size] for first in range(0, len(items), size))


def _gather(rows: Sequence[Work]) -> Batch:
    tokens: list[int] = []
    positions: list[int] = []
    for row in rows:
        row.offset = len(tokens) - row.start
        tokens += row.lease.tokens[row.start : row.end]
        positions += range(row.start, row.end)
    spans = [Span(row.start, row.end, row.lease.pages.values, row.lease.slot, row.saves) for row in rows]
    return Batch(_ids(tokens), _ids(positions), spans)


def _ids(values: list[int]) -> Ids:
    return np.array(values, np.int64)
