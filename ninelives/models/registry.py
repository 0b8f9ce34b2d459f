"""Finds the model families. Each is a folder beside this file, whose `spec.py` defines `FAMILY`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ninelives.models.layout import Layout
from ninelives.specs.model import ModelSpec
from ninelives.weights.checkpoint import Checkpoint, find_inner_tensors, find_tensors

TRANSFORMERS = "transformers"  # the family of every model that has no native one

Config = Mapping[str, Any]
"""The language model's keys of config.json, with transformers' defaults. `head_dim` is always set."""
Fields = dict[str, Any]
"""The fields of a `ModelSpec` that differ from the defaults. `extras` may be any msgspec struct."""


class Family(NamedTuple):
    architectures: Mapping[str, Callable[[Config], Fields]]  # by their names in config.json
    layout: type[Layout]
    # The keys of config.json, beyond the shared ones, that the family reads or knows to be harmless.
    keys: tuple[str, ...] = ()
    # Takes all of config.json and its language keys, and returns shared keys that it spells differently.
    shared_keys: Callable[[Config, Config], Config] = lambda whole, text: {}
    # Takes all of config.json and the language model's spec, and returns a `VisionSpec`'s fields, or None.
    read_tower: Callable[[Config, ModelSpec], Fields | None] = lambda whole, spec: None


@functools.cache
def families() -> Mapping[str, Family]:
    found = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = sorted(module.name for module in found if module.ispkg)
    return {name: importlib.import_module(f"{__package__}.{name}.spec").FAMILY for name in names}


def model_class(family: str) -> Any:
    """The class that loads and runs a family's model, from a `ModelSpec` and a `Loader`."""
    return importlib.import_module(f"{__package__}.{family}.forward").MODEL


def open_checkpoint(spec: ModelSpec, folder: Path) -> Checkpoint:
    """Read the headers, and give the tensors the names that the family's layout has for them."""
    if spec.pooling:
        own_name = families()[spec.family].layout.own_name
        tensors = {own_name(name): found for name, found in find_tensors(folder).items()}
        return Checkpoint(tensors | find_inner_tensors(folder, spec.pooling.folders))
    if spec.family != TRANSFORMERS:
        return Checkpoint.open(folder)
    renaming = importlib.import_module(f"{__package__}.{TRANSFORMERS}.checkpoint")  # it imports torch
    checkpoint: Checkpoint = renaming.open_checkpoint(spec, folder)
    return checkpoint
