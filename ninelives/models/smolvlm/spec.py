"""Reads the configurations of SmolVLM and Idefics3."""

from ninelives.errors import NotNative
from ninelives.models.llama import spec as llama
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.smolvlm.layout import SmolVlmLayout
from ninelives.specs.model import ModelSpec

# The published files hold these, and transformers reads none of them.
_HARMLESS_KEYS = (
    "neftune_noise_alpha", "perceiver_config", "pixel_shuffle_factor", "qk_layer_norms", "use_resampler",
    "is_decoder", "pruned_heads", "tf_legacy_loss", "tie_encoder_decoder", "torchscript", "use_bfloat16",
    "diversity_penalty", "do_sample", "early_stopping", "encoder_no_repeat_ngram_size", "length_penalty",
    "max_length", "min_length", "no_repeat_ngram_size", "num_beam_groups", "num_beams",
    "num_return_sequences", "output_scores", "remove_invalid_values", "repetition_penalty",
    "return_dict_in_generate", "temperature", "top_k", "top_p", "typical_p",
)  # fmt: skip


def shared_keys(whole: Config, text: Config) -> Config:
    if text["model_type"] != "llama":
        raise NotNative(f"A language model of the type {text['model_type']} is not native.")
    return {}


def read_tower(whole: Config, spec: ModelSpec) -> Fields:
    tower = whole["vision_config"]
    side = tower["image_size"] // tower["patch_size"]
    return {
        "processor": "smolvlm",
        "num_layers": tower["num_hidden_layers"],
        "hidden_size": tower["hidden_size"],
        "num_heads": tower["num_attention_heads"],
        "num_kv_heads": tower["num_attention_heads"],
        "head_dim": tower["hidden_size"] // tower["num_attention_heads"],
        "mlp_width": tower["intermediate_size"],
        "norm_eps": tower["layer_norm_eps"],
        "table_side": side,
        "max_span_tokens": (side // whole["scale_factor"]) ** 2,
        "patch_size": tower["patch_size"],
        "merge_size": whole["scale_factor"],
        "image_token": whole["image_token_id"],
    }


FAMILY = Family(
    dict.fromkeys(("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration"), llama.read_llama),
    SmolVlmLayout,
    (*llama.KEYS, "vision_config", "scale_factor", *_HARMLESS_KEYS),
    shared_keys,
    read_tower,
)
