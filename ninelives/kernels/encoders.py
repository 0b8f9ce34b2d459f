"""The part of the kernel interface for encoders, whose tokens all see one another: vision towers and BERT.

No call here is ever part of a replay. A row's result does not depend on which rows share its call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import InvariantError
from ninelives.kernels.batch import split_rows
from ninelives.specs.model import Dtype

T = TypeVar("T")


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderShape:
    num_heads: int
    num_kv_heads: int
    head_dim: int  # any even number up to 128
    dtype: Dtype  # in which keys and values are held


class EncoderKv(Protocol[T]):
    """One layer's keys and values, for sequences that lie end to end. The next layer overwrites them.

    Both calls take the rows [q | k | v] of the tokens from `first` on, so that a long sequence can be worked
    through in chunks.
    """

    def store(self, first: int, qkv: T) -> None: ...

    def attend(self, first: int, qkv: T, scale: float) -> T:
        """Each row attends to the whole of its sequence, which has been stored. No score matrix is built."""


class Encoders(Protocol[T]):
    def encoder_kv(self, shape: EncoderShape, lengths: Sequence[int]) -> EncoderKv[T]: ...

    def layer_norm(
        self, weight: NDArray[np.float32], bias: NDArray[np.float32], eps: float
    ) -> Callable[[T], T]: ...

    def gelu(self, x: T, *, is_exact: bool) -> T:
        """Compute GELU by erf if `is_exact`, and else by tanh. It may overwrite x."""

    def clamp(self, x: T, low: float, high: float) -> T:
        """It does not overwrite x."""

    def merge_rows(self, x: T, count: int) -> T:
        """Return each run of so many rows side by side, as one row. It may share x's memory."""

    def mean_rows(self, x: T, lengths: Sequence[int]) -> T:
        """Return the mean of each run of rows. The runs lie end to end from row 0."""

    def stack(self, parts: Sequence[T]) -> T:
        """Return a copy of the parts' rows, end to end, which may be kept for many steps.

        Once it is dropped, its memory can serve a copy of any size.
        """


def query_runs(bounds: NDArray[np.int64], first: int, count: int, size: int) -> NDArray[np.int64]:
    """Cut `count` rows from token `first` on into runs of at most `size`, each within one sequence.

    Sequence i lies from `bounds[i]` to the next. A run is its first row and its number of rows, then its
    sequence's first token and end.
    """
    if first + count > bounds[-1]:
        raise InvariantError(f"{count} rows from token {first} on pass the last sequence's end, {bounds[-1]}")
    edges = (bounds - first).clip(0, count)
    sequences, aheads = split_rows(np.diff(edges), size).T
    rows = edges[sequences] + aheads
    counts = np.minimum(edges[sequences + 1] - rows, size)
    return np.stack([rows, counts, bounds[sequences], bounds[sequences + 1]], 1)
