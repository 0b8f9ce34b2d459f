"""The worker's adapter slots, and the arrays that tell a step's kernels which one each row has."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Generic

import numpy as np

from ninelives.errors import InvariantError
from ninelives.gpu.worker.lease import Lease
from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.interface import Kernels, T
from ninelives.messages.adapters import AdapterPiece, Factors
from ninelives.models.lora import LoraLayers
from ninelives.specs.lora import LoraSpec
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.stored import narrow


class Adapters(Generic[T]):
    """The slots are this worker's own, and no successor inherits them. The host fills them in each epoch."""

    def __init__(self, spec: WorkerSpec, lora: LoraSpec, kernels: Kernels[T]) -> None:
        self.layers = LoraLayers(spec.model, lora, kernels)
        self._lora = lora
        self._kernels = kernels
        self._slots: dict[str, int] = {}  # by digest, of the adapters that are whole
        self._host_tokens: Ints = np.full(spec.max_batch_tokens, -1, np.int32)
        with kernels.guard():
            self._tokens = kernels.send(self._host_tokens)
            self._picks = kernels.send(self._host_tokens)

    def receive(self, pieces: Sequence[AdapterPiece]) -> None:
        """The steps that have been launched still read what the slot held."""
        for piece in pieces:
            if not 0 <= piece.slot < self._lora.slots:
                raise InvariantError(f"An adapter has slot {piece.slot} of {self._lora.slots}.")
            if piece.is_first:
                self._slots = {digest: slot for digest, slot in self._slots.items() if slot != piece.slot}
                self.layers.clear(piece.slot)
            for factors in piece.factors:
                if not 0 < factors.rank <= self._lora.rank:
                    raise InvariantError(f"An adapter has rank {factors.rank}, above {self._lora.rank}.")
                self.layers.write(piece.slot, factors)
            if piece.is_last:
                self._slots[piece.digest] = piece.slot

    def fill(self, batch: ForwardBatch, leases: Sequence[Lease]) -> None:
        """Write the slots of a step that `has_adapters`. Padding has the row -1, and so the last entry."""
        try:
            slots = [self._slots[one.opening.adapter] if one.opening.adapter else -1 for one in leases]
        except KeyError:
            raise InvariantError("A row has an adapter that no slot holds.") from None
        self._host_tokens = tokens = np.array([*slots, -1], np.int32)[batch.host.token_rows]
        self._kernels.write(self._tokens, tokens)
        if batch.shape.picks:
            self._kernels.write(self._picks, tokens[batch.host.picks[: batch.shape.picks]])

    def on_tokens(self, batch: ForwardBatch) -> AbstractContextManager[None]:
        return self.layers.applied(self._tokens[: batch.shape.tokens])

    def on_picks(self, picks: slice) -> AbstractContextManager[None]:
        return self.layers.applied(self._picks[picks])

    def on_places(self, places: Ints) -> AbstractContextManager[None]:
        """Apply the adapters of some tokens of the last step. It is never part of a replay."""
        return self.layers.applied(self._kernels.send(self._host_tokens[places]))

    def made_up(self) -> AdapterPiece:
        """A whole adapter that changes two modules, for a dummy run."""
        value = narrow(np.full(1, 0.25, np.float32), self._lora.dtype).tobytes()
        factors = tuple(
            Factors(name, 1, inputs**-0.5, value * inputs, value * outputs)
            for name, (outputs, inputs) in list(self.layers.modules.items())[:2]
        )
        return AdapterPiece(0, "made up", factors, is_first=True, is_last=True)
