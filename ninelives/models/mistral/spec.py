"""Reads the configurations of Mistral, Ministral and Ministral 3."""

import msgspec

from ninelives.errors import NotNative, StartupError
from ninelives.models.mistral.layout import Extras, MistralLayout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_one_window, read_windows

_MODEL_TYPES = ("mistral", "ministral", "ministral3")
_KEYS = (
    "llama_4_scaling_beta", "vision_config", "image_token_index", "multimodal_projector_bias",
    "projector_hidden_act", "spatial_merge_size", "vision_feature_layer",
)  # fmt: skip


def read_mistral(config: Config) -> Fields:
    if config.get("kv_lora_rank"):
        raise StartupError(f"The model {config['model_type']} is not supported: it has latent attention.")
    if config["model_type"] not in _MODEL_TYPES:
        raise NotNative(f"A language model of the type {config['model_type']} is not native.")
    extras = {"is_nested": "vision_config" in config, "may_tie": config["may_tie"]}
    if config["model_type"] == "ministral3":
        rope = config["rope_parameters"]
        extras |= {"beta": rope["llama_4_scaling_beta"], "period": rope["original_max_position_embeddings"]}
    windows = read_windows(config) if config.get("layer_types") else read_one_window(config)
    return windows | {"extras": msgspec.convert(extras, Extras)}


def shared_keys(whole: Config, text: Config) -> Config:
    """transformers calls Mistral 3 tied by default, and unties it if the checkpoint has a head."""
    inner = whole.get("text_config") or whole
    may_tie = bool(text.get("tie_word_embeddings"))
    return {"tie_word_embeddings": may_tie and inner.get("tie_word_embeddings"), "may_tie": may_tie}


_NAMES = (
    "MistralForCausalLM",
    "MinistralForCausalLM",
    "Ministral3ForCausalLM",
    "Mistral3ForConditionalGeneration",
)
FAMILY = Family(dict.fromkeys(_NAMES, read_mistral), MistralLayout, _KEYS, shared_keys)
