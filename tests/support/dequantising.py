"""Multiplies out the weights of each quantised layout, in torch. It shares no code with the loader."""

import re
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

_SCALES = (".weight_scale", ".weight_scale_inv", ".scales")


def dequantised(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        module, _, suffix = name.rpartition(".")
        modules.setdefault(module, {})[suffix] = tensor
    for module, parts in modules.items():
        if any(module + suffix in tensors for suffix in _SCALES):
            bias = {"bias": parts["bias"]} if "bias" in parts else {}
            modules[module] = {"weight": _weight(module, parts, config)} | bias
        for stack in [name.removesuffix("_blocks") for name in parts if name.endswith("_blocks")]:
            blocks, scales = parts.pop(f"{stack}_blocks"), parts.pop(f"{stack}_scales")
            parts[stack] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {
        f"{module}.{name}": one.float() for module, parts in modules.items() for name, one in parts.items()
    }


def _weight(module: str, parts: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    if "qweight" in parts:
        return _awq(parts, config) if config["quant_method"] == "awq" else _gptq(parts, config)
    codes = parts.get("weight_packed", parts.get("weight"))
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    if codes.dtype == torch.uint8:
        each = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        each = each * parts.get("weight_scale_2", 1) / parts.get("weight_global_scale", 1)
        values = torch.tensor(FP4_VALUES)[_nibbles(codes)]
        return (values.unflatten(1, (each.shape[1], -1)) * each[..., None]).flatten(1)
    args = _arguments(module, config)
    if codes.dtype == torch.int32:
        return _packed(parts, args)
    if block := config.get("weight_block_size") or args.get("block_structure"):
        scales = torch.kron(scales.float(), torch.ones(block))[: len(codes), : codes.shape[1]]
    return codes.float() * scales.float()


def _arguments(module: str, config: dict[str, Any]) -> dict[str, Any]:
    """Of the compressed-tensors group whose pattern fits, or else of the first."""
    groups = list(config.get("config_groups", {}).values()) or [{"targets": [], "weights": {}}]
    fitting = (one for one in groups for at in one["targets"] if re.match(at.removeprefix("re:"), module))
    return next(fitting, groups[0])["weights"]


def _packed(parts: dict[str, Tensor], args: dict[str, Any]) -> Tensor:
    words, scales = parts["weight_packed"], parts["weight_scale"].float()
    codes = _nibbles(words) - 8 if args["num_bits"] == 4 else words.view(torch.uint8).long() - 128
    groups = parts.get("weight_g_idx", torch.arange(codes.shape[1]) // args["group_size"])
    if not args["symmetric"]:
        codes -= _nibbles(parts["weight_zero_point"].T).T[: len(codes), groups] - 8
    return codes * scales[:, groups]


def _gptq(parts: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    points, groups = _nibbles(parts["qzeros"]) + (config.get("checkpoint_format") == "gptq"), parts["g_idx"]
    return (_nibbles(parts["qweight"].T) - points[groups].T) * parts["scales"][groups].T.float()


def _awq(parts: dict[str, Tensor], config: dict[str, Any]) -> Tensor:
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = ((parts[name][..., None] >> shifts & 15).flatten(1) for name in ("qweight", "qzeros"))
    groups = torch.arange(len(codes)) // config["group_size"]
    return ((codes - zeros[groups]) * parts["scales"][groups].float()).T


def _nibbles(words: Tensor) -> Tensor:
    """Unpack along the last axis, through the little-endian bytes."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8).long()
    return torch.stack([octets % 16, octets // 16], -1).flatten(1)
