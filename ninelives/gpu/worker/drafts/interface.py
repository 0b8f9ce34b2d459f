"""What a step asks of a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from ninelives.gpu.worker.work import Work
from ninelives.kernels.interface import T
from ninelives.models.interface import Batch


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    """The n-th draft of each row that has so many, still on the device."""

    rows: Sequence[Work]
    tokens: T


class Drafter(Protocol[T]):
    def initialise(self, sources: Mapping[int, int]) -> None:
        """Follow the state pool, as it fills each slot from a checkpoint or with nothing."""

    def propose(self, rows: Sequence[Work]) -> list[Column[T]]:
        """Give the rows their drafts, within their allowance. The columns replace placeholders there."""

    def learn(self, rows: Sequence[Work], batch: Batch[T], hidden: T) -> None:
        """See what the step accepted, before the logs grow."""
