"""The tensors of a gpt-oss checkpoint."""

from collections.abc import Iterator

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.tensors import Tensor


class GptOssLayout(LlamaLayout):
    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        spec = self.spec
        yield from self.layer_norms(name)
        yield from self.attention(f"{name}.self_attn", index)
        yield self.vector(f"{name}.self_attn.sinks", spec.num_heads)
        yield self.matrix(f"{name}.mlp.router.weight", spec.experts.count, spec.hidden_size)
        yield self.vector(f"{name}.mlp.router.bias", spec.experts.count)
        yield from self.interleaved_experts(f"{name}.mlp.experts")
