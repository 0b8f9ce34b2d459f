"""Quantises tiny checkpoints into the published layout of each format."""

import re
from collections.abc import Sequence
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


def _group(layout: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    return {"targets": ["Linear"], "format": layout, "weights": weights, "input_activations": inputs}


def _compressed(*groups: dict[str, Any], ignore: Sequence[str] = ()) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(groups) > 1 else groups[0]["format"],
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": ["lm_head", *ignore],
        "quantization_status": "compressed",
    }


# Blocks and groups are small and divide no width, so that every matrix has several and a ragged last one.
_CLASSIC = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": True, "checkpoint_format": "gptq"}
_PACKED, _FLOAT = "pack-quantized", "float-quantized"
_FP8, _INT8 = (
    {"type": kind, "num_bits": 8, "symmetric": True, "dynamic": False} for kind in ("float", "int")
)
_INT4, _FP4 = (one | {"num_bits": 4, "strategy": "group", "group_size": 16} for one in (_INT8, _FP8))
_NVFP4, _BY_TOKEN = _FP4 | {"strategy": "tensor_group"}, {"strategy": "token", "dynamic": True}
_GROUPS = {
    "ct_fp8_channel": _group(_FLOAT, _FP8 | {"strategy": "channel"}, _FP8 | _BY_TOKEN),
    "ct_fp8_tensor": _group(_FLOAT, _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "ct_fp8_block": _group(
        _FLOAT,
        _FP8 | {"strategy": "block", "block_structure": [20, 32]},
        _FP8 | {"strategy": "group", "group_size": 32, "dynamic": True},
    ),
    "ct_w8a8": _group("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | _BY_TOKEN),
    "ct_w8a16": _group(_PACKED, _INT8 | {"strategy": "group", "group_size": 16}),
    "ct_w4a16": _group(_PACKED, _INT4),
    "ct_w4a16_asym": _group(_PACKED, _INT4 | {"symmetric": False}),
    "ct_w4a16_act_order": _group(_PACKED, _INT4 | {"actorder": "group"}),
    "ct_nvfp4": _group("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "ct_mxfp4": _group("mxfp4-pack-quantized", _FP4 | {"group_size": 32}),
}
CONFIGS: dict[str, dict[str, Any]] = {
    "fp8": PUBLISHED_FP8 | {"weight_block_size": [20, 32]},
    "gptq": PUBLISHED_GPTQ | {"group_size": 16},
    "gptq_zero7": _CLASSIC,
    "gptq_asym": _CLASSIC | {"sym": False},
    "gptq_v2": _CLASSIC | {"sym": False, "checkpoint_format": "gptq_v2"},
    "gptq_act_order": _CLASSIC | {"sym": False, "desc_act": True},
    "fp8_tensor": {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]},
    "fp8_mistral": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 16, "zero_point": True, "version": "GEMM"},
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]},
    "modelopt_fp8": {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": ["lm_head"]},
    },
    "modelopt_nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "mtp*"]},
    "modelopt_mixed": {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "ignore": ["mtp*"]},
    **{name: _compressed(group) for name, group in _GROUPS.items()},
    # The class comes first here and counts last. Only its size of group tells one int4 from the other.
    "ct_mixed": _compressed(
        _GROUPS["ct_w4a16"],
        _GROUPS["ct_fp8_channel"] | {"targets": ["re:.*attn\\."]},
        _GROUPS["ct_nvfp4"] | {"targets": ["re:.*up_proj$"]},
        _group(_PACKED, _INT4 | {"group_size": 32}) | {"targets": ["re:.*down_proj$"]},
        ignore=["re:.*k_proj$"],
    ),
}
_PROJECTION = re.compile(r"(?!.*vision).*(_proj|in_proj_qkv|in_proj_z|\.w[123])")
_SPARED = {
    "gptq": "attn|shared_expert|mtp",
    "modelopt_nvfp4": "mtp",
    "modelopt_mixed": "mtp",
    "ct_mixed": "k_proj",
}
_WIDTHS = (
    "hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size",
    "hidden_size_per_layer_input",
)  # fmt: skip
_HEADS = ("head_dim", "global_head_dim", "linear_value_head_dim")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def fitted(config: dict[str, Any], quant: str) -> dict[str, Any]:
    """Round the widths up to what the format packs together. Block FP8 and GPTQ keep their awkward heads."""
    unit = 32 if "mxfp4" in quant else 16 if "nvfp4" in quant or "mixed" in quant else 8
    keys = _WIDTHS if quant == "fp8" or quant.startswith("gptq") else _WIDTHS + _HEADS
    config = {"head_dim": config["hidden_size"] // config["num_attention_heads"]} | config
    rounded = {key: config[key] + -config[key] % unit for key in keys if key in config}
    return config | rounded | ({"hidden_size": 96} if unit > 8 else {})  # which six heads divide


def declaration(quant: str, quantised: dict[str, Tensor]) -> dict[str, Any]:
    if quant != "modelopt_mixed":
        return CONFIGS[quant]
    modules = [name.removesuffix(".weight_scale") for name in quantised if name.endswith(".weight_scale")]
    layers = {re.sub(r"(?<=experts)\.\d.*", "", name): {"quant_algo": _algorithm(name)} for name in modules}
    return CONFIGS[quant] | {"quantized_layers": layers}


def quantise(
    tensors: dict[str, Tensor], quant: str, generator: torch.Generator, targets: re.Pattern[str] = _PROJECTION
) -> dict[str, Tensor]:
    if quant == "mxfp4":
        return _with_mxfp4_experts(tensors)
    result = {}
    for name, tensor in _with_experts_apart(tensors).items():
        module = name.removesuffix(".weight")
        is_target = targets.fullmatch(module) or (quant == "modelopt_mixed" and module == "lm_head")
        if module == name or not is_target or (quant in _SPARED and re.search(_SPARED[quant], name)):
            result[name] = tensor
        else:
            parts = _parts(module, tensor.float(), quant, generator)
            result |= {f"{module}.{suffix}": part.contiguous() for suffix, part in parts.items()}
    return result


def _parts(module: str, weight: Tensor, quant: str, generator: torch.Generator) -> dict[str, Tensor]:
    if quant.startswith("gptq"):
        return to_gptq(weight, quant, generator)
    if quant.startswith("ct_"):
        first, *others = CONFIGS[quant]["config_groups"].values()
        group = next((one for one in others if re.match(one["targets"][0][3:], module)), first)
        return _to_compressed(weight, group, generator)
    if quant in ("fp8", "awq"):
        return to_fp8(weight) if quant == "fp8" else _to_awq(weight, generator)
    inputs = torch.tensor(0.25)
    if quant == "modelopt_nvfp4" or (quant == "modelopt_mixed" and _algorithm(module) != "FP8"):
        octets, scales, second = _to_nvfp4(weight)
        parts = {"weight": octets, "weight_scale": scales, "weight_scale_2": second}
        return parts | ({"input_scale": inputs} if quant == "modelopt_nvfp4" else {})
    scale = weight.abs().max() / 440
    names = (
        ("weight_scale_inv", "activation_scale")
        if quant == "fp8_mistral"
        else ("weight_scale", "input_scale")
    )
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), names[0]: scale, names[1]: inputs}


