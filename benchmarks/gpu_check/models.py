"""The shapes of the models that are timed, and what a step of theirs must read."""

import json
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.options import Options
from ninelives.models.manifest import manifest
from ninelives.specs.model import ModelSpec

DENSE, HYBRID = "Qwen3-8B", "Qwen3.5-35B-A3B"
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 64
BATCHES = (1, 32, 256)

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "dtype": "bfloat16", "tie_word_embeddings": False}
_SHAPES: dict[str, dict[str, Any]] = {
    DENSE: {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 12288,
        "max_position_embeddings": 40960,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    },
    HYBRID: {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "vocab_size": 248320,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    },
}
_TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 9,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}


def config(name: str, is_tiny: bool) -> dict[str, Any]:
    """Without the quantisation."""
    shapes = _SHAPES[name]
    return _COMMON | shapes | {key: value for key, value in _TINY.items() if is_tiny and key in shapes}


def batches(options: Options) -> tuple[int, ...]:
    return (1, 2, 4) if options.is_tiny else BATCHES


def note_batches(name: str, options: Options, reached: list[int]) -> None:
    (options.place("cache") / f"{name}.json").write_text(json.dumps(reached))


def reached_batches(name: str, options: Options) -> list[int]:
    """Those at which the engine was timed in this run, if it was."""
    path = options.place("cache") / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else list(batches(options))


def write_config(name: str, options: Options) -> Path:
    folder = options.place(name)
    (folder / "config.json").write_text(
        json.dumps(config(name, options.is_tiny) | {"quantization_config": _FP8})
    )
    return folder


def step_bytes(spec: ModelSpec, rows: int) -> float:
    """The least that a step of decoding moves. Tokens are taken to choose their experts at random."""
    chosen = 1 - (1 - spec.experts.per_token / spec.experts.count) ** rows
    weights = sum(
        tensor.copies * tensor.size_bytes * (chosen if ".experts." in tensor.name else 1)
        for tensor in manifest(spec)
        if tensor.held_bytes and (spec.tie_embeddings or "embed_tokens" not in tensor.name)
    )
    context = PROMPT_TOKENS + OUTPUT_TOKENS // 2
    return weights + rows * (context * spec.kv_bytes_per_token("bfloat16") + 2 * spec.state_bytes("bfloat16"))
