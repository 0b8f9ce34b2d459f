"""What the runner gives to a model, and what it expects of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

from ninelives.gpu.kernels.draw import Ids
from ninelives.gpu.kernels.interface import KvCache, Span, StatePool, T


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one step, span after span."""

    tokens: Ids
    positions: Ids
    spans: Sequence[Span]


@dataclass(frozen=True, slots=True)
class Pools(Generic[T]):
    """What the layers remember between steps."""

    kv: KvCache[T]
    states: StatePool[T]


class Model(Protocol[T]):
    def forward(self, batch: Batch, pools: Pools[T]) -> T:
        """Return the final hidden state of every token."""

    def logits(self, hidden: T) -> T: ...
