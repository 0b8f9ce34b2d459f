"""Reads the configuration of Llama and Qwen2."""

from ninelives.models.llama.layout import LlamaLayout
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_windows


def read_llama(config: Config) -> Fields:
    bias = config["attention_bias"]
    return {"qkv_bias": bias, "out_bias": bias, "mlp_bias": config["mlp_bias"]}


def read_qwen2(config: Config) -> Fields:
    return read_windows(config) | {"qkv_bias": True}


KEYS = ("attention_bias", "mlp_bias", "is_llama_config")
FAMILY = Family({"LlamaForCausalLM": read_llama, "Qwen2ForCausalLM": read_qwen2}, LlamaLayout, KEYS)
