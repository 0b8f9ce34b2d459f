"""Reads the sizes of a model's pictures and frames from its processor's files and --mm-processor-kwargs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ninelives.config.files import read_config, read_json
from ninelives.config.findings import Findings
from ninelives.config.overrides import override
from ninelives.config.settings import EngineSettings
from ninelives.specs.media import Gemma4Images, QwenImages, QwenVideos, SmolVlmImages
from ninelives.specs.vision import VisionSpec

FLAG = "--mm-processor-kwargs"

_Sizes = TypeVar("_Sizes", bound=msgspec.Struct)
_Keys = dict[str, Any]

# The keys that are honoured, by processor and by the group of the flag that they may also stand in.
_KEYS: dict[str, dict[str, tuple[str, ...]]] = {
    "qwen": {
        "images_kwargs": ("size", "min_pixels", "max_pixels", "resample"),
        "videos_kwargs": (
            "size", "fps", "num_frames", "min_frames", "max_frames", "cap_pixels_per_frame",
            "max_video_tokens", "resample",
        ),
    },
    "smolvlm": {"images_kwargs": ("size", "do_image_splitting", "resample")},
    "gemma4": {"images_kwargs": ("max_soft_tokens", "resample")},
}  # fmt: skip
_EDGES = {
    "qwen": {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"},
    "smolvlm": {"longest_edge": "longest_edge"},
}


def read_processor_files(folder: Path) -> dict[str, _Keys]:
    """Each group's keys, from the file in which transformers would look first. All may be missing."""

    def read(name: str) -> _Keys:
        return read_json(folder / name) if (folder / name).exists() else {}

    whole, images = read("processor_config.json"), read("preprocessor_config.json")
    groups = {
        "images_kwargs": whole.get("image_processor") or images,
        "videos_kwargs": whole.get("video_processor") or read("video_preprocessor_config.json") or images,
    }
    return {name: keys for name, keys in groups.items() if keys and isinstance(keys, dict)}


def resolve_sizes(
    folder: Path, vision: VisionSpec, settings: EngineSettings, findings: Findings
) -> tuple[QwenImages | SmolVlmImages | Gemma4Images | None, QwenVideos | None]:
    """What the files leave out is as in the family's published models. None comes with a problem."""
    files = read_processor_files(folder)
    tile_size = _tile_size(folder, settings) if vision.processor == "smolvlm" else 0
    fixed = _fixed_keys(vision, tile_size)
    given = _flag_groups(vision, settings.mm_processor_kwargs or {}, fixed, findings)

    def read(group: str, kind: type[_Sizes], **defaults: int) -> _Sizes | None:
        own = files.get(group, {})
        _check_fixed(own, fixed, findings)
        values: _Keys = defaults | _sizes(own, vision, group) | _sizes(given[group], vision, group)
        if "fps" in given[group] and "num_frames" not in given[group]:
            values.pop("num_frames", None)
        return findings.read_keys(f"The processor's files with {FLAG}", values, kind)

    if vision.processor == "smolvlm":
        return read("images_kwargs", SmolVlmImages, tile_size=tile_size, longest_edge=4 * tile_size), None
    if vision.processor == "gemma4":
        return read("images_kwargs", Gemma4Images), None
    videos = None if vision.video_token is None else read("videos_kwargs", QwenVideos)
    return read("images_kwargs", QwenImages), videos


def _tile_size(folder: Path, settings: EngineSettings) -> int:
    """SmolVLM's tower has a position for each patch of one square."""
    config = override(read_config(folder), settings.hf_overrides or {})
    size: int = (config.get("vision_config") or {}).get("image_size", 224)
    return size


def _fixed_keys(vision: VisionSpec, tile_size: int) -> _Keys:
    """What the towers take for granted, as they scale the 8-bit pixels and cut the patches themselves."""
    common = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
    if vision.processor == "gemma4":
        own = {"do_normalize": False, "pooling_kernel_size": vision.merge_size}
        return common | own | {"patch_size": vision.patch_size}
    common |= {"do_normalize": True}
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if vision.processor == "smolvlm":
        return common | halves | {"max_image_size": {"longest_edge": tile_size}}
    patches = {"patch_size": vision.patch_size, "temporal_patch_size": vision.frames_per_patch}
    return common | halves | patches | {"merge_size": vision.merge_size, "do_sample_frames": True}


def _is_same(value: object, needed: object) -> bool:
    if isinstance(value, float) and isinstance(needed, float):
        return math.isclose(value, needed, rel_tol=1e-6)
    return value == needed


def _check_fixed(own: _Keys, fixed: _Keys, findings: Findings) -> None:
    for key, needed in fixed.items():
        if own.get(key) is not None and not _is_same(own[key], needed):
            problem = (
                f"The processor's files set {key} to {own[key]!r:.80}, and the tower needs {needed}; "
                "--language-model-only serves its text alone."
            )
            findings.problems += [problem] if problem not in findings.problems else []


def _flag_groups(
    vision: VisionSpec, given: Mapping[str, Any], fixed: _Keys, findings: Findings
) -> dict[str, _Keys]:
    """As in transformers, a key at the top goes to each group that has it, and a group's own key wins."""
    known, edges = _KEYS[vision.processor], _EDGES.get(vision.processor, {})
    nested = {name: given[name] for name in known if isinstance(given.get(name), dict)}
    top = {key: value for key, value in given.items() if key not in nested}
    every = list(dict.fromkeys(key for keys in known.values() for key in keys))
    levels = [("", top, every), *((f"{name}.", keys, list(known[name])) for name, keys in nested.items())]
    strays = []
    for prefix, values, keys in levels:
        for key, value in values.items():
            if key == "size" and key in keys:
                inner = value if isinstance(value, dict) else [f"{value!r:.40}"]
                strays += [f"{prefix}size.{edge}" for edge in inner if edge not in edges]
            elif key not in keys and not (key in fixed and _is_same(value, fixed[key])):
                strays.append(prefix + key)
    if strays:
        shown = [f"size.{edge}" for edge in edges] + [key for key in every if key != "size"]
        findings.problems.append(
            f"{FLAG} cannot honour {', '.join(strays)}; this model takes {', '.join(shown)}."
        )
    return {name: top | nested.get(name, {}) for name in known}


def _sizes(values: _Keys, vision: VisionSpec, group: str) -> _Keys:
    """The honoured keys, with `size` taken apart. `min_pixels` and `max_pixels` win over it."""
    own = {key: values[key] for key in _KEYS[vision.processor][group] if values.get(key) is not None}
    size, edges = own.pop("size", None), _EDGES.get(vision.processor, {})
    size = size if isinstance(size, dict) else {}
    return {name: size[edge] for edge, name in edges.items() if size.get(edge) is not None} | own
