"""What the runner gives to a model, and what it expects of one."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.encoders import EncoderKv
from ninelives.kernels.interface import AttentionOptions, DeltaWeights, KvCache, StatePool, T
from ninelives.specs.model import KvDtype

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class KvLayer(Generic[T]):
    """One layer's part of a page pool."""

    pool: KvCache[T]
    index: int

    def attend(self, qkv: T, batch: ForwardBatch, options: AttentionOptions) -> T:
        return self.pool.attend(batch, self.index, qkv, options)

    def store(self, qkv: T, batch: ForwardBatch, options: AttentionOptions) -> None:
        self.pool.store(batch, self.index, qkv, options)


@dataclass(frozen=True, slots=True)
class StateLayer(Generic[T]):
    """One layer's part of a slot pool."""

    pool: StatePool[T]
    index: int

    def recur(self, x: T, batch: ForwardBatch, weights: DeltaWeights[T]) -> T:
        return self.pool.recur(batch, self.index, weights, x)


LayerCaches = Sequence[Any]
"""A `KvLayer` or a `StateLayer` for each layer, as the spec declares, and last that of the draft head."""


class DraftHead(Protocol[T]):
    """Multi-token prediction. The entry at a position pairs its token with the hidden state before it."""

    def remember(self, batch: ForwardBatch, previous: T, caches: LayerCaches) -> None:
        """Store the entries' keys and values."""

    def predict(self, batch: ForwardBatch, previous: T, caches: LayerCaches) -> T:
        """Store them too, and return hidden states that stand in for the model's own at those positions."""


class Tower(Protocol[T_co]):
    def encode(
        self, pixels: NDArray[np.uint8], piece_flops: float
    ) -> Generator[float, None, tuple[T_co, ...]]:
        """Encode one span, [frames, height, width, 3], in pieces of about so much arithmetic.

        Between two pieces it yields the share of the work that is queued, and steps and other spans may run.
        With the last it returns `VisionSpec.outputs` matrices, each with a row for every token. They come
        from `stack`, since they are kept.
        """


class Model(Protocol[T]):
    @property
    def tower(self) -> Tower[T] | None: ...

    @property
    def draft_head(self) -> DraftHead[T] | None: ...

    def extend_to(self, length: int) -> None:
        """Get ready for the positions below `length`. It is never part of a replay."""

    def forward(self, batch: ForwardBatch, caches: LayerCaches) -> T:
        """Return every token's final hidden state. A native model calls nothing but kernels."""

    def logits(self, hidden: T) -> T: ...


@dataclass(frozen=True, slots=True)
class EncoderBatch(Generic[T]):
    """Whole inputs, end to end. The arrays are the host's."""

    tokens: Ints
    starts: Ints  # by input, as are the next two
    lengths: Ints
    pair_starts: Ints  # see `Opening.pair_start`
    kv: EncoderKv[T]


class Encoder(Protocol[T]):
    """What a family gives in place of a `Model`, if its spec `is_encoder`."""

    def encode(self, batch: EncoderBatch[T], rows: Ints | None) -> T:
        """Return the final hidden states of these tokens of the batch, or of all."""


class TransformersCode(Protocol):
    """A model whose code is transformers'. That runs between the kernels, so no pass of it is replayed."""

    def compare(self, prompt: Sequence[int], steps: Iterator[int], kv_dtype: KvDtype) -> None:
        """Raise StartupError unless the steps give what transformers' own attention does for the prompt.

        Each item of `steps` runs one, and says how many of the prompt's tokens end its batch.
        """
