"""Reads the configurations of Qwen3 and Qwen3.5."""

import msgspec

from ninelives.errors import StartupError
from ninelives.models.qwen3.layout import Extras, Qwen3Layout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_one_window, read_windows

_READ_KEYS = (
    "attention_bias", "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob", "num_experts",
    "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size",
    "full_attention_interval", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim", "linear_conv_kernel_dim", "mtp_num_hidden_layers", "vision_config",
)  # fmt: skip
_HARMLESS_KEYS = (
    "output_router_logits", "router_aux_loss_coef",  # for training
    "mamba_ssm_dtype",  # the state is always float32, which is the widest that it names
    "mtp_use_dedicated_embeddings",  # drafts never change an answer
    "language_model_only", "mrope_section", "mrope_interleaved",  # in a text, the three axes are equal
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
    _READ_KEYS + _HARMLESS_KEYS,
)
