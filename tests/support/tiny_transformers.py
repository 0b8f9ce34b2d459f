"""Writes a tiny checkpoint of any architecture, through transformers' own `save_pretrained`."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers

from tests.support.tiny import IM_END, write_tiny

VOCAB_SIZE = 320
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": IM_END,
    "pad_token_id": 0,
}
_WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_GPT2 = {"vocab_size": VOCAB_SIZE, "n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 512}
# Each is here for what its comment says.
CONFIGS: dict[str, dict[str, Any]] = {
    # Conv1D, learned positions, a tied head and a scale for each layer
    "GPT2LMHeadModel": _GPT2
    | {"bos_token_id": 1, "eos_token_id": IM_END, "scale_attn_by_inverse_layer_idx": True},
    # soft caps on the scores and the logits
    "Gemma2ForCausalLM": SIZES | _WINDOW | {"query_pre_attn_scalar": 3, "attn_logit_softcapping": 2.0},
    # a vision tower, an embedding with code of its own, and names that transformers changes
    "Gemma3ForConditionalGeneration": {"text_config": SIZES | _WINDOW, "vision_config": _TOWER},
    # layers that share KV, and a second embedding
    "Gemma3nForCausalLM": SIZES
    | {"num_hidden_layers": 4, "layer_types": _WINDOW["layer_types"] * 2, "sliding_window": 20}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8},
    # experts that are stored one by one, under other names
    "MixtralForCausalLM": SIZES | {"num_local_experts": 5},
    # sinks, values that are narrower than keys, and two shapes of attention
    "MiMoV2FlashForCausalLM": SIZES
    | _WINDOW
    | _ROUTED
    | {"n_routed_experts": 6, "v_head_dim": 8, "num_key_value_heads": 1},
    # fused experts with biases and an activation of their own
    "GptOssForCausalLM": SIZES | _WINDOW | {"num_local_experts": 5, "rope_parameters": _ROPE},
    # fused projections that transformers' converters part, and layers that run several times
    "HrmTextForCausalLM": SIZES
    | {"prefix_lm": False, "num_key_value_heads": 4, "H_cycles": 1, "L_cycles": 2},
}


def write_architecture(folder: Path, architecture: str, **changes: Any) -> Any:
    config = getattr(transformers, architecture).config_class(**deepcopy(CONFIGS[architecture]) | changes)
    return save_with_noise(folder, architecture, config)


def save_with_noise(folder: Path, architecture: str, config: Any) -> Any:
    """Return the model, with transformers' plainest attention and experts. A tokenizer is written too."""
    model = getattr(transformers, architecture)._from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    generator = torch.Generator().manual_seed(0)
    stored = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    for name, tensor in stored.values():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.data = 1.2 * noise / max(min(tensor.shape[-2:]), 16) ** 0.5
            else:
                tensor.data = 0.3 * noise if name.endswith("bias") else tensor.data + 0.2 * noise
    write_tiny(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder)
    return model.eval()
