"""transformers' own model, with the kernels in place of its projections, experts and attention."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Generic

import torch
from torch import Tensor, nn
from torch.nn import functional

from ninelives.errors import InvariantError, StartupError
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import T
from ninelives.models.interface import LayerCaches
from ninelives.models.loader import Loader
from ninelives.models.transformers import skeleton
from ninelives.models.transformers.comparison import Comparison
from ninelives.models.transformers.operations import (
    Bridge,
    FusedExperts,
    LoopedExperts,
    Packed,
    PagedAttention,
)
from ninelives.models.transformers.structure import Refusal, Structure
from ninelives.specs.model import KvDtype, ModelSpec


class _Reached(Exception):
    """Ends a pass at the final hidden states."""


class TransformersModel(Generic[T]):
    draft_head = tower = None

    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        self._structure = structure = Structure.of(spec)
        self._bridge = bridge = Bridge(load.kernels)
        self._packed = {matrix: Packed(spec, load, bridge, matrix) for matrix in structure.matrices}
        self._experts = {
            one.name: (FusedExperts if one.activation else LoopedExperts)(load, bridge, one)
            for one in structure.experts
        }
        self._plain = {one: load.floats(one.parameters[0], *(one.shape or (1,))) for one in structure.plain}
        scales = {
            name: load.kv_scales(name) for name in dict.fromkeys(one.module for one in structure.attention)
        }
        self._attention = [
            PagedAttention(
                bridge, one, scales[(one if one.source is None else structure.attention[one.source]).module]
            )
            for one in structure.attention
        ]
        self._names: dict[nn.Module, str] = {}
        self._calls: Iterator[Any] = iter(())  # of attention, that the pass has still to make
        self._output_type: Any = None  # the trunk's

    @cached_property
    def _model(self) -> Any:
        """It is built for the first pass, as the self-check loads many models that it never runs."""
        structure, bridge = self._structure, self._bridge
        if not bridge.is_torch:
            torch.set_num_threads(1)  # its idle threads would spin, and starve those of the kernels
        model = skeleton.build(skeleton.read_config(structure.config), bridge.dtype)
        skeleton.compute_buffers(model, bridge.device)
        state, wide = model.state_dict(keep_vars=True), model._get_dtype_plan(bridge.dtype)
        for plain in structure.plain:
            name, old = plain.parameters[0], state[plain.parameters[0]]
            dtype = (
                torch.float32 if any(re.search(one.replace("*", ".*"), name) for one in wide) else old.dtype
            )
            new = torch.from_numpy(self._plain.pop(plain)).reshape(plain.shape).to(bridge.device, dtype)
            new = nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
            for name in plain.parameters:
                skeleton.put(model, name, new)
        for matrix, packed in self._packed.items():
            for name in filter(None, (*matrix.parameters, matrix.bias)):
                skeleton.put(model, name, packed)
        for name in (name for one in structure.unused for name in one.parameters):
            skeleton.put(model, name, None)
        skeleton.use_attention(model, skeleton.PAGED)
        self._names = {module: name for name, module in model.named_modules()}
        return model

    def extend_to(self, length: int) -> None:
        pass

    def forward(self, batch: ForwardBatch, caches: LayerCaches) -> T:
        bridge, trunk = self._bridge, self._model.get_submodule(self._structure.trunk)
        tokens, positions = (
            bridge.integers(one).clamp(min=0)[:, None] for one in (batch.tokens, batch.positions)
        )
        self._calls = (
            partial(attention, batch=batch, cache=cache)
            for attention, cache in zip(self._attention, caches, strict=True)
        )
        outputs: list[Any] = []

        def stop(module: nn.Module, inputs: object, output: object) -> None:
            outputs.append(output)
            raise _Reached

        with trunk.register_forward_hook(stop), suppress(_Reached):
            self._run(tokens, positions)
        self._output_type = type(outputs[0])
        return bridge.rows(outputs[0].last_hidden_state.flatten(1))

    def logits(self, hidden: T) -> T:
        return self._bridge.rows(self._logits(self._bridge.tensor(hidden)))

    def _logits(self, hidden: Tensor) -> Tensor:
        """What follows the trunk is the model's own too: a scale, a soft cap or further layers."""
        trunk = self._model.get_submodule(self._structure.trunk)
        zeros = hidden.new_zeros(len(hidden), 1, dtype=torch.long)
        # Unlike `forward`, this passes over the trunk's hooks, by which the comparison records a step.
        trunk._call_impl = lambda *_, **__: self._output_type(last_hidden_state=hidden[:, None])
        try:
            logits: Tensor = self._run(zeros, zeros).logits[:, 0]
        finally:
            del trunk._call_impl
        if lacking := self._structure.vocab_size - logits.shape[1]:
            return functional.pad(logits, (0, lacking), value=torch.finfo(self._bridge.dtype).min)
        return logits

    def _run(self, tokens: Tensor, positions: Tensor) -> Any:
        with skeleton.calling_back(self):
            return self._model(input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True)

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        y: Tensor = next(self._calls)((query, key, value), options)
        return y

    def run_experts(self, module: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        pairs = self._experts[self._names[module]](module, x, topk_ids).reshape(*topk_ids.shape, -1)
        y: Tensor = (pairs * topk_weights[:, :, None]).sum(1)
        return y.to(x.dtype)

    def compare(self, prompt: Sequence[int], steps: Iterator[int], kv_dtype: KvDtype) -> None:
        structure = self._structure
        scales = {
            one.module: own.kv_scales for one, own in zip(structure.attention, self._attention, strict=True)
        }
        try:
            comparison = Comparison(self._model, structure.trunk, scales, self._bridge.dtype, kv_dtype)
            hidden = comparison.record(steps)
            with self._bridge.kernels.guard(), skeleton.calling_back(self):
                comparison.check(prompt, self._logits(hidden))
        except Refusal as refusal:
            raise StartupError(
                f"The architecture {structure.architecture} is not supported: {refusal}."
            ) from None
        except (RuntimeError, AttributeError, LookupError, TypeError, ValueError, InvariantError) as error:
            raise StartupError(
                f"The architecture {structure.architecture} is not supported: its code in transformers "
                f"fails over these kernels ({skeleton.describe_error(error)})."
            ) from None


MODEL = TransformersModel
