"""Qwen3 and the hybrid Qwen3.5, dense or with routed experts."""

from collections.abc import Iterator

import msgspec

from ninelives.errors import StartupError
from ninelives.specs.families import Config, Family, Fields
from ninelives.specs.layout import EACH_EXPERT, Layout, Tensor
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Share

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


def read_qwen3(config: Config) -> Fields:
    bias = config["attention_bias"]
    return {"qkv_bias": bias, "out_bias": bias, "qk_norm": True}


def read_qwen3_moe(config: Config) -> Fields:
    step, dense = max(config["decoder_sparse_step"], 1), config.get("mlp_only_layers") or ()
    layers = [index for index in range(step - 1, config["num_hidden_layers"], step) if index not in dense]
    routing = {"layers": layers, "renormalise": config["norm_topk_prob"]}
    return read_qwen3(config) | {"experts": _experts(config) | routing}


def read_qwen3_5(config: Config) -> Fields:
    kinds = config["layer_types"]
    if len(kinds) != config["num_hidden_layers"] or set(kinds) - {"linear_attention", "full_attention"}:
        raise StartupError("layer_types must give linear_attention or full_attention for every layer.")
    if not config.get("attn_output_gate", True):
        raise StartupError("Qwen3.5 with attn_output_gate false is not supported.")
    recurrent = {
        "layers": [index for index, kind in enumerate(kinds) if kind == "linear_attention"],
        "key_heads": config["linear_num_key_heads"],
        "value_heads": config["linear_num_value_heads"],
        "key_dim": config["linear_key_head_dim"],
        "value_dim": config["linear_value_head_dim"],
        "taps": config["linear_conv_kernel_dim"],
    }
    return read_qwen3(config) | {
        "rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1.0)),
        "attention_gate": True,
        "norm_offset": 1.0,
        "recurrent": recurrent,
        "extras": msgspec.convert(config, Extras),
        "mtp_layers": config.get("mtp_num_hidden_layers") or 0,
    }


def read_qwen3_5_moe(config: Config) -> Fields:
    layers, shared = list(range(config["num_hidden_layers"])), config["shared_expert_intermediate_size"]
    return read_qwen3_5(config) | {"experts": _experts(config) | {"layers": layers, "shared_width": shared}}


def _experts(config: Config) -> Fields:
    return {
        "count": config.get("num_experts") or config.get("num_local_experts"),
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
    }


class Qwen3Layout(Layout):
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
        return self._layer(name, index in self.spec.recurrent.layers, index in self.spec.experts.layers)

    def _layer(self, name: str, is_recurrent: bool, is_routed: bool) -> Iterator[Tensor]:
        yield from self.layer_norms(name)
        yield from self._delta(f"{name}.linear_attn") if is_recurrent else self.attention(f"{name}.self_attn")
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
        spec, experts, held = self.spec, self.spec.experts, self.share.experts.size
        yield self.matrix(f"{name}.gate.weight", experts.count, spec.hidden_size)
        if experts.shared_width:
            yield from self.mlp(f"{name}.shared_expert", self.share.shared)
            yield self.matrix(f"{name}.shared_expert_gate.weight", 1, spec.hidden_size)
        # Only the main layers of an unquantised Qwen3.5 are published fused.
        if spec.recurrent.layers and not spec.quant and not name.startswith("mtp."):
            prefix = f"{name}.experts"
            yield self.matrix(f"{prefix}.gate_up_proj", held, 2 * experts.width, spec.hidden_size)
            yield self.matrix(f"{prefix}.down_proj", held, spec.hidden_size, experts.width)
        else:
            for tensor in self.mlp(f"{name}.experts.{EACH_EXPERT}", self.share.expert):
                yield msgspec.structs.replace(tensor, copies=held)

    def _mtp(self) -> Iterator[Tensor]:
        spec = self.spec
        yield self.matrix("mtp.fc.weight", spec.hidden_size, 2 * spec.hidden_size)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield self.norm(f"mtp.{name}", spec.hidden_size)
        for index in range(spec.mtp_layers):
            yield from self._layer(
                f"mtp.layers.{index}", is_recurrent=False, is_routed=bool(spec.experts.layers)
            )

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


FAMILY = Family(
    {
        "Qwen3ForCausalLM": read_qwen3,
        "Qwen3MoeForCausalLM": read_qwen3_moe,
        "Qwen3_5ForCausalLM": read_qwen3_5,
        "Qwen3_5ForConditionalGeneration": read_qwen3_5,
        "Qwen3_5MoeForCausalLM": read_qwen3_5_moe,
        "Qwen3_5MoeForConditionalGeneration": read_qwen3_5_moe,
    },
    Qwen3Layout,
)
