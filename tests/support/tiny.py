"""Writes complete, tiny checkpoints with noise on every parameter and no width that suits a vector."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import tiny_families, tiny_quant, tiny_qwen

END_OF_TEXT, IM_START, IM_END = 0, 1, 2
_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_WORDS = ["Ġthe", "Ġand", "Ġof", "Ġto", "Ġis", "Ġcat", "Ġtime", "Ġupon", "Once", "Hello", "user", "assistant"]
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_COMMON = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 72,
    "intermediate_size": 107,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": IM_START,
    "eos_token_id": IM_END,
}
_STRETCHED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
_KINDS: dict[str, dict[str, Any]] = {
    "llama": {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0}},
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "hidden_size": 100,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    },
    "llama3": {
        "head_dim": 34,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | _STRETCHED,
    },
    "yarn": {"head_dim": 22, "rope_parameters": {"rope_type": "yarn"} | _STRETCHED},
    "smollm3": {
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 2,
        "tie_word_embeddings": True,
        "pad_token_id": END_OF_TEXT,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5000000.0},
    },
    **tiny_families.KINDS,
    **tiny_qwen.KINDS,
}


def write_tiny(
    folder: Path | str,
    kind: str = "llama",
    *,
    dtype: str = "float32",
    shards: int = 1,
    seed: int = 0,
    conditional: bool | None = None,
    quant: str | None = None,
    experts: str = "mixed",
    **config_overrides: Any,
) -> Path:
    """Write a model into `folder`, and return the folder.

    `kind` is a key of `_KINDS`. A Qwen3.5 is `conditional` unless told otherwise: it has a nested
    configuration, a vision tower and an MTP head. `quant` is a key of `tiny_quant.CONFIGS`, and
    rounds the widths up to what that format needs.
    Unquantised `experts` are "mixed" (fused in every other layer) or as "published".
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    vocab_size = _write_tokenizer(folder) + 6
    config = _COMMON | {"vocab_size": vocab_size, "dtype": dtype} | _KINDS[kind]
    config = (tiny_quant.fitted(config, quant) if quant else config) | config_overrides
    _write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    generator, layers = torch.Generator().manual_seed(seed), config["num_hidden_layers"]
    is_hybrid = kind.startswith("qwen3_5")
    if kind in tiny_qwen.KINDS:
        conditional = is_hybrid and conditional is not False
        tensors = tiny_qwen.draw_tensors(config, conditional, generator)
        config = tiny_qwen.published_config(config, conditional)
    elif kind in tiny_families.KINDS:
        config = tiny_families.published_config(config, conditional)
        tensors = tiny_families.draw_tensors(config, generator)
    else:
        tensors = {
            name: _noise(name, shape, generator).to(getattr(torch, dtype))
            for name, shape in _shapes(config).items()
        }
    if quant:
        tensors = tiny_quant.quantise(tensors, quant, generator)
        if quant == "modelopt_fp8":  # as in NVIDIA's older releases, config.json says nothing of it
            _write_json(folder / "hf_quant_config.json", tiny_quant.CONFIGS[quant])
        else:
            config["quantization_config"] = tiny_quant.declaration(quant, tensors)
    elif kind in tiny_qwen.KINDS and (experts == "mixed" or is_hybrid):
        tiny_qwen.fuse_experts(tensors, range(0, layers, 2 if experts == "mixed" else 1))
    _write_json(folder / "config.json", config)
    write_weights(folder, tensors, shards)
    return folder


def _write_tokenizer(folder: Path) -> int:
    pieces = _SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = dict.fromkeys((word[:cut], word[cut]) for word in _WORDS for cut in range(1, len(word)))
    pieces += [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _SPECIALS[IM_END],
        "pad_token": _SPECIALS[END_OF_TEXT],
        "chat_template": _TEMPLATE,
    }
    _write_json(folder / "tokenizer_config.json", settings)
    return len(pieces)


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    q, kv = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    out_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = out_bias or config["model_type"] == "qwen2"
    modules = {
        "self_attn.q_proj": ((q, hidden), qkv_bias),
        "self_attn.k_proj": ((kv, hidden), qkv_bias),
        "self_attn.v_proj": ((kv, hidden), qkv_bias),
        "self_attn.o_proj": ((hidden, q), out_bias),
        "mlp.gate_proj": ((mlp, hidden), mlp_bias),
        "mlp.up_proj": ((mlp, hidden), mlp_bias),
        "mlp.down_proj": ((hidden, mlp), mlp_bias),
        "input_layernorm": ((hidden,), False),
        "post_attention_layernorm": ((hidden,), False),
    }
    shapes = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        for module, (shape, has_bias) in modules.items():
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if has_bias:
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    return shapes


def _noise(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Scaled so that attention is uneven and logits spread over a few units: a wrong position shows."""
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 2:
        return 1.5 * noise / shape[1] ** 0.5
    return 0.3 * noise if name.endswith(".bias") else 1 + 0.2 * noise


def write_weights(folder: Path, tensors: dict[str, torch.Tensor], shards: int) -> None:
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    homes = {
        name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for file in set(homes.values()):
        save_file(
            {name: tensors[name] for name in homes if homes[name] == file}, folder / file, {"format": "pt"}
        )
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values())}
    _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": homes})


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2))
