"""The model families. Each module here is the spec of one, and is found by the `FAMILY` that it defines.

A family's forward file is the module of the same name in `gpu/models`. docs/models.md has the recipe.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ninelives.specs.layout import Layout

Config = Mapping[str, Any]
"""The language model's keys of config.json, with transformers' defaults."""
Fields = dict[str, Any]
"""Of a `ModelSpec`, where they differ from the defaults. `extras` may be any msgspec struct."""


class Family(NamedTuple):
    architectures: Mapping[str, Callable[[Config], Fields]]  # by their names in config.json
    layout: type[Layout] = Layout


@functools.cache
def families() -> Mapping[str, Family]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names}
