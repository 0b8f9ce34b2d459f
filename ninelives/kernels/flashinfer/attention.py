"""FlashInfer's paged attention over Triton's pool, which also writes the keys and values."""

from collections.abc import Callable, Sequence
from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.interface import CacheShape, Span
from ninelives.kernels.mixed import Wrapper
from ninelives.kernels.triton.staging import Padding, Stager

WORKSPACE_BYTES = 256 << 20  # for the partial results of split keys
_FILLER = Span(0, 1, np.zeros(1, np.int64))  # a row of padding reads the pool's first cell, and is dropped


class PagedCache(Wrapper):
    """One wrapper of FlashInfer's serves every step that is not captured. Each captured one has its own."""

    def __init__(self, cache: Any, stager: Stager) -> None:
        super().__init__(cache)
        self._shape: CacheShape = cache.shape
        self._stager = stager
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=stager.device)
        self._wrappers: dict[Padding | None, Any] = {}

    def attention(
        self, spans: Sequence[Span], *, skip_first: bool = False
    ) -> Callable[[int, Tensor], Tensor]:
        """FlashInfer cannot skip a key, and a graph fixes its count of queries, which drafts would vary."""
        padding = self._stager.padding_for(spans)
        if skip_first or (padding and padding.span_tokens > 1):
            attend: Callable[[int, Tensor], Tensor] = self._inner.attention(spans, skip_first=skip_first)
            return attend
        if padding not in self._wrappers:
            self._wrappers[padding] = self._new_wrapper(padding)
        wrapper, write, pool = self._wrappers[padding], self._inner.writer(spans), self._inner.pool
        self._plan(wrapper, [*spans, *[_FILLER] * (padding.tokens - len(spans) if padding else 0)])
        heads = (self._shape.num_heads, self._shape.head_dim)

        def run(layer: int, qkv: Tensor) -> Tensor:
            qkv = qkv.to(pool.dtype)
            write(layer, qkv)
            output: Tensor = wrapper.run(qkv[:, : heads[0] * heads[1]].view(-1, *heads), pool[layer])
            return output.flatten(1)

        return run

    def _new_wrapper(self, padding: Padding | None) -> Any:
        buffers = {}
        if padding:
            rows, pages = padding.tokens, -(-padding.length // self._shape.page_size)
            sizes = {
                "qo_indptr_buf": rows + 1,
                "paged_kv_indptr_buf": rows + 1,
                "paged_kv_indices_buf": rows * pages,
                "paged_kv_last_page_len_buf": rows,
            }
            buffers = {name: self._stager.static(name, (size,), torch.int32) for name, size in sizes.items()}
        # fa2 is one code path on every GPU. With rows of one token it is FlashInfer's tensor-core decode.
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, kv_layout="NHD", use_cuda_graph=padding is not None, backend="fa2", **buffers
        )

    def _plan(self, wrapper: Any, spans: Sequence[Span]) -> None:
        shape, ends = self._shape, np.array([span.end for span in spans])
        counts = -(-ends // shape.page_size)
        tables = [span.pages[:count] for span, count in zip(spans, counts.tolist(), strict=True)]
        # It would wait for the device to read lengths that lie there, or to copy pages that do not.
        (pages,) = self._stager.send(np.concatenate(tables).astype(np.int32))
        wrapper.plan(
            qo_indptr=self._on_host(np.cumsum([0, *(span.end - span.start for span in spans)])),
            paged_kv_indptr=self._on_host(np.cumsum([0, *counts])),
            paged_kv_indices=pages,
            paged_kv_last_page_len=self._on_host(ends - (counts - 1) * shape.page_size),
            num_qo_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim_qk=shape.head_dim,
            page_size=shape.page_size,
            causal=True,
            q_data_type=self._inner.pool.dtype,
            kv_data_type=self._inner.pool.dtype,
        )

    def _on_host(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int32))
        return tensor.pin_memory() if self._stager.device.type == "cuda" else tensor
