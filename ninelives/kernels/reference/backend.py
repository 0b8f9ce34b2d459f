"""The kernel interface in plain torch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives import machine
from ninelives.kernels.draw import Ids, SamplingRow
from ninelives.kernels.interface import CacheShape, Floats, Later, Span
from ninelives.kernels.memory import reserve
from ninelives.kernels.reference import sampling
from ninelives.kernels.reference.projections import ReferenceProjections
from ninelives.kernels.reference.recurrence import StatePool
from ninelives.messages.steps import Score
from ninelives.specs.model import DTYPE_BYTES, Dtype, RecurrentSpec

_QUERY_ROWS = 128  # of a span, at a time


class _KvCache:
    def __init__(self, shape: CacheShape) -> None:
        self._shape = shape
        sizes = (shape.num_pages, shape.page_size, shape.num_layers, 2, shape.num_kv_heads, shape.head_dim)
        memory = reserve(math.prod(sizes) * DTYPE_BYTES[shape.dtype])
        self._pool = torch.from_numpy(memory).view(getattr(torch, shape.dtype)).view(sizes)

    def attention(
        self, spans: Sequence[Span], *, skip_first: bool = False
    ) -> Callable[[int, Tensor], Tensor]:
        write, cells = self.writer(spans), [self._cells(span, int(skip_first)) for span in spans]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            write(layer, qkv)
            parts = torch.split(qkv, [span.end - span.start for span in spans])
            return torch.cat([self._attend(layer, *pair) for pair in zip(parts, cells, strict=True)])

        return attend

    def writer(self, spans: Sequence[Span]) -> Callable[[int, Tensor], None]:
        shape, cells = self._shape, torch.cat([self._cells(span, span.start) for span in spans])

        def write(layer: int, qkv: Tensor) -> None:
            pool, both = self._pool.flatten(0, 1)[:, layer], qkv[:, shape.num_heads * shape.head_dim :]
            pool[cells] = both.reshape(len(qkv), *pool.shape[1:]).to(pool.dtype)

        return write

    def zero(self, pages: Sequence[int]) -> None:
        self._pool[list(pages)] = 0

    def _cells(self, span: Span, first: int) -> Tensor:
        positions, size = torch.arange(first, span.end), self._shape.page_size
        return torch.from_numpy(span.pages)[positions // size] * size + positions % size

    def _attend(self, layer: int, qkv: Tensor, cells: Tensor) -> Tensor:
        shape, start = self._shape, len(cells) - len(qkv)
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        keys, values = self._pool.flatten(0, 1)[cells, layer].float().unbind(1)
        queries = heads[:, : shape.num_heads].reshape(len(qkv), shape.num_kv_heads, -1, shape.head_dim)
        positions = torch.arange(len(cells))
        outputs = []
        for first in range(0, len(qkv), _QUERY_ROWS):
            rows = slice(first, first + _QUERY_ROWS)
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) / math.sqrt(shape.head_dim)
            scores.masked_fill_(positions > positions[start:][rows, None], -math.inf)
            outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs)


class ReferenceKernels(ReferenceProjections):
    def __init__(self) -> None:
        torch.set_num_threads(machine.thread_count())

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain = torch.from_numpy(weight)
        return lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps) * gain

    def head_norm(self, weights: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gains = torch.from_numpy(weights)

        def norm(x: Tensor) -> Tensor:
            heads = x[:, : gains.numel()].reshape(len(x), *gains.shape)
            normed = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps) * gains
            return torch.cat([normed.flatten(1), x[:, gains.numel() :]], dim=1)

        return norm

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def columns(self, x: Tensor, chosen: Ids) -> Tensor:
        return x[:, torch.from_numpy(chosen)]

    def rope(self, cos: Floats, sin: Floats, heads: int, head_dim: int) -> Callable[[Tensor], Tensor]:
        c, s = torch.from_numpy(cos)[:, None], torch.from_numpy(sin)[:, None]
        width, half = heads * head_dim, cos.shape[1]

        def rotate(x: Tensor) -> Tensor:
            parts = x[:, :width].reshape(len(x), heads, head_dim)
            a, b, rest = parts[..., :half], parts[..., half : 2 * half], parts[..., 2 * half :]
            turned = torch.cat([a * c - b * s, b * c + a * s, rest], dim=2)
            return torch.cat([turned.flatten(1), x[:, width:]], dim=1)

        return rotate

    def state_pool(self, shape: RecurrentSpec, num_slots: int, dtype: Dtype) -> StatePool:
        return StatePool(shape, num_slots, dtype)

    def kv_cache(self, shape: CacheShape) -> _KvCache:
        return _KvCache(shape)

    def take(self, x: Tensor, rows: Ids) -> Tensor:
        return x[torch.from_numpy(rows)]

    def put(self, target: Tensor, rows: Ids, source: Tensor) -> None:
        target[torch.from_numpy(rows)] = source[: len(rows)]

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def ids(self, tokens: Ids) -> Tensor:
        return torch.tensor(tokens)[:, None]

    def read(self, tokens: Tensor) -> Later[list[int]]:
        return tokens[:, 0].clone().tolist

    def finite(self, x: Tensor) -> Later[NDArray[np.bool_]]:
        return x.isfinite().all(1).numpy

    def sample(self, logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
        return torch.tensor([[sampling.sample(row, draw)] for row, draw in zip(logits, draws, strict=True)])

    def score(self, logits: Tensor, tokens: Tensor, counts: Ids) -> Later[list[Score | None]]:
        rows = zip(logits, tokens[:, 0].tolist(), counts.tolist(), strict=True)
        return [sampling.score(*row) for row in rows].copy

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values)

    def download(self, x: Tensor) -> Floats:
        return x.numpy().copy()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            # On the CPU, torch tells a refused allocation from other errors only by its words.
            words = ("can't allocate memory", "not enough memory", "bad_alloc")
            if isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words):
                raise MemoryError(str(error)) from error
            raise
