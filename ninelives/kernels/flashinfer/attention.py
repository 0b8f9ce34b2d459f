"""FlashInfer's paged attention over Triton's pool, which also writes the keys and values."""

from collections.abc import Sequence
from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.checksums import Labels
from ninelives.kernels.triton.kv_cache import KvCache
from ninelives.kernels.triton.staging import Stager

WORKSPACE_BYTES = 256 << 20  # for the partial results of split keys


class PagedCache:
    """One wrapper of FlashInfer's serves every step that is not captured. Each captured one has its own.

    FlashInfer plans on the host, from the rows' lengths. So Triton takes the steps in which drafts may have
    moved a row, and those that skip a key.
    """

    def __init__(self, cache: KvCache, stager: Stager) -> None:
        self._cache = cache
        self._stager = stager
        self._workspace = stager.zeros((WORKSPACE_BYTES,), np.uint8)
        self._indices: Tensor | None = None  # graphs share it, since only one runs at a time
        self._wrappers: dict[int, Any] = {}  # by the rows of their graphs, or 0

    def plan(self, batch: ForwardBatch) -> None:
        shape = batch.shape
        if batch.max_drafts and (shape.is_decode or self._may_have_moved(batch)):
            self._cache.plan(batch)
            return
        rows = shape.rows if shape.is_padded else 0
        if rows not in self._wrappers:
            self._wrappers[rows] = self._new_wrapper(batch, rows)
        batch.plans[self] = self._wrappers[rows]
        self._plan(batch, self._wrappers[rows])

    def attend(
        self, batch: ForwardBatch, layer: int, qkv: Tensor, scale: float, *, skip_first: bool = False
    ) -> Tensor:
        if skip_first or self not in batch.plans:
            self._cache.plan(batch)  # only a step that is not captured may still lack its tiles
            return self._cache.attend(batch, layer, qkv, scale, skip_first=skip_first)
        shape, pool = self._cache.shape, self._cache.pool
        qkv = qkv.to(pool.dtype)
        self.store(batch, layer, qkv)
        queries = qkv[:, : shape.num_heads * shape.head_dim].view(-1, shape.num_heads, shape.head_dim)
        # The wrapper is planned with a scale of 1, which `q_scale` multiplies.
        output: Tensor = batch.plans[self].run(queries, pool[layer], q_scale=scale)
        return output.flatten(1)

    def store(self, batch: ForwardBatch, layer: int, qkv: Tensor) -> None:
        self._cache.store(batch, layer, qkv)

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        self._cache.zero(pages, first_cell)

    def write_checksums(self, batch: ForwardBatch) -> None:
        self._cache.write_checksums(batch)

    def read_labels(self, pages: Sequence[int]) -> Labels:
        return self._cache.read_labels(pages)

    def _may_have_moved(self, batch: ForwardBatch) -> bool:
        host = batch.host
        return bool((host.reaches > host.planned_starts + host.planned_counts).any())

    def _new_wrapper(self, batch: ForwardBatch, rows: int) -> Any:
        buffers = {}
        if rows:
            if self._indices is None:
                self._indices = torch.zeros_like(batch.leases.page_table).flatten()
            sizes = {
                "qo_indptr_buf": rows + 1,
                "paged_kv_indptr_buf": rows + 1,
                "paged_kv_last_page_len_buf": rows,
            }
            buffers = {name: self._stager.zeros((size,), np.int32) for name, size in sizes.items()}
            buffers["paged_kv_indices_buf"] = self._indices
        # fa2 is one code path on every GPU. With rows of one token it is FlashInfer's tensor-core decode.
        return flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace, kv_layout="NHD", use_cuda_graph=bool(rows), backend="fa2", **buffers
        )

    def _plan(self, batch: ForwardBatch, wrapper: Any) -> None:
        """A row of padding reads the first cell of seat 0, and is dropped."""
        shape, counts = self._cache.shape, batch.host.planned_counts.clip(1)
        ends = batch.host.planned_starts + counts
        bounds = np.append(0, np.cumsum(-(-ends // shape.page_size))).astype(np.int32)
        # It would wait for the device to read lengths that lie there, or to copy pages that do not.
        wrapper.plan(
            qo_indptr=self._on_host(np.append(0, np.cumsum(counts))),
            paged_kv_indptr=self._on_host(bounds),
            paged_kv_indices=self._cache.list_pages(batch, bounds),
            paged_kv_last_page_len=self._on_host((ends - 1) % shape.page_size + 1),
            num_qo_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim_qk=shape.head_dim,
            page_size=shape.page_size,
            causal=True,
            sm_scale=1.0,
            q_data_type=self._cache.pool.dtype,
            kv_data_type=self._cache.pool.dtype,
        )

    def _on_host(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int32))
        return tensor.pin_memory() if self._stager.device.type == "cuda" else tensor
