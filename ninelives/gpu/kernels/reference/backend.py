"""The kernel interface in plain torch."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ninelives.gpu.kernels import machine
from ninelives.gpu.kernels.draw import Draw, Ids
from ninelives.gpu.kernels.interface import CacheShape, Floats, Span
from ninelives.gpu.kernels.reference import sampling
from ninelives.gpu.weights.stored import Stored
from ninelives.messages import Score
from ninelives.specs.model import DTYPE_BYTES

_WIDENED_ELEMENTS = 1 << 20  # of a weight, at a time
_QUERY_ROWS = 128  # of a span, at a time


class _Linear:
    def __init__(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> None:
        parts = [torch.from_numpy(part.view().copy()).view(getattr(torch, part.dtype)) for part in weights]
        self._weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        self._bias = torch.cat([torch.from_numpy(part.widened()) for part in biases]) if biases else None

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        slices = torch.split(self._weight, max(1, _WIDENED_ELEMENTS // x.shape[1]))
        y = torch.cat([x @ part.float().T for part in slices], dim=1)
        if self._bias is not None:
            y += self._bias
        return y if add is None else y + add

    def lookup(self, tokens: Ids) -> Tensor:
        return self._weight[torch.from_numpy(tokens)].float()


class _KvCache:
    def __init__(self, shape: CacheShape) -> None:
        self._shape = shape
        sizes = (shape.num_pages, shape.page_size, shape.num_layers, 2, shape.num_kv_heads, shape.head_dim)
        memory = machine.reserve(math.prod(sizes) * DTYPE_BYTES[shape.dtype])
        self._pool = torch.from_numpy(memory).view(getattr(torch, shape.dtype)).view(sizes)

    def attention(self, spans: Sequence[Span]) -> Callable[[int, Tensor], Tensor]:
        size = self._shape.page_size
        cells = []
        for span in spans:
            positions = torch.arange(span.end)
            cells.append(torch.from_numpy(span.pages)[positions // size] * size + positions % size)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            parts = torch.split(qkv, [span.end - span.start for span in spans])
            return torch.cat([self._attend(layer, *pair) for pair in zip(parts, cells, strict=True)])

        return attend

    def zero(self, pages: Sequence[int]) -> None:
        self._pool[list(pages)] = 0

    def _attend(self, layer: int, qkv: Tensor, cells: Tensor) -> Tensor:
        shape, start = self._shape, len(cells) - len(qkv)
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        pool = self._pool.flatten(0, 1)[:, layer]
        pool[cells[start:]] = heads[:, shape.num_heads :].reshape(len(qkv), *pool.shape[1:]).to(pool.dtype)
        keys, values = pool[cells].float().unbind(1)
        queries = heads[:, : shape.num_heads].reshape(len(qkv), shape.num_kv_heads, -1, shape.head_dim)
        positions = torch.arange(len(cells))
        outputs = []
        for first in range(0, len(qkv), _QUERY_ROWS):
            rows = slice(first, first + _QUERY_ROWS)
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) / math.sqrt(shape.head_dim)
            scores.masked_fill_(positions > positions[start:][rows, None], -math.inf)
            outputs.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values).flatten(1))
        return torch.cat(outputs)


class ReferenceKernels:
    def __init__(self) -> None:
        torch.set_num_threads(machine.thread_count())

    def linear(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> _Linear:
        return _Linear(weights, biases)

    def swiglu(self, weights: Sequence[Stored], biases: Sequence[Stored]) -> Callable[[Tensor], Tensor]:
        both = _Linear(weights, biases)

        def swiglu(x: Tensor) -> Tensor:
            gate, up = both(x).chunk(2, dim=1)
            return functional.silu(gate) * up

        return swiglu

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain = torch.from_numpy(weight)
        return lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps) * gain

    def rope(self, cos: Floats, sin: Floats, heads: int) -> Callable[[Tensor], Tensor]:
        c, s = torch.from_numpy(cos)[:, None], torch.from_numpy(sin)[:, None]
        width = heads * 2 * cos.shape[1]

        def rotate(x: Tensor) -> Tensor:
            a, b = x[:, :width].reshape(len(x), heads, -1).chunk(2, dim=2)
            turned = torch.cat([a * c - b * s, b * c + a * s], dim=2)
            return torch.cat([turned.flatten(1), x[:, width:]], dim=1)

        return rotate

    def kv_cache(self, shape: CacheShape) -> _KvCache:
        return _KvCache(shape)

    def take(self, x: Tensor, rows: Ids) -> Tensor:
        return x[torch.from_numpy(rows)]

    def finite(self, x: Tensor) -> NDArray[np.bool_]:
        return x.isfinite().all(1).numpy()

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [sampling.sample(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def score(self, logits: Tensor, tokens: Ids, counts: Ids) -> list[Score | None]:
        return [sampling.score(*row) for row in zip(logits, tokens.tolist(), counts.tolist(), strict=True)]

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
