"""The part of the kernel interface for LoRA: low-rank products whose weights differ from row to row."""

from typing import Any, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from ninelives.kernels.batch import Array
from ninelives.specs.model import Dtype

T = TypeVar("T")


class LoraShape(NamedTuple):
    in_features: int
    parts: tuple[int, ...]  # the outputs of each module of the projection, which lie side by side
    slots: int
    rank: int  # the largest
    dtype: Dtype  # of the factors


class Lora(Protocol[T]):
    """One projection's factors, for each slot and part. All are empty at first.

    `slots` has each row's, or -1. A call's launches depend on neither that nor what has been written, so it
    can be replayed, and a row's result does not depend on the other rows.
    """

    def __call__(self, x: T, slots: Array, add: T | None = None) -> T:
        """Return scale · B A x for each part, plus `add`. Without factors that is exactly `add`, or 0."""

    def lookup(self, tokens: T, slots: Array, add: T) -> T:
        """The same for an embedding, whose x is a token's one-hot row. A negative id counts as 0."""

    def write(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        """Fill an empty part, after the queued work. bfloat16 comes as its bits.

        `a` is [rank, in_features] and `b` [outputs, rank]. Neither this nor `clear` is part of a replay.
        """

    def clear(self, slot: int) -> None: ...


class LowRank(Protocol[T]):
    def lora(self, shape: LoraShape) -> Lora[T]:
        """Reserve the slots, in the worker's own memory. Host memory is touched only as it is written."""
