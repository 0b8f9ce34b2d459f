"""Hands FlashInfer what its declared limits take."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from ninelives.kernels.flashinfer.attention import PagedCache
from ninelives.kernels.flashinfer.experts import BlockExperts, CutlassExperts
from ninelives.kernels.interface import CacheShape, Expert
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.specs import limits
from ninelives.specs.model import Dtype
from ninelives.weights.stored import Stored

_EXPERTS = {limits.BLOCK_EXPERTS: BlockExperts, limits.CUTLASS_EXPERTS: CutlassExperts}


class FlashinferKernels(TritonKernels):
    def __init__(
        self, dtype: Dtype, device: torch.device, capability: int, replaced: Collection[str] = ()
    ) -> None:
        """The operations in `replaced` are left to Triton."""
        super().__init__(dtype, device, use_fla="recurrence" not in replaced)
        self._dtype_name = dtype
        self._capability = capability
        self._replaced = replaced

    def kv_cache(self, shape: CacheShape) -> Any:
        cache = super().kv_cache(shape)
        if "attention" in self._replaced or limits.attention_objection(shape.head_dim, shape.dtype):
            return cache
        return PagedCache(cache, self.stager)

    def experts(self, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int = 0) -> Any:
        width, hidden = experts[0].gate.shape
        is_quantised = not all(isinstance(weight, Stored) for expert in experts for weight in expert)
        kernel = limits.fused_experts(
            hidden, width, self._dtype_name, self._capability, is_quantised=is_quantised
        )
        if "experts" in self._replaced or isinstance(kernel, str):
            return super().experts(experts, per_token, renormalise, first)
        return _EXPERTS[kernel](
            experts, kernel.padded(width), per_token, renormalise, first, self.stager.device, self.dtype
        )
