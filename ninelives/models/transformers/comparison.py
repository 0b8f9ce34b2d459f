"""Compares the steps of a prompt with one pass of transformers' own attention, over the same weights.

After each layer is compared, the second pass goes on from the steps' result. So rounding does not build up
with depth, and the limit can be tight in any dtype.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from ninelives.models.transformers import skeleton
from ninelives.models.transformers.structure import Refusal
from ninelives.specs.model import KvDtype
from ninelives.weights.quantised import FP8_MAX

# The limits on a token's error, relative to its norm. A wrong position or mask gives about 1.
FLOAT32_LIMIT, NARROW_LIMIT = 2e-3, 0.1
AGREEING_SHARE = 0.75  # of the tokens; rounding may send a few to other experts


class _Widened(TorchFunctionMode):
    """transformers' attention would round its scores to the activations' dtype, which no kernel does."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.matmul and all(one.ndim == 4 for one in args):
            return func(*(one.float() for one in args))
        return func(*args, **(kwargs or {}))


class _RoundingCache(DynamicCache):
    """Gives keys and values back as the pages hold them."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__(config=config)
        self._dtype = dtype
        self.scales: Sequence[float] = (1.0, 1.0)  # of the layer at hand

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._rounded(key_states, self.scales[0]), self._rounded(value_states, self.scales[1])

    def _rounded(self, x: Tensor, scale: float) -> Tensor:
        if self._dtype != torch.float8_e4m3fn:
            return x.to(self._dtype).to(x.dtype)
        return ((x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(self._dtype).float() * scale).to(x.dtype)


class Comparison:
    def __init__(
        self,
        model: Any,
        trunk: str,
        kv_scales: Mapping[str, Sequence[float]],
        dtype: torch.dtype,
        kv_dtype: KvDtype,
    ) -> None:
        """`kv_scales` are by attention module."""
        self._model, self._trunk, self._kv_scales = model, trunk, kv_scales
        self._cache = _RoundingCache(model.config, getattr(torch, kv_dtype))
        self._limit = FLOAT32_LIMIT if dtype == torch.float32 and kv_dtype == "float32" else NARROW_LIMIT
        self._outputs: Iterator[Tensor] = iter(())  # the prompt's, of each attention module in turn

    def record(self, steps: Iterator[int]) -> Tensor:
        """Run the steps, and return the prompt's final hidden states."""
        own: list[Tensor] = []
        by_step = []

        def note(module: nn.Module, inputs: object, output: Any) -> None:
            own.append(_first(output).clone())

        with ExitStack() as hooks:
            for name in (*self._kv_scales, self._trunk):
                hooks.enter_context(self._model.get_submodule(name).register_forward_hook(note))
            for count in steps:
                by_step.append([one[-count:, 0] for one in own])
                own.clear()
        *outputs, hidden = (torch.cat(parts) for parts in zip(*by_step, strict=True))
        self._outputs = iter(outputs)
        return hidden

    def check(self, prompt: Sequence[int], logits: Tensor) -> None:
        """Raises Refusal. The model is told no positions, and so counts them its own way."""
        model, tokens = self._model, torch.tensor([prompt], device=logits.device)
        with ExitStack() as stack:
            stack.callback(skeleton.use_attention, model, skeleton.PAGED)
            skeleton.use_attention(model, "eager")
            for name in self._kv_scales:
                module = model.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            with _Widened():
                expected = model(
                    input_ids=tokens, cache=self._cache, use_cache=True, return_dict=True
                ).logits[0]
        is_open = expected > torch.finfo(expected.dtype).min / 2  # a model may rule some tokens out
        self._require_close(
            "logits", logits[:, : expected.shape[1]].where(is_open, 0), expected.where(is_open, 0)
        )

    def _enter(self, name: str, module: nn.Module, inputs: object) -> None:
        self._cache.scales = self._kv_scales[name]

    def _leave(self, name: str, module: nn.Module, inputs: object, output: Any) -> object:
        ours = next(self._outputs)
        self._require_close(name, ours, _first(output)[0])
        return ours[None] if isinstance(output, Tensor) else (ours[None], *output[1:])

    def _require_close(self, place: str, ours: Tensor, expected: Tensor) -> None:
        """What is not finite in transformers' pass too is left for the canary to report."""
        ours, expected = ours.float().flatten(1), expected.float().flatten(1)
        errors = (ours - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
        errors = errors.nan_to_num(1e9, 1e9).where(expected.isfinite().all(1), 0)
        if (error := float(errors.quantile(AGREEING_SHARE, interpolation="higher"))) > self._limit:
            raise Refusal(
                f"with paged attention it disagrees with transformers' own at {place}, "
                f"by {error:.1%} where {self._limit:.1%} is allowed"
            )


def _first(output: Any) -> Tensor:
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first
