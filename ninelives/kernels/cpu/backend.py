"""The kernel interface, as instructions for the native code."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives import machine
from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.encoding import float_bits, padded, row_tasks
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.kernels.cpu.library import host_library
from ninelives.kernels.cpu.matrix import CpuProjections
from ninelives.kernels.cpu.recordings import Recordings
from ninelives.kernels.cpu.state_pool import SlotPool
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.draw import Ids, SamplingRow
from ninelives.kernels.interface import CacheShape, Floats, Later
from ninelives.messages.steps import Score
from ninelives.specs.model import Dtype, RecurrentSpec

_Value = TypeVar("_Value")
_DRAW = struct.Struct(f"Q{encoding.DRAW_WORDS - 1}q{encoding.DRAW_REALS}d")
_SAMPLER_BYTES_PER_TOKEN = 20  # of scratch: three fp32 arrays and one of ids


class CpuKernels(CpuProjections):
    def __init__(self, dtype: Dtype = "float32", threads: int | None = None) -> None:
        self._stream = Stream(host_library(), threads or machine.thread_count(), dtype == "bfloat16")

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

    def columns(self, x: Rows, chosen: Ids) -> Rows:
        stream, y = self._stream, self._stream.rows(x.count, len(chosen))
        stream.push(
            encoding.COLUMNS, row_tasks(x.count), x.address, x.stride, x.count, y.width, stream.hold(chosen),
            y.address, y.stride,
        )  # fmt: skip
        return y

    def rope(self, cos: Floats, sin: Floats, heads: int, head_dim: int) -> Callable[[Rows], Rows]:
        stream, angles = self._stream, self.upload(np.hstack([cos, sin]))
        stream.inputs.append(angles.address)

        def rotate(x: Rows) -> Rows:
            stream.push(
                encoding.ROPE, row_tasks(x.count), x.address, x.stride, x.count, heads,
                angles.address, angles.stride, cos.shape[1], head_dim,
            )  # fmt: skip
            return x

        return rotate

    def kv_cache(self, shape: CacheShape) -> PagedCache:
        return PagedCache(self._stream, shape)

    def state_pool(self, shape: RecurrentSpec, num_slots: int, dtype: Dtype) -> SlotPool:
        return SlotPool(self._stream, shape, num_slots, dtype)

    def take(self, x: Rows, rows: Ids) -> Rows:
        return self._stream.take(x, rows)

    def put(self, target: Rows, rows: Ids, source: Rows) -> None:
        self._stream.push(
            encoding.PUT, row_tasks(len(rows)), source.address, source.stride, len(rows), source.width,
            self._stream.hold(rows), target.address, target.stride,
        )  # fmt: skip

    def join(self, left: Rows, right: Rows) -> Rows:
        y, rows = self._stream.rows(left.count, left.width + right.width), np.arange(left.count)
        for x, column in ((left, 0), (right, left.width)):
            self._stream.copy(x.address, x.stride, rows, x.width, y.address + 4 * column, y.stride)
        return y

    def ids(self, tokens: Ids) -> Rows:
        return self.upload(tokens.astype(np.float32)[:, None])

    def read(self, tokens: Rows) -> Later[list[int]]:
        values = self._fetch(tokens)
        return self._later(lambda: [int(token) for token in values[:, 0].tolist()])

    def finite(self, x: Rows) -> Later[NDArray[np.bool_]]:
        stream, flags = self._stream, np.empty(x.count, np.int64)
        tasks = row_tasks(x.count)
        stream.push(encoding.FINITE, tasks, x.address, x.stride, x.count, x.width, stream.hold(flags))
        return self._later(lambda: flags.astype(np.bool_))

    def sample(self, logits: Rows, draws: Sequence[SamplingRow]) -> Rows:
        stream, tokens = self._stream, self._stream.rows(logits.count, 1)
        table = stream.hold(np.frombuffer(b"".join(map(self._encode, draws)), np.int64))
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SAMPLE, logits.count, logits.address, logits.stride, logits.width, table, tokens.address
        )
        return tokens

    def score(self, logits: Rows, tokens: Rows, counts: Ids) -> Later[list[Score | None]]:
        # Column 0 is for the token itself: its rank, or 0 in a row that is not finite, and its logprob.
        stream, shape = self._stream, (logits.count, 1 + int(counts.max()))
        ids, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SCORE, logits.count, logits.address, logits.stride, logits.width, tokens.address,
            stream.hold(counts), stream.hold(ids), stream.hold(logprobs), shape[1],
        )  # fmt: skip
        return self._later(lambda: list(map(_score, ids.tolist(), logprobs.tolist(), counts.tolist())))

    def upload(self, values: Floats) -> Rows:
        y, source = self._stream.rows(*values.shape), self._stream.hold(values.astype(np.float32))
        self._stream.copy(source, y.width, np.arange(y.count), y.width, y.address, y.stride)
        return y

    def download(self, x: Rows) -> Floats:
        values = self._fetch(x)
        self._stream.finish()
        return values

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
            self._stream.finish()
        finally:
            self._stream.end_step()

    def _fetch(self, x: Rows) -> Floats:
        """The array is filled once the queue has run."""
        stream, values = self._stream, np.empty((x.count, x.width), np.float32)
        stream.copy(x.address, x.stride, np.arange(x.count), x.width, stream.hold(values), x.width)
        return values

    def _later(self, convert: Callable[[], _Value]) -> Later[_Value]:
        def wait() -> _Value:
            self._stream.finish()
            return convert()

        return wait

    def _encode(self, draw: SamplingRow) -> bytes:
        hold = self._stream.hold
        return _DRAW.pack(
            draw.key, draw.top_k, hold(draw.allowed), len(draw.allowed), hold(draw.banned), len(draw.banned),
            hold(draw.bias_ids), hold(draw.bias), len(draw.bias_ids),
            hold(draw.seen_ids), hold(draw.seen_counts), len(draw.seen_ids),
            0 if draw.mask is None else hold(draw.mask),
            draw.temperature, draw.top_p, draw.min_p, draw.repetition, draw.presence, draw.frequency,
        )  # fmt: skip


def _score(numbers: list[int], logprobs: list[float], count: int) -> Score | None:
    return (
        Score(logprobs[0], numbers[0], numbers[1 : count + 1], logprobs[1 : count + 1])
        if numbers[0]
        else None
    )
