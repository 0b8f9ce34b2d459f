"""Tiny vision models, with their tokenizers, templates and processors' files, and prompts with spans."""

import json
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from ninelives.config.files import read_model
from ninelives.messages.media import MediaSpan
from tests.support import tiny_families, tiny_qwen
from tests.support.tiny import write_tiny, write_weights

TOWER_PREFIXES = (
    "model.visual.", "model.vision_model.", "model.connector.", "model.vision_tower.", "model.embed_vision.",
)  # fmt: skip
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_PATCHES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2, **_HALVES}
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content or [] %}"
    "{% if message.role == 'system' and 'text' not in part %}"
    "{{ raise_exception('No media in the system turn.') }}"
    "{% elif 'image' in part or 'image_url' in part or part.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif 'video' in part or part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% elif 'text' in part %}{{ part.text }}"
    "{% else %}{{ raise_exception('A part of an unknown type.') }}{% endif %}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{{ '' if message.content[0].type == 'image' else ' ' }}{% for part in message.content %}"
    "{{ {'text': part.text, 'image': '<image>'}.get(part.type, '') }}"
    "{% endfor %}{% endif %}{{ '<end_of_utterance>\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|turn>{{ message.role | replace('assistant', 'model') + '\n' }}"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}"
    "{% for part in message.content or [] %}"
    "{% if part.type == 'text' %}{{ part.text | trim }}{% elif part.type == 'image' %}<|image|>{% endif %}"
    "{% endfor %}{% endif %}{{ '<turn|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn>model\n' }}{% endif %}"
)


class _Family(NamedTuple):
    tokens: dict[str, str]  # by their keys in config.json
    more_tokens: list[str]
    tokenizer: dict
    files: dict[str, dict]
    tower: dict


_QWEN = _Family(
    {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    },
    [],
    {"chat_template": _QWEN_TEMPLATE},
    {
        "preprocessor_config.json": _QWEN_PATCHES
        | {
            "size": {"shortest_edge": 256, "longest_edge": 6144},  # 4 to 96 tokens
            "image_processor_type": "Qwen2VLImageProcessorFast",
            "processor_class": "Qwen3VLProcessor",
        },
        "video_preprocessor_config.json": _QWEN_PATCHES
        | {
            "size": {"shortest_edge": 256, "longest_edge": 12288},
            "video_processor_type": "Qwen3VLVideoProcessor",
            "processor_class": "Qwen3VLProcessor",
        },
    },
    {
        "depth": 3,
        "hidden_size": 48,
        "intermediate_size": 88,
        "num_heads": 4,
        "patch_size": 4,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [],
    },
)
_SMOLVLM = _Family(
    {"image_token_id": "<image>"},
    [
        "<fake_token_around_image>",
        "<global-img>",
        "<end_of_utterance>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    {"chat_template": _SMOLVLM_TEMPLATE, "eos_token": "<end_of_utterance>"},
    {
        "preprocessor_config.json": _HALVES
        | {
            "size": {"longest_edge": 64},  # up to four tiles of 16 tokens, and the whole
            "max_image_size": {"longest_edge": 32},
            "do_image_splitting": True,
            "resample": 1,
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
        },
        "processor_config.json": {"image_seq_len": 16, "processor_class": "Idefics3Processor"},
    },
    {
        "num_hidden_layers": 2,
        "hidden_size": 40,
        "intermediate_size": 88,
        "num_attention_heads": 4,
        "image_size": 32,
        "patch_size": 4,
    },
)
_GEMMA_MARKERS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
_GEMMA = _Family(
    {f"{name}_id": token for name, token in _GEMMA_MARKERS.items()},
    ["<bos>", "<|turn>", "<turn|>"],
    {"chat_template": _GEMMA_TEMPLATE, "bos_token": "<bos>", "eos_token": "<turn|>", **_GEMMA_MARKERS},
    {
        "processor_config.json": {
            "image_processor": {
                "patch_size": 4,
                "pooling_kernel_size": 3,
                "max_soft_tokens": 70,
                "image_processor_type": "Gemma4ImageProcessor",
            },
            "processor_class": "Gemma4Processor",
        }
    },
    {
        "num_hidden_layers": 2,
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "patch_size": 4,
        "position_embedding_size": 256,
    },
)
_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
_MROPE = {
    "num_hidden_layers": 3,
    "rope_theta": 5000,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 3, 3]},
}
_BIDIRECTIONAL = {"use_bidirectional_attention": "vision"}
_SLOW_ROPE = {"rope_parameters": tiny_qwen.KINDS["qwen3_5"]["rope_parameters"] | {"rope_theta": 500}}
# The architecture, the family, the language model's kind, and what is changed there and in the tower.
KINDS = {
    "smolvlm": ("Idefics3", _SMOLVLM, "llama", {}, {}),
    "qwen3_5": ("Qwen3_5", _QWEN, "qwen3_5", _SLOW_ROPE, {}),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN, "qwen3_5_moe", _SLOW_ROPE, {}),
    "qwen3_vl": ("Qwen3VL", _QWEN, "qwen3", _MROPE, _DEEPSTACK),
    "qwen3_vl_moe": ("Qwen3VLMoe", _QWEN, "qwen3_moe", _MROPE, _DEEPSTACK),
    "gemma4": ("Gemma4", _GEMMA, "gemma4", _BIDIRECTIONAL, {"standardize": True}),
    "gemma4_e2b": ("Gemma4", _GEMMA, "gemma4_e2b", {}, {"use_clipped_linears": True}),
}


