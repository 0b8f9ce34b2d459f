"""What every backend offers to the model files and the runner.

`T` is a backend's own type for activations: a matrix with one row a token. Callers only hand it back.
A call that returns a `T` may merely queue its work. Work runs in the order of the calls, and a call that
returns host values waits for it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.gpu.kernels.draw import Draw, Ids
from ninelives.gpu.weights.stored import Stored
from ninelives.messages import Score
from ninelives.specs.model import Dtype

T = TypeVar("T")
Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Span:
    """The positions `start` to `end` of one lease. A step's spans lie in consecutive rows."""

    start: int
    end: int
    pages: Ids


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    num_pages: int
    dtype: Dtype


class Linear(Protocol[T]):
    def __call__(self, x: T, add: T | None = None) -> T:
        """Return x Wᵀ + b, plus `add`."""

    def lookup(self, tokens: Ids) -> T:
        """Return rows of W, so that a tied embedding is held once."""


class KvCache(Protocol[T]):
    def attention(self, spans: Sequence[Span]) -> Callable[[int, T], T]:
        """Return one step's causal attention, a function of a layer's index and its rows [q | k | v].

        It stores k and v first and reads them back in the cache's dtype, so that a token sees the same
        values whichever step wrote them. What lies past a span's end never reaches a result.
        """

    def zero(self, pages: Sequence[int]) -> None: ...


class Kernels(Protocol[T]):
    def linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Linear[T]:
        """Load the weights, each [width, depth], stacked into one W. There is a bias for each, or none."""

    def swiglu(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Callable[[T], T]:
        """Load a gate and an up projection, and return x ↦ silu(gate(x)) · up(x)."""

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[T], T]: ...

    def rope(self, cos: Floats, sin: Floats, heads: int) -> Callable[[T], T]:
        """Return one step's rotation of each row's first `heads` heads, which may overwrite its input.

        `cos` and `sin` are [rows, head_dim / 2]. Element i of a head pairs with element i + head_dim / 2.
        """

    def kv_cache(self, shape: CacheShape) -> KvCache[T]:
        """Reserve a pool. Host memory is touched only as pages are used."""

    def take(self, x: T, rows: Ids) -> T: ...

    def finite(self, x: T) -> NDArray[np.bool_]:
        """Tell for each row whether all of it is finite."""

    def sample(self, logits: T, draws: Sequence[Draw]) -> list[int]:
        """Give each row its token as `Draw` defines it, or NON_FINITE or NO_TOKEN. The logits are kept."""

    def score(self, logits: T, tokens: Ids, counts: Ids) -> list[Score | None]:
        """Score each row's token beside its `count` likeliest; a row that is not finite gets None.

        Among equal logits the lower id is listed first, and all share the best rank.
        """

    def upload(self, values: Floats) -> T: ...

    def download(self, x: T) -> Floats: ...

    def guard(self) -> AbstractContextManager[None]:
        """Enclose a load or a step. Within it, any failure to allocate leaves as MemoryError."""
