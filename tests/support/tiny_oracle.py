"""Opens any tiny checkpoint as a transformers model in fp32. It shares no code with the loader."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel


def load_oracle(folder: Path | str) -> PreTrainedModel:
    """Return the language model, with its quantised weights multiplied out."""
    raw = json.loads(Path(folder, "config.json").read_text()) if Path(folder).is_dir() else {}
    if not raw.get("model_type", "").startswith("qwen3") and "quantization_config" not in raw:
        auto = AutoModelForImageTextToText if "vision_config" in raw else AutoModelForCausalLM
        return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    quantisation = raw.pop("quantization_config", None)
    text = raw.get("text_config", raw) | {"tie_word_embeddings": raw["tie_word_embeddings"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text), dtype=torch.float32)
    tensors = {
        name.replace("model.language_model.", "model."): tensor
        for path in Path(folder).glob("*.safetensors")
        for name, tensor in load_file(path).items()
        if not name.startswith(("mtp.", "model.visual."))
    }
    tensors = with_experts_stacked(_dequantised(tensors, quantisation))
    if raw["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model.load_state_dict(tensors, strict=True)
    return model.eval()


def _dequantised(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith("weight_scale_inv")]:
        codes, scales = tensors[f"{module}.weight"], tensors.pop(f"{module}.weight_scale_inv")
        spread = torch.kron(scales.float(), torch.ones(config["weight_block_size"]))
        tensors[f"{module}.weight"] = codes.float() * spread[: len(codes), : codes.shape[1]]
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith("qweight")]:
        codes, zeros, scales, groups = (
            tensors.pop(f"{module}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx")
        )
        points = _nibbles(zeros) + (config.get("checkpoint_format") == "gptq")
        tensors[f"{module}.weight"] = (_nibbles(codes.T) - points[groups].T) * scales[groups].T.float()
    return {name: tensor.float() for name, tensor in tensors.items()}


def _nibbles(words: Tensor) -> Tensor:
    """Unpack along the last axis, through the little-endian bytes."""
    octets = words.contiguous().view(torch.uint8).long()
    return torch.stack([octets % 16, octets // 16], -1).flatten(1)


def with_experts_stacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for prefix in {found[1] for name in tensors if (found := re.match(r"(.*\.experts)\.\d", name))}:
        experts = range(len(tensors[prefix.replace(".experts", ".gate.weight")]))
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in experts])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors
