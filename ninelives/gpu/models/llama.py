"""The Llama decoder. Qwen2 is the same, with biases on q, k and v."""

from collections.abc import Callable
from typing import Generic

from ninelives.gpu.kernels.interface import T
from ninelives.gpu.models.interface import Batch, Pools
from ninelives.gpu.models.rope import Angles
from ninelives.gpu.weights.loader import Loader
from ninelives.specs.model import ModelSpec


class Layer(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        hidden, q, kv = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        self.attention_norm = load.rms_norm(f"{name}.input_layernorm", hidden, spec.norm_eps)
        self.qkv = load.linear(qkv, hidden, bias=spec.qkv_bias)
        self.out = load.linear({f"{attention}.o_proj": hidden}, q, bias=spec.out_bias)
        self.mlp_norm = load.rms_norm(f"{name}.post_attention_layernorm", hidden, spec.norm_eps)
        self.swiglu = load.swiglu(
            f"{mlp}.gate_proj", f"{mlp}.up_proj", spec.mlp_width, hidden, bias=spec.mlp_bias
        )
        self.down = load.linear({f"{mlp}.down_proj": hidden}, spec.mlp_width, bias=spec.mlp_bias)


class Llama(Generic[T]):
    draft_head = None

    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        vocab, hidden = spec.vocab_size, spec.hidden_size
        self.spec = spec
        self.kernels = load.kernels
        self.angles = Angles(spec.rope, spec.head_dim)
        self.embedding = load.embedding("model.embed_tokens", vocab, hidden)
        self.layers = [Layer(spec, load, f"model.layers.{index}") for index in range(spec.num_layers)]
        self.norm = load.rms_norm("model.norm", hidden, spec.norm_eps)
        self.head = self.embedding if spec.tie_embeddings else load.linear({"lm_head": vocab}, hidden)

    def stage(self, batch: Batch[T], pools: Pools[T]) -> Callable[[], T]:
        cos, sin = self.angles.at(batch.positions)
        rotate = self.kernels.rope(cos, sin, self.spec.num_heads + self.spec.num_kv_heads, self.spec.head_dim)
        attend = pools.kv.attention(batch.spans)

        def forward() -> T:
            x = self.embedding.lookup(batch.tokens)
            for index, layer in enumerate(self.layers):
                qkv = rotate(layer.qkv(layer.attention_norm(x)))
                x = layer.out(attend(index, qkv), add=x)
                x = layer.down(layer.swiglu(layer.mlp_norm(x)), add=x)
            return self.norm(x)

        return forward

    def logits(self, hidden: T) -> T:
        return self.head(hidden)
