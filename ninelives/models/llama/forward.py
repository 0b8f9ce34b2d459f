"""The Llama decoder. Other families extend it, and say only where they differ."""

from typing import Any, Generic, Protocol

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import AttentionOptions, T
from ninelives.models.interface import DraftHead, KvLayer, LayerCaches, Tower
from ninelives.models.loader import Block, Loader
from ninelives.models.rope import Rope
from ninelives.models.tower import add_deepstack, place_media
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut


class Mixer(Protocol[T]):
    def __call__(self, x: T, batch: ForwardBatch, cache: Any, add: T) -> T:
        """Return what each token takes from those before it, plus `add`."""


def attention_options(load: Loader[T], name: str, scale: float) -> AttentionOptions:
    k_scale, v_scale = load.kv_scales(name)
    return AttentionOptions(scale=scale, k_scale=k_scale, v_scale=v_scale)


class Attention(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, rope: Rope[T]) -> None:
        heads, kv_heads = load.share.heads_of(spec)
        q, kv = heads.times(spec.head_dim), kv_heads.times(spec.head_dim)
        widths = {
            f"{name}.q_proj": q.times(1 + spec.attention_gate),
            f"{name}.k_proj": kv,
            f"{name}.v_proj": kv,
        }
        self.rope = rope.of_heads(heads.size + kv_heads.size, spec.head_dim)
        self.options = attention_options(load, name, spec.head_dim**-0.5)
        self.qkv = load.linear(widths, spec.hidden_size, bias=spec.qkv_bias)
        self.out = load.summed(load.linear({f"{name}.o_proj": spec.hidden_size}, q, bias=spec.out_bias))

    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T], add: T) -> T:
        qkv = self.qkv(x)
        qkv = self.rope(qkv, batch)
        y = cache.attend(qkv, batch, self.options)
        return self.out(y, add=add)


class Mlp(Generic[T]):
    """It gives this rank's part of the result, which `load.summed` completes."""

    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, width: Cut) -> None:
        hidden, bias = spec.hidden_size, spec.mlp_bias
        self.glu = load.glu(f"{name}.gate_proj", f"{name}.up_proj", width, hidden, spec.activation, bias=bias)
        self.down = load.linear({f"{name}.down_proj": hidden}, width, bias=bias)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.down(self.glu(x), add=add)


class Layer(Generic[T]):
    def __init__(self, load: Loader[T], name: str, mixer: Mixer[T], mlp: Block[T]) -> None:
        self.mixer_norm, self.mixer = load.rms_norm(f"{name}.input_layernorm"), mixer
        self.mlp_norm = load.rms_norm(f"{name}.post_attention_layernorm")
        self.mlp = load.summed(mlp)

    def __call__(self, x: T, batch: ForwardBatch, cache: Any) -> T:
        x = self.mixer(self.mixer_norm(x), batch, cache, add=x)
        return self.mlp(self.mlp_norm(x), add=x)


class Llama(Generic[T]):
    def __init__(
        self, spec: ModelSpec, load: Loader[T], root: str = "model", head: str | None = "lm_head"
    ) -> None:
        self.spec = spec
        self.kernels = load.kernels
        axes = spec.vision.rope_axes if spec.vision else ()
        self.rope = Rope(load.kernels, spec.rope, spec.rotary_dim, spec.max_length, axes)
        self.embed, self.head = load.vocabulary(f"{root}.embed_tokens", head)
        self.layers = [self.load_layer(load, f"{root}.layers.{at}", at) for at in range(spec.num_layers)]
        self.norm = load.rms_norm(f"{root}.norm")
        self.draft_head: DraftHead[T] | None = None
        self.tower: Tower[T] | None = None

    def load_layer(self, load: Loader[T], name: str, index: int) -> Layer[T]:
        return Layer(load, name, self.load_mixer(load, name, index), self.load_mlp(load, name, index))

    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        return Attention(self.spec.of_layer(index), load, f"{layer}.self_attn", self.rope)

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        return Mlp(self.spec, load, f"{layer}.mlp", load.share.mlp)

    def extend_to(self, length: int) -> None:
        self.rope.extend_to(length)

    def embeddings(self, batch: ForwardBatch) -> T:
        return place_media(self.kernels, self.embed(self.kernels.ids(batch.tokens)), batch)

    def forward(self, batch: ForwardBatch, caches: LayerCaches) -> T:
        x = self.embeddings(batch)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=False)):
            x = layer(x, batch, cache)
            if batch.media:
                add_deepstack(self.kernels, x, batch.media, index)
        return self.norm(x)

    def logits(self, hidden: T) -> T:
        return self.head(hidden)


MODEL = Llama
