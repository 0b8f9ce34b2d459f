"""The scales that a checkpoint gives an attention layer's keys and values, for an FP8 cache."""

from collections.abc import Sequence

from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.layouts import read_positive
from ninelives.weights.stored import Stored

# Within the attention module. The first that is there counts.
_PLACES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "qkv_proj.{0}_scale", "{0}_proj.output_scale")
_SHARED = ("kv_scale", "attn.kv_scale")
# Queries and probabilities are never quantised here, and the cache's scales are symmetric.
_UNUSED = (
    *(place.format(part) for place in _PLACES for part in ("q", "prob")),
    *(place.format(part).replace("_scale", "_zero_point") for place in _PLACES for part in "qkv"),
    "prob_output_scale",
)


def take_kv_scales(checkpoint: Checkpoint, module: str) -> list[dict[str, Stored]]:
    """Take every such tensor of an attention module. Return those of the keys, then those of the values."""

    def take(suffixes: Sequence[str]) -> dict[str, Stored]:
        names = (f"{module}.{suffix}" for suffix in suffixes)
        return {name: checkpoint.take_flat(name) for name in names if checkpoint.has(name)}

    checkpoint.drop(*(f"{module}.{suffix}" for suffix in _UNUSED))
    shared = take(_SHARED)
    return [take([place.format(part) for place in _PLACES]) | shared for part in "kv"]


def kv_scale(found: dict[str, Stored]) -> float:
    """A layer's cache has one scale. Of one for each head, the largest clips none."""
    for name, stored in found.items():
        return float(read_positive(name, stored).max())
    return 1.0
