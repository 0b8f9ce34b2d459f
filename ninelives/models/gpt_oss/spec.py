"""Reads the configuration of gpt-oss."""

from ninelives.errors import StartupError
from ninelives.kernels.projections import OAI_ALPHA, OAI_LIMIT
from ninelives.models.gpt_oss.layout import GptOssLayout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_windows

_KEYS = (
    "attention_bias", "num_local_experts", "num_experts_per_tok", "swiglu_alpha", "swiglu_limit",
    "experts_per_token", "initial_context_length",  # each repeats another key
    "output_router_logits", "router_aux_loss_coef",  # for training
)  # fmt: skip


def read_gpt_oss(config: Config) -> Fields:
    if (config["swiglu_alpha"], config["swiglu_limit"]) != (OAI_ALPHA, OAI_LIMIT):
        raise StartupError(
            f"Only a swiglu_alpha of {OAI_ALPHA} and a swiglu_limit of {OAI_LIMIT} are supported."
        )
    experts = {
        "layers": list(range(config["num_hidden_layers"])),
        "count": config["num_local_experts"],
        "per_token": config["num_experts_per_tok"],
        "width": config["intermediate_size"],
        "has_biases": True,
    }
    return read_windows(config) | {
        "qkv_bias": config["attention_bias"],
        "out_bias": config["attention_bias"],
        "attention_sinks": True,
        "activation": "swiglu_oai",
        "mlp_width": 0,
        "experts": experts,
    }


def shared_keys(whole: Config, text: Config) -> Config:
    """The published weights are in bfloat16, and their config.json does not say so."""
    return {"dtype": text.get("dtype") or "bfloat16"}


FAMILY = Family({"GptOssForCausalLM": read_gpt_oss}, GptOssLayout, _KEYS, shared_keys)
