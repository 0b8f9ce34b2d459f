"""Projections and experts in plain torch. Weights keep their type, and are widened a slice at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.integer_inputs import LEAST_PEAK, InputCodes, input_codes
from ninelives.kernels.lora import LoraShape
from ninelives.kernels.projections import OAI_ALPHA, OAI_LIMIT, RENORMALISE_EPS, Expert, ExpertBiases, Routing
from ninelives.kernels.reference.lora import Lora
from ninelives.specs.model import Activation, Dtype
from ninelives.weights.quantised import (
    E2M1,
    FP8_MAX,
    INT8_MAX,
    LEAST_INPUT_MAX,
    Quantised,
    RoundedOnLoad,
    Weight,
)
from ninelives.weights.stored import Stored

_WIDENED_ELEMENTS = 1 << 20  # of a weight, at a time
_Reader = Callable[[slice | Tensor], Tensor]  # gives rows of a weight in fp32


def activated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    match activation:
        case "silu":
            return functional.silu(gate) * up
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * up
        case "swiglu_oai":
            gate = gate.clamp(max=OAI_LIMIT)
            return (up.clamp(-OAI_LIMIT, OAI_LIMIT) + 1) * gate * (OAI_ALPHA * gate).sigmoid()


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return each row's chosen experts, and their weights."""
    scores = logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = logits if routing.bias is None else scores + torch.tensor(routing.bias)
    if routing.groups > 1:
        by_group = merits.view(len(merits), routing.groups, -1)
        best = _largest(by_group.topk(2).values.sum(2), routing.top_groups)
        is_out = torch.ones(by_group.shape[:2], dtype=torch.bool).scatter(1, best, False)
        merits = by_group.masked_fill(is_out[:, :, None], -math.inf).flatten(1)
    topk_ids = _largest(merits, routing.top_k)
    weights = scores.gather(1, topk_ids)
    if routing.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + RENORMALISE_EPS)
    return topk_ids, weights if routing.gains is None else weights * torch.tensor(routing.gains)[topk_ids]


