"""The shapes of a model, read from its configuration."""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import msgspec

from ninelives.errors import StartupError

Dtype = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
Config = Mapping[str, Any]


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Rotary embeddings. The fields are named as in transformers' `rope_parameters`."""

    rope_theta: float
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies the cosines and sines


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # picks the forward file
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    rope: RopeSpec
    max_length: int
    tie_embeddings: bool
    stored_dtype: Dtype
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False

    def kv_bytes_per_token(self, dtype: Dtype) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_dim * DTYPE_BYTES[dtype]


def check_architecture(config: Config) -> str:
    """Return the architecture that config.json names, or raise StartupError if it is not served."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else str(config.get("model_type"))
    if name not in _ARCHITECTURES:
        raise StartupError(f"The architecture {name} is not supported; use {' or '.join(_ARCHITECTURES)}.")
    return name


def read_spec(config: Config) -> ModelSpec:
    """Read a configuration as transformers completes it (`AutoConfig.to_dict`)."""
    describe = _ARCHITECTURES[check_architecture(config)]
    if config.get("quantization_config"):
        raise StartupError("Quantised checkpoints are not supported; use bf16, fp16 or fp32 weights.")
    if config["hidden_act"] != "silu":
        raise StartupError(f"The activation {config['hidden_act']} is not supported; only silu is.")
    try:
        spec = msgspec.convert(_decoder(config) | describe(config), ModelSpec)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json holds a value that is not supported: {error}.") from None
    if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
        raise StartupError(f"{spec.num_kv_heads} KV heads do not divide {spec.num_heads} attention heads.")
    return spec


def _decoder(config: Config) -> dict[str, Any]:
    rope = _rope(config)
    max_length = config["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        max_length = max(max_length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "mlp_width": config["intermediate_size"],
        "norm_eps": config["rms_norm_eps"],
        "rope": rope,
        "max_length": max_length,
        "tie_embeddings": bool(config.get("tie_word_embeddings")),
        "stored_dtype": config.get("dtype") or "float32",
    }


def _rope(config: Config) -> dict[str, Any]:
    rope = {key: value for key, value in config["rope_parameters"].items() if value is not None}
    if rope["rope_type"] == "yarn":
        factor = rope.setdefault(
            "factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
        growth = 0.1 * math.log(max(factor, 1.0))
        above, below = rope.get("mscale"), rope.get("mscale_all_dim")
        scale = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        rope.setdefault("attention_factor", scale)
    return rope


def _llama(config: Config) -> dict[str, Any]:
    bias = config["attention_bias"]
    return {"family": "llama", "qkv_bias": bias, "out_bias": bias, "mlp_bias": config["mlp_bias"]}


def _qwen2(config: Config) -> dict[str, Any]:
    if "sliding_attention" in (config.get("layer_types") or ()):
        raise StartupError("Sliding-window attention is not supported; set use_sliding_window to false.")
    return {"family": "llama", "qkv_bias": True}


_ARCHITECTURES: dict[str, Callable[[Config], dict[str, Any]]] = {
    "LlamaForCausalLM": _llama,
    "Qwen2ForCausalLM": _qwen2,
}