def write_tiny_vision(folder, kind, *, dtype="float32", seed=0, tower=None, **text_overrides) -> Path:
    """Write a model of one of `KINDS`, and return the folder. `tower` overrides keys of `vision_config`."""
    architecture, family, text_kind, text, own_tower = KINDS[kind]
    text = {"vocab_size": 352, "max_position_embeddings": 2048} | text | text_overrides
    folder = write_tiny(folder, text_kind, dtype=dtype, seed=seed, experts="published", **text)
    config = _nested(json.loads((folder / "config.json").read_text()), kind, dtype)
    config |= _extend_tokenizer(folder, family)
    config["architectures"] = [f"{architecture}ForConditionalGeneration"]
    config["vision_config"] = family.tower | own_tower | (tower or {})
    if family is _QWEN:
        config["vision_config"]["out_hidden_size"] = config["text_config"]["hidden_size"]
    tensors = _language_tensors(load_file(folder / "model.safetensors"), kind)
    generator = torch.Generator().manual_seed(seed + 1)
    with torch.device("meta"):
        built = tiny_families.build(config).state_dict()
    for name in (name for name in built if name.startswith(TOWER_PREFIXES)):
        tensors[name] = _noise(name, built[name].shape, generator).to(getattr(torch, dtype))
    write_weights(folder, tensors, 1)
    for name, content in (family.files | {"config.json": config}).items():
        (folder / name).write_text(json.dumps(content, indent=2))
    return folder


def _nested(text, kind, dtype):
    if "text_config" in text:
        return text
    model_type = {"smolvlm": "idefics3", "gemma4_e2b": "gemma4"}.get(kind, kind)
    del text["architectures"]
    outer = {"model_type": model_type, "dtype": dtype, "tie_word_embeddings": text["tie_word_embeddings"]}
    if kind == "smolvlm":
        return outer | {"text_config": text, "scale_factor": 2}
    return outer | {"text_config": text | {"model_type": f"{model_type}_text"}}


def _extend_tokenizer(folder, family):
    """Return the ids for config.json. Two newlines are one token, as in the real vocabularies."""
    raw = json.loads((folder / "tokenizer.json").read_text())
    raw["model"]["vocab"]["ĊĊ"] = len(raw["model"]["vocab"])
    raw["model"]["merges"].append(["Ċ", "Ċ"])
    tokenizer = Tokenizer.from_str(json.dumps(raw))
    tokenizer.add_special_tokens([*family.tokens.values(), *family.more_tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | family.tokenizer
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    end = tokenizer.token_to_id(settings["eos_token"])
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return {key: tokenizer.token_to_id(token) for key, token in family.tokens.items()}


def _language_tensors(tensors, kind):
    if kind.startswith("qwen3_5"):
        return {name: one for name, one in tensors.items() if not name.startswith(TOWER_PREFIXES)}
    if kind == "qwen3_vl_moe":  # its experts are published fused, as [experts, in_features, out_features]
        tiny_qwen.fuse_experts(tensors, range(len(tensors)))
        tensors = {name: one.mT.contiguous() if one.ndim == 3 else one for name, one in tensors.items()}
    root = "model.text_model." if kind == "smolvlm" else "model.language_model."
    return {name.replace("model.", root, 1): one for name, one in tensors.items()}


def _noise(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith(("_min", "_max")):  # so that they clip
        return (1.5 + 0.2 * noise) * (1 if name.endswith("_max") else -1)
    if name.endswith("bias") or "pos" in name.replace("post", ""):
        return (3 if name.endswith("std_bias") else 0.3) * noise
    if len(shape) == 1:
        return (0.4 if name.endswith("q_norm.weight") else 1) * (1 + 0.2 * noise)
    return 1.2 * noise / shape[1:].numel() ** 0.5


def draw_pixels(seed, height, width, frames=1):
    """One span's pixels."""
    return np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)


class Prompt(NamedTuple):
    tokens: list[int]
    spans: tuple[MediaSpan, ...]
    pixels: dict[bytes, bytes]


def make_prompt(folder, *parts) -> Prompt:
    """Each part is a list of tokens, or one span's pixels. A token must stand between two spans."""
    vision, tokens, spans, pixels = read_model(Path(folder))[0].vision, [], [], {}
    for part in parts:
        if isinstance(part, np.ndarray):
            frames, height, width, _ = part.shape
            length = (height // vision.token_size) * (width // vision.token_size)
            digest = sha256(repr(part.shape).encode() + part.tobytes()).digest()
            spans.append(MediaSpan(len(tokens), length, digest, frames, height, width))
            pixels[digest] = part.tobytes()
            part = [vision.video_token if frames > 1 else vision.image_token] * length
        tokens += part
    return Prompt(tokens, tuple(spans), pixels)


def draw_prompt(folder, seed=0, spans=2) -> Prompt:
    """Text and spans in turn. A span has 16 tokens on SmolVLM, and else 24 and 15 in turn."""
    vision, generator = read_model(Path(folder))[0].vision, np.random.default_rng(seed)
    grids = [(4, 4)] if vision.processor == "smolvlm" else [(4, 6), (5, 3)]
    parts = [generator.integers(10, 256, 5).tolist()]
    for index in range(spans):
        height, width = (side * vision.token_size for side in grids[index % len(grids)])
        parts += [draw_pixels([seed, index], height, width), generator.integers(10, 256, 7).tolist()]
    return make_prompt(folder, *parts)