def _algorithm(module: str) -> str:
    return "FP8" if "attn" in module else "W4A16_NVFP4"


def _with_experts_apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tools store quantised experts one by one. Those of gpt-oss, which have biases, stay as they are."""
    tensors = dict(tensors)
    for name in [
        name for name in tensors if name.endswith(".gate_up_proj") and f"{name}_bias" not in tensors
    ]:
        prefix = name.removesuffix(".gate_up_proj")
        stacks = (*tensors.pop(name).chunk(2, 1), tensors.pop(f"{prefix}.down_proj"))
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}.{at}.{part}_proj.weight": one for at, one in enumerate(stack)}
    return tensors


def _with_mxfp4_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        octets, scales = _to_mxfp4(tensors.pop(name).float().mT)
        tensors |= {f"{name}_blocks": octets.unflatten(2, (-1, 16)), f"{name}_scales": scales}
    return tensors


def _to_e2m1(values: Tensor) -> Tensor:
    codes = (values.abs()[..., None] - _E2M1).abs().argmin(-1) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).contiguous()


def _to_mxfp4(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.unflatten(-1, (-1, 32))
    powers = (groups.abs().amax(-1) / 6).log2().round()
    return _to_e2m1((groups / 2 ** powers[..., None]).flatten(-2)), (powers + 127).to(
        torch.uint8
    ).contiguous()


def _to_nvfp4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    groups, second = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 440)
    scales = (groups.abs().amax(2) / (6 * second)).to(torch.float8_e4m3fn)
    return _to_e2m1((groups / (scales.float() * second)[..., None]).flatten(1)), scales, second


def _to_compressed(weight: Tensor, group: dict[str, Any], generator: torch.Generator) -> dict[str, Tensor]:
    args, inputs = group["weights"], group["input_activations"]
    if group["format"].startswith("mxfp4"):
        return dict(zip(("weight_packed", "weight_scale"), _to_mxfp4(weight), strict=True))
    if group["format"].startswith("nvfp4"):
        octets, scales, second = _to_nvfp4(weight)
        globals_ = {"weight_global_scale": 1 / second[None], "input_global_scale": torch.tensor([99.0])}
        return {"weight_packed": octets, "weight_scale": scales} | globals_
    parts = {"input_scale": torch.tensor([0.25]).bfloat16()} if inputs and not inputs["dynamic"] else {}
    if group["format"] == _PACKED:
        parts["weight_shape"] = torch.tensor(weight.shape)
    if args["num_bits"] == 4:
        codes, zeros, scales, groups = _to_int4(
            weight, args["group_size"], args["symmetric"], "actorder" in args, generator, torch.bfloat16
        )
        parts |= {"weight_packed": _in_words(codes).T, "weight_scale": scales.T}
        parts |= {} if args["symmetric"] else {"weight_zero_point": _in_words(zeros.T)}
        return parts | ({"weight_g_idx": groups.int()} if "actorder" in args else {})
    rows = len(weight) if args["strategy"] == "tensor" else 1
    block = args.get("block_structure") or (rows, args.get("group_size", weight.shape[1]))
    values, scales = _by_blocks(weight, *block, 440 if args["type"] == "float" else 126)
    parts["weight_scale"] = scales[0] if args["strategy"] == "tensor" else scales
    if group["format"] == _PACKED:
        return parts | {"weight_packed": (values.round() + 128).to(torch.uint8).view(torch.int32)}
    return parts | {
        "weight": values.to(torch.float8_e4m3fn) if args["type"] == "float" else values.round().char()
    }


def _to_awq(weight: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    codes, zeros, scales, _ = _to_int4(weight, CONFIGS["awq"]["group_size"], False, False, generator)
    evens_first = torch.arange(len(weight)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    qweight, qzeros = (_in_words(one.T[evens_first]).T for one in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}


def to_fp8(weight: Tensor) -> dict[str, Tensor]:
    values, scales = _by_blocks(weight.float(), *CONFIGS["fp8"]["weight_block_size"], 440)
    return {"weight": values.to(torch.float8_e4m3fn), "weight_scale_inv": scales}


def _by_blocks(weight: Tensor, rows: int, columns: int, largest: int) -> tuple[Tensor, Tensor]:
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = (peaks / largest).bfloat16()
    each = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return weight / each[: len(weight), : weight.shape[1]], scales


def to_gptq(weight: Tensor, quant: str, generator: torch.Generator) -> dict[str, Tensor]:
    config = CONFIGS[quant]
    codes, zeros, scales, groups = _to_int4(
        weight.float(), config["group_size"], config["sym"], config.get("desc_act", False), generator
    )
    stored_zeros = zeros - 1 if config.get("checkpoint_format") == "gptq" else zeros
    return {
        "qweight": _in_words(codes),
        "qzeros": _in_words(stored_zeros.T).T.contiguous(),
        "scales": scales,
        "g_idx": groups.int(),
    }


def _to_int4(weight, group_size, is_symmetric, is_shuffled, generator, dtype=torch.float16):
    """Return codes [inputs, outputs], zero points and scales [groups, outputs], and each input's group."""
    values = weight.T
    places = torch.randperm(len(values), generator=generator) if is_shuffled else torch.arange(len(values))
    groups = places // group_size
    peaks = torch.stack([values[groups == group].abs().amax(0) for group in range(int(groups.max()) + 1)])
    scales = (peaks / 7).to(dtype)
    zeros = torch.full(scales.shape, 8)
    if not is_symmetric:
        zeros = torch.randint(5, 12, scales.shape, generator=generator)
    return ((values / scales[groups]).round().long() + zeros[groups]).clamp(0, 15), zeros, scales, groups


def _in_words(nibbles: Tensor) -> Tensor:
    return sum(nibbles[place::8] << 4 * place for place in range(8)).int().contiguous()
