"""Gives a checkpoint's tensors the names and the layouts of the model's structure. Nothing is read.

transformers says which parameter each stored tensor belongs to. Projections and experts stay in their files,
in any format. Only what transformers must rearrange goes through its converters, as the loader reads it.
"""

import functools
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from ninelives.errors import StartupError
from ninelives.models.transformers import skeleton
from ninelives.models.transformers.structure import Experts, Structure
from ninelives.specs.model import ModelSpec
from ninelives.weights.checkpoint import Checkpoint, Found, find_tensors
from ninelives.weights.stored import CARRIERS, FLOAT_DTYPES, Stored

# Buffers that older versions saved, and heads for drafts.
_NEEDLESS = (r"\.inv_freq$", r"(^|\.)position_ids$", r"(attn|attention)\.(masked_)?bias$", r"(^|\.)mtp[._]")
_HELD_CONVERSIONS = 2  # the experts' two stacks are read in turn
_Entry = Found | Stored


def open_checkpoint(spec: ModelSpec, folder: Path) -> Checkpoint:
    """Raises StartupError."""
    found = find_tensors(folder)
    return Checkpoint(_Renamer(Structure.of(spec), found).tensors())


@dataclass(frozen=True, slots=True)
class _Converted(Stored):
    """Its offset is into the bytes that `convert` gives."""

    convert: Callable[[], NDArray[Any]]

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        octets = self.convert()[self.offset : self.offset + self.size_bytes]
        values = octets.view(CARRIERS[self.dtype]).reshape(self.shape)[rows]
        return values[:, columns].copy() if columns else values


