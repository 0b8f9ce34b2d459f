"""The encoders' kernels, as instructions for the native code."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.encoding import (
    ENCODER_KEYS,
    ENCODER_QUERIES,
    SLACK,
    STORED_TOKENS,
    float_bits,
    padded,
    row_tasks,
)
from ninelives.kernels.cpu.stream import OwnRows, Rows, Stream
from ninelives.kernels.encoders import EncoderShape, query_runs
from ninelives.kernels.interface import Floats
from ninelives.kernels.memory import reserve
from ninelives.specs.model import DTYPE_BYTES


class EncoderKv:
    """Its memory goes back to the system once it is dropped and its instructions have run."""

    def __init__(self, stream: Stream, shape: EncoderShape, lengths: Sequence[int]) -> None:
        self._stream = stream
        self._shape = shape
        bounds, capacity, dim = np.cumsum([0, *lengths]), padded(sum(lengths)), shape.head_dim
        # Every layer comes in the same chunks.
        self._runs = functools.cache(functools.partial(query_runs, bounds, size=ENCODER_QUERIES))
        self._pool = reserve(2 * shape.num_kv_heads * capacity * dim * DTYPE_BYTES[shape.dtype] + 4 * SLACK)
        is_paired = stream.uses_pairs and shape.dtype == "bfloat16"
        kind = encoding.PAIRS if is_paired else encoding.KINDS[shape.dtype]
        self._words = (self._pool.ctypes.data, kind, capacity, shape.num_heads, shape.num_kv_heads, dim)
        # A block's scores, keys and values, and then each query's state
        stream.need_scratch(4 * (2 * dim + SLACK) * (ENCODER_KEYS + SLACK + ENCODER_QUERIES))

    def store(self, first: int, qkv: Rows) -> None:
        self._runs(first, qkv.count)  # refuses rows that would pass the pool's end
        tasks = -(-qkv.count // STORED_TOKENS) * self._shape.num_kv_heads
        self._push(encoding.ENCODER_STORE, tasks, qkv, first, qkv.count)

    def attend(self, first: int, qkv: Rows, scale: float) -> Rows:
        stream, shape, runs = self._stream, self._shape, self._runs(first, qkv.count)
        y = stream.rows(qkv.count, shape.num_heads * shape.head_dim)
        own = (stream.hold(runs), len(runs), float_bits(scale / math.log(2)), y.address, y.stride)
        self._push(encoding.ENCODER_ATTEND, len(runs) * shape.num_heads, qkv, *own)
        return y

    def _push(self, operation: int, tasks: int, qkv: Rows, *own: int) -> None:
        self._stream.retain(self._pool)
        self._stream.push(operation, tasks, *self._words, qkv.address, qkv.stride, *own)


class CpuEncoders:
    _stream: Stream

    def encoder_kv(self, shape: EncoderShape, lengths: Sequence[int]) -> EncoderKv:
        return EncoderKv(self._stream, shape, lengths)

    def layer_norm(self, weight: Floats, bias: Floats, eps: float) -> Callable[[Rows], Rows]:
        stream, eps_bits = self._stream, float_bits(eps)
        both = np.zeros((2, padded(len(weight))), np.float32)
        both[:, : len(weight)] = weight, bias

        def norm(x: Rows) -> Rows:
            y = stream.rows(x.count, x.width)
            stream.push(
                encoding.LAYER_NORM, row_tasks(x.count), x.address, x.stride, x.count, x.width,
                *map(stream.hold, both), eps_bits, y.address,
            )  # fmt: skip
            return y

        return norm

    def gelu(self, x: Rows, *, is_exact: bool) -> Rows:
        self._stream.push(encoding.GELU, row_tasks(x.count), x.address, x.stride, x.count, x.width, is_exact)
        return x

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        y = self._stream.rows(x.count, x.width)
        self._stream.push(
            encoding.CLAMP, row_tasks(x.count), x.address, x.stride, x.count, x.width, float_bits(low),
            float_bits(high), y.address,
        )  # fmt: skip
        return y

    def merge_rows(self, x: Rows, count: int) -> Rows:
        y = self._stream.rows(x.count // count, count * x.width)
        for place in range(count):
            rows = np.arange(y.count) * count + place
            self._stream.copy(x.address, x.stride, rows, x.width, y.address + 4 * place * x.width, y.stride)
        return y

    def mean_rows(self, x: Rows, lengths: Sequence[int]) -> Rows:
        stream, y = self._stream, self._stream.rows(len(lengths), x.width)
        bounds = stream.hold(np.cumsum([0, *lengths]))
        stream.push(encoding.MEAN_ROWS, y.count, x.address, x.stride, x.width, bounds, y.address)
        return y

    def stack(self, parts: Sequence[Rows]) -> Rows:
        *firsts, total = accumulate((part.count for part in parts), initial=0)
        y = OwnRows(self._stream, total, parts[0].width)
        for first, x in zip(firsts, parts, strict=True):
            target = y.address + 4 * first * y.stride
            self._stream.copy(x.address, x.stride, np.arange(x.count), x.width, target, y.stride)
        return y
