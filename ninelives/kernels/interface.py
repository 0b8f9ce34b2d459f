"""What every backend offers to the model files and the runner.

`T` is a backend's own type for activations: a matrix with one row a token. Callers only hand it back.
Calls may merely queue their work, which runs in their order. Only `download` and `Fetch.wait` wait for it.
A backend may put a launch off until its result is read, so read that before the next `prepare`.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import Array, BatchShape, ForwardBatch, RopeAxes, Scores
from ninelives.kernels.checksums import Labels
from ninelives.kernels.draw import Ids
from ninelives.kernels.encoders import Encoders
from ninelives.kernels.lora import LowRank
from ninelives.kernels.projections import Projections
from ninelives.specs.model import Activation, Dtype, KvDtype, RecurrentSpec

T = TypeVar("T")
Floats = NDArray[np.float32]
Allocate = Callable[[int], Array]
"""Gives so many bytes on the device, aligned for any kernel. They may be what an earlier worker left."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheShape:
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    num_pages: int
    dtype: KvDtype
    window: int = 0  # a token attends to so many positions, its own included; 0 for all


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionOptions:
    """What one layer asks of attention."""

    scale: float  # on the scores
    soft_cap: float = 0.0  # if it is not 0, a scaled score s becomes soft_cap · tanh(s / soft_cap)
    sinks: Array | None = None  # float32, by head: one more score in the softmax, which has no value
    # An FP8 cache holds k and v divided by these, held to ±448, and rounded. Other caches ignore them.
    k_scale: float = 1.0
    v_scale: float = 1.0
    skip_first: bool = False  # no row starts at position 0, and no token attends to it
    is_shared: bool = False  # the rows are q alone, and an earlier layer has stored k and v in this step
    is_bidirectional: bool = False  # a token in a span attends up to its `MediaRows.visible_ends`

    def visible_ends(self, batch: ForwardBatch) -> Array | None:
        """Return None if this layer is causal in this step."""
        return batch.media.visible_ends if self.is_bidirectional and batch.media else None


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaWeights(Generic[T]):
    """The small parameters of one Gated DeltaNet layer."""

    taps: T  # [taps, channels]; the last row is for the current token
    decay: T  # [2, value heads]: exp(A_log), then dt_bias
    gain: T  # [1, value_dim], of the output's norm
    eps: float


class Fetch(Protocol):
    """Arrays on their way to the host, as they were when they were asked for."""

    def is_ready(self) -> bool: ...
    def wait(self) -> list[NDArray[Any]]: ...