class _Renamer:
    def __init__(self, structure: Structure, found: dict[str, Found]) -> None:
        self._structure, self._found = structure, found
        self._model = skeleton.build(skeleton.read_config(structure.config), torch.float32)
        self._state = self._model.state_dict()
        transforms = get_model_conversion_mapping(self._model)
        self._renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        self._by_pattern = {pattern: one for one in self._converters for pattern in one.source_patterns}
        self._matrices = {name: one for one in structure.matrices for name in one.parameters}
        self._stacks = {name: one for one in structure.experts for name in one.parameters}
        self._names = {name: one.parameters[0] for one in structure.plain for name in one.parameters}
        self._names |= {name: f"{one.name}.weight" for name, one in self._matrices.items()}
        self._names |= {one.bias: f"{one.name}.bias" for one in structure.matrices if one.bias}
        self._unused = {name for one in structure.unused for name in one.parameters}
        self._groups: dict[str, list[tuple[str, str]]] = defaultdict(list)  # stored names, with patterns
        self._lock = threading.Lock()  # threads may read ahead
        self._converted = functools.lru_cache(_HELD_CONVERSIONS)(self._convert)

    def tensors(self) -> dict[str, _Entry]:
        entries = [
            pair for name in sorted(self._found, key=loading.dot_natural_key) for pair in self._sort(name)
        ]
        entries += [pair for group in self._groups for pair in self._conversions(group)]
        tensors: dict[str, _Entry] = {}
        for name, entry in entries:
            first = tensors.setdefault(name, entry)
            if first is not entry and Checkpoint({"one": first, "other": entry}).differs("one", "other"):
                raise StartupError(
                    f"config.json ties {name} to another tensor, but in the checkpoint they differ; "
                    """to use both, give --hf-overrides '{"tie_word_embeddings": false}'."""
                )
        return tensors

    def _rename(self, name: str) -> tuple[str, str | None]:
        """Return the parameter, and the pattern of the converter that makes it, if one does."""
        prefix, state = self._model.base_model_prefix, self._state
        target, pattern = loading.rename_source_key(name, self._renamings, self._converters, prefix, state)
        return (name, None) if target not in state and name in state else (target, pattern)

    def _sort(self, name: str) -> Iterator[tuple[str, _Entry]]:
        """A format's tensors go where its module's weight would. The loader refuses what has no place."""
        found = self._found[name]
        target, pattern = self._rename(name)
        suffix = "weight"
        if target not in self._state:
            module, _, suffix = name.rpartition(".")
            stray, (target, pattern) = target, self._rename(f"{module}.weight")
            if self._needless.search(stray):
                return
            if target not in self._state:
                yield stray, found
                return
        if target in self._unused:
            return
        if pattern and (expert := self._expert_module(name, target, pattern)):
            yield f"{expert}.{suffix}", found
        elif pattern and suffix != "weight":
            raise StartupError(f"transformers rearranges the module of {name}, so it cannot be quantised.")
        elif pattern:
            self._groups[target].append((name, pattern))
        elif suffix == "weight":
            yield from self._place(target, found)
        else:
            yield f"{self._names.get(target, target).removesuffix('.weight')}.{suffix}", found

    @functools.cached_property
    def _needless(self) -> re.Pattern[str]:
        """Such patterns are loose, and are tried only on tensors that are no parameter."""
        buffers = {name.rpartition(".")[2] for name, _ in self._model.named_non_persistent_buffers()}
        own = self._model._keys_to_ignore_on_load_unexpected or ()
        towers = [name for name, one in self._model.named_modules() if isinstance(one, skeleton.AbsentTower)]
        patterns = [rf"\.{re.escape(name)}$" for name in buffers]
        patterns += [rf"(^|\.){re.escape(name.rpartition('.')[2])}\." for name in towers]
        return re.compile("|".join([*_NEEDLESS, *own, *patterns]))

    def _expert_module(self, name: str, target: str, pattern: str) -> str | None:
        """Return the module's name if the tensor is one expert's projection, which is only stacked."""
        experts, converter = self._stacks.get(target), self._by_pattern[pattern]
        steps = [(type(one), getattr(one, "dim", None)) for one in converter.operations]
        stacking = [(loading.MergeModulelist, 0), (loading.Concatenate, 1)]
        if not experts or experts.is_transposed or len(converter.target_patterns) > 1:
            return None
        parts = experts.parameters[target]
        if steps != stacking[: len(parts)] or len(converter.source_patterns) != len(parts):
            return None
        number = re.findall(r"\d+(?=\.)", re.sub(r"[a-z]\d+\.", "", name))[-1]
        return f"{experts.name}.{number}.{parts[converter.source_patterns.index(pattern)]}"

    def _place(self, parameter: str, entry: _Entry) -> Iterator[tuple[str, _Entry]]:
        matrix, shape = self._matrices.get(parameter), tuple(self._state[parameter].shape)
        if experts := self._stacks.get(parameter):
            yield from _unstack(experts, parameter, _taken(parameter, entry, shape))
        elif parameter not in self._names:  # it is empty, or no use to text
            return
        elif matrix and matrix.is_transposed:
            yield self._names[parameter], _taken(parameter, entry, shape).transposed()
        elif not shape:
            yield self._names[parameter], Checkpoint({parameter: entry}).take_flat(parameter)
        else:
            yield self._names[parameter], entry

    def _conversions(self, group: str) -> Iterator[tuple[str, _Entry]]:
        """A run on the meta device tells what the converter will give."""
        path = self._found[self._groups[group][0][0]].path
        try:
            results = self._run_converter(group, _hollow)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise StartupError(
                f"The checkpoint's tensors do not make {group} ({skeleton.describe_error(error)})."
            ) from None
        for parameter, tensor in results.items():
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            convert = functools.partial(self._octets, group, parameter)
            if parameter in self._state:
                yield from self._place(parameter, _Converted(path, 0, tuple(tensor.shape), dtype, convert))

    def _octets(self, group: str, parameter: str) -> NDArray[Any]:
        with self._lock:
            return self._converted(group)[parameter]

    def _convert(self, group: str) -> dict[str, NDArray[Any]]:
        results = self._run_converter(group, _loaded)
        return {name: one.contiguous().flatten().view(torch.uint8).numpy() for name, one in results.items()}

    def _run_converter(self, group: str, load: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
        members = self._groups[group]
        converter = deepcopy(self._by_pattern[members[0][1]])
        for name, pattern in members:
            tensor: Any = load(self._found[name].stored(name, FLOAT_DTYPES))
            converter.add_tensor(group, name, pattern, tensor)
        results: dict[str, Any] = converter.convert(group, model=self._model, config=self._model.config)
        return {name: one[0] if isinstance(one, list) else one for name, one in results.items()}


def _taken(name: str, entry: _Entry, shape: tuple[int, ...]) -> Stored:
    return Checkpoint({name: entry}).take(name, *shape)


def _unstack(experts: Experts, parameter: str, stack: Stored) -> Iterator[tuple[str, Stored]]:
    """Gate and up are the two halves of a matrix's outputs, however the model then reads those."""
    parts = experts.parameters[parameter]
    for number, matrix in enumerate(stack.matrices(stack.shape[1])):
        whole = matrix.transposed() if experts.is_transposed else matrix
        size = whole.shape[0] // len(parts)
        for index, part in enumerate(parts):
            yield (
                f"{experts.name}.{number}.{part}.weight",
                whole.part(range(index * size, (index + 1) * size)),
            )


def _hollow(stored: Stored) -> Tensor:
    return torch.empty(stored.shape, dtype=getattr(torch, stored.dtype), device="meta")


def _loaded(stored: Stored) -> Tensor:
    return torch.from_numpy(stored.view().copy()).view(getattr(torch, stored.dtype))
