"""FlashInfer's paged attention over Triton's pool, which also writes the keys and values."""

from typing import Any

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import AttentionOptions
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.kv_cache import Attend, KvCache

WORKSPACE_BYTES = 256 << 20  # for the partial results of split keys


class PagedAttention:
    """One wrapper of FlashInfer's serves every step that is not captured. Each captured one has its own."""

    NAME = "FlashInfer fa2"

    def __init__(self, device: Device, cache: KvCache) -> None:
        self._cache = cache
        self._stager, self._dtype = device.stager, device.dtype
        self._workspace = device.stager.zeros((WORKSPACE_BYTES,), np.uint8)
        self._indices: Tensor | None = None  # graphs share it, since only one runs at a time
        self._wrappers: dict[tuple[int, float], Any] = {}  # by the rows of their graphs or 0, and by soft cap

    @staticmethod
    def honours(options: AttentionOptions) -> bool:
        """`run` accepts sinks, but its fa2 kernels never get them."""
        return options.sinks is None and not options.skip_first

    def plan(self, batch: ForwardBatch, soft_cap: float) -> Attend:
        rows = batch.shape.rows if batch.shape.is_padded else 0
        if (rows, soft_cap) not in self._wrappers:
            self._wrappers[rows, soft_cap] = self._new_wrapper(batch, rows)
        self._plan(batch, wrapper := self._wrappers[rows, soft_cap], soft_cap)

        def attend(queries: Tensor, pool: Tensor, options: AttentionOptions) -> Tensor:
            """The wrapper is planned with a scale of 1, which `q_scale` multiplies."""
            scales = {"q_scale": options.scale}
            if pool.dtype == torch.float8_e4m3fn:
                scales |= {"k_scale": options.k_scale, "v_scale": options.v_scale}
            y: Tensor = wrapper.run(queries, pool, **scales)
            return y

        return attend

    def _new_wrapper(self, batch: ForwardBatch, rows: int) -> Any:
        buffers = {}
        if rows:
            if self._indices is None:
                self._indices = torch.zeros_like(self._cache.table(batch)).flatten()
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

    def _plan(self, batch: ForwardBatch, wrapper: Any, soft_cap: float) -> None:
        """A row of padding reads the first cell of seat 0, and is dropped."""
        shape, counts = self._cache.shape, batch.host.planned_counts.clip(1)
        starts, ends = batch.host.planned_starts, batch.host.planned_starts + counts
        # It counts a window back from a row's end, and loads no key before the first token's.
        skipped = (starts + 1 - shape.window).clip(0) // shape.page_size * bool(shape.window)
        bounds = np.append(0, np.cumsum(-(-ends // shape.page_size) - skipped)).astype(np.int32)
        # It would wait for the device to read lengths that lie there, or to copy pages that do not.
        wrapper.plan(
            qo_indptr=self._on_host(np.append(0, np.cumsum(counts))),
            paged_kv_indptr=self._on_host(bounds),
            paged_kv_indices=self._cache.list_pages(batch, bounds, skipped),
            paged_kv_last_page_len=self._on_host((ends - 1) % shape.page_size + 1),
            num_qo_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim_qk=shape.head_dim,
            page_size=shape.page_size,
            causal=True,
            sm_scale=1.0,
            window_left=shape.window - 1,
            logits_soft_cap=soft_cap,
            q_data_type=self._dtype,
            kv_data_type=self._cache.pool.dtype,
        )

    def _on_host(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.int32))
        return tensor.pin_memory() if self._stager.device.type == "cuda" else tensor