class Arrays(Protocol):
    """The device's plain arrays. No call here is ever part of a replay."""

    def zeros(self, shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
        """Host memory is touched only as it is used."""

    def send(self, values: NDArray[Any]) -> Array: ...

    def write(self, target: Array, values: NDArray[Any]) -> None:
        """Overwrite the first rows of the target. The caller may change the values at once."""

    def scatter(self, target: Array, rows: Ids, values: NDArray[Any]) -> None:
        """Overwrite distinct rows."""

    def fill(self, target: Array, value: float) -> None: ...

    def fetch(self, *arrays: Array) -> Fetch: ...


class KvCache(Protocol[T]):
    def plan(self, batch: ForwardBatch) -> None:
        """Do the host's part for a batch that has been filled. It is never part of a replay."""

    def attend(self, batch: ForwardBatch, layer: int, qkv: T, options: AttentionOptions) -> T:
        """Return causal attention over the rows [q | k | v].

        It stores k and v first and reads them back in the cache's dtype, so that a token sees the same
        values whichever step wrote them. What lies past a row's end, or before the window of its first
        token, never reaches a result.
        """

    def store(self, batch: ForwardBatch, layer: int, qkv: T, options: AttentionOptions) -> None:
        """Do the half of `attend` that stores k and v."""

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None: ...

    def write_checksums(self, batch: ForwardBatch) -> None:
        """Checksum the cells of the batch's tokens, once every layer has stored them."""

    def read_labels(self, pages: Sequence[int]) -> Labels:
        """Return each cell's checksum less its hash, as [pages, page size]. It waits for the device."""


class StatePool(Protocol[T]):
    def plan(self, batch: ForwardBatch) -> None: ...

    def recur(self, batch: ForwardBatch, layer: int, weights: DeltaWeights[T], x: T) -> T:
        """Return one layer's Gated DeltaNet. Each row moves the state in its slot on, and writes its saves.

        x is [q | k | v | z | b | a], and may be overwritten. q, k and v are rounded to the pool's dtype,
        convolved, and passed through silu. q and k are scaled to unit length, and q by key_dim ** -0.5 more.
        Then, for each value head and token:

            S ← S · exp(-exp(A_log) · softplus(a + dt_bias));  S ← S + k (sigmoid(b) · (v - Sᵀk))ᵀ

        The result is rms_norm(Sᵀq) · silu(z). A row with drafts changes no slot: the pool keeps its inputs.
        """

    def commit(self, batch: ForwardBatch) -> None:
        """After `accept`, apply the tokens that stand of each row with drafts, in every layer."""

    def initialise(self, sources: Mapping[int, int]) -> None:
        """Fill each slot from its source, or with zeros for -1. Every source is read as it was before."""

    def write_checksums(self, labels: Mapping[int, int]) -> None:
        """Checksum these slots, each with its label. It is never part of a replay."""

    def read_labels(self, slots: Sequence[int]) -> Labels:
        """Return each slot's checksum less its hash. It waits for the device."""


class Replays(Protocol[T]):
    def shape_for(self, shape: BatchShape) -> BatchShape:
        """Return the shape in which to run such a step, which may be larger."""

    def run(self, batch: ForwardBatch, work: Callable[[ForwardBatch], T]) -> T:
        """Do the work, by replaying its launches if they are known. Its result lasts until the next run.

        The work calls only kernels on the batch, and its name tells it from other work.
        """


class Eager(Generic[T]):
    """Replays nothing."""

    def shape_for(self, shape: BatchShape) -> BatchShape:
        return shape

    def run(self, batch: ForwardBatch, work: Callable[[ForwardBatch], T]) -> T:
        return work(batch)


class Kernels(Projections[T], Encoders[T], LowRank[T], Arrays, Protocol[T]):
    is_asynchronous: bool  # a step may still be running when its `guard` ends

    @property
    def context(self) -> object:
        """A loaded projection can be pickled, but for its arrays and for this, which is its process's own."""

    def use_threads(self, count: int) -> None:
        """Compute on so many of the host's threads from now on. No step is queued."""

    def place_weights(self, allocate: Allocate | None) -> None:
        """Pack later weights straight into this memory, if the backend can."""

    # Layers

    def ids(self, tokens: Array) -> T:
        """Return token ids as `Linear.lookup` takes them."""

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[T], T]: ...

    def head_norm(self, weights: Floats, eps: float) -> Callable[[T], T]:
        """Return an RMS norm of each row's first heads, by weights [heads, head_dim]. It may overwrite."""

    def sigmoid_gate(self, x: T, gates: T) -> T:
        """Return x · sigmoid(gates), which may overwrite x. `gates` is as wide as x, or one column."""

    def activate(self, gate: T, up: T, activation: Activation) -> T:
        """Return what `glu` makes of its two projections. It overwrites neither."""

    def scale(self, x: T, factor: float, add: T | None = None) -> T:
        """Return (x + add) · factor, which may overwrite x."""

    def soft_cap(self, x: T, cap: float) -> T:
        """Return cap · tanh(x / cap), which may overwrite x."""

    def columns(self, x: T, chosen: Ids) -> T: ...

    def rope(
        self, x: T, positions: Array, table: Array, heads: int, head_dim: int, axes: RopeAxes | None = None
    ) -> T:
        """Rotate each row's first `heads` heads, perhaps in place. A negative position counts as 0.

        `table` is [positions, 2 n] in float32: n cosines, then n sines. Element i of a head pairs with i + n.
        With `axes`, pair i takes its angle from the position plus the token's offset on that pair's axis.
        """

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> KvCache[T]:
        """Reserve a pool. Host memory is touched only as pages are used."""

    def state_pool(
        self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate | None = None
    ) -> StatePool[T]:
        """Reserve a pool. Host memory is touched only as slots are used."""

    def take(self, x: T, rows: Array) -> T:
        """A negative row reads row 0."""

    def put(self, target: T, rows: Array, source: T) -> None:
        """Copy each row of `source` to a distinct row of another matrix, or for a negative one nowhere."""

    def join(self, left: T, right: T) -> T:
        """Return the rows side by side."""

    # Around the forward pass. `reference/batch.py` and `reference/sampling.py` spell these out.

    def prepare(self, batch: ForwardBatch, ahead: int = 0) -> None:
        """Find where each row starts and read its tokens. A draft batch's rows start `ahead` tokens on."""

    def flag_non_finite(self, x: T, batch: ForwardBatch) -> None:
        """Give NON_FINITE to each row that has a token whose x is not all finite."""

    def sample(self, logits: T, batch: ForwardBatch, first: int = 0) -> None:
        """Give the picks from `first` on their tokens as `draw` defines them, or NON_FINITE or NO_TOKEN."""

    def score(self, logits: T, tokens: Array, counts: Array, scores: Scores) -> None:
        """Score each row's token beside its `count` likeliest, unless the count is negative.

        A negative token, or a row that is not finite, gets rank 0. Among equal logits the lower id is listed
        first, and all share the best rank.
        """

    def sample_processed(self, logits: T, batch: ForwardBatch, first: int = 0) -> T:
        """`sample`, and return the processed logits of the picks with a token. It may overwrite `logits`."""

    def score_logits(self, logits: T, tokens: Array, counts: Array, scores: Scores) -> None:
        """`score`, with the logits themselves in place of logprobs."""

    def accept(self, batch: ForwardBatch) -> None:
        """Append to each log its first pick, and each pick that follows a draft which was itself picked."""

    def append_drafts(self, batch: ForwardBatch) -> None:
        """Write a draft batch's picks after the logs."""

    def match_ngrams(self, batch: ForwardBatch, shortest: int, longest: int) -> None:
        """After `accept`, write after each log what followed when it last ended as it does now."""

    # The queue

    def upload(self, values: Floats) -> T: ...

    def download(self, x: T) -> Floats: ...

    def flush(self) -> None:
        """Have what is queued start to run, while the caller does other work."""

    def guard(self) -> AbstractContextManager[None]:
        """Enclose a load or a step. Within it, any failure to allocate leaves as MemoryError."""
