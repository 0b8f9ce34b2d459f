"""Writes a tiny checkpoint of any architecture, through transformers' own `save_pretrained`."""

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


def save_with_noise(folder: Path, architecture: str, config: Any) -> Any:
    """Return the model, with transformers' plainest attention and experts. The folder gets a tokenizer too."""
    model = getattr(transformers, architecture)._from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    generator = torch.Generator().manual_seed(0)
    stored = {id(tensor): (name, tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    for name, tensor in stored.values():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim > 1:
                tensor.data = 1.2 * noise / max(tensor.shape[-1], 16) ** 0.5
            else:
                tensor.data = 0.3 * noise if name.endswith("bias") else tensor.data + 0.2 * noise
    write_tiny(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder)
    return model.eval()
