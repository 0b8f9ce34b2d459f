"""The tensors of a Llama checkpoint."""

import re
from collections.abc import Iterator

import msgspec

from ninelives.models.layout import Layout
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut
from ninelives.specs.tensors import EACH_EXPERT, Tensor

MLP_PARTS = ("gate_proj", "up_proj", "down_proj")


def is_past_last_layer(spec: ModelSpec, name: str) -> bool:
    """Some checkpoints store a draft head as one more layer."""
    found = re.match(r"model\.layers\.(\d+)\.", name)
    return found is not None and int(found[1]) >= spec.num_layers


class LlamaLayout(Layout):
    root, head = "model", "lm_head"

    def model(self) -> Iterator[Tensor]:
        spec = self.spec
        yield self.matrix(f"{self.root}.embed_tokens.weight", self.share.vocab.size, spec.hidden_size)
        for index in range(spec.num_layers):
            yield from self.layer(f"{self.root}.layers.{index}", index)
        yield self.norm(f"{self.root}.norm", spec.hidden_size)
        if not spec.tie_embeddings:
            yield from self.projection(self.head, self.share.vocab.size, spec.hidden_size)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        yield from self.layer_norms(name)
        yield from self.attention(f"{name}.self_attn", index)
        yield from self.mlp(f"{name}.mlp", self.share.mlp)

    def layer_norms(self, name: str) -> Iterator[Tensor]:
        yield self.norm(f"{name}.input_layernorm", self.spec.hidden_size)
        yield self.norm(f"{name}.post_attention_layernorm", self.spec.hidden_size)

    def attention(self, name: str, index: int) -> Iterator[Tensor]:
        spec = self.spec.of_layer(index)
        hidden, q, kv = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        for part, size in {"q": q * (1 + spec.attention_gate), "k": kv, "v": kv}.items():
            yield from self.projection(f"{name}.{part}_proj", size, hidden, spec.qkv_bias)
        heads, _ = self.share.heads_of(self.whole.of_layer(index))
        yield from self.projection(f"{name}.o_proj", hidden, heads.times(spec.head_dim), spec.out_bias)
        if spec.qk_norm:
            yield from (self.norm(f"{name}.{part}_norm", spec.head_dim) for part in "qk")

    def mlp(self, name: str, intermediate: Cut, parts: tuple[str, str, str] = MLP_PARTS) -> Iterator[Tensor]:
        hidden = self.spec.hidden_size
        bias = self.spec.mlp_bias
        gate, up, down = parts
        yield from self.projection(f"{name}.{gate}", intermediate.size, hidden, bias)
        yield from self.projection(f"{name}.{up}", intermediate.size, hidden, bias)
        yield from self.projection(f"{name}.{down}", hidden, intermediate, bias)

    def experts(self, name: str, parts: tuple[str, str, str] = MLP_PARTS) -> Iterator[Tensor]:
        """Stored one by one."""
        for tensor in self.mlp(f"{name}.{EACH_EXPERT}", self.share.expert, parts):
            yield msgspec.structs.replace(tensor, copies=self.share.experts.size)

    def fused_experts(self, name: str) -> Iterator[Tensor]:
        held, hidden, width = self.share.experts.size, self.spec.hidden_size, self.spec.experts.width
        yield self.matrix(f"{name}.gate_up_proj", held, 2 * width, hidden)
        yield self.matrix(f"{name}.down_proj", held, hidden, width)
