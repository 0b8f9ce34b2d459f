"""Reads a model's configuration from its folder."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ninelives.config.overrides import omissions, override
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.reading import check_architecture, read_spec
from ninelives.specs.model import ModelSpec
from ninelives.weights.formats import check_flag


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


def read_model(folder: Path, settings: EngineSettings | None = None) -> tuple[ModelSpec, dict[str, Any]]:
    """Return the model's spec, and its generation settings with every end-of-text id in `eos_token_id`."""
    settings = settings or EngineSettings()
    raw = override(read_json(folder / "config.json"), settings.hf_overrides or {})
    try:
        check_architecture(raw)
    except StartupError as error:
        if "auto_map" not in raw:
            raise
        raise StartupError(f"{error} Its own code is never run, even with --trust-remote-code.") from None

    from transformers import AutoConfig

    try:
        config = AutoConfig.for_model(**raw).to_dict()
    except Exception as error:
        changed = " with --hf-overrides" if settings.hf_overrides else ""
        raise StartupError(f"{folder / 'config.json'}{changed} is not valid: {first_line(error)}") from None
    spec = read_spec(config)
    if settings.quantization:
        check_flag(spec.quant, settings.quantization)
    return spec, _generation(folder, raw, settings)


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


def _generation(folder: Path, raw: dict[str, Any], settings: EngineSettings) -> dict[str, Any]:
    """The end-of-text ids are the model's, wherever the sampling defaults come from."""
    path, source = folder / "generation_config.json", settings.generation_config
    own = read_json(path) if path.exists() else {}
    chosen = dict(settings.override_generation_config or {})
    if source not in ("auto", "vllm"):
        elsewhere = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
        chosen = read_json(elsewhere if elsewhere.is_file() else elsewhere / path.name) | chosen
    defaults = (own if source == "auto" else {}) | chosen
    ends = [one.get("eos_token_id") for one in (raw, raw.get("text_config") or {}, own)]
    listed = [end if isinstance(end, list) else [end] for end in ends if end is not None]
    return defaults | {
        "eos_token_id": [token for tokens in listed for token in tokens],
        "output_limit": chosen.get("max_new_tokens"),  # the operator's is a cap, and the model's a default
    }


def first_line(error: Exception) -> str:
    """Another library's complaint, cut down to end one sentence of ours."""
    words = " ".join(str(error).split()) or type(error).__name__
    return words.split(". ")[0][:300].rstrip(".") + "."
