"""The keys of config.json. Each is read, refused by name, known to be harmless, or named in a notice."""

import json
from typing import Any

from ninelives.errors import StartupError
from ninelives.models.registry import TRANSFORMERS, Config, families
from ninelives.specs.model import ModelSpec, RopeSpec

# Every family reads these, or transformers does as it completes the configuration.
_READ = (
    "architectures", "model_type", "text_config", "quantization_config", "dtype", "torch_dtype", "vocab_size",
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "rms_norm_eps", "max_position_embeddings", "tie_word_embeddings", "layer_types",
    "use_sliding_window", "sliding_window", "max_window_layers", "rope_parameters", "rope_scaling", "type",
    "mscale", "mscale_all_dim", *RopeSpec.__struct_fields__,
    # For a pooling model
    "num_labels", "sentence_transformers", "sbert_ce_default_activation_function", "classifier_from_token",
    "is_original_qwen3_reranker", "method", "is_matryoshka", "matryoshka_dimensions",
)  # fmt: skip
_HARMLESS = (
    "initializer_range", "pretraining_tp", "gradient_checkpointing",  # for training
    "auto_map", "use_cache", "transformers.js_config", "attn_implementation", "chunk_size_feed_forward",
    "return_dict", "output_attentions", "output_hidden_states", "id2label", "label2id", "problem_type",
    "unsloth_fixed",
)  # fmt: skip
_HARMLESS_ENDINGS = ("_token_id", "_dropout", "_version")
# These change the maths. Each is listed with the values that are served, if any is.
_FIXED: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "output_gate_type": ("swish", "silu"),
    "rope_interleaved": (False,),
    "rope_is_neox_style": (True,),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "query_pre_attn_scalar": (),
    "attention_multiplier": (),
    "clip_qkv": (),
    "llama_4_scaling": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "logit_scale": (1,),
    "routed_scaling_factor": (1,),
    "scoring_func": ("softmax",),
}


def check_keys(config: Config, spec: ModelSpec) -> None:
    """Refuse a key that asks for other maths than the spec's. Raises StartupError."""
    values, family = _flat(config), families()[spec.family]
    for key, served in _served_values(values, spec).items():
        if key in values and key not in family.keys and values[key] not in served:
            only = f" (only {' or '.join(map(json.dumps, served))} is)" if served else ""
            raise StartupError(
                f"config.json sets {key} to {json.dumps(values[key]):.60}, which changes the model's maths "
                f"and is not supported{only}; to run without it, give --hf-overrides '{{\"{key}\": null}}'."
            )


def unread_keys(config: Config, spec: ModelSpec) -> list[str]:
    if spec.family == TRANSFORMERS:  # the model's own code reads them
        return []
    values = _flat(config)
    known = {*_READ, *_HARMLESS, *_served_values(values, spec), *families()[spec.family].keys}
    unread = (key for key in values if key not in known and not key.startswith("_"))
    return sorted(key for key in unread if not key.endswith(_HARMLESS_ENDINGS))


def _served_values(values: Config, spec: ModelSpec) -> dict[str, tuple[object, ...]]:
    """Some families read the last two, so the spec tells what is served."""
    share = values.get("partial_rotary_factor")
    is_served = isinstance(share, int | float) and 0 <= spec.head_dim * share - spec.rotary_dim < 1
    rotated = share if is_served else spec.rotary_dim / spec.head_dim
    return _FIXED | {"attn_output_gate": (spec.attention_gate,), "partial_rotary_factor": (rotated,)}


def _flat(config: Config) -> dict[str, Any]:
    """The keys that have a value, with those of the language model and of its rope."""
    values = dict(config)
    for key in ("text_config", "rope_parameters", "rope_scaling"):
        if isinstance(inner := values.get(key), dict):
            values |= inner
    return {key: value for key, value in values.items() if value is not None}
