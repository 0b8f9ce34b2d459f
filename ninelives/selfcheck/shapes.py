"""A model's distinct projections, found by loading it. Their weights are made up, and drawn only if used."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels.interface import Kernels
from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.reference import ReferenceKernels
from ninelives.specs.model import Activation, Dtype, ModelSpec
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

VOCABULARY_PERIOD = 2048  # a longer vocabulary is cut by whole periods, which keeps its ragged end


class Call(NamedTuple):
    """One of `Kernels.linear`, `glu` and `experts`."""

    method: str
    weights: Sequence[Any]
    others: tuple[Any, ...]


class Distinct:
    """Kernels that load each shape once. Later layers of that shape get the first one's weights."""

    def __init__(self, kernels: Kernels[Any], load: Callable[[Call], Any]) -> None:
        self._kernels = kernels
        self._load = load
        self._loaded: dict[Hashable, Any] = {}
        self.uses: list[Any] = []  # what each call was given

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Any:
        return self._once(Call("linear", weights, (biases,)), (*map(_signature, weights), len(biases)))

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Any:
        signatures = (*map(_signature, weights), len(biases), activation)
        return self._once(Call("glu", weights, (biases, activation)), signatures)

    def experts(
        self, experts: Sequence[Expert], routing: Routing, activation: Activation, first: int = 0
    ) -> Any:
        signatures = (*map(_signature, experts[0]), routing, activation)
        return self._once(Call("experts", experts, (routing, activation, first)), signatures)

    def _once(self, call: Call, signatures: Hashable) -> Any:
        if (key := (call.method, signatures)) not in self._loaded:
            self._loaded[key] = self._load(call)
        self.uses.append(self._loaded[key])
        return self._loaded[key]


@functools.cache
def reference(fp8_from: Dtype | None = None) -> Kernels[Any]:
    """They are kept, since opening one sets torch's number of threads."""
    return ReferenceKernels(fp8_from)


def shallow(model: ModelSpec) -> ModelSpec:
    """Keep the layers up to the first of each kind."""
    kinds = [
        [layer in group.layers for group in (*model.cache_groups, model.experts)]
        for layer in range(model.num_layers)
    ]
    num_layers = 1 + max(map(kinds.index, kinds))
    return replace(
        model,
        num_layers=num_layers,
        recurrent=replace(
            model.recurrent, layers=tuple(at for at in model.recurrent.layers if at < num_layers)
        ),
        experts=replace(model.experts, layers=tuple(at for at in model.experts.layers if at < num_layers)),
    )


def distinct_calls(spec: WorkerSpec, *, cuts_vocabulary: bool = True) -> list[Call]:
    model, calls, period = shallow(spec.model), list[Call](), VOCABULARY_PERIOD * spec.ranks
    if cuts_vocabulary:
        model = replace(model, vocab_size=min(model.vocab_size, period + model.vocab_size % period))

    def note(call: Call) -> object:
        calls.append(call)
        return SimpleNamespace(lookup=None)  # the model is never run

    kernels = cast(Kernels[Any], Distinct(reference(), note))
    dummy = replace(spec, model=model, load_format="dummy")
    load_model(dummy, kernels, lambda done, total: None, sys.maxsize, alone=True)
    return calls


def _signature(weight: Weight) -> tuple[object, ...]:
    if isinstance(weight, Stored):
        return type(weight), weight.shape, weight.dtype
    optional = (weight.zeros is None, weight.g_idx is None)
    return (
        weight.code_type,
        weight.shape,
        weight.scales.shape,
        weight.scales.dtype,
        weight.group_size,
        weight.block_rows,
        weight.input_group,
        optional,
    )
