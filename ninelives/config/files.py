"""Reads a model's configuration from its folder."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ninelives.config.generation import read_defaults, unread_defaults
from ninelives.config.overrides import omissions, override
from ninelives.config.pooling import backbone, pooling_task, with_pooling
from ninelives.config.settings import EngineSettings
from ninelives.errors import NotNative, StartupError, first_sentence
from ninelives.models.keys import check_keys, unread_keys
from ninelives.models.reading import is_native, read_spec, read_tower
from ninelives.models.transformers.spec import read_through_transformers
from ninelives.specs.model import ModelSpec
from ninelives.weights.formats import check_flag

# transformers imports its parts at their first use, and that fails when two threads do it at once.
TRANSFORMERS_LOCK = threading.Lock()


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path} is missing.") from None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return value


def read_config(folder: Path) -> dict[str, Any]:
    """Read config.json, with `quantization_config` at its top, wherever the checkpoint's writer put that."""
    config, modelopt = read_json(folder / "config.json"), folder / "hf_quant_config.json"
    older = config.pop("compression_config", None)  # compressed-tensors' first name for it
    text = config.get("text_config")
    nested = text.pop("quantization_config", None) if isinstance(text, dict) else None
    declared = config.get("quantization_config") or nested or older or {}
    if isinstance(declared, dict) and str(declared.get("quant_method", "modelopt")).startswith("modelopt"):
        if "quant_algo" not in declared and modelopt.exists():
            declared = read_json(modelopt)
        if "quant_algo" in declared or "quantization" in declared:
            declared = declared | {"quant_method": "modelopt"}
    return config | ({"quantization_config": declared} if declared else {})


def read_model(folder: Path, settings: EngineSettings | None = None) -> tuple[ModelSpec, dict[str, Any]]:
    """Return the model's spec, and its generation settings with every end-of-text id in `eos_token_id`."""
    settings = settings or EngineSettings()
    raw = override(read_config(folder), settings.hf_overrides or {})
    if task := pooling_task(folder, raw, settings):
        spec = _read_native(folder, backbone(raw, task, settings), settings)
        spec = with_pooling(spec, task, folder, raw, settings)
    else:
        spec = _read_spec(folder, raw, settings)
    if settings.quantization:
        check_flag(spec.quant, settings.quantization)
    return spec, _generation(folder, raw, settings)


def _read_spec(folder: Path, raw: dict[str, Any], settings: EngineSettings) -> ModelSpec:
    if is_native(raw, settings.model_impl):
        try:
            return _read_native(folder, raw, settings)
        except NotNative as error:
            if settings.model_impl == "vllm":
                raise StartupError(f"{error} Leave out --model-impl vllm.") from None
    return read_through_transformers(raw, is_forced=settings.model_impl == "transformers")


def _read_native(folder: Path, raw: dict[str, Any], settings: EngineSettings) -> ModelSpec:
    with TRANSFORMERS_LOCK:
        from transformers import AutoConfig

        try:
            config = AutoConfig.for_model(**raw).to_dict()
        except Exception as error:
            changed = " with --hf-overrides" if settings.hf_overrides else ""
            path = folder / "config.json"
            raise StartupError(f"{path}{changed} is not valid: {first_sentence(error)}.") from None
    spec = read_spec(config)
    check_keys(raw, spec)
    if settings.language_model_only or not raw.get("vision_config"):  # transformers would make one up
        return spec
    return replace(spec, vision=read_tower(config, spec))


def file_notices(folder: Path, spec: ModelSpec, settings: EngineSettings) -> list[str]:
    """Name the keys that nothing reads, and that are not known to be harmless."""
    own, chosen = _generation_files(folder, settings)
    unread = {
        "config.json": unread_keys(read_config(folder), spec),
        "generation_config.json": unread_defaults(
            (own or {}) if settings.generation_config == "auto" else chosen
        ),
    }
    return [
        f"These keys of {file} are unknown and have no effect, so answers may not be as its authors meant: "
        f"{', '.join(keys)}."
        for file, keys in unread.items()
        if keys
    ]


def override_notices(folder: Path, settings: EngineSettings) -> list[str]:
    """transformers takes any key, so only reading the model without one tells whether it counts."""
    if not settings.hf_overrides:
        return []
    whole, idle = read_model(folder, settings), []
    for key, rest in omissions(settings.hf_overrides):
        with suppress(StartupError):
            if read_model(folder, replace(settings, hf_overrides=rest)) == whole:
                idle.append(key)
    return [f"These keys of --hf-overrides change nothing: {', '.join(idle)}."] if idle else []


def _generation_files(folder: Path, settings: EngineSettings) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The model's generation_config.json if it has one, and the one that `--generation-config` names."""
    path, source = folder / "generation_config.json", settings.generation_config
    own = read_json(path) if path.exists() else None
    if source in ("auto", "vllm"):
        return own, {}
    elsewhere = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    return own, read_json(elsewhere if elsewhere.is_file() else elsewhere / path.name)


def _generation(folder: Path, raw: dict[str, Any], settings: EngineSettings) -> dict[str, Any]:
    """The end-of-text ids are the operator's, or else the model's, wherever the sampling defaults come from.

    As in vLLM, those of config.json count only if the model has no generation_config.json.
    """
    own, chosen = _generation_files(folder, settings)
    overrides = settings.override_generation_config or {}
    defaults = read_defaults((own or {}) if settings.generation_config == "auto" else chosen, overrides)
    named = [one for one in (overrides, chosen) if one.get("eos_token_id") is not None]
    sources = named[:1] or ([raw, raw.get("text_config") or {}] if own is None else [own])
    ends = [end for one in sources if (end := one.get("eos_token_id")) is not None]
    token_ids = [token for end in ends for token in (end if isinstance(end, list) else [end])]
    if strays := [token for token in token_ids if type(token) is not int]:
        raise StartupError(f"eos_token_id holds {strays[0]!r:.40}; give token ids, as integers.")
    return defaults | {
        "eos_token_id": token_ids,
        # The operator's is a cap, and the model's a default.
        "output_limit": (chosen | overrides).get("max_new_tokens"),
    }
