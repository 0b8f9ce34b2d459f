"""Tiny Gemma 4, gpt-oss, Mistral, GLM and MiniMax checkpoints, in the layouts that transformers saves."""

import copy
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

WINDOW = 21
_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 64}
_GEMMA = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "sliding_window": WINDOW,
    "head_dim": 12,
    "global_head_dim": 40,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_LARGE_GEMMA = _GEMMA | {"attention_k_eq_v": True, "num_key_value_heads": 6, "num_global_key_value_heads": 1}
_EXPERTS = {"num_experts_per_tok": 3, "head_dim": 20}
KINDS = {
    "gemma4": _LARGE_GEMMA,
    "gemma4_moe": _LARGE_GEMMA
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 43},
    "gemma4_e2b": _GEMMA
    | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
    },
    "gpt_oss": _EXPERTS
    | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": 7,
        "sliding_window": WINDOW,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": WINDOW},
    "ministral": {
        "architectures": ["MinistralForCausalLM"],
        "model_type": "ministral",
        "head_dim": 14,
        "layer_types": [_FULL, _SLIDING],
        "sliding_window": WINDOW,
    },
    "ministral3": {
        "architectures": ["Ministral3ForCausalLM"],
        "model_type": "ministral3",
        "head_dim": 14,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4},
    },
    "glm4_moe": _EXPERTS
    | {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "num_hidden_layers": 3,
        "n_routed_experts": 12,
        "moe_intermediate_size": 43,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": _EXPERTS
    | {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "num_local_experts": 7,
        "rotary_dim": 10,
    },
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
}
_WRAPPERS = {
    "gemma4_text": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {"num_key_value_heads": 2, "position_embedding_size": 4},
    ),
    "mistral": ("Mistral3ForConditionalGeneration", "mistral3", {"model_type": "pixtral"}),
    "ministral3": ("Mistral3ForConditionalGeneration", "mistral3", {"model_type": "pixtral"}),
}


def published_config(text, conditional):
    """A `conditional` model has a nested configuration and a vision tower."""
    text = {"pad_token_id": 0} | text
    if text["model_type"] == "gemma4_text":
        text |= {"vocab_size_per_layer_input": text["vocab_size"], "hidden_activation": "gelu_pytorch_tanh"}
        del text["hidden_act"]
    if not conditional:
        return text
    architecture, model_type, tower = _WRAPPERS[text["model_type"]]
    del text["architectures"]
    outer = {"architectures": [architecture], "model_type": model_type, "dtype": text["dtype"]}
    return outer | {"text_config": text, "vision_config": _TOWER | tower}


def build(config):
    """Return transformers' model for a config.json, in fp32."""
    config = copy.deepcopy({key: value for key, value in config.items() if key != "quantization_config"})
    model_class = getattr(transformers, config["architectures"][0])
    return model_class(transformers.AutoConfig.for_model(**config)).float().eval()


def draw_tensors(config, generator):
    text = config.get("text_config", config)
    model = build(config | {"tie_word_embeddings": text["tie_word_embeddings"]})
    for name, tensor in model.state_dict().items():
        tensor.copy_(_noise(name, tensor.shape, text, generator))
    with tempfile.TemporaryDirectory() as folder:
        model.to(getattr(torch, config["dtype"])).save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in load_file(Path(folder, "model.safetensors")).items()}


def _noise(name, shape, config, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("sinks", "gate_up_proj_bias")):
        return 4 * noise  # so that sinks count, and gates and ups reach their limits
    if name.endswith("bias"):
        return 0.3 * noise
    if len(shape) < 2:
        is_unscaled = config["model_type"] == "gemma4_text" and name.endswith("q_norm.weight")
        return (0.4 if is_unscaled else 1) * (1 + 0.2 * noise)
    return 1.5 * noise / shape[-1] ** 0.5
