"""FlashInfer's fused experts. The routing is done here, so that it is the same on every GPU."""

from collections.abc import Sequence

import torch
from flashinfer import fused_moe
from flashinfer.fused_moe.prepare import prepare_trtllm_bf16_weights
from torch import Tensor

from ninelives.errors import InvariantError
from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.packing import mapped
from ninelives.kernels.triton.routing import Router
from ninelives.specs import limits
from ninelives.specs.rounding import cdiv
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored


class _Fused:
    def __init__(
        self,
        experts: Sequence[Expert],
        intermediate_size: int,
        routing: Routing,
        first: int,
        device: Device,
    ) -> None:
        """Pad the experts to `intermediate_size`. A padded unit has weights of zero, so it adds nothing."""
        unpadded, hidden_size = experts[0].gate.shape
        self._num_local = len(experts)
        self._intermediate_size = intermediate_size
        self._first = first
        self._device, self._router = device, Router(device, routing)
        up_gate = device.zeros(len(experts), 2 * intermediate_size, hidden_size)
        down = device.zeros(len(experts), hidden_size, intermediate_size)
        for index, expert in enumerate(experts):
            up_gate[index, :unpadded] = _tensor(expert.up)
            up_gate[index, intermediate_size : intermediate_size + unpadded] = _tensor(expert.gate)
            down[index, :, :unpadded] = _tensor(expert.down)
        self._up_gate, self._down = self._lay_out(up_gate, down)

    def __call__(self, x: Rows, logits: Rows, add: Rows | None) -> Tensor:
        x, logits = (tensor_of(self._device, one) for one in (x, logits))
        topk_ids, weights = self._router.choose(logits, range(logits.shape[1]))
        y = torch.zeros_like(x)
        self._run(x, topk_ids.view(len(x), -1), weights.view(len(x), -1), logits.shape[1], y)
        return y if add is None else y.add_(tensor_of(self._device, add))

    def _lay_out(self, up_gate: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        return up_gate, down

    def _run(self, x: Tensor, topk_ids: Tensor, weights: Tensor, num_experts: int, y: Tensor) -> None:
        raise NotImplementedError


class CutlassExperts(_Fused):
    def _run(self, x: Tensor, topk_ids: Tensor, weights: Tensor, num_experts: int, y: Tensor) -> None:
        # It knows only equal shares of the experts, so this rank's are renumbered to be the first share.
        fused_moe.cutlass_fused_moe(
            input=x,
            token_selected_experts=(topk_ids - self._first) % num_experts if self._first else topk_ids,
            token_final_scales=weights,
            fc1_expert_weights=self._up_gate,
            fc2_expert_weights=self._down,
            output_dtype=y.dtype,
            quant_scales=[],
            ep_size=cdiv(num_experts, self._num_local),
            ep_rank=0,
            output=y,
            use_fused_finalize=False,  # it would add with atomics, in no fixed order
        )


class BlockExperts(_Fused):
    def _lay_out(self, up_gate: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        blocks = prepare_trtllm_bf16_weights(
            up_gate,
            down,
            num_local_experts=self._num_local,
            hidden_size=down.shape[1],
            intermediate_size=self._intermediate_size,
        )
        return blocks["gemm1_weights"], blocks["gemm2_weights"]

    def _run(self, x: Tensor, topk_ids: Tensor, weights: Tensor, num_experts: int, y: Tensor) -> None:
        fused_moe.trtllm_bf16_routed_moe(
            topk_ids=(topk_ids, weights),
            hidden_states=x,
            gemm1_weights=self._up_gate,
            gemm2_weights=self._down,
            num_experts=num_experts,
            top_k=topk_ids.shape[1],
            n_group=None,
            topk_group=None,
            intermediate_size=self._intermediate_size,
            local_expert_offset=self._first,
            local_num_experts=self._num_local,
            routing_method_type=fused_moe.RoutingMethodType.Renormalize.value,
            output=y,
        )


def _tensor(weight: Weight) -> Tensor:
    if not isinstance(weight, Stored):
        raise InvariantError("a quantised expert was given to FlashInfer")
    return mapped(weight)


FUSED_EXPERTS = {limits.BLOCK_EXPERTS: BlockExperts, limits.CUTLASS_EXPERTS: CutlassExperts}
