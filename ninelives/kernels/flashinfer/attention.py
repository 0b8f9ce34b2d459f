"""FlashInfer's paged attention over Triton's pool, which also writes the keys and values."""

from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.kv_cache import Attend, KvCache

WORKSPACE_BYTES = 256 << 20  # for the partial results of split keys


class PagedAttention:
    """One wrapper of FlashInfer's serves every step that is not captured. Each captured one has its own."""

    NAME = "FlashInfer fa2"

    def __init__(self, device: Device, cache: KvCache) -> None:
        self._cache = cache
        self._stager = device.stager
        self._workspace = device.stager.zeros((WORKSPACE_BYTES,), np.uint8)
        self._indices: Tensor | None = None  # graphs share it, since only one runs at a time
        self._wrappers: dict[int, Any] = {}  # by the rows of their graphs, or 0

    def plan(self, batch: ForwardBatch) -> Attend:
        rows = batch.shape.rows if batch.shape.is_padded else 0
        if rows not in self._wrappers:
            self._wrappers[rows] = self._new_wrapper(batch, rows)
        self._plan(batch, wrapper := self._wrappers[rows])
        # The wrapper is planned with a scale of 1, which `q_scale` multiplies.
        return lambda queries, pool, scale: wrapper.run(queries.to(pool.dtype), pool, q_scale=scale)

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
