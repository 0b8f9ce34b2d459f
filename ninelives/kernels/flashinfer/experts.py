"""FlashInfer's fused experts. The routing is done here, so that it is the same on every GPU."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from flashinfer import fused_moe
from flashinfer.fused_moe.prepare import prepare_trtllm_bf16_weights
from torch import Tensor

from ninelives.errors import InvariantError
from ninelives.kernels.projections import Expert
from ninelives.kernels.triton.experts import TritonProjections
from ninelives.kernels.triton.packing import mapped
from ninelives.specs import limits
from ninelives.specs.model import Dtype
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored


class _Fused:
    def __init__(
        self,
        experts: Sequence[Expert],
        width: int,
        per_token: int,
        renormalise: bool,
        first: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Hold the experts at `width`. A padded unit has a gate and an input of zero, so it adds nothing."""
        own, hidden = experts[0].gate.shape
        self._held, self._width, self._first = len(experts), width, first
        self._per_token, self._renormalise = per_token, renormalise
        up_gate = torch.zeros(len(experts), 2 * width, hidden, dtype=dtype, device=device)
        down = torch.zeros(len(experts), hidden, width, dtype=dtype, device=device)
        for index, expert in enumerate(experts):
            up_gate[index, :own] = _tensor(expert.up)
            up_gate[index, width : width + own] = _tensor(expert.gate)
            down[index, :, :own] = _tensor(expert.down)
        self._up_gate, self._down = self._lay_out(up_gate, down)

    def __call__(self, x: Tensor, logits: Tensor, add: Tensor) -> Tensor:
        weights, chosen = logits.softmax(1, dtype=torch.float32).topk(self._per_token)
        if self._renormalise:
            weights = weights / weights.sum(1, keepdim=True)
        x = x.to(self._down.dtype).contiguous()
        y = torch.zeros_like(x)
        self._run(x, chosen.int(), weights, logits.shape[1], y)
        return y.add_(add)

    def _lay_out(self, up_gate: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        return up_gate, down

    def _run(self, x: Tensor, chosen: Tensor, weights: Tensor, count: int, y: Tensor) -> None:
        raise NotImplementedError


class CutlassExperts(_Fused):
    def _run(self, x: Tensor, chosen: Tensor, weights: Tensor, count: int, y: Tensor) -> None:
        # It knows only equal shares of the experts, so this rank's are renumbered to be the first share.
        fused_moe.cutlass_fused_moe(
            input=x,
            token_selected_experts=(chosen - self._first) % count if self._first else chosen,
            token_final_scales=weights,
            fc1_expert_weights=self._up_gate,
            fc2_expert_weights=self._down,
            output_dtype=y.dtype,
            quant_scales=[],
            ep_size=-(-count // self._held),
            ep_rank=0,
            output=y,
            use_fused_finalize=False,  # it would add with atomics, in no fixed order
        )


class BlockExperts(_Fused):
    def _lay_out(self, up_gate: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        blocks = prepare_trtllm_bf16_weights(
            up_gate,
            down,
            num_local_experts=self._held,
            hidden_size=down.shape[1],
            intermediate_size=self._width,
        )
        return blocks["gemm1_weights"], blocks["gemm2_weights"]

    def _run(self, x: Tensor, chosen: Tensor, weights: Tensor, count: int, y: Tensor) -> None:
        fused_moe.trtllm_bf16_routed_moe(
            topk_ids=(chosen, weights),
            hidden_states=x,
            gemm1_weights=self._up_gate,
            gemm2_weights=self._down,
            num_experts=count,
            top_k=self._per_token,
            n_group=None,
            topk_group=None,
            intermediate_size=self._width,
            local_expert_offset=self._first,
            local_num_experts=self._held,
            routing_method_type=fused_moe.RoutingMethodType.Renormalize.value,
            output=y,
        )


def _tensor(weight: Weight) -> Tensor:
    if not isinstance(weight, Stored):
        raise InvariantError("a quantised expert was given to FlashInfer")
    return mapped(weight)


_EXPERTS = {limits.BLOCK_EXPERTS: BlockExperts, limits.CUTLASS_EXPERTS: CutlassExperts}


class FlashinferProjections(TritonProjections):
    _dtype_name: Dtype
    _capability: int
    _replaced: Collection[str]

    def experts(self, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int = 0) -> Any:
        width, hidden = experts[0].gate.shape
        is_quantised = not all(isinstance(weight, Stored) for expert in experts for weight in expert)
        kernel = limits.fused_experts(
            hidden, width, self._dtype_name, self._capability, is_quantised=is_quantised
        )
        if "experts" in self._replaced or isinstance(kernel, str):
            return super().experts(experts, per_token, renormalise, first)
        return _EXPERTS[kernel](
            experts,
            kernel.padded(width),
            per_token,
            renormalise,
            first,
            self._on.stager.device,
            self._on.dtype,
        )
