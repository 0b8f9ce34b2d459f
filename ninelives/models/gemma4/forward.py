"""The Gemma 4 decoder. Each block is normed on both sides, and most layers attend through a window."""

from dataclasses import replace
from typing import Generic

import numpy as np

from ninelives.kernels.batch import ForwardBatch, MediaRows
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import T
from ninelives.kernels.projections import Routing
from ninelives.models.gemma4.layout import NESTED_ROOT, Extras, kv_projections, mlp_width
from ninelives.models.gemma4.tower import GemmaTower
from ninelives.models.interface import DraftHead, KvLayer, LayerCaches, Tower
from ninelives.models.llama.forward import Mlp, attention_options
from ninelives.models.loader import Block, Loader
from ninelives.models.rope import Rope
from ninelives.models.tower import place_media
from ninelives.specs.model import ModelSpec


def rotary_first(head_dim: int, rotary_dim: int) -> Ids:
    """Reorder a head so that the pairs which rotate, i and i + head_dim / 2, lead it, as the kernels expect.

    q and k are reordered alike, which leaves their products as they were.
    """
    return np.argsort(np.arange(head_dim) % (head_dim // 2) >= rotary_dim // 2, kind="stable")


class Attention(Generic[T]):
    """Each head of q, k and v is normed, v without weights. Scores are not scaled."""

    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int, rope: Rope[T]) -> None:
        own, parts = spec.of_layer(index), kv_projections(spec, index)
        heads, kv_heads = load.share.heads_of(own)
        dim = own.head_dim
        stored = kv_heads.size if parts else 0
        widths = {
            f"{name}.{part}_proj": (heads if part == "q" else kv_heads).times(dim) for part in f"q{parts}"
        }
        self.kernels = load.kernels
        self.qkv = load.linear(widths, spec.hidden_size, bias=spec.qkv_bias)

        order = rotary_first(dim, rope.rotary_dim)
        projected = np.arange(sum(width.size for width in widths.values())).reshape(-1, dim)
        turned = projected[: heads.size + stored, order]
        values = projected[len(projected) - stored :]
        columns = np.concatenate([turned, values]).ravel()
        self.columns = None if np.array_equal(columns, projected.ravel()) else columns

        q_gains = load.floats(f"{name}.q_norm.weight", dim)[order]
        k_gains = load.floats(f"{name}.k_norm.weight", dim)[order] if parts else q_gains
        gains = np.repeat([q_gains, k_gains, np.ones_like(q_gains)], [heads.size, stored, stored], 0)
        self.norm = self.kernels.head_norm(gains, spec.norm_eps)
        self.rope = rope.of_heads(heads.size + stored, dim)
        self.options = attention_options(load, name, scale=1.0)
        if spec.vision and spec.vision.is_bidirectional and index not in spec.read_extras(Extras).full_layers:
            self.options = replace(self.options, is_bidirectional=True)
        self.out = load.summed(
            load.linear({f"{name}.o_proj": spec.hidden_size}, heads.times(dim), bias=spec.out_bias)
        )

    def share_kv_of(self, source: "Attention[T]") -> None:
        self.options = replace(source.options, is_shared=True)

    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T]) -> T:
        qkv = self.qkv(x)
        if self.columns is not None:
            qkv = self.kernels.columns(qkv, self.columns)
        qkv = self.rope(self.norm(qkv), batch)
        y = cache.attend(qkv, batch, self.options)
        return self.out(y)


class MoeBlock(Generic[T]):
    """The routed experts, which run beside the layer's MLP. They and their router have norms of their own."""

    def __init__(self, spec: ModelSpec, load: Loader[T], layer: str) -> None:
        hidden, count = spec.hidden_size, spec.experts.count
        router_gains = load.floats(f"{layer}.router.scale", hidden) * np.float32(hidden**-0.5)
        routing = Routing.of(spec.experts, gains=load.floats(f"{layer}.router.per_expert_scale", count))
        self.router_norm = load.kernels.rms_norm(router_gains, spec.norm_eps)
        self.router = load.linear({f"{layer}.router.proj": count}, hidden)
        self.norm = load.rms_norm(f"{layer}.pre_feedforward_layernorm_2")
        vllm_name = f"{layer}.moe.experts"  # some quantisers store the experts under it
        name = vllm_name if load.has_weight(f"{vllm_name}.0.down_proj") else f"{layer}.experts"
        self.experts = load.experts(name, routing, spec.activation)

    def __call__(self, x: T, add: T | None = None) -> T:
        logits = self.router(self.router_norm(x))
        return self.experts(self.norm(x), logits, add)


class FeedForward(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], layer: str, index: int) -> None:
        self.kernels = load.kernels
        self.mlp_norm = load.rms_norm(f"{layer}.pre_feedforward_layernorm")
        self.mlp = load.summed(Mlp(spec, load, f"{layer}.mlp", mlp_width(spec, load.share, index)))
        self.moe: Block[T] | None = None
        if spec.experts.layers:
            self.moe = load.summed(MoeBlock(spec, load, layer))
            self.dense_norm = load.rms_norm(f"{layer}.post_feedforward_layernorm_1")
            self.routed_norm = load.rms_norm(f"{layer}.post_feedforward_layernorm_2")

    def __call__(self, x: T) -> T:
        y = self.mlp(self.mlp_norm(x))
        if self.moe is None:
            return y
        dense = self.dense_norm(y)
        return self.kernels.scale(self.routed_norm(self.moe(x)), 1.0, add=dense)


