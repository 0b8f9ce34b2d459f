"""The configurations and tensors of tiny Qwen3 and Qwen3.5 checkpoints, laid out as the published ones."""

from typing import Any

import torch
from torch import Tensor

Shapes = dict[str, tuple[int, ...]]

# Widths are multiples of 8, which GPTQ needs, and mostly not of 16.
_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 20,
    "intermediate_size": 104,
    "attention_bias": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "rope_scaling": None,
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 36,
    "intermediate_size": 104,
    "attention_bias": False,
    "attn_output_gate": True,
    "rms_norm_eps": 1e-6,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 38,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 3],
    },
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
KINDS: dict[str, dict[str, Any]] = {
    "qwen3": _QWEN3 | {"tie_word_embeddings": True},
    "qwen3_moe": _QWEN3
    | _EXPERTS
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_5": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": {key: value for key, value in _QWEN3_5.items() if key != "intermediate_size"}
    | _EXPERTS
    | {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": 56,
    },
}
_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "in_channels": 3,
    "patch_size": 4,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 9,
    "deepstack_visual_indexes": [],
}


def published_config(text: dict[str, Any], conditional: bool) -> dict[str, Any]:
    """Spell a flat configuration as its family's config.json does."""
    text = dict(text)
    if "linear_key_head_dim" not in text:
        text["torch_dtype"] = text.pop("dtype")
    if text["model_type"] == "qwen3_5_moe_text":
        text.pop("intermediate_size")
    if not conditional:
        return text
    family = text["model_type"].removesuffix("_text")
    return {
        "architectures": [text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": family,
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "text_config": text | {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
        "vision_config": _VISION | {"model_type": family, "out_hidden_size": text["hidden_size"]},
    }


def draw_tensors(config: dict[str, Any], conditional: bool, generator: torch.Generator) -> dict[str, Tensor]:
    """Give every expert its own tensors. The language model's do not depend on `conditional`."""
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    root = "model.language_model" if conditional else "model"
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    shapes: Shapes = {f"{root}.embed_tokens.weight": (vocab, hidden), f"{root}.norm.weight": (hidden,)}
    for index, kind in enumerate(kinds):
        is_dense = index in config.get("mlp_only_layers", ()) or (index + 1) % config.get(
            "decoder_sparse_step", 1
        )
        shapes |= _under(f"{root}.layers.{index}", _layer(config, kind, is_dense))
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, hidden)
    if conditional:
        norms = {
            f"{name}.weight": (hidden,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        }
        shapes |= _under("mtp", norms | {"fc.weight": (hidden, 2 * hidden)})
        shapes |= _under("mtp.layers.0", _layer(config, "full_attention", False))
        shapes |= _under("model.visual", _vision(hidden))
    is_hybrid, tensors = "linear_key_head_dim" in config, {}
    for name, shape in shapes.items():
        keeps_fp32 = name.endswith(("A_log", "linear_attn.norm.weight"))
        dtype = torch.float32 if keeps_fp32 else getattr(torch, config["dtype"])
        tensors[name] = _noise(name, torch.randn(shape, generator=generator), is_hybrid).to(dtype)
    return tensors


def fuse_experts(tensors: dict[str, Tensor], layers: range) -> None:
    """Replace the unquantised experts of these main layers by two 3-D tensors each."""
    ends = tuple(f".layers.{layer}.mlp.experts.0.up_proj.weight" for layer in layers)
    for first in [name for name in tensors if name.endswith(ends) and not name.startswith("mtp.")]:
        prefix = first.removesuffix(".0.up_proj.weight")
        count = len(tensors[prefix.removesuffix("experts") + "gate.weight"])
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _layer(config: dict[str, Any], kind: str, is_dense: bool) -> Shapes:
    hidden = config["hidden_size"]
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    is_linear = kind == "linear_attention"
    shapes |= _under("linear_attn", _delta(config)) if is_linear else _under("self_attn", _attention(config))
    if is_dense or "num_experts" not in config:
        return shapes | _under("mlp", _mlp(hidden, config["intermediate_size"]))
    shapes["mlp.gate.weight"] = (config["num_experts"], hidden)
    for expert in range(config["num_experts"]):
        shapes |= _under(f"mlp.experts.{expert}", _mlp(hidden, config["moe_intermediate_size"]))
    if shared := config.get("shared_expert_intermediate_size"):
        shapes |= _under("mlp.shared_expert", _mlp(hidden, shared))
        shapes["mlp.shared_expert_gate.weight"] = (1, hidden)
    return shapes


def _attention(config: dict[str, Any]) -> Shapes:
    hidden, dim = config["hidden_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    shapes: Shapes = {
        "q_proj.weight": (2 * q if config.get("attn_output_gate") else q, hidden),
        "k_proj.weight": (kv, hidden),
        "v_proj.weight": (kv, hidden),
        "o_proj.weight": (hidden, q),
    }
    if config["attention_bias"]:
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    return shapes | {"q_norm.weight": (dim,), "k_norm.weight": (dim,)}


def _delta(config: dict[str, Any]) -> Shapes:
    hidden, heads, dim = (
        config["hidden_size"],
        config["linear_num_value_heads"],
        config["linear_value_head_dim"],
    )
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim
    return {
        "in_proj_qkv.weight": (channels, hidden),
        "in_proj_z.weight": (heads * dim, hidden),
        "in_proj_a.weight": (heads, hidden),
        "in_proj_b.weight": (heads, hidden),
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (dim,),
        "out_proj.weight": (hidden, heads * dim),
    }


def _mlp(hidden: int, width: int) -> Shapes:
    return {
        "gate_proj.weight": (width, hidden),
        "up_proj.weight": (width, hidden),
        "down_proj.weight": (hidden, width),
    }


def _vision(hidden: int) -> Shapes:
    weights: Shapes = {
        "patch_embed.proj": (16, 3, 2, 4, 4),
        "blocks.0.norm1": (16,),
        "blocks.0.norm2": (16,),
        "blocks.0.attn.qkv": (48, 16),
        "blocks.0.attn.proj": (16, 16),
        "blocks.0.mlp.linear_fc1": (24, 16),
        "blocks.0.mlp.linear_fc2": (16, 24),
        "merger.norm": (16,),
        "merger.linear_fc1": (64, 64),
        "merger.linear_fc2": (hidden, 64),
    }
    shapes = {f"{name}.weight": shape for name, shape in weights.items()} | {"pos_embed.weight": (9, 16)}
    return shapes | {f"{name}.bias": shape[:1] for name, shape in weights.items()}


def _noise(name: str, noise: Tensor, is_hybrid: bool) -> Tensor:
    """Some heads forget slowly, so that a wrong state still shows a hundred tokens later."""
    if name.endswith("A_log"):
        return torch.linspace(-6, 0, len(noise)) + 0.3 * noise
    if noise.ndim > 1:
        return (
            (1.5 if name.endswith(("embed_tokens.weight", "lm_head.weight")) else 1)
            * noise
            / noise.shape[-1] ** 0.5
        )
    is_centred = name.endswith("bias") or (is_hybrid and not name.endswith("linear_attn.norm.weight"))
    return 0.2 * noise + (0 if is_centred else 1)
