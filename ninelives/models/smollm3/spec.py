"""Reads the configuration of SmolLM3."""

import msgspec

from ninelives.errors import StartupError
from ninelives.models.llama.layout import LlamaLayout
from ninelives.models.llama.spec import KEYS, read_llama
from ninelives.models.registry import Config, Family, Fields
from ninelives.models.windows import read_windows


class Extras(msgspec.Struct, frozen=True):
    no_rope_layers: tuple[int, ...]  # despite its name, 1 marks a layer that rotates


def read_smollm3(config: Config) -> Fields:
    extras, layers = msgspec.convert(config, Extras), config["num_hidden_layers"]
    if (count := len(extras.no_rope_layers)) < layers:
        raise StartupError(f"no_rope_layers has {count} entries; give one for each of the {layers} layers.")
    return read_llama(config) | read_windows(config) | {"extras": extras}


FAMILY = Family(
    {"SmolLM3ForCausalLM": read_smollm3}, LlamaLayout, (*KEYS, "no_rope_layers", "no_rope_layer_interval")
)
