"""The kernel interface, as instructions for the native code."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from ninelives.gpu.kernels import machine
from ninelives.gpu.kernels.cpu import encoding
from ninelives.gpu.kernels.cpu.encoding import float_bits, padded, row_tasks
from ninelives.gpu.kernels.cpu.kv_cache import PagedCache
from ninelives.gpu.kernels.cpu.library import host_library
from ninelives.gpu.kernels.cpu.matrix import Experts, Linear, Swiglu
from ninelives.gpu.kernels.cpu.state_pool import SlotPool
from ninelives.gpu.kernels.cpu.stream import Rows, Stream
from ninelives.gpu.kernels.draw import Draw, Ids
from ninelives.gpu.kernels.interface import CacheShape, Expert, Floats
from ninelives.gpu.weights.quantised import Weight
from ninelives.gpu.weights.stored import Stored
from ninelives.messages import Score
from ninelives.specs.model import Dtype, RecurrentSpec

_DRAW = struct.Struct(f"Q{encoding.DRAW_WORDS - 1}q{encoding.DRAW_REALS}d")
_SAMPLER_BYTES_PER_TOKEN = 20  # of scratch: three fp32 arrays and one of ids


class CpuKernels:
    def __init__(self, dtype: Dtype = "float32", threads: int | None = None) -> None:
        self._stream = Stream(host_library(), threads or machine.thread_count(), dtype == "bfloat16")

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self._stream, weights, biases)

    def swiglu(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Swiglu:
        return Swiglu(self._stream, weights, biases)

    def experts(self, experts: Sequence[Expert], per_token: int, renormalise: bool) -> Experts:
        return Experts(self._stream, experts, per_token, renormalise)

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
        y = self._stream.rows(len(rows), x.width)
        self._copy(x.address, x.stride, rows, y.width, y.address, y.stride)
        return y

    def finite(self, x: Rows) -> NDArray[np.bool_]:
        stream, flags = self._stream, np.empty(x.count, np.int64)
        tasks = row_tasks(x.count)
        stream.push(encoding.FINITE, tasks, x.address, x.stride, x.count, x.width, stream.hold(flags))
        stream.finish()
        return flags.astype(np.bool_)

    def sample(self, logits: Rows, draws: Sequence[Draw]) -> list[int]:
        stream, tokens = self._stream, np.empty(logits.count, np.int64)
        table = stream.hold(np.frombuffer(b"".join(map(self._encode, draws)), np.int64))
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SAMPLE, logits.count, logits.address, logits.stride, logits.width, table,
            stream.hold(tokens),
        )  # fmt: skip
        stream.finish()
        return [int(token) for token in tokens.tolist()]

    def score(self, logits: Rows, tokens: Ids, counts: Ids) -> list[Score | None]:
        # Column 0 is for the token itself: its rank, or 0 in a row that is not finite, and its logprob.
        stream, shape = self._stream, (logits.count, 1 + int(counts.max()))
        ids, logprobs = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        stream.need_scratch(_SAMPLER_BYTES_PER_TOKEN * padded(logits.width))
        stream.push(
            encoding.SCORE, logits.count, logits.address, logits.stride, logits.width, stream.hold(tokens),
            stream.hold(counts), stream.hold(ids), stream.hold(logprobs), shape[1],
        )  # fmt: skip
        stream.finish()
        return [
            Score(values[0], numbers[0], numbers[1 : count + 1], values[1 : count + 1])
            if numbers[0]
            else None
            for numbers, values, count in zip(ids.tolist(), logprobs.tolist(), counts.tolist(), strict=True)
        ]

    def upload(self, values: Floats) -> Rows:
        y, source = self._stream.rows(*values.shape), self._stream.hold(values.astype(np.float32))
        self._copy(source, y.width, np.arange(y.count), y.width, y.address, y.stride)
        return y

    def download(self, x: Rows) -> Floats:
        values = np.empty((x.count, x.width), np.float32)
        self._copy(x.address, x.stride, np.arange(x.count), x.width, self._stream.hold(values), x.width)
        self._stream.finish()
        return values

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._stream.discard()
            raise
        self._stream.finish()

    def _copy(self, source: int, stride: int, rows: Ids, width: int, target: int, target_stride: int) -> None:
        stream, tasks = self._stream, row_tasks(len(rows))
        stream.push(
            encoding.TAKE, tasks, source, stride, len(rows), width, stream.hold(rows), target, target_stride
        )

    def _encode(self, draw: Draw) -> bytes:
        hold = self._stream.hold
        return _DRAW.pack(
            draw.key, draw.top_k, hold(draw.allowed), len(draw.allowed), hold(draw.banned), len(draw.banned),
            hold(draw.bias_ids), hold(draw.bias), len(draw.bias_ids),
            hold(draw.seen_ids), hold(draw.seen_counts), len(draw.seen_ids),
            draw.temperature, draw.top_p, draw.min_p, draw.repetition, draw.presence, draw.frequency,
        )  # fmt: skip
