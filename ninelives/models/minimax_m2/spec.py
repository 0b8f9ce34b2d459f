"""Reads the configuration of MiniMax M2."""

from ninelives.errors import StartupError
from ninelives.models.minimax_m2.layout import MiniMaxM2Layout
from ninelives.models.registry import Config, Family, Fields

# The published files have these, and transformers reads none of them.
_FIXED = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "shared_intermediate_size": 0,
    "layernorm_full_attention_beta": 1.0,
    "layernorm_mlp_beta": 1.0,
}
_KEYS = (
    *_FIXED, "attn_type_list", "rotary_dim", "num_local_experts", "num_experts_per_tok",
    "mlp_intermediate_size", "shared_moe_mode",  # there is no dense layer, and no shared expert
    "layernorm_linear_attention_beta",  # nor linear attention
    "use_mtp", "num_mtp_modules", "mtp_transformer_layers",  # the draft head is not loaded
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise",  # for training
)  # fmt: skip


def read_minimax_m2(config: Config) -> Fields:
    for key, served in _FIXED.items():
        if config.get(key, served) != served:
            raise StartupError(
                f"config.json sets {key} to {config[key]!r:.40}; only {served!r} is supported."
            )
    if set(config.get("attn_type_list") or ()) - {1}:
        raise StartupError("attn_type_list names linear attention, which is not supported.")
    experts = {
        "layers": list(range(config["num_hidden_layers"])),
        "count": config["num_local_experts"],
        "per_token": config["num_experts_per_tok"],
        "width": config["intermediate_size"],
        "scoring": "sigmoid",
        "biased_choice": True,
    }
    # transformers turns rotary_dim into a share only under its own model_type, which not every copy has.
    head_dim, share = config["head_dim"], config["rope_parameters"].get("partial_rotary_factor")
    rotary_dim = (config.get("rotary_dim") or head_dim) if share is None else int(head_dim * share)
    heads = config.get("num_mtp_modules") or 0
    return {"rotary_dim": rotary_dim, "mlp_width": 0, "experts": experts, "mtp_layers": heads}


FAMILY = Family({"MiniMaxM2ForCausalLM": read_minimax_m2}, MiniMaxM2Layout, _KEYS)
