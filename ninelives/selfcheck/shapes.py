"""A model's distinct projections, found by loading it. Their weights are made up, and drawn only if used."""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels.interface import Kernels
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.reference import ReferenceKernels
from ninelives.models.manifest import manifest
from ninelives.selfcheck.noise import noise
from ninelives.specs.model import Activation, AttentionSpec, Dtype, ExpertsSpec, ModelSpec, RecurrentSpec
from ninelives.specs.vision import is_in_tower
from ninelives.specs.worker import WorkerSpec
from ninelives.weights.quantised import Quantised, Weight
from ninelives.weights.stored import Stored

VOCABULARY_PERIOD = 2048  # a longer vocabulary is cut by whole periods, which keeps its ragged end
_KEPT_SPECS = 16
_Group = TypeVar("_Group", AttentionSpec, RecurrentSpec, ExpertsSpec)


class Call(NamedTuple):
    """The arguments of one call of `Kernels.linear`, `glu` or `experts`."""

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
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Any:
        optional = (routing.bias is None, routing.gains is None, biases is None)
        signatures = (
            *map(_signature, experts[0]),
            routing._replace(bias=None, gains=None),
            activation,
            optional,
        )
        return self._once(Call("experts", experts, (routing, activation, first, biases)), signatures)

    def _once(self, call: Call, signatures: Hashable) -> Any:
        if (key := (call.method, signatures)) not in self._loaded:
            self._loaded[key] = self._load(call)
        self.uses.append(self._loaded[key])
        return self._loaded[key]


@functools.cache
def reference(fp8_from: Dtype | None = None, int8_input_bits: int = 0) -> Kernels[Any]:
    """The kernels are cached, because opening them sets torch's number of threads."""
    return ReferenceKernels(fp8_from, int8_input_bits)


def shallow(model: ModelSpec) -> ModelSpec:
    """Keep the layers up to the first of each kind. One whose tensors have other types is another kind."""
    groups = [*(one.layers for one in model.other_attention), model.recurrent.layers, model.experts.layers]
    groups.append(tuple(layer for layer, _ in model.shared_kv))
    tensors = defaultdict[int, set[Hashable]](set)
    for tensor in manifest(model):
        if (
            tensor.held_bytes
            and not is_in_tower(tensor.name)
            and (found := re.search(r"\.(\d+)\.(.*)", tensor.name))
        ):
            tensors[int(found[1])].add((found[2], tensor.shape, tensor.dtype))
    kinds = [[tensors[layer], *(layer in group for group in groups)] for layer in range(model.num_layers)]
    num_layers = 1 + max(map(kinds.index, kinds))

    def cut(group: _Group) -> _Group:
        return replace(group, layers=tuple(at for at in group.layers if at < num_layers))

    return replace(
        model,
        num_layers=num_layers,
        other_attention=tuple(map(cut, model.other_attention)),
        shared_kv=tuple(pair for pair in model.shared_kv if pair[0] < num_layers),
        recurrent=cut(model.recurrent),
        experts=cut(model.experts),
    )


@functools.lru_cache(_KEPT_SPECS)
def distinct_calls(spec: WorkerSpec, *, cuts_vocabulary: bool = True) -> tuple[Call, ...]:
    """Without `cuts_vocabulary`, a table that is only looked up is left out, as it may take gigabytes."""
    # A width may depend on the number of layers, and only layers of experts are slow to list.
    model = shallow(spec.model) if spec.model.experts.layers else spec.model
    calls, period = list[Call](), VOCABULARY_PERIOD * spec.ranks
    if cuts_vocabulary:
        model = replace(model, vocab_size=min(model.vocab_size, period + model.vocab_size % period))

    def note(call: Call) -> object:
        if call.method == "experts":
            calls.append(_with_sensitive_values(call))
        elif cuts_vocabulary or not _is_second_table(call, spec):
            calls.append(call)
        return SimpleNamespace(lookup=None)  # the model is never run

    kernels = cast(Kernels[Any], Distinct(reference(), note))
    dummy = replace(spec, model=model, load_format="dummy")
    load_model(dummy, kernels, lambda done, total: None, sys.maxsize, alone=True)
    return tuple(calls)


def input_group(spec: WorkerSpec, *, of_experts: bool = False) -> int:
    """The inputs that share a scale on a chip with FP8 arithmetic, or 0 if all stay unquantised."""
    calls = [call for call in distinct_calls(spec) if call.method == "experts" or not of_experts]
    weights = [
        one for call in calls for one in (call.weights[0] if call.method == "experts" else call.weights)
    ]
    return max((one.input_group for one in weights if isinstance(one, Quantised)), default=0)


def _is_second_table(call: Call, spec: WorkerSpec) -> bool:
    rows, width = call.weights[0].shape
    return bool(rows == spec.share.vocab.size > VOCABULARY_PERIOD and width != spec.model.hidden_size)


def _with_sensitive_values(call: Call) -> Call:
    """Make each vector large enough that a mistake shows, and the router's bias too small to decide alone."""
    routing, activation, first, biases = call.others
    if routing.bias is not None:
        count = len(routing.bias)
        routing = routing._replace(
            bias=noise(count, spread=0.1 if routing.scoring == "sigmoid" else 1 / count)
        )
    if routing.gains is not None:
        routing = routing._replace(gains=routing.gains * (1 + noise(len(routing.gains), seed=1, spread=0.25)))
    if biases:
        biases = ExpertBiases(*(noise(*one.shape, seed=at, spread=2) for at, one in enumerate(biases)))
    return call._replace(others=(routing, activation, first, biases))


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
