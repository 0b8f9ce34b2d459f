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
        hidden, width = spec.hidden_size, load.share.mlp
        q, kv = load.share.heads.times(spec.head_dim), load.share.kv_heads.times(spec.head_dim)
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attention}.q_proj": q, f"{attention}.k_proj": kv, f"{attention}.v_proj": kv}
        self.attention_norm = load.rms_norm(f"{name}.input_layernorm", hidden, spec.norm_eps)
        self.qkv = load.linear(qkv, hidden, bias=spec.qkv_bias)
        self.out = load.summed(load.linear({f"{attention}.o_proj": hidden}, q, bias=spec.out_bias))
        self.mlp_norm = load.rms_norm(f"{name}.post_attention_layernorm", hidden, spec.norm_eps)
        self.swiglu = load.swiglu(f"{mlp}.gate_proj", f"{mlp}.up_proj", width, hidden, bias=spec.mlp_bias)
        self.down = load.summed(load.linear({f"{mlp}.down_proj": hidden}, width, bias=spec.mlp_bias))


class Llama(Generic[T]):
    draft_head = None

    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        hidden = spec.hidden_size
        self.spec = spec
        self.rotated_heads = load.share.heads.size + load.share.kv_heads.size
        self.kernels = load.kernels
        self.angles = Angles(spec.rope, spec.head_dim)
        self.embed, self.head = load.vocabulary("model.embed_tokens", hidden, tied=spec.tie_embeddings)
        self.layers = [Layer(spec, load, f"model.layers.{index}") for index in range(spec.num_layers)]
        self.norm = load.rms_norm("model.norm", hidden, spec.norm_eps)

    def stage(self, batch: Batch[T], pools: Pools[T]) -> Callable[[], T]:
        cos, sin = self.angles.at(batch.positions)
        rotate = self.kernels.rope(cos, sin, self.rotated_heads, self.spec.head_dim)
        attend = pools.kv.attention(batch.spans)

        def forward() -> T:
            x = self.embed(batch.tokens)
            for index, layer in enumerate(self.layers):
                qkv = rotate(layer.qkv(layer.attention_norm(x)))
                x = layer.out(attend(index, qkv), add=x)
                x = layer.down(layer.swiglu(layer.mlp_norm(x)), add=x)
            return self.norm(x)

        return forward

    def logits(self, hidden: T) -> T:
        return self.head(hidden)
