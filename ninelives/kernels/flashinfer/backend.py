"""Hands FlashInfer what its declared limits take."""

from collections.abc import Collection
from typing import Any

import torch

from ninelives.kernels.flashinfer.attention import PagedCache
from ninelives.kernels.flashinfer.experts import FlashinferProjections
from ninelives.kernels.interface import Allocate, CacheShape
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.specs import limits
from ninelives.specs.model import Dtype


class FlashinferKernels(FlashinferProjections, TritonKernels):
    def __init__(
        self, dtype: Dtype, device: torch.device, capability: int, replaced: Collection[str] = ()
    ) -> None:
        """The operations in `replaced` are left to Triton."""
        super().__init__(dtype, device, use_fla="recurrence" not in replaced)
        self._dtype_name = dtype
        self._capability = capability
        self._replaced = replaced

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> Any:
        cache = super().kv_cache(shape, allocate)
        if "attention" in self._replaced or limits.attention_objection(shape.head_dim, shape.dtype):
            return cache
        return PagedCache(cache, self)
