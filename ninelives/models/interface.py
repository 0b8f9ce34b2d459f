"""What the runner gives to a model, and what it expects of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import KvCache, Span, StatePool, T


@dataclass(frozen=True, slots=True)
class Batch(Generic[T]):
    """The tokens of one step, span after span."""

    tokens: T
    positions: Ids
    spans: Sequence[Span]


@dataclass(frozen=True, slots=True)
class Pools(Generic[T]):
    """What the layers remember between steps."""

    kv: KvCache[T]
    states: StatePool[T]


class DraftHead(Protocol[T]):
    """Multi-token prediction. The entry at a position pairs its token with the hidden state before it."""

    def remember(self, batch: Batch[T], previous: T, pools: Pools[T]) -> None:
        """Store the entries' keys and values."""

    def predict(self, batch: Batch[T], previous: T, pools: Pools[T]) -> T:
        """Store them too, and return hidden states that stand in for the model's own at those positions."""


class Model(Protocol[T]):
    @property
    def draft_head(self) -> DraftHead[T] | None: ...

    def stage(self, batch: Batch[T], pools: Pools[T]) -> Callable[[], T]:
        """Hand a step's inputs to the backend. Return its forward pass, which gives every final hidden state.

        That pass calls nothing but kernels on what was staged, so a device may capture and replay it.
        """

    def logits(self, hidden: T) -> T: ...
