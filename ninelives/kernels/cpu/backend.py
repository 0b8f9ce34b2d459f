"""The kernel interface, as instructions for the native code."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from ninelives import machine
from ninelives.kernels.batch import ForwardBatch, Ints, RopeAxes, Scores
from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.encoders import CpuEncoders
from ninelives.kernels.cpu.encoding import float_bits, padded, row_tasks
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.kernels.cpu.library import host_library
from ninelives.kernels.cpu.matrix import CpuProjections
from ninelives.kernels.cpu.recordings import Recordings, describe
from ninelives.kernels.cpu.state_pool import SlotPool
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Allocate, CacheShape, Floats
from ninelives.kernels.memory import HostArrays, reserve
from ninelives.specs.model import Activation, Dtype, RecurrentSpec

_SAMPLER_BYTES_PER_TOKEN = 20  # of scratch: three fp32 arrays and one of ids


class CpuKernels(CpuProjections, CpuEncoders, HostArrays):
    def __init__(self, dtype: Dtype = "float32", threads: int | None = None) -> None:
        self._stream = Stream(host_library(), threads or machine.thread_count(), dtype)
        self.context = self._stream

    def use_threads(self, count: int) -> None:
        self._stream.use_threads(count)

    def place_weights(self, allocate: Allocate | None) -> None:
        self._stream.allocate_kept = allocate

    def recordings(self) -> Recordings:
        return Recordings(self._stream)

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Rows], Rows]:
        stream, gain, eps_bits = self._stream, self.upload(weight[None]), float_bits(eps)

        def norm(x: Rows) -> Rows:
            y = stream.rows(x.count, x.width)
            stream.push(
                encoding.RMS_NORM, row_tasks(x.count), x.address, x.stride, x.count, x.width,
                gain.address, eps_bits, y.address,
            )  # fmt: skip
            return y

        return norm

    def head_norm(self, weights: Floats, eps: float) -> Callable[[Rows], Rows]:
        stream, gains, eps_bits = self._stream, self.upload(weights), float_bits(eps)

        def norm(x: Rows) -> Rows:
            stream.push(
                encoding.HEAD_NORM, row_tasks(x.count), x.address, x.stride, x.count, gains.count,
                gains.width, gains.address, gains.stride, eps_bits,
            )  # fmt: skip
            return x

        return norm

    def sigmoid_gate(self, x: Rows, gates: Rows) -> Rows:
        self._stream.push(
            encoding.GATE, row_tasks(x.count), x.address, x.stride, x.count, x.width, gates.address,
            gates.stride, gates.width,
        )  # fmt: skip
        return x

    def activate(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        y = self._stream.rows(gate.count, gate.width)
        self._stream.push(
            encoding.ACTIVATE, row_tasks(y.count), gate.address, y.stride, y.count, y.width, up.address,
            encoding.ACTIVATIONS[activation], y.address,
        )  # fmt: skip
        return y

    def scale(self, x: Rows, factor: float, add: Rows | None = None) -> Rows:
        self._stream.push(
            encoding.SCALE, row_tasks(x.count), x.address, x.stride, x.count, x.width, float_bits(factor),
            0 if add is None else add.address,
        )  # fmt: skip
        return x

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        self._stream.push(encoding.SOFT_CAP, x.count, x.address, x.stride, x.width, float_bits(cap))
        return x

    def columns(self, x: Rows, chosen: Ids) -> Rows:
        return self._stream.columns(x, chosen)

    def rope(
        self, x: Rows, positions: Ints, table: Floats, heads: int, head_dim: int, axes: RopeAxes | None = None
    ) -> Rows:
        stream, hold = self._stream, self._stream.hold
        stream.need_scratch(4 * padded(table.shape[1]))
        stream.push(
            encoding.ROPE, row_tasks(x.count), x.address, x.stride, x.count, heads, head_dim, hold(positions),
            hold(table), table.shape[1] // 2, *(map(hold, axes) if axes else (0, 0)),
        )  # fmt: skip
        return x

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> PagedCache:
        return PagedCache(self._stream, shape, allocate or reserve)

    def state_pool(
        self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate | None = None
    ) -> SlotPool:
        return SlotPool(self._stream, shape, num_slots, dtype, allocate or reserve)

    def take(self, x: Rows, rows: Ints) -> Rows:
        y = self._stream.rows(len(rows), x.width)
        self._copy_rows(encoding.GATHER, x, rows, y)
        return y

    def put(self, target: Rows, rows: Ints, source: Rows) -> None:
        self._copy_rows(encoding.PUT, source, rows, target)

    def join(self, left: Rows, right: Rows) -> Rows:
        y, rows = self._stream.rows(left.count, left.width + right.width), np.arange(left.count)
        for x, column in ((left, 0), (right, left.width)):
            self._stream.copy(x.address, x.stride, rows, x.width, y.address + 4 * column, y.stride)
        return y

    def ids(self, tokens: Ints) -> Rows:
        stream, y = self._stream, self._stream.rows(len(tokens), 1)
        stream.push(encoding.IDS, 1, stream.hold(tokens), y.count, y.address, y.stride)
        return y

    def prepare(self, batch: ForwardBatch, ahead: int = 0) -> None:
        self._stream.push(encoding.PREPARE, 1, describe(batch, self._stream), ahead)

    def flag_non_finite(self, x: Rows, batch: ForwardBatch) -> None:
        table = describe(batch, self._stream)
        self._stream.push(encoding.FINITE, row_tasks(x.count), table, x.address, x.stride, x.width)

    def sample(self, logits: Rows, batch: ForwardBatch, first: int = 0) -> None:
        self._sample(logits, batch, first, processes=False)

    def sample_processed(self, logits: Rows, batch: ForwardBatch, first: int = 0) -> Rows:
        self._sample(logits, batch, first, processes=True)
        return logits

    def _sample(self, logits: Rows, batch: ForwardBatch, first: int, *, processes: bool) -> None:
        stream = self._stream
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SAMPLE, logits.count, describe(batch, stream), first, logits.address, logits.stride,
            logits.width, int(processes),
        )  # fmt: skip

    def score(self, logits: Rows, tokens: Ints, counts: Ints, scores: Scores) -> None:
        self._score(logits, tokens, counts, scores, normalises=True)

    def score_logits(self, logits: Rows, tokens: Ints, counts: Ints, scores: Scores) -> None:
        self._score(logits, tokens, counts, scores, normalises=False)

    def _score(self, logits: Rows, tokens: Ints, counts: Ints, scores: Scores, *, normalises: bool) -> None:
        stream = self._stream
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SCORE, logits.count, logits.address, logits.stride, logits.width,
            *map(stream.hold, (tokens, counts, *scores)), scores.ids.shape[1], int(normalises),
        )  # fmt: skip

    def accept(self, batch: ForwardBatch) -> None:
        table, vocab = describe(batch, self._stream), batch.leases.token_counts.shape[1]
        self._stream.push(encoding.ACCEPT, 1, table, vocab)

    def append_drafts(self, batch: ForwardBatch) -> None:
        self._stream.push(encoding.APPEND_DRAFTS, 1, describe(batch, self._stream))

    def match_ngrams(self, batch: ForwardBatch, shortest: int, longest: int) -> None:
        table = describe(batch, self._stream)
        self._stream.push(encoding.MATCH_NGRAMS, batch.shape.rows, table, shortest, longest)

    def upload(self, values: Floats) -> Rows:
        y, source = self._stream.rows(*values.shape), self._stream.hold(values.astype(np.float32))
        self._stream.copy(source, y.width, np.arange(y.count), y.width, y.address, y.stride)
        return y

    def download(self, x: Rows) -> Floats:
        stream, values = self._stream, np.empty((x.count, x.width), np.float32)
        stream.copy(x.address, x.stride, np.arange(x.count), x.width, stream.hold(values), x.width)
        stream.finish()
        return values

    def flush(self) -> None:
        self._stream.start()

    def finish(self) -> None:
        self._stream.finish()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
            self._stream.finish()
        finally:
            self._stream.discard()

    def _copy_rows(self, operation: int, x: Rows, rows: Ints, y: Rows) -> None:
        self._stream.push(
            operation, row_tasks(len(rows)), x.address, x.stride, len(rows), x.width, self._stream.hold(rows),
            y.address, y.stride,
        )  # fmt: skip
