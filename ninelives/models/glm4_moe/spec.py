"""Reads the configuration of GLM-4 MoE."""

import msgspec

from ninelives.models.glm4_moe.layout import Extras, Glm4MoeLayout
from ninelives.models.registry import Config, Family, Fields

_KEYS = (
    "attention_bias", "use_qk_norm", "first_k_dense_replace", "n_routed_experts", "n_shared_experts",
    "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob", "n_group", "topk_group",
    "routed_scaling_factor",
    "num_nextn_predict_layers", "num_mtp_layers",  # the draft head is not loaded
    "output_router_logits",  # for training
)  # fmt: skip


def read_glm4_moe(config: Config) -> Fields:
    experts = {
        "layers": list(range(max(config["first_k_dense_replace"], 0), config["num_hidden_layers"])),
        "count": config["n_routed_experts"],
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
        "shared_width": config["moe_intermediate_size"] * config["n_shared_experts"],
        "scoring": "sigmoid",
        "renormalise": config["norm_topk_prob"],
        "biased_choice": True,
        "groups": config["n_group"],
        "top_groups": config["topk_group"],
        "has_gains": True,
    }
    return {
        "rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1.0)),
        "qkv_bias": config["attention_bias"],
        "qk_norm": config["use_qk_norm"],
        "experts": experts,
        "mtp_layers": config.get("num_nextn_predict_layers") or 0,
        "extras": msgspec.convert(config, Extras),
    }


FAMILY = Family({"Glm4MoeForCausalLM": read_glm4_moe}, Glm4MoeLayout, _KEYS)
