"""Has the compressed-tensors package quantise a checkpoint, by rounding to the nearest code."""

import shutil
from pathlib import Path

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    fake_quantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM


def compress(source: Path, folder: Path, twin: Path, presets: dict[str, list[str]]) -> None:
    """Give each preset its targets. `twin` gets the values that the package says the codes stand for."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    plain = {name for name, _ in model.named_parameters()}
    groups = {name: preset_name_to_scheme(name, targets) for name, targets in presets.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
    _save(source, twin, {name: one for name, one in model.named_parameters() if name in plain})
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _save(source, folder, dict(model.named_parameters()) | dict(model.state_dict()))
    compressor.update_config(folder)


def _calibrate(module, args):
    weight = module.weight
    shapes = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": args.block_structure}
    block = tuple(shapes.get(args.strategy, (1, args.group_size)))
    least, most = (
        sign * functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1)
    )
    overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(least, most, args, overall)
    values = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": overall}
    for name, tensor in module.named_parameters():
        if name in values:
            tensor.copy_(values[name].reshape(tensor.shape))
        elif name in ("input_scale", "input_global_scale"):
            tensor.fill_(1)
    weight.copy_(
        fake_quantize(weight, module.weight_scale, module.weight_zero_point, args, global_scale=overall)
    )


def _save(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"), copy_function=shutil.copyfile)
    save_file(
        {name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
