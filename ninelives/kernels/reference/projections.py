"""Projections and experts in plain torch. Weights keep their type, and are widened a slice at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.projections import RENORMALISE_EPS, Expert, Routing
from ninelives.specs.model import Activation, Dtype
from ninelives.weights.quantised import FP8_MAX, LEAST_INPUT_MAX, Quantised, Weight
from ninelives.weights.stored import Stored

_WIDENED_ELEMENTS = 1 << 20  # of a weight, at a time
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_Reader = Callable[[slice | Tensor], Tensor]  # gives rows of a weight in fp32


def _copied(stored: Stored) -> Tensor:
    return torch.from_numpy(stored.view().copy()).view(getattr(torch, stored.dtype))


def _reader(weight: Weight) -> _Reader:
    return partial(_read_plain, _copied(weight)) if isinstance(weight, Stored) else _QuantisedReader(weight)


def _read_plain(values: Tensor, rows: slice | Tensor) -> Tensor:
    return values[rows].float()


class _QuantisedReader:
    def __init__(self, weight: Quantised) -> None:
        g_idx = weight.read_g_idx()
        in_order = torch.arange(weight.shape[1]) // weight.group_size
        self._codes, self._groups = (
            _copied(weight.codes),
            in_order if g_idx is None else torch.from_numpy(g_idx),
        )
        self._scales = torch.from_numpy(weight.read_scales()).T.to(getattr(torch, weight.scales.dtype))
        self._zeros = torch.from_numpy(weight.read_zeros().copy()).T if weight.code_type == "int4" else None

    def __call__(self, rows: slice | Tensor) -> Tensor:
        if self._zeros is None:
            values = self._codes[rows].float()
        else:
            values = (self._codes.T[rows][:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1)
            values -= self._zeros[rows][:, self._groups]
        return values * self._scales[rows][:, self._groups].float()


def _as_fp8(x: Tensor, group: int, dtype: Dtype) -> Tensor:
    """Round inputs that are held in `dtype` as FP8 arithmetic does, with a scale for each group of a row."""
    groups = x.to(getattr(torch, dtype)).float().reshape(len(x), -1, group)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=LEAST_INPUT_MAX) / FP8_MAX
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


class Linear:
    def __init__(self, weights: Sequence[Weight], biases: Sequence[Stored], fp8_from: Dtype | None) -> None:
        self._parts = [
            (_reader(weight), weight.shape[0], 0 if isinstance(weight, Stored) else weight.input_group)
            for weight in weights
        ]
        self._bias = torch.cat([torch.from_numpy(part.widened()) for part in biases]) if biases else None
        self._fp8_from = fp8_from

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        y = torch.cat(list(self._products(x, max(1, _WIDENED_ELEMENTS // x.shape[1]))), dim=1)
        if self._bias is not None:
            y += self._bias
        return y if add is None else y + add

    def lookup(self, tokens: Tensor) -> Tensor:
        ((read, _, _),) = self._parts
        return read(tokens[:, 0].clamp(min=0))

    def _products(self, x: Tensor, rows: int) -> Iterator[Tensor]:
        for read, out_features, group in self._parts:
            inputs = _as_fp8(x, group, self._fp8_from) if group and self._fp8_from else x
            for at in range(0, out_features, rows):
                yield inputs @ read(slice(at, at + rows)).T


class Glu:
    def __init__(self, both: Linear, activation: Activation) -> None:
        self._both = both
        self._activation = activation

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self._both(x).chunk(2, dim=1)
        return _ACTIVATIONS[self._activation](gate) * up


class Experts:
    def __init__(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int,
        fp8_from: Dtype | None,
    ) -> None:
        self._experts = {
            number: (Glu(Linear([gate, up], [], fp8_from), activation), Linear([down], [], fp8_from))
            for number, (gate, up, down) in enumerate(experts, first)
        }
        self._routing = routing

    def __call__(self, x: Tensor, logits: Tensor, add: Tensor) -> Tensor:
        scores = logits.softmax(1) if self._routing.scoring == "softmax" else logits.sigmoid()
        topk_ids = logits.topk(self._routing.top_k).indices
        weights = scores.gather(1, topk_ids)
        if self._routing.renormalise:
            weights = weights / (weights.sum(1, keepdim=True) + RENORMALISE_EPS)
        y = add.clone()
        for expert in sorted(self._experts.keys() & topk_ids.flatten().tolist()):
            rows, ranks = torch.where(topk_ids == expert)
            glu, down = self._experts[expert]
            y[rows] += weights[rows, ranks, None] * down(glu(x[rows]))
        return y


class ReferenceProjections:
    fp8_from: Dtype | None = (
        None  # set to follow a backend that has FP8 arithmetic, and activations of this type
    )

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(weights, biases, self.fp8_from)

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Glu:
        return Glu(self.linear(weights, biases), activation)

    def experts(
        self, experts: Sequence[Expert], routing: Routing, activation: Activation, first: int = 0
    ) -> Experts:
        return Experts(experts, routing, activation, first, self.fp8_from)
