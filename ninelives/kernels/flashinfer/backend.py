"""Offers FlashInfer's kernels where its declared limits allow. Named by the user, they are the defaults."""

from collections.abc import Callable, Sequence

import torch

from ninelives.kernels.flashinfer.attention import PagedAttention
from ninelives.kernels.flashinfer.experts import FUSED_EXPERTS
from ninelives.kernels.flashinfer.products import PRODUCTS
from ninelives.kernels.interface import CacheShape
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.triton.activations import Rows
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.kernels.triton.experts import Experts, describe
from ninelives.kernels.triton.kv_cache import Libraries
from ninelives.specs import limits
from ninelives.specs.device import DeviceSpec
from ninelives.specs.model import Activation, Dtype
from ninelives.specs.tuning import EXPERTS
from ninelives.weights.stored import Stored


class FlashinferKernels(TritonKernels):
    def __init__(
        self, dtype: Dtype, device: torch.device, spec: DeviceSpec | None = None, *, chip: Chip | None = None
    ) -> None:
        super().__init__(dtype, device, spec, chip=chip)
        self._dtype_name = dtype
        self._products = (*self._products, *PRODUCTS)

    def experts(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Callable[[Rows, Rows, Rows | None], Rows]:
        device = self.context
        intermediate_size, hidden_size = experts[0].gate.shape
        kernel = limits.fused_experts(
            hidden_size,
            intermediate_size,
            self._dtype_name,
            device.chip.capability,
            is_quantised=not all(isinstance(weight, Stored) for expert in experts for weight in expert),
            has_biases=biases is not None,
            activation=activation,
        )
        if isinstance(kernel, str):
            return super().experts(experts, routing, activation, first, biases)
        name = f"FlashInfer {kernel.name}"
        if self._spec.is_named or device.choices.has(EXPERTS, describe(device, experts, routing), name):
            return FUSED_EXPERTS[kernel](experts, kernel.padded(intermediate_size), routing, first, device)
        return Experts(device, experts, routing, activation, first, biases, rivals=[name])

    def _attention_libraries(self, shape: CacheShape) -> tuple[Libraries, str]:
        libraries, default = super()._attention_libraries(shape)
        if limits.attention_objection(shape.head_dim, self._dtype_name, shape.dtype):
            return libraries, default
        default = PagedAttention.NAME if self._spec.is_named else ""
        return {**libraries, PagedAttention.NAME: PagedAttention}, default
