"""Lays `--hf-overrides` over a config.json."""

from collections.abc import Iterator, Mapping
from typing import Any

from ninelives.errors import StartupError

Config = dict[str, Any]

_OUTER_KEYS = ("text_config", "vision_config", "quantization_config", "architectures", "tie_word_embeddings")
_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # before transformers 5, and since
_UNSCALED_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def override(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Objects are merged. In a vision-language file, the language model's keys need no `text_config`."""
    if not isinstance(config.get("text_config"), dict):
        return _with_rope(config, overrides)
    inner = {key: value for key, value in overrides.items() if key not in (*config, *_OUTER_KEYS)}
    outer = {key: value for key, value in overrides.items() if key not in inner}
    text = _with_rope(config["text_config"], inner | _object("text_config", outer.pop("text_config", None)))
    return _merged(config, outer) | {"text_config": text}


def omissions(overrides: Mapping[str, Any]) -> Iterator[tuple[str, Config]]:
    """Each dotted key, with the overrides as they would be without it."""
    for key, value in overrides.items():
        rest = {name: other for name, other in overrides.items() if name != key}
        if not (isinstance(value, dict) and value):
            yield key, rest
            continue
        for inner, left in omissions(value):
            yield f"{key}.{inner}", rest | ({key: left} if left else {})


def _with_rope(config: Config, overrides: Mapping[str, Any]) -> Config:
    """transformers lets one spelling of the rope hide the other, and then loses the model's theta."""
    plain = {key: value for key, value in overrides.items() if key not in _ROPE_KEYS}
    if plain == overrides and "rope_theta" not in overrides:
        return _merged(config, plain)
    rope = _rope(next((config[key] for key in _ROPE_KEYS if config.get(key)), {}))
    for key in (key for key in _ROPE_KEYS if key in overrides):
        given = _rope(_object(key, overrides[key]))
        if not given or "rope_type" in given:  # a new kind of scaling inherits nothing from the old
            rope = {name: rope[name] for name in _UNSCALED_ROPE_KEYS if name in rope}
        rope |= given
    if "rope_theta" in overrides:
        rope["rope_theta"] = overrides["rope_theta"]
    kept = {key: value for key, value in config.items() if key not in _ROPE_KEYS}
    return _merged(kept, plain) | {"rope_parameters": {"rope_type": "default"} | rope}


def _rope(values: Config) -> Config:
    return {"rope_type" if key == "type" else key: value for key, value in values.items()}


def _object(key: str, value: object) -> Config:
    if value is not None and not isinstance(value, dict):
        raise StartupError(f"{key} in --hf-overrides must be an object, and is {value!r:.40}.")
    return value or {}


def _merged(base: Config, overrides: Mapping[str, Any]) -> Config:
    merged = dict(base)
    for key, value in overrides.items():
        are_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if are_objects else value
    return merged
