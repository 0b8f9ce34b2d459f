"""The forward files: one module a family, in maths over the kernel interface.

Each has the name of its spec in `specs/families`. Its `MODEL` is the class that loads and runs the model.
"""

import importlib

from ninelives.gpu.kernels.interface import T
from ninelives.gpu.models.interface import Model
from ninelives.gpu.weights.loader import Loader
from ninelives.specs.model import ModelSpec


def build_model(spec: ModelSpec, load: Loader[T]) -> Model[T]:
    model: Model[T] = importlib.import_module(f"{__name__}.{spec.family}").MODEL(spec, load)
    return model
