"""Reads which layers of a model attend through a sliding window."""

from ninelives.errors import StartupError
from ninelives.models.registry import Config, Fields

FULL, SLIDING = "full_attention", "sliding_attention"


def layer_types(config: Config) -> list[str]:
    kinds: list[str] = config["layer_types"]
    if len(kinds) != config["num_hidden_layers"] or set(kinds) - {FULL, SLIDING}:
        raise StartupError(f"layer_types must give {FULL} or {SLIDING} for every layer.")
    if SLIDING in kinds and not config["sliding_window"]:
        raise StartupError(f"layer_types has {SLIDING}, so sliding_window must be above 0.")
    return kinds


def read_one_window(config: Config) -> Fields:
    """Read the window of an architecture in which every layer has the same one, or none."""
    return {"window": config.get("sliding_window") or 0}


def read_windows(config: Config, **full_heads: int) -> Fields:
    """Read the windows from `layer_types`. `full_heads` overrides the shapes of the full-attention layers."""
    kinds = layer_types(config)
    if SLIDING not in kinds:
        return dict(full_heads)
    full = {
        "layers": [index for index, kind in enumerate(kinds) if kind == FULL],
        "num_heads": config["num_attention_heads"],
        "num_kv_heads": config["num_key_value_heads"],
        "head_dim": config["head_dim"],
    }
    return read_one_window(config) | {"other_attention": [full | full_heads] if FULL in kinds else []}
