"""The tensors of a GLM-4 MoE checkpoint."""

from collections.abc import Iterator

import msgspec

from ninelives.models.llama.layout import LlamaLayout, is_past_last_layer
from ninelives.specs.model import ModelSpec
from ninelives.specs.tensors import Tensor


class Extras(msgspec.Struct, frozen=True):
    routed_scaling_factor: float


class Glm4MoeLayout(LlamaLayout):
    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        return is_past_last_layer(spec, name) or LlamaLayout.is_skipped(spec, name)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        experts = self.spec.experts
        if index not in experts.layers:
            yield from super().layer(name, index)
            return
        yield from self.layer_norms(name)
        yield from self.attention(f"{name}.self_attn", index)
        yield self.matrix(f"{name}.mlp.gate.weight", experts.count, self.spec.hidden_size)
        yield self.vector(f"{name}.mlp.gate.e_score_correction_bias", experts.count)
        if experts.shared_width:
            yield from self.mlp(f"{name}.mlp.shared_experts", self.share.shared)
        yield from self.experts(f"{name}.mlp.experts")
