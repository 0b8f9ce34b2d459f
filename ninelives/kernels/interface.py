"""What every backend offers to the model files and the runner.

`T` is a backend's own type for activations: a matrix with one row a token. Callers only hand it back.
Token ids are a `T` too, of one column. Calls may merely queue their work, which runs in their order. Only
`download`, and the call of a `Later`, wait for it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.draw import Ids, SamplingRow
from ninelives.kernels.projections import Projections
from ninelives.messages.steps import Score
from ninelives.specs.model import Dtype, RecurrentSpec

T = TypeVar("T")
Floats = NDArray[np.float32]
_Value = TypeVar("_Value")
Later = Callable[[], _Value]
"""Values on their way to the host. One wait brings all that were asked for before it."""


@dataclass(frozen=True, slots=True)
class Span:
    """The positions `start` to `end` of one lease. A step's spans lie in consecutive rows."""

    start: int
    end: int
    pages: Ids
    slot: int = -1  # holds the recurrent state at `start`, and is left holding that at `end`
    saves: Sequence[tuple[int, int]] = ()  # rising positions, each with a slot that gets the state there
    is_tentative: bool = False  # it holds drafts: it has no saves, and its slot changes only at `commit`


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    num_pages: int
    dtype: Dtype


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaWeights(Generic[T]):
    """The small parameters of one Gated DeltaNet layer."""

    taps: T  # [taps, channels]; the last row is for the current token
    decay: T  # [2, value heads]: exp(A_log), then dt_bias
    gain: T  # [1, value_dim], of the output's norm
    eps: float


class KvCache(Protocol[T]):
    def attention(self, spans: Sequence[Span], *, skip_first: bool = False) -> Callable[[int, T], T]:
        """Return one step's causal attention, a function of a layer's index and its rows [q | k | v].

        It stores k and v first and reads them back in the cache's dtype, so that a token sees the same
        values whichever step wrote them. What lies past a span's end never reaches a result. With
        `skip_first`, no span starts at position 0, and no token attends to it.
        """

    def writer(self, spans: Sequence[Span]) -> Callable[[int, T], None]:
        """Return the half of `attention` that stores k and v."""

    def zero(self, pages: Sequence[int]) -> None: ...


class StatePool(Protocol[T]):
    def recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[T], T], T]:
        """Return one step's Gated DeltaNet, a function of a layer's index, its weights and its rows.

        The rows are [q | k | v | z | b | a], and may be overwritten. q, k and v are rounded to the pool's
        dtype, convolved, and passed through silu. q and k are scaled to unit length, and q by key_dim ** -0.5
        more. Then, for each value head and token:

            S ← S · exp(-exp(A_log) · softplus(a + dt_bias));  S ← S + k (sigmoid(b) · (v - Sᵀk))ᵀ

        The result is rms_norm(Sᵀq) · silu(z). Spans and their saves must name distinct slots.
        """

    def commit(self, spans: Sequence[Span]) -> None:
        """Apply the accepted tokens of the last `recurrence` to the slots, in every layer.

        `spans` are its tentative spans, in order, each cut to what was accepted, which may be nothing, and
        now with its saves. The pool has kept those tokens' inputs, and no state of any of them.
        """

    def initialise(self, sources: Mapping[int, int]) -> None:
        """Fill each slot from its source, or with zeros for -1. Every source is read as it was before."""


class Kernels(Projections[T], Protocol[T]):
    def rms_norm(self, weight: Floats, eps: float) -> Callable[[T], T]: ...

    def head_norm(self, weights: Floats, eps: float) -> Callable[[T], T]:
        """Return an RMS norm of each row's first heads, by weights [heads, head_dim]. It may overwrite."""

    def sigmoid_gate(self, x: T, gates: T) -> T:
        """Return x · sigmoid(gates), which may overwrite x. `gates` is as wide as x, or one column."""

    def columns(self, x: T, chosen: Ids) -> T: ...

    def rope(self, cos: Floats, sin: Floats, heads: int, head_dim: int) -> Callable[[T], T]:
        """Return one step's rotation of each row's first `heads` heads, which may overwrite its input.

        `cos` and `sin` are [rows, n]. For i below n, element i of a head pairs with element i + n.
        """

    def kv_cache(self, shape: CacheShape) -> KvCache[T]:
        """Reserve a pool. Host memory is touched only as pages are used."""

    def state_pool(self, shape: RecurrentSpec, num_slots: int, dtype: Dtype) -> StatePool[T]:
        """Reserve a pool. Host memory is touched only as slots are used."""

    def take(self, x: T, rows: Ids) -> T: ...

    def put(self, target: T, rows: Ids, source: T) -> None:
        """Overwrite distinct rows of `target` with the first rows of `source`, which is another matrix."""

    def join(self, left: T, right: T) -> T:
        """Return the rows side by side."""

    def ids(self, tokens: Ids) -> T: ...

    def read(self, tokens: T) -> Later[list[int]]: ...

    def finite(self, x: T) -> Later[NDArray[np.bool_]]:
        """Tell for each row whether all of it is finite."""

    def sample(self, logits: T, draws: Sequence[SamplingRow]) -> T:
        """Give each row its token as `draw` defines it, or NON_FINITE or NO_TOKEN. The logits are kept."""

    def score(self, logits: T, tokens: T, counts: Ids) -> Later[list[Score | None]]:
        """Score each row's token beside its `count` likeliest; a row that is not finite gets None.

        So does a negative id. Among equal logits the lower id is listed first, and all share the best rank.
        """

    def upload(self, values: Floats) -> T: ...

    def download(self, x: T) -> Floats: ...

    def guard(self) -> AbstractContextManager[None]:
        """Enclose a load or a step. Within it, any failure to allocate leaves as MemoryError."""
