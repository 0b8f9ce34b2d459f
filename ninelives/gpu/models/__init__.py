"""The model families: one forward file each, in maths over the kernel interface."""

from collections.abc import Callable
from typing import Any

from ninelives.gpu.models.interface import Model
from ninelives.gpu.models.llama import Llama
from ninelives.gpu.models.qwen3 import Qwen3
from ninelives.gpu.weights.loader import Loader
from ninelives.specs.model import ModelSpec

FAMILIES: dict[str, Callable[[ModelSpec, Loader[Any]], Model[Any]]] = {"llama": Llama, "qwen3": Qwen3}
