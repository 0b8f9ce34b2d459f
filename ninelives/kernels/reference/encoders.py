"""The encoders' kernels in plain torch."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.encoders import EncoderShape
from ninelives.kernels.interface import Floats

_QUERY_ROWS = 128  # at a time


class _EncoderKv:
    def __init__(self, shape: EncoderShape, lengths: Sequence[int]) -> None:
        self._shape = shape
        self._sequences = list(pairwise(accumulate(lengths, initial=0)))
        sizes = (sum(lengths), 2, shape.num_kv_heads, shape.head_dim)
        self._both = torch.zeros(sizes, dtype=getattr(torch, shape.dtype))

    def store(self, first: int, qkv: Tensor) -> None:
        both = qkv[:, self._shape.num_heads * self._shape.head_dim :]
        self._both[first : first + len(qkv)] = both.reshape(-1, *self._both.shape[1:])

    def attend(self, first: int, qkv: Tensor, scale: float) -> Tensor:
        shape = self._shape
        last = first + len(qkv)
        outputs = []
        queries = qkv[:, : shape.num_heads * shape.head_dim]
        queries = queries.reshape(len(qkv), shape.num_kv_heads, -1, shape.head_dim)
        for start, end in self._sequences:
            if start < last and first < end:
                keys, values = self._both[start:end].float().unbind(1)
                for rows in torch.split(queries[max(start - first, 0) : end - first], _QUERY_ROWS):
                    probs = (torch.einsum("qhgd,khd->hgqk", rows, keys) * scale).softmax(-1)
                    outputs.append(torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1))
        return torch.cat(outputs)


class ReferenceEncoders:
    def encoder_kv(self, shape: EncoderShape, lengths: Sequence[int]) -> _EncoderKv:
        return _EncoderKv(shape, lengths)

    def layer_norm(self, weight: Floats, bias: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain, shift = torch.from_numpy(weight), torch.from_numpy(bias)
        return lambda x: functional.layer_norm(x, gain.shape, gain, shift, eps)

    def gelu(self, x: Tensor, *, is_exact: bool) -> Tensor:
        return functional.gelu(x, approximate="none" if is_exact else "tanh")

    def clamp(self, x: Tensor, low: float, high: float) -> Tensor:
        return x.clamp(low, high)

    def merge_rows(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(len(x) // count, -1)

    def mean_rows(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        return torch.stack([run.mean(0) for run in torch.split(x[: sum(lengths)], list(lengths))])

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))
