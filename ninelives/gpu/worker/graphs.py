"""Runs steps of decoding and verifying as captured graphs, each padded to one of a few shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ninelives.kernels.compare import require_close
from ninelives.kernels.interface import Floats, Span
from ninelives.kernels.triton.staging import Padding, Stager
from ninelives.models.interface import Batch, DraftHead, Model, Pools
from ninelives.specs.worker import WorkerSpec

Forward = Callable[[], Tensor]
Capture = Callable[[Forward], Forward]


class Graphs:
    """A model whose small steps are replayed. The draft head and the logits are launched as they come.

    A shape whose graph failed is still padded, so that ranks sum tensors of one size whatever befell each.
    """

    def __init__(
        self, spec: WorkerSpec, kernels: Any, model: Model[Tensor], pools: Pools[Tensor], capture: Capture
    ) -> None:
        self._spec = spec
        self._kernels = kernels
        self._stager: Stager = kernels.stager
        self._model = model
        self._pools = pools
        self._capture = capture
        self.replayed_steps = 0
        self._paddings: list[Padding] = []  # the cheapest first
        self._replays: dict[Padding, Forward] = {}

    @property
    def draft_head(self) -> DraftHead[Tensor] | None:
        return self._model.draft_head

    def logits(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)

    def stage(self, batch: Batch[Tensor], pools: Pools[Tensor]) -> Forward:
        tokens, spans = len(batch.positions), len(batch.spans)
        longest = max(span.end - span.start for span in batch.spans)
        for padding in self._paddings:
            if longest <= padding.span_tokens and tokens <= padding.tokens and spans <= padding.spans:
                self.replayed_steps += padding in self._replays
                return self._padded(padding, batch, self._replays.get(padding))
        return self._model.stage(batch, pools)

    def paddings(self, size: int) -> list[Padding]:
        """The shapes for one of the spec's sizes: one that verifies drafts, and one that only decodes."""
        spec, shapes = self._spec, []
        rows, length = min(size, spec.device.max_rows), spec.max_length
        if spec.speculation and size > 1:
            longest = min(size, 1 + spec.speculation.drafts)
            shapes.append(Padding(tokens=size, spans=rows, span_tokens=longest, length=length))
        if not any(rows <= smaller < size for smaller in spec.device.graph_sizes):
            shapes.append(Padding(tokens=rows, spans=rows, span_tokens=1, length=length))
        return shapes

    def add(self, padding: Padding) -> None:
        """Capture a shape, and keep its graph if it agrees with the kernels that it was made of. Else raise.

        Add the largest first, and before any lease holds a page or a slot. Every call runs the same passes,
        also one that fails, since other ranks wait in them.
        """
        self._paddings = sorted([*self._paddings, padding], key=lambda one: (one.span_tokens > 1, one.tokens))
        lone = Span(0, 1, np.zeros(1, np.int64), 0 if self._spec.num_slots else -1)
        replay, failure = None, None
        try:
            replay = self._capture(self._stage(padding, self._batch([lone], 0)))
        except RuntimeError as error:
            failure = error
        # The graph goes first, or it might read what it should have written.
        ours, expected = (self._rehearse(padding, run) for run in (replay, None))
        if replay is None:
            raise failure or RuntimeError
        for step in zip(ours, expected, strict=True):
            require_close(*step, self._spec.dtype)
        self._replays[padding] = replay

    def _stage(self, padding: Padding, batch: Batch[Tensor]) -> Forward:
        with self._stager.padded(padding):
            tokens = self._stager.hold("tokens", batch.tokens)
            return self._model.stage(Batch(tokens, batch.positions, batch.spans), self._pools)

    def _padded(self, padding: Padding, batch: Batch[Tensor], replay: Forward | None) -> Forward:
        forward = self._stage(padding, batch)
        # Graphs share their memory, so the next replay of any of them may overwrite this one's result.
        return lambda: (replay or forward)()[: len(batch.positions)].clone()

    def _rehearse(self, padding: Padding, replay: Forward | None) -> list[Floats]:
        """Run two ragged steps. The second has a row less, and reads what the first has stored."""
        spec, states, results = self._spec, self._pools.states, []
        spans = _first_spans(spec, padding)
        if spec.num_slots:
            states.initialise({span.slot: -1 for span in spans})
        for step in range(2 if spans else 0):
            batch = self._batch(spans, padding.tokens + padding.span_tokens + step)
            results.append(self._kernels.download(self._padded(padding, batch, replay)()))
            kept = [Span(one.start, one.end - one.is_tentative, one.pages, one.slot) for one in spans]
            if spec.num_slots and any(span.is_tentative for span in spans):
                states.commit([cut for cut, span in zip(kept, spans, strict=True) if span.is_tentative])
            spans = [
                Span(cut.end, cut.end + span.end, span.pages, span.slot, is_tentative=span.is_tentative)
                for cut, span in zip(kept, spans, strict=True)
            ][::-1][: max(len(spans) - 1, 1)]
        return results

    def _batch(self, spans: Sequence[Span], seed: int) -> Batch[Tensor]:
        positions = np.array([at for span in spans for at in range(span.start, span.end)], np.int64)
        tokens = np.random.default_rng(seed).integers(self._spec.model.vocab_size, size=len(positions))
        return Batch(self._kernels.ids(tokens), positions, spans)


def _first_spans(spec: WorkerSpec, padding: Padding) -> list[Span]:
    """As many as fill the shape, or the pools. Each has room for a second span of its length."""
    longest = min(padding.span_tokens, min(spec.max_length, spec.num_pages * spec.page_size) // 2)
    if not longest:
        return []
    pages, left, spans = -(-2 * longest // spec.page_size), padding.tokens, []
    for row in range(min(padding.spans, spec.num_pages // pages, spec.num_slots or padding.spans)):
        if count := min(longest - row % longest, left):
            table = np.arange(row * pages, (row + 1) * pages)[::-1].copy()
            spans.append(Span(0, count, table, row if spec.num_slots else -1, is_tentative=count > 1))
            left -= count
    return spans
