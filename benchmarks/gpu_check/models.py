"""The models that are timed: their shapes, their files and flags, and what a step of theirs must read."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from benchmarks.gpu_check.options import Options, Skipped
from ninelives.config.backend import expected_memory
from ninelives.config.files import read_model
from ninelives.config.memory import format_bytes
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.models.manifest import manifest, weight_bytes
from ninelives.specs.model import ModelSpec
from ninelives.specs.worker import WorkerSpec

DENSE_BF16, DENSE, HYBRID, MOE = "Qwen3-8B", "Qwen3-8B-FP8", "Qwen3.5-9B-FP8", "Qwen3.5-35B-A3B-FP8"
GEMMA, GPT_OSS = "gemma-4-26B-A4B", "gpt-oss-20b"  # these are only checked
MOST_WEIGHTS_SHARE = 0.82  # of a GPU; more leaves no room to serve

_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "dtype": "bfloat16", "tie_word_embeddings": False}
_QWEN3_5 = {
    "vocab_size": 248320,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {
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
    "Qwen3.5-9B": {
        **_QWEN3_5,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
        "intermediate_size": 12288,
    },
    "Qwen3.5-35B-A3B": {
        **_QWEN3_5,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    GEMMA: {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "head_dim": 256,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
    GPT_OSS: {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}
_TINY = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_global_key_value_heads": 1,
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
    shapes = _SHAPES[name.removesuffix("-FP8")]
    tiny = {key: value for key, value in _TINY.items() if is_tiny and key in shapes}
    return _COMMON | shapes | tiny | ({"quantization_config": _FP8} if name.endswith("-FP8") else {})


def write_config(name: str, options: Options) -> Path:
    folder = options.place(name)
    (folder / "config.json").write_text(json.dumps(config(name, options.is_tiny)))
    return folder


def write_tokenizer(name: str, options: Options) -> None:
    """Every token has a text. A server sends no chunk for one without, and so would do less work."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{token}" for token in range(len(pieces), config(name, options.is_tiny)["vocab_size"])]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({one: at for at, one in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    folder = options.place(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def flags(options: Options) -> dict[str, Any]:
    """Only a few sizes are captured, which saves compiling and checking the others."""
    return {
        "load_format": "dummy",
        "dtype": "auto",
        "max_model_len": 1024 if options.is_tiny else 4608,
        "compilation_config": {"cudagraph_capture_sizes": [1, 32, *range(64, 257, 64)]},
        "kernels": options.kernels,
        "tuning_time_limit": options.tuning_s,
    } | ({"max_num_seqs": 8} if options.is_tiny else {})


def worker_spec(name: str, options: Options, **more_flags: Any) -> WorkerSpec:
    """Raises Skipped for a model that is too large for the GPU."""
    folder, settings = write_config(name, options), EngineSettings(**flags(options), **more_flags)
    model, memory = read_model(folder)[0], expected_memory(settings)
    if (size := weight_bytes(model)) > MOST_WEIGHTS_SHARE * memory.total_bytes:
        raise Skipped(f"its weights take {format_bytes(size)} of {format_bytes(memory.total_bytes)}")
    return resolve(name, folder, model, settings, memory).worker


def step_bytes(spec: ModelSpec, rows: int, context: int) -> float:
    """The least that a step of decoding moves. Tokens are taken to choose their experts at random."""
    chosen = 1 - (1 - spec.experts.per_token / spec.experts.count) ** rows
    weights = sum(
        tensor.copies * tensor.size_bytes * (chosen if ".experts." in tensor.name else 1)
        for tensor in manifest(spec)
        if tensor.held_bytes and (spec.tie_embeddings or "embed_tokens" not in tensor.name)
    )
    return weights + rows * (context * spec.kv_bytes_per_token("bfloat16") + 2 * spec.state_bytes("bfloat16"))