def _largest(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _copied(stored: Stored) -> Tensor:
    return torch.from_numpy(stored.view().copy()).view(getattr(torch, stored.dtype))


def _reader(weight: Weight) -> _Reader:
    if isinstance(weight, RoundedOnLoad):
        return _RoundedReader(weight)
    if isinstance(weight, Stored):
        return partial(_read_plain, _copied(weight))
    return _Fp4Reader(weight) if weight.has_byte_scales else _QuantisedReader(weight)


def _nibbles(words: Tensor, rows: slice | Tensor) -> Tensor:
    return (words.T[rows][:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1)


def _read_plain(values: Tensor, rows: slice | Tensor) -> Tensor:
    return values[rows].float()


class _RoundedReader:
    def __init__(self, weight: RoundedOnLoad) -> None:
        codes, scales = [], []
        for rows in torch.split(_copied(weight), max(1, _WIDENED_ELEMENTS // weight.shape[1])):
            peaks = rows.abs().amax(1, keepdim=True).double()
            ratios = rows * torch.full_like(peaks, INT8_MAX).div(peaks)
            codes.append(((ratios + (INT8_MAX + 0.5)).floor() - INT8_MAX).nan_to_num().to(torch.int8))
            scales.append((peaks / INT8_MAX).float())
        self._codes, self._scales = torch.cat(codes), torch.cat(scales)

    def __call__(self, rows: slice | Tensor) -> Tensor:
        return self._codes[rows] * self._scales[rows]


class _QuantisedReader:
    def __init__(self, weight: Quantised) -> None:
        g_idx = weight.read_g_idx()
        in_order = torch.arange(weight.shape[1]) // weight.group_size
        self._codes = _copied(weight.codes)
        self._groups = in_order if g_idx is None else torch.from_numpy(g_idx)
        self._scales = torch.from_numpy(weight.read_scales()).T.to(getattr(torch, weight.scales.dtype))
        self._zeros = torch.from_numpy(weight.read_zeros().copy()).T if weight.code_type == "int4" else None

    def __call__(self, rows: slice | Tensor) -> Tensor:
        if self._zeros is None:
            values = self._codes[rows].float()
        else:
            values = _nibbles(self._codes, rows)
            values -= self._zeros[rows][:, self._groups]
        return values * self._scales[rows][:, self._groups].float()


class _Fp4Reader:
    def __init__(self, weight: Quantised) -> None:
        self._codes, self._group = _copied(weight.codes), weight.group_size
        self._scales = torch.from_numpy(weight.scales.view().copy()).T
        self._values = torch.from_numpy(weight.scale_values())

    def __call__(self, rows: slice | Tensor) -> Tensor:
        scales = self._values[self._scales[rows].long()].repeat_interleave(self._group, 1)
        return torch.from_numpy(E2M1)[_nibbles(self._codes, rows)] * scales


def _as_fp8(x: Tensor, group: int, dtype: Dtype) -> Tensor:
    """Round inputs that are held in `dtype` as FP8 arithmetic does, with a scale for each group of a row."""
    groups = x.to(getattr(torch, dtype)).float().reshape(len(x), -1, group)
    scales = groups.abs().amax(2, keepdim=True).clamp(min=LEAST_INPUT_MAX) / FP8_MAX
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)


def _as_integers(x: Tensor, codes: InputCodes) -> Tensor:
    if (order := codes.order()) is not None:
        return _as_integers(x[:, order], codes._replace(g_idx=b""))[:, order.argsort()]
    blocks = x.reshape(len(x), x.shape[1] // codes.block, codes.block)
    steps = blocks.abs().amax(2, keepdim=True).clamp(min=LEAST_PEAK) * (1 / codes.largest)
    return ((blocks / steps).round() * steps).flatten(1)


class Arithmetic(NamedTuple):
    """How the backend under test quantises its inputs, so that the reference can round alike."""

    fp8_from: Dtype | None = None  # the type of its activations, if it has FP8 arithmetic
    int8_input_bits: int = 0  # as `input_codes` takes it

    def rounding(self, weight: Weight, peers: Iterable[Weight]) -> Callable[[Tensor], Tensor]:
        """`peers` are all the weights whose inputs are quantised together, this one among them."""
        if codes := input_codes(peers, self.int8_input_bits):
            return partial(_as_integers, codes=codes)
        if self.fp8_from and isinstance(weight, Quantised) and weight.input_group:
            return partial(_as_fp8, group=weight.input_group, dtype=self.fp8_from)
        return torch.nn.Identity()


class Linear:
    def __init__(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Stored],
        arithmetic: Arithmetic,
        peers: Sequence[Weight] = (),
    ) -> None:
        self._parts = [
            (_reader(weight), weight.shape[0], arithmetic.rounding(weight, peers or [weight]))
            for weight in weights
        ]
        self._bias = torch.cat([torch.from_numpy(part.widened()) for part in biases]) if biases else None

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        y = torch.cat(list(self._products(x, max(1, _WIDENED_ELEMENTS // x.shape[1]))), dim=1)
        if self._bias is not None:
            y += self._bias
        return y if add is None else y + add

    def lookup(self, tokens: Tensor) -> Tensor:
        ((read, _, _),) = self._parts
        return read(tokens[:, 0].clamp(min=0))

    def _products(self, x: Tensor, rows: int) -> Iterator[Tensor]:
        for read, out_features, rounded in self._parts:
            inputs = rounded(x)
            for at in range(0, out_features, rows):
                yield inputs @ read(slice(at, at + rows)).T


class Glu:
    def __init__(self, both: Linear, activation: Activation) -> None:
        self._both = both
        self._activation = activation

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        gate, up = self._both(x, add).chunk(2, dim=1)
        return activated(gate, up, self._activation)


class Experts:
    def __init__(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int,
        biases: ExpertBiases | None,
        arithmetic: Arithmetic,
    ) -> None:
        firsts, downs = [one for expert in experts for one in expert[:2]], [expert.down for expert in experts]
        self._experts = {
            number: (Linear([gate, up], [], arithmetic, firsts), Linear([down], [], arithmetic, downs))
            for number, (gate, up, down) in enumerate(experts, first)
        }
        self._routing, self._activation, self._first = routing, activation, first
        self._biases = [torch.tensor(part) for part in biases or np.zeros((3, len(experts), 1), np.float32)]

    def __call__(self, x: Tensor, logits: Tensor, add: Tensor | None) -> Tensor:
        topk_ids, weights = route(logits, self._routing)
        y = torch.zeros_like(x) if add is None else add.clone()
        for expert in sorted(self._experts.keys() & topk_ids.flatten().tolist()):
            rows, ranks = torch.where(topk_ids == expert)
            both, down = self._experts[expert]
            gate_bias, up_bias, down_bias = (part[expert - self._first] for part in self._biases)
            gate, up = both(x[rows]).chunk(2, dim=1)
            inner = activated(gate + gate_bias, up + up_bias, self._activation)
            y[rows] += weights[rows, ranks, None] * (down(inner) + down_bias)
        return y


class ReferenceProjections:
    arithmetic = Arithmetic()

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(weights, biases, self.arithmetic)

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Glu:
        return Glu(Linear(weights, biases, self.arithmetic, weights), activation)

    def lora(self, shape: LoraShape) -> Lora:
        return Lora(shape)

    def experts(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Experts:
        return Experts(experts, routing, activation, first, biases, self.arithmetic)
