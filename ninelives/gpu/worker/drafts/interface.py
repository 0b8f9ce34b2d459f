"""What a step asks of a drafter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from ninelives.gpu.worker.work import RowState
from ninelives.kernels.interface import T
from ninelives.models.interface import Batch


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    """The n-th draft of each row that has so many, still on the device."""

    rows: Sequence[RowState]
    tokens: T


class Drafter(Protocol[T]):
    def initialise(self, sources: Mapping[int, int]) -> None:
        """Follow the state pool, as it fills each slot from a snapshot or with nothing."""

    def propose(self, rows: Sequence[RowState]) -> list[Column[T]]:
        """Give the rows their drafts, within their allowance. The columns replace placeholders there."""

    def learn(self, rows: Sequence[RowState], batch: Batch[T], hidden: T) -> None:
        """See what the step accepted, before the logs grow."""
