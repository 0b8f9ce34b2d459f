"""Turns a config.json into a spec: the keys that all families share, and then the family's own."""

import math
from typing import Any

import msgspec

from ninelives.errors import NotNative, StartupError
from ninelives.models.registry import Config, families
from ninelives.models.windows import SLIDING
from ninelives.specs.model import Activation, AttentionSpec, ModelSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.vision import MAX_HEAD_DIM, VisionSpec
from ninelives.weights.formats import read_quantisation

# What a value of the wrong type or size raises as it is read. transformers checks only some keys.
_MALFORMED = (msgspec.ValidationError, ArithmeticError, AttributeError, TypeError, ValueError)
_ACTIVATIONS: dict[str, Activation] = {  # by their names in transformers
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def architecture_of(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else str(config.get("model_type"))


def native_families() -> dict[str, str]:
    """Map each architecture that a native family serves to the name of that family."""
    return {one: name for name, family in families().items() for one in family.architectures}


def is_native(config: Config, model_impl: str) -> bool:
    """Tell whether a native family reads the model, or transformers' code. Raises StartupError."""
    architecture, served = architecture_of(config), native_families()
    if model_impl == "vllm" and architecture not in served:
        raise StartupError(
            f"The architecture {architecture} has no native family; "
            f"leave out --model-impl vllm, or use {', '.join(served)}."
        )
    return model_impl != "transformers" and architecture in served


def quantisation_of(config: Config) -> QuantSpec | None:
    """Raises StartupError."""
    try:
        return read_quantisation(_language_keys(config).get("quantization_config"))
    except (KeyError, *_MALFORMED) as error:
        raise StartupError(f"config.json holds a value that is not supported: {error}.") from None


def read_spec(config: Config) -> ModelSpec:
    """Read a configuration as transformers completes it (`AutoConfig.to_dict`). Raises StartupError."""
    architecture = architecture_of(config)
    family = native_families()[architecture]
    try:
        text = _language_keys(config)
        text = {**text, **families()[family].shared_keys(config, text)}
        text["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        _check_activation(text)
        fields = _shared_fields(text) | families()[family].architectures[architecture](text)
        extras = msgspec.json.encode(fields.get("extras", {})).decode()
        spec = msgspec.convert(fields | {"family": family, "extras": extras}, ModelSpec)
    except KeyError as error:
        raise StartupError(
            f"config.json lacks {error.args[0]}, which {architecture} needs; "
            f"check that this architecture goes with the model_type {config.get('model_type')}."
        ) from None
    except _MALFORMED as error:
        raise StartupError(f"config.json holds a value that is not supported: {error}.") from None
    _check_shapes(spec)
    _check_windows(spec, text, architecture)
    return msgspec.structs.replace(spec, quant=quantisation_of(config))


def read_tower(config: Config, spec: ModelSpec) -> VisionSpec | None:
    """Return the vision tower, if the model has one that its family serves. Raises StartupError."""
    if config.get("language_model_only") or not architecture_of(config).endswith("ForConditionalGeneration"):
        return None
    try:
        fields = families()[spec.family].read_tower(config, spec)
        vision = msgspec.convert(fields, VisionSpec) if fields else None
        if vision:
            _check_tower(vision, config["vision_config"])
    except (KeyError, *_MALFORMED) as error:
        raise StartupError(
            f"The vision tower in config.json is not supported: {error}; "
            "give --language-model-only to serve text alone."
        ) from None
    return vision


def _check_tower(vision: VisionSpec, config: Config) -> None:
    activation = config.get("hidden_activation") or config["hidden_act"]
    if _ACTIVATIONS.get(activation) != "gelu_tanh":
        raise ValueError(f"its activation is {activation}, and not gelu_pytorch_tanh")
    if (channels := config.get("in_channels") or config.get("num_channels") or 3) != 3:
        raise ValueError(f"it takes {channels} channels, and not 3")
    if vision.num_heads % vision.num_kv_heads:
        raise ValueError(f"{vision.num_kv_heads} KV heads do not divide {vision.num_heads} heads")
    multiple = 4 if vision.rope_theta else 2
    if vision.head_dim % multiple or vision.head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"a head is {vision.head_dim} wide, not a multiple of {multiple} up to {MAX_HEAD_DIM}"
        )


def _language_keys(config: Config) -> Config:
    """Flatten a vision-language configuration. Its top level decides whether the embedding is tied."""
    outer = ("tie_word_embeddings", "dtype", "quantization_config", "vision_config")
    text = config.get("text_config") or config
    return {**text, **{key: config[key] for key in outer if config.get(key) is not None}}


def _check_activation(config: Config) -> None:
    """Refuse what no backend has a kernel for."""
    if (activation := config["hidden_act"]) not in _ACTIVATIONS:
        raise NotNative(f"The activation {activation} is not native; those are {', '.join(_ACTIVATIONS)}.")


def _check_windows(spec: ModelSpec, config: Config, architecture: str) -> None:
    if kinds := config.get("layer_types"):
        is_asked = SLIDING in kinds
    else:
        is_asked = bool(config.get("use_sliding_window") and config.get("sliding_window"))
    if is_asked and not spec.window:
        raise StartupError(f"config.json asks for a sliding window, which {architecture} does not have.")


def _check_shapes(spec: ModelSpec) -> None:
    recurrent, experts = spec.recurrent, spec.experts
    groups: list[ModelSpec | AttentionSpec] = [spec, *spec.other_attention]
    for one in groups:
        if one.num_kv_heads < 1 or one.num_heads % one.num_kv_heads:
            raise StartupError(f"{one.num_kv_heads} KV heads do not divide {one.num_heads} attention heads.")
    if not 0 < spec.rotary_dim <= spec.head_dim or spec.rotary_dim % 2:
        raise StartupError(f"Rope cannot turn {spec.rotary_dim} of a head's {spec.head_dim} values in pairs.")
    if recurrent.value_heads % recurrent.key_heads:
        raise StartupError(
            f"{recurrent.key_heads} linear key heads do not divide {recurrent.value_heads} value heads."
        )
    if recurrent.layers and spec.activation != "silu":
        raise StartupError(f"Gated DeltaNet layers need the activation silu, and not {spec.activation}.")
    if spec.attention_layers < 1:
        raise StartupError("A model with no full_attention layer is not supported.")
    if not spec.mlp_width and len(experts.layers) < spec.num_layers:
        raise StartupError("A layer without experts needs an intermediate_size above 0.")
    if spec.rope.rope_type == "yarn" and (
        spec.rope.rope_theta <= 1 or not spec.rope.original_max_position_embeddings
    ):
        raise StartupError("YaRN needs a rope_theta above 1, and original_max_position_embeddings above 0.")
    per_group, spare = divmod(experts.count, experts.groups)
    if spare or experts.top_groups > experts.groups or (experts.groups > 1 and per_group < 2):
        raise StartupError(
            f"{experts.count} experts do not make {experts.groups} groups to choose {experts.top_groups} of."
        )
    if experts.per_token > (offered := experts.top_groups * per_group):
        raise StartupError(f"A token cannot be routed to {experts.per_token} of {offered} experts.")


def _shared_fields(config: Config) -> dict[str, Any]:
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
        "head_dim": config["head_dim"],
        "rotary_dim": config["head_dim"],
        "mlp_width": config.get("intermediate_size") or 0,
        "activation": _ACTIVATIONS[config["hidden_act"]],
        "norm_eps": config["rms_norm_eps"],
        "rope": rope,
        "max_length": max_length,
        "tie_embeddings": bool(config.get("tie_word_embeddings")),
        "stored_dtype": _stored_dtype(config.get("dtype")),
    }


def _rope(config: Config) -> dict[str, Any]:
    rope = {key: value for key, value in config["rope_parameters"].items() if value is not None}
    if rope["rope_type"] in ("dynamic", "longrope"):
        raise NotNative(f"The rope {rope['rope_type']} is not native.")
    if rope["rope_type"] == "yarn":
        factor = rope.setdefault(
            "factor", config["max_position_embeddings"] / rope["original_max_position_embeddings"]
        )
        growth = 0.1 * math.log(max(factor, 1.0))
        above, below = rope.get("mscale"), rope.get("mscale_all_dim")
        scale = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        rope.setdefault("attention_factor", scale)
    return rope


def _stored_dtype(name: object) -> object:
    """transformers expands `half` and `float` only if it has torch, which the host does not."""
    return "float16" if name == "half" else "float32" if name == "float" else name or "float32"
