"""Gives a model's projections room for LoRA adapters. The loader calls it, so no family knows of them."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple

import numpy as np
from msgspec.structs import replace

from ninelives.kernels.batch import Array
from ninelives.kernels.interface import Kernels, T
from ninelives.kernels.lora import Lora, LoraShape
from ninelives.kernels.projections import Glu, Linear
from ninelives.messages.adapters import Factors
from ninelives.models.manifest import manifest
from ninelives.specs.lora import EMBEDDING, HEAD, LoraSpec, without_root
from ninelives.specs.model import DTYPE_BYTES, ModelSpec
from ninelives.specs.sharding import Cut, Share
from ninelives.specs.tensors import EACH_EXPERT
from ninelives.weights.slices import Outputs, runs_of
from ninelives.weights.stored import CARRIERS

_DECODER = re.compile(r"layers\.\d+\..*|embed_tokens|per_layer_model_projection|lm_head")


def adaptable_modules(
    spec: ModelSpec, lora: LoraSpec, share: Share | None = None
) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each module that an adapter may change, by its name within the decoder.

    They are the embedding, the head, and every projection but those of routed experts.
    """
    modules = {}
    for tensor in manifest(replace(spec, quant=None, load_as=None), share):
        name = without_root(tensor.name.removesuffix(".weight"))
        is_matrix = len(tensor.shape) == 2 and tensor.name.endswith(".weight") and tensor.held_bytes
        if is_matrix and _DECODER.fullmatch(name) and EACH_EXPERT not in name:
            modules[name] = tensor.shape[0], tensor.shape[1]
    if EMBEDDING in modules:
        modules.setdefault(HEAD, modules[EMBEDDING])
        modules[EMBEDDING] = spec.hidden_size, spec.vocab_size
    targets = lora.targets
    return {name: shape for name, shape in modules.items() if not targets or name.split(".")[-1] in targets}


def adapter_bytes(spec: ModelSpec, lora: LoraSpec, share: Share | None = None) -> int:
    """Return the size of the largest possible adapter, or of a rank's share of it."""
    return lora.rank * DTYPE_BYTES[lora.dtype] * sum(map(sum, adaptable_modules(spec, lora, share).values()))


def slots_bytes(spec: ModelSpec, lora: LoraSpec | None, share: Share) -> int:
    return lora.slots * adapter_bytes(spec, lora, share) if lora else 0


class _Place(NamedTuple):
    """Where a module's factors go, and this rank's runs of them."""

    lora: Lora[Any]
    part: int
    outputs: list[Cut]
    inputs: Cut


class LoraLayers(Generic[T]):
    """A projection adds its rows' factors only within `applied`, and otherwise is its base's own call."""

    def __init__(self, spec: ModelSpec, lora: LoraSpec, kernels: Kernels[T]) -> None:
        self.slots: Array | None = None
        self.modules = adaptable_modules(spec, lora)
        self._lora = lora
        self._kernels = kernels
        self._projections: list[Lora[T]] = []
        self._places: dict[str, _Place] = {}

    @contextmanager
    def applied(self, slots: Array) -> Iterator[None]:
        """`slots` has one for each row of the calls within, or -1."""
        self.slots = slots
        try:
            yield
        finally:
            self.slots = None

    def linear(self, base: Linear[T], sizes: Mapping[str, Outputs], in_features: int | Cut) -> Linear[T]:
        lora = self._reserve(sizes, in_features)
        return _AdaptedLinear(self, base, lora) if lora else base

    def glu(self, base: Glu[T], sizes: Mapping[str, Outputs], in_features: int) -> Glu[T]:
        lora = self._reserve(sizes, in_features)
        return _Adapted(self, base, lora) if lora else base

    def embedding(self, base: Callable[[T], T], name: str, width: int, vocab: int) -> Callable[[T], T]:
        """`base` gives whole rows, so every rank holds all of the factors."""
        if not (lora := self._reserve({name: width}, vocab)):
            return base
        return lambda ids: base(ids) if self.slots is None else lora.lookup(ids, self.slots, base(ids))

    def clear(self, slot: int) -> None:
        for lora in self._projections:
            lora.clear(slot)

    def write(self, slot: int, factors: Factors) -> None:
        """B A x is linear in x, so a rank with some of the inputs gives its part of the sum."""
        lora, part, outputs, inputs = self._places[factors.module]
        carrier = CARRIERS[self._lora.dtype]
        a = np.frombuffer(factors.a, carrier).reshape(factors.rank, inputs.whole)
        b = np.frombuffer(factors.b, carrier).reshape(outputs[0].whole, factors.rank)
        own_b = np.concatenate([b[run.start : run.stop] for run in outputs])
        lora.write(slot, part, a[:, inputs.start : inputs.stop], own_b, factors.scale)

    def _reserve(self, sizes: Mapping[str, Outputs], in_features: int | Cut) -> Lora[T] | None:
        runs = {without_root(name): runs_of(rows) for name, rows in sizes.items()}
        if self.modules.keys().isdisjoint(runs):
            return None
        (inputs,) = runs_of(in_features)
        spec = self._lora
        parts = tuple(sum(run.size for run in outputs) for outputs in runs.values())
        lora = self._kernels.lora(LoraShape(inputs.size, parts, spec.slots, spec.rank, spec.dtype))
        self._projections.append(lora)
        for part, (name, outputs) in enumerate(runs.items()):
            self._places[name] = _Place(lora, part, outputs, inputs)
        return lora


class _Adapted(Generic[T]):
    """The factors' product joins the base's as its `add`, so a row with no adapter keeps its bits."""

    def __init__(self, layers: LoraLayers[T], base: Glu[T], lora: Lora[T]) -> None:
        self._layers, self._base, self._lora = layers, base, lora

    def __call__(self, x: T, add: T | None = None) -> T:
        slots = self._layers.slots
        return self._base(x, add if slots is None else self._lora(x, slots, add))


class _AdaptedLinear(_Adapted[T]):
    def __init__(self, layers: LoraLayers[T], base: Linear[T], lora: Lora[T]) -> None:
        super().__init__(layers, base, lora)
        self._lookup = base.lookup

    def lookup(self, tokens: T) -> T:
        return self._lookup(tokens)
