"""The tensors of Qwen3 and Qwen3.5 checkpoints, with the draft head and the vision tower."""

from collections.abc import Iterator

import msgspec

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Share
from ninelives.specs.tensors import Tensor

NESTED_ROOT = "model.language_model"  # in a checkpoint that has a vision tower


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """A vision tower, which is counted and not loaded. The fields are named as in `vision_config`."""

    depth: int
    hidden_size: int
    intermediate_size: int
    out_hidden_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int


class Extras(msgspec.Struct, frozen=True):
    vision_config: Vision | None = None


class Qwen3Layout(LlamaLayout):
    def __init__(self, spec: ModelSpec, share: Share) -> None:
        super().__init__(spec, share)
        self._tower = spec.read_extras(Extras).vision_config
        if self._tower:
            self.root = NESTED_ROOT

    def model(self) -> Iterator[Tensor]:
        yield from super().model()
        if self.spec.mtp_layers:
            yield from self._mtp()
        if self._tower:
            yield from self._vision(self._tower)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        return self._layer(name, index, index in self.spec.experts.layers)

    def _layer(self, name: str, index: int, is_routed: bool) -> Iterator[Tensor]:
        yield from self.layer_norms(name)
        if index in self.spec.recurrent.layers:
            yield from self._delta(f"{name}.linear_attn")
        else:
            yield from self.attention(f"{name}.self_attn", index)
        yield from self._routed(f"{name}.mlp") if is_routed else self.mlp(f"{name}.mlp", self.share.mlp)

    def _delta(self, name: str) -> Iterator[Tensor]:
        hidden, shape = self.spec.hidden_size, self.spec.recurrent
        yield from self.projection(f"{name}.in_proj_qkv", shape.channels, hidden)
        yield from self.projection(f"{name}.in_proj_z", shape.value_width, hidden)
        yield from (self.matrix(f"{name}.in_proj_{part}.weight", shape.value_heads, hidden) for part in "ab")
        yield from self.projection(f"{name}.out_proj", hidden, self.share.value_heads.times(shape.value_dim))
        yield self.vector(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)
        yield self.vector(f"{name}.dt_bias", shape.value_heads)
        yield Tensor(f"{name}.A_log", (shape.value_heads,), "float32", "vector", 4 * shape.value_heads)
        yield Tensor(f"{name}.norm.weight", (shape.value_dim,), "float32", "gain", 4 * shape.value_dim)

    def _routed(self, name: str) -> Iterator[Tensor]:
        spec, experts = self.spec, self.spec.experts
        yield self.matrix(f"{name}.gate.weight", experts.count, spec.hidden_size)
        if experts.shared_width:
            yield from self.mlp(f"{name}.shared_expert", self.share.shared)
            yield self.matrix(f"{name}.shared_expert_gate.weight", 1, spec.hidden_size)
        # Only the main layers of an unquantised Qwen3.5 are published fused.
        if spec.recurrent.layers and not spec.quant and not name.startswith("mtp."):
            yield from self.fused_experts(f"{name}.experts")
        else:
            yield from self.experts(f"{name}.experts")

    def _mtp(self) -> Iterator[Tensor]:
        spec = self.spec
        yield self.matrix("mtp.fc.weight", spec.hidden_size, 2 * spec.hidden_size)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield self.norm(f"mtp.{name}", spec.hidden_size)
        for index in range(spec.mtp_layers):
            yield from self._layer(f"mtp.layers.{index}", self.spec.num_layers, bool(spec.experts.layers))

    def _vision(self, vision: Vision) -> Iterator[Tensor]:
        width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
        merged = width * vision.spatial_merge_size**2
        block = {
            "norm1": (width,),
            "norm2": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.linear_fc1": (inner, width),
            "mlp.linear_fc2": (width, inner),
        }
        modules = {
            "patch_embed.proj": (width, vision.in_channels, vision.temporal_patch_size, patch, patch),
            **{f"blocks.{i}.{name}": shape for i in range(vision.depth) for name, shape in block.items()},
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (vision.out_hidden_size, merged),
        }
        yield self.matrix("model.visual.pos_embed.weight", vision.num_position_embeddings, width)
        for name, shape in modules.items():
            yield self.matrix(f"model.visual.{name}.weight", *shape)
            yield self.vector(f"model.visual.{name}.bias", shape[0])
