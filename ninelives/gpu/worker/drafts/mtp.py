"""Drafts from the checkpoint's own head.

An entry pairs a token with the hidden state before it, and lies at the token's position, so a cached page
depends on its prefix alone. The one hidden state that a lease's next entry needs is kept beside its
recurrent state, slot for slot, and is saved and restored with it. The head samples with the request's own
noise, so it tends to pick what the model will, at any temperature.
"""

from collections.abc import Mapping, Sequence
from typing import Generic

import numpy as np

from ninelives.gpu.worker.drafts.policy import NO_DRAFT, DraftPolicy
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.kernels.batch import ForwardBatch, Ints, StepOutputs
from ninelives.kernels.buffers import COUNT, DRAFTS, SEAT
from ninelives.kernels.interface import T
from ninelives.models.interface import DraftHead
from ninelives.specs.worker import WorkerSpec

HEAD_SHARE = 0.1  # one layer and the output matrix, as a share of the model's cost
_KIND = 0  # the head makes only one kind of draft


class MtpDrafter(Generic[T]):
    def __init__(self, spec: WorkerSpec, loaded: LoadedModel[T], head: DraftHead[T]) -> None:
        self._loaded = loaded
        self._head = head
        self._policy = DraftPolicy(spec.device.step_cost_tokens, spec.device.max_leases, 1)
        self._depths = np.arange(spec.max_drafts, dtype=np.int32)
        self._blank = spec.pool_slots  # `_last` has a hidden state for each slot, and this row of zeros
        with loaded.kernels.guard():
            self._last = loaded.kernels.upload(
                np.zeros((spec.pool_slots + 1, spec.model.hidden_size), np.float32)
            )

    def open(self, number: int, seats: Sequence[int], sources: Mapping[int, int]) -> None:
        self._policy.open(number, seats)
        kernels = self._loaded.kernels
        origins = [self._blank if one < 0 else one for one in sources.values()]
        slots, rows = (kernels.send(np.array(one, np.int32)) for one in (list(sources), origins))
        kernels.put(self._last, slots, kernels.take(self._last, rows))

    def choose(self, table: Ints) -> tuple[Ints, Ints | None]:
        seats = table[SEAT]
        allowed = table[DRAFTS]
        tokens = int(table[COUNT].sum())
        counts = np.zeros_like(allowed)
        if allowed.any() and self._policy.has_room(tokens):
            counts = self._policy.choose(tokens, seats, self._offer(allowed), HEAD_SHARE)
        if (is_idle := (allowed > 0) & (counts == 0)).any():
            self._policy.decay(seats[is_idle])
        return counts, self._offer(counts) if counts.any() else None

    def learn(self, number: int, table: Ints, offer: Ints | None, outputs: StepOutputs) -> None:
        if offer is not None:
            rows = np.flatnonzero(self._policy.is_same_lease(number, table[SEAT]))
            self._policy.record(
                table[SEAT, rows], offer[rows], self._depths + 1 < outputs.num_sampled[rows, None]
            )

    def propose(self, batch: ForwardBatch) -> None:
        loaded, kernels, draft = self._loaded, self._loaded.kernels, batch.draft
        if draft is None:
            return
        hidden = kernels.take(self._last, draft.inputs.slots)
        for ahead in range(batch.shape.drafts):
            kernels.prepare(draft, ahead)
            hidden = self._head.predict(draft, hidden, loaded.caches.layers)
            for picks in loaded.slices(draft.shape.picks):
                logits = loaded.model.logits(kernels.take(hidden, draft.inputs.picks[picks]))
                kernels.sample(logits, draft, picks.start)
            kernels.append_drafts(draft)

    def observe(self, batch: ForwardBatch, hidden: T) -> None:
        """Write the step's entries from the model's own states, over those made from guesses."""
        kernels, slots = self._loaded.kernels, batch.inputs.slots
        previous = kernels.take(hidden, batch.previous_tokens)
        kernels.put(previous, batch.inputs.query_starts, kernels.take(self._last, slots))
        self._head.remember(batch, previous, self._loaded.caches.layers)
        kernels.put(self._last, batch.save_slots, hidden)
        kernels.put(self._last, slots, kernels.take(hidden, batch.last_tokens))

    def _offer(self, counts: Ints) -> Ints:
        return np.where(self._depths < counts[:, None], _KIND, NO_DRAFT).astype(np.int32)
