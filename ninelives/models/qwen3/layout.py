"""The tensors of Qwen3, Qwen3-VL and Qwen3.5 checkpoints, with the draft head and the vision tower."""

from collections.abc import Iterator

import msgspec

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Share
from ninelives.specs.tensors import Tensor
from ninelives.specs.vision import VisionSpec

NESTED_ROOT = "model.language_model"  # in a checkpoint that has a vision tower
TOWER_ROOTS = ("model.visual", "visual")


class Extras(msgspec.Struct, frozen=True):
    is_nested: bool = False
    has_transposed_experts: bool = False  # fused, as [experts, in_features, out_features]


class Qwen3Layout(LlamaLayout):
    def __init__(self, spec: ModelSpec, share: Share) -> None:
        super().__init__(spec, share)
        self._extras = spec.read_extras(Extras)
        if self._extras.is_nested:
            self.root = NESTED_ROOT

    def model(self) -> Iterator[Tensor]:
        yield from super().model()
        if self.spec.mtp_layers:
            yield from self._mtp()
        if self.spec.vision:
            yield from self._tower(self.spec.vision)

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
        elif self._extras.has_transposed_experts and not spec.quant:
            for tensor in self.fused_experts(f"{name}.experts"):
                count, out_features, in_features = tensor.shape
                yield msgspec.structs.replace(tensor, shape=(count, in_features, out_features))
        else:
            yield from self.experts(f"{name}.experts")

    def _mtp(self) -> Iterator[Tensor]:
        spec = self.spec
        yield self.matrix("mtp.fc.weight", spec.hidden_size, 2 * spec.hidden_size)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield self.norm(f"mtp.{name}", spec.hidden_size)
        for index in range(spec.mtp_layers):
            yield from self._layer(f"mtp.layers.{index}", self.spec.num_layers, bool(spec.experts.layers))

    def _tower(self, vision: VisionSpec) -> Iterator[Tensor]:
        root = TOWER_ROOTS[0]
        width, heads, patch = vision.hidden_size, vision.num_heads * vision.head_dim, vision.patch_size
        block = {
            "norm1": (width,),
            "norm2": (width,),
            "attn.qkv": (3 * heads, width),
            "attn.proj": (width, heads),
            "mlp.linear_fc1": (vision.mlp_width, width),
            "mlp.linear_fc2": (width, vision.mlp_width),
        }
        yield from self.biased(f"{root}.patch_embed.proj", width, 3, vision.frames_per_patch, patch, patch)
        yield self.vector(f"{root}.pos_embed.weight", vision.table_side**2, width)
        for index in range(vision.num_layers):
            for name, shape in block.items():
                yield from self.biased(f"{root}.blocks.{index}.{name}", *shape)
        merged = width * vision.merge_size**2
        deepstack = {f"deepstack_merger_list.{at}": merged for at in range(len(vision.deepstack_layers))}
        for name, normed in ({"merger": width} | deepstack).items():
            yield from self.biased(f"{root}.{name}.norm", normed)
            yield from self.biased(f"{root}.{name}.linear_fc1", merged, merged)
            yield from self.biased(f"{root}.{name}.linear_fc2", self.spec.hidden_size, merged)
