"""The room that a worker keeps for LoRA adapters."""

import re

import msgspec

from ninelives.specs.model import Dtype

EMBEDDING, HEAD = "embed_tokens", "lm_head"

# Checkpoints and adapters each put the decoder under one of these, and not always under the same.
_ROOT = re.compile(r"(model\.)?((language|text)_model\.)?(model\.)?")


class LoraSpec(msgspec.Struct, frozen=True, kw_only=True):
    slots: int  # adapters on the device at once
    rank: int  # the largest
    dtype: Dtype
    targets: tuple[str, ...] = ()  # the last words of the modules that have room; empty for all


def without_root(module: str) -> str:
    """A module's name within the decoder, such as `layers.0.mlp.up_proj`."""
    return _ROOT.sub("", module, count=1)
