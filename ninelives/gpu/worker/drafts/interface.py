"""What a step asks of a drafter. The host chooses how many drafts a row has, and the device which."""

from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

from ninelives.kernels.batch import ForwardBatch, Ints, StepOutputs

_Hidden = TypeVar("_Hidden", contravariant=True)


class Drafter(Protocol[_Hidden]):
    # On the host. A table is a `row_table`, and a number counts launches.

    def open(self, number: int, seats: Sequence[int], sources: Mapping[int, int]) -> None:
        """These seats have new leases. Each slot starts from a snapshot, or for -1 from nothing."""

    def choose(self, table: Ints) -> tuple[Ints, Ints | None]:
        """Return how many of its allowed drafts each row should verify, and an offer for `learn`."""

    def learn(self, number: int, table: Ints, offer: Ints | None, outputs: StepOutputs) -> None:
        """See how a step went. Steps come in their order."""

    # On the device, as part of a replay.

    def propose(self, batch: ForwardBatch) -> None:
        """Have each row's drafts stand after its log, before the batch is prepared."""

    def observe(self, batch: ForwardBatch, hidden: _Hidden) -> None:
        """Follow the step, once its tokens are accepted."""
