"""Queues one step on the device: drafts, the forward pass and the sampler. It waits for nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Generic, NamedTuple

import numpy as np

from ninelives.gpu.worker.adapters import Adapters
from ninelives.gpu.worker.drafts.interface import Drafter
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.draw import Mask
from ninelives.kernels.interface import Eager, Fetch, Replays, T
from ninelives.kernels.scoring import sample_and_score, score
from ninelives.specs.worker import LogprobsMode

MaskMaker = Callable[[Fetch | None], dict[int, Mask]]
"""Gives the masks of a step's picks. It is handed the batch's tokens, if there are drafts among them."""


class PromptScore(NamedTuple):
    place: int  # in the batch, of the token before the one to be scored
    token: int
    logprobs: int


class Stepper(Generic[T]):
    def __init__(
        self,
        loaded: LoadedModel[T],
        drafter: Drafter[T] | None,
        *,
        writes_checksums: bool,
        logprobs_mode: LogprobsMode,
    ) -> None:
        self._mode: LogprobsMode = logprobs_mode
        self._writes_checksums = writes_checksums
        self.replays: Replays[T] = Eager()
        self._loaded = loaded
        self._kernels, self._model, self._caches = loaded.kernels, loaded.model, loaded.caches
        self._drafter = drafter

    def launch(self, batch: ForwardBatch, make_masks: MaskMaker | None = None) -> T:
        """Return the final hidden states, which last until the next step.

        A grammar's masks depend on the tokens before them, and only the sampler needs them. So a step with
        grammars is cut in two, and they are computed while the forward pass runs.
        """
        self.plan(batch)
        if make_masks is None:
            return self.replays.run(batch, self.whole)
        self._prepare(batch)
        tokens = self._kernels.fetch(batch.tokens) if batch.shape.drafts else None
        hidden = self.replays.run(batch, self.forward)
        self._kernels.flush()
        self._loaded.buffers.set_masks(batch, make_masks(tokens))
        self._sample(batch, hidden)
        return hidden

    def plan(self, batch: ForwardBatch) -> None:
        self._caches.plan(batch)
        if batch.draft and self._model.draft_head:
            self._caches.plan_drafts(batch.draft)

    def whole(self, batch: ForwardBatch) -> T:
        self._prepare(batch)
        hidden = self.forward(batch)
        self._sample(batch, hidden)
        return hidden

    def forward(self, batch: ForwardBatch) -> T:
        adapters = self._adapters_of(batch)
        with adapters.on_tokens(batch) if adapters else nullcontext():
            hidden = self._model.forward(batch, self._caches.layers)
        self._kernels.flag_non_finite(hidden, batch)
        return hidden

    def score_prompts(self, batch: ForwardBatch, hidden: T, wanted: Sequence[PromptScore]) -> Iterator[Fetch]:
        kernels = self._kernels
        size = self._loaded.logits_rows
        adapters = self._adapters_of(batch)
        for first in range(0, len(wanted), size):
            columns = np.array(wanted[first : first + size], np.int32).T
            places, tokens, counts = map(kernels.send, columns)
            scores = self._loaded.buffers.new_scores(len(places))
            with adapters.on_places(columns[0]) if adapters else nullcontext():
                logits = self._model.logits(kernels.take(hidden, places))
            score(kernels, self._mode, logits, tokens, counts, scores)
            yield kernels.fetch(*scores)

    def _adapters_of(self, batch: ForwardBatch) -> Adapters[T] | None:
        """A draft head runs without them, since drafts never change the output."""
        return self._loaded.adapters if batch.shape.has_adapters else None

    def _prepare(self, batch: ForwardBatch) -> None:
        if self._drafter:
            self._drafter.propose(batch)
        self._kernels.prepare(batch)

    def _sample(self, batch: ForwardBatch, hidden: T) -> None:
        kernels = self._kernels
        inputs = batch.inputs
        adapters = self._adapters_of(batch)
        for picks in self._loaded.slices(batch.shape.picks):
            with adapters.on_picks(picks) if adapters else nullcontext():
                logits = self._model.logits(kernels.take(hidden, inputs.picks[picks]))
            sample_and_score(kernels, self._mode, logits, batch, picks)
        kernels.accept(batch)
        if batch.shape.drafts:
            self._caches.commit(batch)
        if self._drafter:
            self._drafter.observe(batch, hidden)
        if self._writes_checksums:
            self._caches.checksum_cells(batch)
