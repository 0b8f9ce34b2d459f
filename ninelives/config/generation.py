"""The keys of a generation config. Each is served, refused by name, or known to be harmless."""

from collections.abc import Mapping
from typing import Any

from ninelives.errors import StartupError

# The options of a call whose defaults a generation config may set, under their own names.
MODEL_DEFAULTS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "skip_special_tokens", "stop",
)  # fmt: skip
GENERATION_KEYS = (
    *MODEL_DEFAULTS, "max_new_tokens", "do_sample", "stop_strings", "eos_token_id", "suppress_tokens",
)  # fmt: skip

# What transformers would do with these is not served. Each is listed with the value at which it does nothing.
_UNSERVED: dict[str, object] = {
    "num_beams": 1, "penalty_alpha": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None,
    "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1,
    "min_length": 0, "min_new_tokens": 0, "guidance_scale": 1, "bad_words_ids": [], "force_words_ids": [],
    "begin_suppress_tokens": [], "sequence_bias": [], "forced_bos_token_id": None,
    "forced_eos_token_id": None, "exponential_decay_length_penalty": None, "watermarking_config": None,
    "dola_layers": None, "token_healing": False,
}  # fmt: skip
_HARMLESS = (
    "bos_token_id", "pad_token_id", "decoder_start_token_id", "transformers_version", "trust_remote_code",
    "max_length",  # the context is the limit
    "length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty",  # for beam search
    "use_cache", "cache_implementation", "cache_config", "compile_config", "disable_compile", "low_memory",
    "num_return_sequences", "return_dict_in_generate", "renormalize_logits", "remove_invalid_values",
)  # fmt: skip
_HARMLESS_PREFIXES = ("_", "output_", "assistant_", "num_assistant_")


def read_defaults(file: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A file's values with `--override-generation-config` laid over them. Raises StartupError."""
    values = {**file, **overrides}
    for key, idle in _UNSERVED.items():
        if values.get(key) not in (None, idle):
            raise StartupError(
                f"The generation config sets {key} to {values[key]!r:.40}, which is not supported; to do "
                f"without it, give --override-generation-config '{{\"{key}\": null}}'."
            )
    if values.get("do_sample") is False and overrides.get("temperature") is None:
        values["temperature"] = 0.0
    return values | ({"stop": values["stop_strings"]} if values.get("stop_strings") else {})


def unread_defaults(file: Mapping[str, Any]) -> list[str]:
    known = {*GENERATION_KEYS, *_UNSERVED, *_HARMLESS}
    unread = (key for key, value in file.items() if value is not None and key not in known)
    return sorted(key for key in unread if not key.startswith(_HARMLESS_PREFIXES))