class PerLayerInputs(Generic[T]):
    """E2B and E4B give each layer one more embedding of the token, which is mixed with the first."""

    def __init__(self, spec: ModelSpec, load: Loader[T], root: str, width: int) -> None:
        whole = spec.num_layers * width
        gains = load.floats(f"{root}.per_layer_projection_norm.weight", width)
        self.kernels = load.kernels
        self.table_scale = width**0.5
        self.projection_scale = spec.hidden_size**-0.5
        self.pad_token = spec.read_extras(Extras).pad_token_id or 0
        self.table = load.table(f"{root}.embed_tokens_per_layer", spec.vocab_size, whole)
        self.project = load.linear({f"{root}.per_layer_model_projection": whole}, spec.hidden_size)
        self.norm = self.kernels.head_norm(np.tile(gains, (spec.num_layers, 1)), spec.norm_eps)

    def __call__(self, tokens: T, embedded: T, media: MediaRows | None) -> T:
        """A picture's tokens take the row of the text's padding token."""
        kernels = self.kernels
        scale = self.kernels.scale
        rows = self.table(tokens)
        if media:
            pads = kernels.send(np.full(len(media.places), self.pad_token, np.int32))
            kernels.put(rows, media.places, self.table(kernels.ids(pads)))
        projected = self.norm(scale(self.project(embedded), self.projection_scale))
        return scale(projected, 0.5**0.5, add=scale(rows, self.table_scale))


class PerLayerBlock(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], layer: str, index: int, width: int) -> None:
        self.kernels, self.activation = load.kernels, spec.activation
        self.columns = np.arange(index * width, (index + 1) * width)
        self.gate = load.linear({f"{layer}.per_layer_input_gate": width}, spec.hidden_size)
        self.project = load.linear({f"{layer}.per_layer_projection": spec.hidden_size}, width)
        self.norm = load.rms_norm(f"{layer}.post_per_layer_input_norm")

    def __call__(self, x: T, inputs: T) -> T:
        own = self.kernels.columns(inputs, self.columns)
        return self.norm(self.project(self.kernels.activate(self.gate(x), own, self.activation)))


class Layer(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int, rope: Rope[T]) -> None:
        width = spec.read_extras(Extras).hidden_size_per_layer_input
        self.kernels = load.kernels
        self.input_norm = load.rms_norm(f"{name}.input_layernorm")
        self.attention = Attention(spec, load, f"{name}.self_attn", index, rope)
        self.attention_norm = load.rms_norm(f"{name}.post_attention_layernorm")
        self.feed_forward = FeedForward(spec, load, name, index)
        self.feed_forward_norm = load.rms_norm(f"{name}.post_feedforward_layernorm")
        self.per_layer = PerLayerBlock(spec, load, name, index, width) if width else None
        self.gain = float(load.floats(f"{name}.layer_scalar", 1)[0])

    def __call__(self, x: T, inputs: T | None, batch: ForwardBatch, cache: KvLayer[T]) -> T:
        scale = self.kernels.scale
        y = self.attention(self.input_norm(x), batch, cache)
        x = scale(self.attention_norm(y), 1.0, add=x)
        y = self.feed_forward_norm(self.feed_forward(x))
        if self.per_layer and inputs is not None:
            x = scale(y, 1.0, add=x)
            y = self.per_layer(x, inputs)
        return scale(y, self.gain, add=x)


class Gemma4(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        extras, kernels = spec.read_extras(Extras), load.kernels
        root = NESTED_ROOT if load.has(f"{NESTED_ROOT}.embed_tokens.weight") else "model"
        width = extras.hidden_size_per_layer_input
        self.kernels = kernels
        self.embedding_scale = spec.hidden_size**0.5
        self.cap = extras.final_logit_softcapping
        self.tower: Tower[T] | None = GemmaTower(spec, spec.vision, load) if spec.vision else None
        self.window_rope = Rope(kernels, spec.rope, spec.rotary_dim, spec.max_length)
        self.full_rope = Rope(kernels, extras.full_rope, extras.full_rotary_dim, spec.max_length)
        self.embed, self.head = load.vocabulary(f"{root}.embed_tokens")
        self.per_layer = PerLayerInputs(spec, load, root, width) if width else None
        ropes = [
            self.full_rope if at in extras.full_layers else self.window_rope for at in range(spec.num_layers)
        ]
        self.layers = [Layer(spec, load, f"{root}.layers.{at}", at, rope) for at, rope in enumerate(ropes)]
        for layer, source in spec.shared_kv:
            self.layers[layer].attention.share_kv_of(self.layers[source].attention)
        self.norm = load.rms_norm(f"{root}.norm")
        self.draft_head: DraftHead[T] | None = None

    def extend_to(self, length: int) -> None:
        self.window_rope.extend_to(length)
        self.full_rope.extend_to(length)

    def forward(self, batch: ForwardBatch, caches: LayerCaches) -> T:
        tokens = self.kernels.ids(batch.tokens)
        x = place_media(self.kernels, self.kernels.scale(self.embed(tokens), self.embedding_scale), batch)
        inputs = self.per_layer(tokens, x, batch.media) if self.per_layer else None
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, inputs, batch, cache)
        return self.norm(x)

    def logits(self, hidden: T) -> T:
        logits = self.head(hidden)
        return self.kernels.soft_cap(logits, self.cap) if self.cap else logits


MODEL = Gemma4
