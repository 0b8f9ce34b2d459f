"""Opens any tiny checkpoint as a transformers model in fp32. It shares no code with the loader."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel

from tests.support.dequantising import dequantised


def load_oracle(folder: Path | str) -> PreTrainedModel:
    """Return the language model, with its quantised weights multiplied out."""
    raw = json.loads(Path(folder, "config.json").read_text()) if Path(folder).is_dir() else {}
    if not raw.get("model_type", "").startswith("qwen3"):
        if "quantization_config" in raw or Path(folder, "hf_quant_config.json").exists():
            with tempfile.TemporaryDirectory() as twin:
                return load_oracle(write_twin(folder, Path(twin)))
        auto = AutoModelForImageTextToText if "vision_config" in raw else AutoModelForCausalLM
        return auto.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    quantisation = raw.pop("quantization_config", {})
    text = raw.get("text_config", raw) | {"tie_word_embeddings": raw["tie_word_embeddings"]}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text), dtype=torch.float32)
    tensors = {
        name.replace("model.language_model.", "model."): tensor
        for name, tensor in _read(folder).items()
        if not name.startswith(("mtp.", "model.visual."))
    }
    tensors = with_experts_stacked(dequantised(tensors, quantisation))
    if raw["tie_word_embeddings"]:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    model.load_state_dict(tensors, strict=True)
    return model.eval()


def write_twin(folder: Path | str, twin: Path) -> Path:
    """Write the plain checkpoint that has the values of a quantised one."""
    raw = json.loads(Path(folder, "config.json").read_text())
    tensors = dequantised(_read(folder), raw.pop("quantization_config", {}))
    if raw["model_type"].startswith("gemma4"):  # transformers reads its experts only fused
        tensors = with_experts_stacked(tensors)
    shutil.copytree(folder, twin, ignore=shutil.ignore_patterns("model*", "*quant*"), dirs_exist_ok=True)
    (twin / "config.json").write_text(json.dumps(raw))
    save_file({name: one.contiguous() for name, one in tensors.items()}, twin / "model.safetensors")
    return twin


def _read(folder: Path | str) -> dict[str, Tensor]:
    return {name: one for path in Path(folder).glob("*.safetensors") for name, one in load_file(path).items()}


def with_experts_stacked(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    for prefix in {found[1] for name in tensors if (found := re.match(r"(.*\.experts)\.\d", name))}:
        experts = range(sum(name.startswith(f"{prefix}.") for name in tensors) // 3)
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in experts])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors
