"""What the runner gives to a model, and what it expects of one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ninelives.gpu.kernels.draw import Ids
from ninelives.gpu.kernels.interface import KvCache, Span, T


@dataclass(frozen=True, slots=True)
class Batch:
    """The tokens of one step, span after span."""

    tokens: Ids
    positions: Ids
    spans: Sequence[Span]


class Model(Protocol[T]):
    def forward(self, batch: Batch, cache: KvCache[T]) -> T:
        """Return the final hidden state of every token."""

    def logits(self, hidden: T) -> T: ...
