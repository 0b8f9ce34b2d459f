"""Reads the configurations of Gemma 4."""

import msgspec

from ninelives.errors import StartupError
from ninelives.models.gemma4.layout import Extras, Gemma4Layout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import FULL, SLIDING, layer_types, read_windows
from ninelives.specs.model import ModelSpec, Size

MAX_SOFT_TOKENS = 1120  # the most that its processor can be asked for
_KEYS = (
    "attention_bias", "attention_k_eq_v", "hidden_activation", "final_logit_softcapping", "global_head_dim",
    "num_global_key_value_heads", "per_layer_config", "num_kv_shared_layers", "use_double_wide_mlp",
    "hidden_size_per_layer_input", "vocab_size_per_layer_input", "enable_moe_block", "num_experts",
    "top_k_experts", "moe_intermediate_size", "use_bidirectional_attention", FULL, SLIDING,
    "vision_config", "vision_soft_tokens_per_image", "audio_config", "eoa_token_index",
)  # fmt: skip


def read_gemma4(config: Config) -> Fields:
    if config["use_bidirectional_attention"] == "all":
        raise StartupError("use_bidirectional_attention is all, which is for encoders and is not supported.")
    if (
        config.get("hidden_size_per_layer_input")
        and config["vocab_size_per_layer_input"] != config["vocab_size"]
    ):
        raise StartupError("A vocab_size_per_layer_input other than vocab_size is not supported.")
    kinds = layer_types(config)
    full = _full_heads(config, kinds)
    extras = {
        **config,
        "full_layers": [index for index, kind in enumerate(kinds) if kind == FULL],
        **_full_rope(config["full_rope"], full["head_dim"]),
    }
    fields = read_windows(config, **full) | {
        "qkv_bias": config["attention_bias"],
        "out_bias": config["attention_bias"],
        "qk_norm": True,
        "shared_kv": _shared_kv(kinds, config["num_kv_shared_layers"]),
        "extras": msgspec.convert(extras, Extras),
    }
    if not config.get("enable_moe_block"):
        return fields
    experts = {
        "layers": list(range(len(kinds))),
        "count": config["num_experts"],
        "per_token": config["top_k_experts"],
        "width": config["moe_intermediate_size"],
        "shared_width": msgspec.convert(config["intermediate_size"], Size),
        "has_gains": True,
    }
    return fields | {"mlp_width": 0, "experts": experts}


def _full_heads(config: Config, kinds: list[str]) -> dict[str, int]:
    """transformers turns `global_head_dim` and its like into a table of what each layer overrides."""
    table = {int(layer): own for layer, own in config["per_layer_config"].items()}
    own = table.get(len(kinds) - 1, {})
    is_regular = all(
        table.get(layer, {}) == (own if kind == FULL else {}) for layer, kind in enumerate(kinds)
    )
    if not is_regular or set(own) - {"head_dim", "num_key_value_heads"}:
        raise StartupError(
            "per_layer_config may only give the full_attention layers heads of one other shape."
        )
    heads = {**config, **own}
    return {"head_dim": heads["head_dim"], "num_kv_heads": heads["num_key_value_heads"]}


def _full_rope(rope: Config, head_dim: int) -> Fields:
    """Proportional rope turns only the first pairs of a head, at the rates that they have in a whole one."""
    if rope["rope_type"] not in ("default", "proportional"):
        raise StartupError(f"The rope {rope['rope_type']} is not supported for {FULL}; use proportional.")
    share, factor = 1.0, 1.0
    if rope["rope_type"] == "proportional":
        share, factor = rope.get("partial_rotary_factor", 1.0), rope.get("factor", 1.0)
    rotary_dim = 2 * int(share * head_dim // 2)
    if head_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise StartupError(f"Rope cannot turn {rotary_dim} of a head's {head_dim} values in pairs.")
    theta = rope["rope_theta"] ** (rotary_dim / head_dim)
    return {
        "full_rotary_dim": rotary_dim,
        "full_rope": {"rope_type": "linear", "rope_theta": theta, "factor": factor},
    }


def _shared_kv(kinds: list[str], count: int) -> list[tuple[int, int]]:
    """Each of the last layers reads the KV of the last layer of its type that stores any."""
    first = len(kinds) - count
    sources = {kind: layer for layer, kind in enumerate(kinds[: max(first, 0)])}
    if count < 0 or set(kinds) - set(sources):
        raise StartupError(
            f"num_kv_shared_layers is {count}, and must leave a layer of each type its own KV."
        )
    return [(layer, sources[kinds[layer]]) for layer in range(first, len(kinds))]


def shared_keys(whole: Config, text: Config) -> Config:
    ropes = text["rope_parameters"]
    return {
        "hidden_act": text["hidden_activation"],
        "rope_parameters": ropes[SLIDING],
        "full_rope": ropes[FULL],
        "is_nested": "text_config" in whole,
    }


def read_tower(whole: Config, spec: ModelSpec) -> Fields | None:
    """The unified models have no such tower."""
    if whole["model_type"] != "gemma4":
        return None
    tower = whole["vision_config"]
    return {
        "processor": "gemma4",
        "num_layers": tower["num_hidden_layers"],
        "hidden_size": tower["hidden_size"],
        "num_heads": tower["num_attention_heads"],
        "num_kv_heads": tower["num_key_value_heads"],
        "head_dim": tower["head_dim"],
        "mlp_width": tower["intermediate_size"],
        "mlp_matrices": 3,
        "norm_eps": tower["rms_norm_eps"],
        "rope_theta": tower["rope_parameters"]["rope_theta"],
        "table_side": tower["position_embedding_size"],
        "is_clipped": tower["use_clipped_linears"],
        "is_standardised": tower["standardize"],
        "patch_size": tower["patch_size"],
        "merge_size": tower["pooling_kernel_size"],
        "max_span_tokens": min(
            MAX_SOFT_TOKENS, (tower["position_embedding_size"] // tower["pooling_kernel_size"]) ** 2
        ),
        "image_token": whole["image_token_id"],
        "is_bidirectional": whole["text_config"]["use_bidirectional_attention"] == "vision",
    }


_NAMES = [
    f"Gemma4{kind}For{task}" for kind in ("", "Unified") for task in ("CausalLM", "ConditionalGeneration")
]
FAMILY = Family(dict.fromkeys(_NAMES, read_gemma4), Gemma4Layout, _KEYS, shared_keys, read_tower)
