"""The tensors of a Gemma 4 checkpoint."""

import re
from collections.abc import Iterator

import msgspec

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.model import Count, ModelSpec, Positive, RopeSpec
from ninelives.specs.sharding import Cut, Share
from ninelives.specs.tensors import Tensor
from ninelives.specs.vision import VisionSpec

NESTED_ROOT = "model.language_model"  # in a checkpoint that has towers
TOWER_ROOT, TOWER_PROJECTION = "model.vision_tower", "model.embed_vision.embedding_projection"
BOUNDS = ("input_min", "input_max", "output_min", "output_max")  # of a clipped projection
_UNSERVED = ("audio_tower.", "embed_audio.", "vision_embedder.")


class Extras(msgspec.Struct, frozen=True, kw_only=True):
    is_nested: bool
    full_layers: tuple[int, ...]
    full_rope: RopeSpec
    full_rotary_dim: int
    # These are named as in config.json.
    attention_k_eq_v: bool
    final_logit_softcapping: Positive | None
    use_double_wide_mlp: bool
    hidden_size_per_layer_input: Count = 0
    pad_token_id: int | None = None


def kv_projections(spec: ModelSpec, index: int) -> str:
    """Return which of k and v a layer projects. A layer with no v uses its k as values."""
    extras = spec.read_extras(Extras)
    if index in dict(spec.shared_kv):
        return ""
    return "k" if extras.attention_k_eq_v and index in extras.full_layers else "kv"


def mlp_width(spec: ModelSpec, share: Share, index: int) -> Cut:
    is_double = spec.read_extras(Extras).use_double_wide_mlp and index in dict(spec.shared_kv)
    return (share.shared if spec.experts.layers else share.mlp).times(1 + is_double)


class Gemma4Layout(LlamaLayout):
    def __init__(self, spec: ModelSpec, share: Share) -> None:
        super().__init__(spec, share)
        extras = spec.read_extras(Extras)
        self._per_layer = extras.hidden_size_per_layer_input
        if extras.is_nested:
            self.root = NESTED_ROOT

    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        """A layer that reads another's KV may still have the weights to make its own."""
        found = re.search(r"(?<!encoder)\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.", name)
        return (
            name.removeprefix("model.").startswith(_UNSERVED)
            or (found is not None and int(found[1]) in dict(spec.shared_kv))
            or LlamaLayout.is_skipped(spec, name)
        )

    def model(self) -> Iterator[Tensor]:
        yield from super().model()
        if self._per_layer:
            spec, width = self.spec, self.spec.num_layers * self._per_layer
            yield self.matrix(f"{self.root}.embed_tokens_per_layer.weight", self.share.vocab.size, width)
            yield from self.projection(f"{self.root}.per_layer_model_projection", width, spec.hidden_size)
            yield self.norm(f"{self.root}.per_layer_projection_norm", self._per_layer)
        if self.spec.vision:
            yield from self._tower(self.spec.vision)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        hidden = self.spec.hidden_size
        yield from self.layer_norms(name)
        yield from (self.norm(f"{name}.{side}_feedforward_layernorm", hidden) for side in ("pre", "post"))
        yield from self.attention(f"{name}.self_attn", index)
        yield from self.mlp(f"{name}.mlp", mlp_width(self.whole, self.share, index))
        yield Tensor(f"{name}.layer_scalar", (1,), self.spec.stored_dtype, "gain", 0)
        if self.spec.experts.layers:
            yield from self._routed(name)
        if self._per_layer:
            yield from self.projection(f"{name}.per_layer_input_gate", self._per_layer, hidden)
            yield from self.projection(f"{name}.per_layer_projection", hidden, self._per_layer)
            yield self.norm(f"{name}.post_per_layer_input_norm", hidden)

    def attention(self, name: str, index: int) -> Iterator[Tensor]:
        absent = tuple(f"{name}.{part}_" for part in "kv" if part not in kv_projections(self.whole, index))
        return (tensor for tensor in super().attention(name, index) if not tensor.name.startswith(absent))

    def _routed(self, name: str) -> Iterator[Tensor]:
        spec, count = self.spec, self.spec.experts.count
        for part in (
            "post_feedforward_layernorm_1",
            "pre_feedforward_layernorm_2",
            "post_feedforward_layernorm_2",
        ):
            yield self.norm(f"{name}.{part}", spec.hidden_size)
        yield self.matrix(f"{name}.router.proj.weight", count, spec.hidden_size)
        for part, size in (("scale", spec.hidden_size), ("per_expert_scale", count)):
            yield Tensor(f"{name}.router.{part}", (size,), spec.stored_dtype, "gain", 4 * size)
        yield from (self.experts if spec.quant else self.fused_experts)(f"{name}.experts")

    def _tower(self, vision: VisionSpec) -> Iterator[Tensor]:
        width, embedder = vision.hidden_size, f"{TOWER_ROOT}.patch_embedder"
        yield self.matrix(f"{embedder}.input_proj.weight", width, 3 * vision.patch_size**2)
        yield self.matrix(f"{embedder}.position_embedding_table", 2, vision.table_side, width)
        for index in range(vision.num_layers):
            yield from self._tower_block(f"{TOWER_ROOT}.encoder.layers.{index}", vision)
        if vision.is_standardised:
            yield self.vector(f"{TOWER_ROOT}.std_bias", width)
            diagonal_bytes = self.matrix(TOWER_ROOT, width, width).held_bytes
            yield Tensor(f"{TOWER_ROOT}.std_scale", (width,), self.spec.stored_dtype, "gain", diagonal_bytes)
        yield self.matrix(f"{TOWER_PROJECTION}.weight", self.spec.hidden_size, width)

    def _tower_block(self, name: str, vision: VisionSpec) -> Iterator[Tensor]:
        width, inner, dim = vision.hidden_size, vision.mlp_width, vision.head_dim
        q, kv = vision.num_heads * dim, vision.num_kv_heads * dim
        for part in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            yield self.norm(f"{name}.{part}_layernorm", width)
        yield from (self.norm(f"{name}.self_attn.{part}_norm", dim) for part in "qk")
        projections = {
            "self_attn.q_proj": (q, width),
            "self_attn.k_proj": (kv, width),
            "self_attn.v_proj": (kv, width),
            "self_attn.o_proj": (width, q),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        for part, shape in projections.items():
            yield self.matrix(f"{name}.{part}.linear.weight", *shape)
            if vision.is_clipped:
                yield from (self.vector(f"{name}.{part}.{bound}") for bound in BOUNDS)
