"""Writes LoRA adapters with the real peft package, and runs them in its own forward pass."""

import json
import warnings

import peft
import torch

from tests.support.tiny_oracle import load_oracle

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
FOUR = {
    "every": {"r": 8, "lora_alpha": 16, "target_modules": ATTENTION + MLP},
    "patterned": {
        "r": 4,
        "lora_alpha": 6,
        "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"],
        "rank_pattern": {"v_proj": 11, r"layers\.1\.mlp\.up_proj": 1},
        "alpha_pattern": {"q_proj": 3, r"layers\.0\..*down_proj": 9},
        "exclude_modules": ["layers.0.self_attn.q_proj"],
    },
    "stabilised": {
        "r": 16,
        "lora_alpha": 4,
        "use_rslora": True,
        "target_modules": ["k_proj", "o_proj", "gate_proj"],
        "layers_to_transform": [1],
    },
    "vocabulary": {"r": 3, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
}


def write_adapter(model, folder, seed=0, spread=0.3, load=load_oracle, **config):
    """Both factors get noise, as after training."""
    generator = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        adapted = peft.get_peft_model(load(model), peft.LoraConfig(**config))
        for name, values in adapted.named_parameters():
            if ".lora_" in name and values.ndim == 2:
                size = spread if "embedding_A" in name else spread / values.shape[1] ** 0.5
                values.copy_(size * torch.randn(values.shape, generator=generator))
        adapted.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def peft_logprobs(model, adapter, logs, load=load_oracle):
    """For each log, of each of its tokens after the first. With no adapter, they are the base's."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        oracle = peft.PeftModel.from_pretrained(load(model), adapter).eval() if adapter else load(model)
        scores = [oracle(input_ids=torch.tensor([log])).logits[0].log_softmax(-1) for log in logs]
    return [
        [float(one[at, token]) for at, token in enumerate(log[1:])]
        for one, log in zip(scores, logs, strict=True)
    ]
