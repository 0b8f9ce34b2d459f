"""The tensors of a MiniMax M2 checkpoint."""

from collections.abc import Iterator

from ninelives.models.llama.layout import LlamaLayout, is_past_last_layer
from ninelives.specs.model import ModelSpec
from ninelives.specs.tensors import Tensor

EXPERT_PARTS = ("w1", "w3", "w2")  # gate, up and down


class MiniMaxM2Layout(LlamaLayout):
    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        return is_past_last_layer(spec, name) or LlamaLayout.is_skipped(spec, name)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        whole, mixture = self.whole, f"{name}.block_sparse_moe"
        yield from self.layer_norms(name)
        yield from self.attention(f"{name}.self_attn", index)
        yield self.norm(f"{name}.self_attn.q_norm", whole.num_heads * whole.head_dim)
        yield self.norm(f"{name}.self_attn.k_norm", whole.num_kv_heads * whole.head_dim)
        yield self.matrix(f"{mixture}.gate.weight", whole.experts.count, whole.hidden_size)
        yield self.vector(f"{mixture}.e_score_correction_bias", whole.experts.count)
        yield from self.experts(f"{mixture}.experts", EXPERT_PARTS)
