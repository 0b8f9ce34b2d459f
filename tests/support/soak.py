"""`python -m tests.support.soak FOLDER` writes a GPTQ hybrid MoE with a draft head, for `make soak`."""

import sys

import torch
from safetensors.torch import load_file

from tests.support.tiny import write_tiny, write_weights


def write_soak_model(folder):
    """A random head is almost never right. So the last token is made to weigh most in both predictions."""
    folder = write_tiny(folder, "qwen3_5_moe", dtype="bfloat16", quant="gptq")
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.language_model.embed_tokens.weight"] *= 24
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    tensors["mtp.norm.weight"].copy_(tensors["model.language_model.norm.weight"])
    mixer = tensors["mtp.fc.weight"]  # the token's embedding fills the first half of its input
    mixer += 6 * torch.eye(*mixer.shape)
    write_weights(folder, tensors, 1)
    return folder


if __name__ == "__main__":
    write_soak_model(sys.argv[1])
