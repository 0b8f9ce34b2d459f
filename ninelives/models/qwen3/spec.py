"""Reads the configurations of Qwen3, Qwen3-VL and Qwen3.5."""

import math

from ninelives.errors import StartupError
from ninelives.models.qwen3.layout import Extras, Qwen3Layout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_one_window, read_windows
from ninelives.specs.model import ModelSpec

_READ_KEYS = (
    "attention_bias", "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob", "num_experts",
    "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size",
    "full_attention_interval", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim", "linear_conv_kernel_dim", "mtp_num_hidden_layers", "vision_config",
    "language_model_only", "mrope_section",
)  # fmt: skip
_HARMLESS_KEYS = (
    "output_router_logits", "router_aux_loss_coef",  # for training
    "mamba_ssm_dtype",  # the state is always float32, which is the widest that it names
    "mtp_use_dedicated_embeddings",  # drafts never change an answer
    "mrope_interleaved",  # transformers interleaves the axes of these models, whatever it says
)  # fmt: skip


def read_qwen3(config: Config) -> Fields:
    return _attention(config) | read_windows(config)


def _attention(config: Config) -> Fields:
    bias = config["attention_bias"]
    return {"qkv_bias": bias, "out_bias": bias, "qk_norm": True}


def read_qwen3_moe(config: Config) -> Fields:
    step, dense = max(config["decoder_sparse_step"], 1), config.get("mlp_only_layers") or ()
    layers = [index for index in range(step - 1, config["num_hidden_layers"], step) if index not in dense]
    routing = {"layers": layers, "renormalise": config["norm_topk_prob"]}
    return _attention(config) | read_one_window(config) | {"experts": _experts(config) | routing}


def read_qwen3_vl(config: Config) -> Fields:
    return _attention(config) | {"extras": Extras(is_nested=True)}


def read_qwen3_vl_moe(config: Config) -> Fields:
    extras = Extras(is_nested=True, has_transposed_experts=True)
    return read_qwen3_moe({**config, "norm_topk_prob": True}) | {"extras": extras}


def read_qwen3_5(config: Config) -> Fields:
    kinds = config["layer_types"]
    if len(kinds) != config["num_hidden_layers"] or set(kinds) - {"linear_attention", "full_attention"}:
        raise StartupError("layer_types must give linear_attention or full_attention for every layer.")
    recurrent = {
        "layers": [index for index, kind in enumerate(kinds) if kind == "linear_attention"],
        "key_heads": config["linear_num_key_heads"],
        "value_heads": config["linear_num_value_heads"],
        "key_dim": config["linear_key_head_dim"],
        "value_dim": config["linear_value_head_dim"],
        "taps": config["linear_conv_kernel_dim"],
    }
    return _attention(config) | {
        "rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1.0)),
        "attention_gate": True,
        "norm_offset": 1.0,
        "recurrent": recurrent,
        "extras": Extras(is_nested="vision_config" in config),
        "mtp_layers": config.get("mtp_num_hidden_layers") or 0,
    }


def read_qwen3_5_moe(config: Config) -> Fields:
    layers = list(range(config["num_hidden_layers"]))
    shared = config["shared_expert_intermediate_size"]
    return read_qwen3_5(config) | {"experts": _experts(config) | {"layers": layers, "shared_width": shared}}


def _experts(config: Config) -> Fields:
    return {
        "count": config.get("num_experts") or config.get("num_local_experts"),
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
    }


def read_tower(whole: Config, spec: ModelSpec) -> Fields:
    """Qwen3.5's tower has no DeepStack, whatever its config says."""
    tower, is_hybrid = whole["vision_config"], bool(spec.recurrent.layers)
    deepstack = [] if is_hybrid else list(tower["deepstack_visual_indexes"])
    if deepstack != [layer for layer in range(tower["depth"]) if layer in deepstack]:
        raise ValueError(f"deepstack_visual_indexes is {deepstack}, and must name its blocks in order")
    if tower["out_hidden_size"] != spec.hidden_size:
        raise ValueError(f"out_hidden_size is {tower['out_hidden_size']}, and not {spec.hidden_size}")
    rope = whole["text_config"]["rope_parameters"]
    sections = rope.get("mrope_section") or ([11, 11, 10] if is_hybrid else [24, 20, 20])
    if len(sections) != 3:
        raise ValueError(f"mrope_section is {sections}, and must have three axes")
    return {
        "processor": "qwen",
        "num_layers": tower["depth"],
        "hidden_size": tower["hidden_size"],
        "num_heads": tower["num_heads"],
        "num_kv_heads": tower["num_heads"],
        "head_dim": tower["hidden_size"] // tower["num_heads"],
        "mlp_width": tower["intermediate_size"],
        "rope_theta": tower["rope_parameters"]["rope_theta"],
        "table_side": math.isqrt(tower["num_position_embeddings"]),
        "patch_size": tower["patch_size"],
        "merge_size": tower["spatial_merge_size"],
        "frames_per_patch": tower["temporal_patch_size"],
        "deepstack_layers": deepstack,
        "image_token": whole["image_token_id"],
        "video_token": whole["video_token_id"],
        "rope_axes": [
            pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(spec.rotary_dim // 2)
        ],
    }


FAMILY = Family(
    {
        "Qwen3ForCausalLM": read_qwen3,
        "Qwen3MoeForCausalLM": read_qwen3_moe,
        "Qwen3VLForConditionalGeneration": read_qwen3_vl,
        "Qwen3VLMoeForConditionalGeneration": read_qwen3_vl_moe,
        "Qwen3_5ForCausalLM": read_qwen3_5,
        "Qwen3_5ForConditionalGeneration": read_qwen3_5,
        "Qwen3_5MoeForCausalLM": read_qwen3_5_moe,
        "Qwen3_5MoeForConditionalGeneration": read_qwen3_5_moe,
    },
    Qwen3Layout,
    _READ_KEYS + _HARMLESS_KEYS,
    read_tower=read_tower,
)
