"""`python -m tests.support.soak FOLDER` writes the models and the adapters of `make soak`."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from tests.support.adapters import ATTENTION, MLP, write_adapter
from tests.support.tiny import write_weights
from tests.support.tiny_vision import write_tiny_vision

_TARGETS = "|".join([*ATTENTION, *MLP, "in_proj_qkv", "in_proj_z", "out_proj"])
_THINKING = "{{ '<think>\n' if add_generation_prompt and enable_thinking }}"


def write_soak_model(folder, seed=0):
    """A GPTQ hybrid MoE with a vision tower, a draft head and tokens for thinking."""
    folder = write_tiny_vision(folder, "qwen3_5_moe", dtype="bfloat16", quant="gptq", seed=seed)
    _make_drafts_likely(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] += _THINKING
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _make_drafts_likely(folder):
    """A random head is almost never right. So the last token is made to weigh most in both predictions."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.language_model.embed_tokens.weight"] *= 24
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    tensors["mtp.norm.weight"].copy_(tensors["model.language_model.norm.weight"])
    mixer = tensors["mtp.fc.weight"]  # the token's embedding fills the first half of its input
    mixer += 6 * torch.eye(*mixer.shape)
    write_weights(folder, tensors, 1)


def write_soak_files(folder):
    """`model`, other weights for it in `trained`, and three adapters."""
    model = write_soak_model(folder / "model")
    write_soak_model(folder / "trained", seed=2)
    pattern = rf"(?!.*\.experts)(.*\.)?({_TARGETS})"
    for rank in (4, 8, 16):
        write_adapter(model, folder / f"adapter-{rank}", rank, r=rank, target_modules=pattern)


if __name__ == "__main__":
    write_soak_files(Path(sys.argv[1]))
