"""Quantises tiny checkpoints into the published FP8 and GPTQ layouts."""

import re
from typing import Any

import torch
from torch import Tensor

PUBLISHED_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_per_tensor": False,
    "act_per_tensor": False,
    "weight_block_size": [128, 128],
}
PUBLISHED_GPTQ = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "desc_act": False,
    "modules_to_not_convert": [],
    "dynamic": {
        "lm_head": {},
        "model.language_model.embed_tokens": {},
        "-:.*attn.*": {},
        "-:.*shared_expert.*": {},
        "-:.*mtp.*": {},
        "-:.*visual.*": {},
    },
}
# Blocks and groups are small and divide no width, so that every matrix has several and a ragged last one.
_CLASSIC = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "checkpoint_format": "gptq"}
CONFIGS: dict[str, dict[str, Any]] = {
    "fp8": PUBLISHED_FP8 | {"weight_block_size": [20, 32]},
    "gptq": PUBLISHED_GPTQ | {"group_size": 16},
    "gptq_zero7": _CLASSIC,
    "gptq_asym": _CLASSIC | {"sym": False},
    "gptq_v2": _CLASSIC | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq_act_order": _CLASSIC | {"sym": False, "desc_act": True},
}
_PROJECTION = re.compile(r".*(_proj|in_proj_qkv|in_proj_z)\.weight")
_SPARED_BY_QWEN3_5 = re.compile("attn|shared_expert|mtp")


def quantise(tensors: dict[str, Tensor], quant: str, generator: torch.Generator) -> dict[str, Tensor]:
    result = {}
    for name, tensor in tensors.items():
        if not _PROJECTION.fullmatch(name) or (quant == "gptq" and _SPARED_BY_QWEN3_5.search(name)):
            result[name] = tensor
        else:
            parts = to_fp8(tensor) if quant == "fp8" else to_gptq(tensor, quant, generator)
            result |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    return result


def to_fp8(weight: Tensor) -> dict[str, Tensor]:
    rows, columns = CONFIGS["fp8"]["weight_block_size"]
    blocks = [band.split(columns, 1) for band in weight.float().split(rows)]
    scales = torch.tensor([[block.abs().max() / 440 for block in band] for band in blocks]).bfloat16()
    bands = [
        torch.cat([block / scale.float() for block, scale in zip(*pair, strict=True)], 1)
        for pair in zip(blocks, scales, strict=True)
    ]
    return {"weight": torch.cat(bands).to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def to_gptq(weight: Tensor, quant: str, generator: torch.Generator) -> dict[str, Tensor]:
    config, values = CONFIGS[quant], weight.float().T
    places = torch.arange(len(values))
    if config.get("desc_act"):
        places = torch.randperm(len(values), generator=generator)
    groups = places // config["group_size"]
    peaks = torch.stack([values[groups == group].abs().amax(0) for group in range(int(groups.max()) + 1)])
    scales = (peaks / 7).half()
    zeros = torch.full(scales.shape, 8)
    if not config["sym"]:
        zeros = torch.randint(5, 12, scales.shape, generator=generator)
    codes = ((values / scales[groups]).round().long() + zeros[groups]).clamp(0, 15)
    stored_zeros = zeros - 1 if config.get("checkpoint_format") == "gptq" else zeros
    return {
        "qweight": _in_words(codes),
        "qzeros": _in_words(stored_zeros.T).T.contiguous(),
        "scales": scales,
        "g_idx": groups.int(),
    }


def _in_words(nibbles: Tensor) -> Tensor:
    return sum(nibbles[place::8] << 4 * place for place in range(8)).int().contiguous()
