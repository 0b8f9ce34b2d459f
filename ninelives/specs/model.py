"""The shapes of a model, read from its configuration."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec

from ninelives.errors import StartupError
from ninelives.specs.quantisation import QuantSpec, read_quantisation

Dtype = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
Config = Mapping[str, Any]
Size = Annotated[int, msgspec.Meta(gt=0)]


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


class RecurrentSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The Gated DeltaNet layers. Every other layer attends."""

    layers: tuple[int, ...] = ()
    key_heads: Size = 1
    value_heads: Size = 1
    key_dim: Size = 1
    value_dim: Size = 1
    taps: Size = 1  # of the convolution

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of [q | k | v], which is what the convolution sees."""
        return 2 * self.key_heads * self.key_dim + self.value_width


class ExpertsSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The layers with routed experts. Every other layer has one MLP."""

    layers: tuple[int, ...] = ()
    count: Size = 1
    per_token: Size = 1
    width: Size = 1
    shared_width: int = 0  # 0 for no shared expert
    renormalise: bool = True  # the chosen experts' weights sum to 1


class VisionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A vision tower, which is counted and not loaded. The fields are named as in `vision_config`."""

    depth: int
    hidden_size: int
    intermediate_size: int
    out_hidden_size: int
    in_channels: int
    patch_size: int
    temporal_patch_size: int
    spatial_merge_size: int
    num_position_embeddings: int


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # picks the forward file
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int  # the leading part of a head that is rotated
    mlp_width: int
    norm_eps: float
    rope: RopeSpec
    max_length: int
    tie_embeddings: bool
    stored_dtype: Dtype
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    norm_offset: float = 0.0  # added to the stored weights of the RMS norms
    recurrent: RecurrentSpec = RecurrentSpec()
    experts: ExpertsSpec = ExpertsSpec()
    quant: QuantSpec | None = None
    vision: VisionSpec | None = None
    mtp_layers: int = 0
    loads_mtp: bool = False  # the head makes drafts, so its weights and its layer of KV are held
    holds_int8: bool = False  # plain matrices are quantised as they load

    @property
    def attention_layers(self) -> int:
        return self.num_layers - len(self.recurrent.layers)

    @property
    def kv_layers(self) -> int:
        return self.attention_layers + self.loads_mtp

    def kv_bytes_per_token(self, dtype: Dtype) -> int:
        return 2 * self.kv_layers * self.num_kv_heads * self.head_dim * DTYPE_BYTES[dtype]

    def state_bytes(self, dtype: Dtype) -> int:
        """One slot: for each recurrent layer, fp32 matrices and a convolution window in `dtype`."""
        shape = self.recurrent
        window_bytes = (shape.taps - 1) * shape.channels * DTYPE_BYTES[dtype]
        return len(shape.layers) * (4 * shape.key_dim * shape.value_width + window_bytes)


def check_architecture(config: Config) -> str:
    """Return the architecture that config.json names, or raise StartupError if it is not served."""
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else str(config.get("model_type"))
    if name not in _ARCHITECTURES:
        raise StartupError(f"The architecture {name} is not supported; use {', '.join(_ARCHITECTURES)}.")
    return name


def read_spec(config: Config) -> ModelSpec:
    """Read a configuration as transformers completes it (`AutoConfig.to_dict`)."""
    describe = _ARCHITECTURES[check_architecture(config)]
    text = _language_keys(config)
    if text["hidden_act"] != "silu":
        raise StartupError(f"The activation {text['hidden_act']} is not supported; only silu is.")
    if _has_sliding_window(text):
        raise StartupError("Sliding-window attention is not supported; set use_sliding_window to false.")
    try:
        quant = read_quantisation(text.get("quantization_config"))
        spec = msgspec.convert(_decoder(text) | describe(text), ModelSpec)
    except msgspec.ValidationError as error:
        raise StartupError(f"config.json holds a value that is not supported: {error}.") from None
    _check_shapes(spec)
    return msgspec.structs.replace(spec, quant=quant)


def _language_keys(config: Config) -> Config:
    """Flatten a vision-language configuration. Its top level decides whether the embedding is tied."""
    outer = ("tie_word_embeddings", "dtype", "quantization_config", "vision_config")
    text = config.get("text_config") or config
    return {**text, **{key: config[key] for key in outer if config.get(key) is not None}}


def _has_sliding_window(config: Config) -> bool:
    if kinds := config.get("layer_types"):
        return "sliding_attention" in kinds
    return bool(config.get("use_sliding_window") and config.get("sliding_window"))


def _check_shapes(spec: ModelSpec) -> None:
    recurrent, experts = spec.recurrent, spec.experts
    if spec.num_kv_heads < 1 or spec.num_heads % spec.num_kv_heads:
        raise StartupError(f"{spec.num_kv_heads} KV heads do not divide {spec.num_heads} attention heads.")
    if not 0 < spec.rotary_dim <= spec.head_dim or spec.rotary_dim % 2:
        raise StartupError(f"Rope cannot turn {spec.rotary_dim} of a head's {spec.head_dim} values in pairs.")
    if recurrent.value_heads % recurrent.key_heads:
        raise StartupError(
            f"{recurrent.key_heads} linear key heads do not divide {recurrent.value_heads} value heads."
        )
    if spec.attention_layers < 1:
        raise StartupError("A model with no full_attention layer is not supported.")
    if experts.per_token > experts.count:
        raise StartupError(f"A token cannot be routed to {experts.per_token} of {experts.count} experts.")


def _decoder(config: Config) -> dict[str, Any]:
    rope = _rope(config)
    max_length = config["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        max_length = max(max_length, int(rope["factor"] * rope["original_max_position_embeddings"]))
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {
        "vocab_size": config["vocab_size"],
        "hidden_size": config["hidden_size"],
        "num_layers": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": head_dim,
        "rotary_dim": head_dim,
        "mlp_width": config.get("intermediate_size") or 0,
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
    return {"family": "llama", "qkv_bias": True}


def _qwen3(config: Config) -> dict[str, Any]:
    bias = config["attention_bias"]
    return {"family": "qwen3", "qkv_bias": bias, "out_bias": bias, "qk_norm": True}


def _qwen3_moe(config: Config) -> dict[str, Any]:
    step, dense = max(config["decoder_sparse_step"], 1), config.get("mlp_only_layers") or ()
    layers = [index for index in range(step - 1, config["num_hidden_layers"], step) if index not in dense]
    routing = {"layers": layers, "renormalise": config["norm_topk_prob"]}
    return _qwen3(config) | {"experts": _experts(config) | routing}


def _qwen3_5(config: Config) -> dict[str, Any]:
    kinds = config["layer_types"]
    if len(kinds) != config["num_hidden_layers"] or set(kinds) - {"linear_attention", "full_attention"}:
        raise StartupError("layer_types must give linear_attention or full_attention for every layer.")
    if not config.get("attn_output_gate", True):
        raise StartupError("Qwen3.5 with attn_output_gate false is not supported.")
    recurrent = {
        "layers": [index for index, kind in enumerate(kinds) if kind == "linear_attention"],
        "key_heads": config["linear_num_key_heads"],
        "value_heads": config["linear_num_value_heads"],
        "key_dim": config["linear_key_head_dim"],
        "value_dim": config["linear_value_head_dim"],
        "taps": config["linear_conv_kernel_dim"],
    }
    return _qwen3(config) | {
        "rotary_dim": int(config["head_dim"] * config["rope_parameters"].get("partial_rotary_factor", 1.0)),
        "attention_gate": True,
        "norm_offset": 1.0,
        "recurrent": recurrent,
        "vision": config.get("vision_config"),
        "mtp_layers": config.get("mtp_num_hidden_layers") or 0,
    }


def _qwen3_5_moe(config: Config) -> dict[str, Any]:
    layers, shared = list(range(config["num_hidden_layers"])), config["shared_expert_intermediate_size"]
    return _qwen3_5(config) | {"experts": _experts(config) | {"layers": layers, "shared_width": shared}}


def _experts(config: Config) -> dict[str, Any]:
    return {
        "count": config.get("num_experts") or config.get("num_local_experts"),
        "per_token": config["num_experts_per_tok"],
        "width": config["moe_intermediate_size"],
    }


_ARCHITECTURES: dict[str, Callable[[Config], dict[str, Any]]] = {
    "LlamaForCausalLM": _llama,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "Qwen3_5ForCausalLM": _qwen3_5,
    "Qwen3_5ForConditionalGeneration": _qwen3_5,
    "Qwen3_5MoeForCausalLM": _qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": _qwen3_5_moe,
}
