"""Routed experts. Every launch's grid follows from the number of rows, so the host never learns a choice."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.projections import Expert
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2
from ninelives.kernels.triton.packing import Format, format_of, pack
from ninelives.kernels.triton.projections import Linear, Matrix, Routed, stackable, tile_height
from ninelives.kernels.triton.reduction import finish
from ninelives.kernels.triton.routing import choose_experts, schedule_pairs, sum_choices
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_UNSORTED_ROWS = 2  # so few tokens seldom share an expert, and save the launch that would find out
_BLOCK = 1024


class _Bank:
    """The experts whose three weights have the same formats. That is all of them, in a published model."""

    def __init__(
        self, device: Device, formats: Sequence[Format], members: Mapping[int, Expert], count: int
    ) -> None:
        indices = np.full(count, -1, np.int32)
        indices[list(members)] = np.arange(len(members))
        places, weights = device.constant(indices), [list(expert) for expert in members.values()]
        *self._inner, self._down = (
            Matrix(device, pack(device, formats[run.start], [own[run] for own in weights]), places)
            for run in (*stackable(formats[:2]), slice(2, 3))
        )
        self._device = device
        self._width = sum(matrix.width for matrix in self._inner) // 2

    def run(self, x: Tensor, routed: Routed, results: Tensor) -> None:
        hidden = self._device.empty(len(results), self._width)
        if len(self._inner) == 1:
            self._inner[0].multiply_pairs(x, hidden, routed, is_gated=True)
        else:
            both = self._device.empty(len(results), 2 * self._width)
            for matrix, half in zip(self._inner, both.chunk(2, 1), strict=True):
                matrix.multiply_pairs(x, half, routed)
            finish(both[:, None], hidden, is_gated=True)
        self._down.multiply_pairs(hidden, results, routed)


class Experts:
    def __init__(
        self, device: Device, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int
    ) -> None:
        banks: dict[tuple[Format, ...], dict[int, Expert]] = defaultdict(dict)
        for index, expert in enumerate(experts):
            banks[tuple(format_of(weight, device) for weight in expert)][index] = expert
        self._banks = [_Bank(device, formats, members, len(experts)) for formats, members in banks.items()]
        self._first = first
        self._held = len(experts)
        self._device = device
        self._per_token = per_token
        self._renormalise = renormalise

    def __call__(self, x: Tensor, logits: Tensor, add: Tensor) -> Tensor:
        device, (rows, width), pairs = self._device, x.shape, len(x) * self._per_token
        chosen, weights = device.empty(pairs, dtype=torch.int32), device.empty(pairs, dtype=torch.float32)
        routed = self._route(device.rows(logits), chosen, weights)
        results, out = device.empty(pairs, width), device.empty(rows, width)
        for bank in self._banks:
            bank.run(device.rows(x), routed, results)
        sum_choices[rows, cdiv(width, _BLOCK)](
            results, chosen, weights, device.rows(add), out, width, self._per_token, _BLOCK
        )
        return out

    def _route(self, logits: Tensor, chosen: Tensor, weights: Tensor) -> Routed:
        (rows, count), pairs = logits.shape, len(chosen)
        is_sorted = rows > _UNSORTED_ROWS
        # Routing is uneven, so a tile holds twice an expert's mean share.
        height = tile_height(self._device, cdiv(2 * pairs, count)) if is_sorted else LEAST_TILE
        tiles = min(pairs, pairs // height + self._held) if is_sorted else pairs
        schedule = self._device.empty(1 + tiles * (height + 1), dtype=torch.int32)
        choose_experts[rows,](
            *(logits, chosen, weights, schedule, self._first, self._held, count, self._per_token),
            *(
                self._renormalise,
                0 if is_sorted else height,
                next_power_of_2(count),
                next_power_of_2(self._per_token),
            ),
            num_warps=1,
        )
        if is_sorted:
            schedule_pairs[self._held,](chosen, schedule, pairs, height, _BLOCK)
        return Routed(schedule, tiles, height)


class TritonProjections:
    _on: Device

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self._on, weights, biases)

    def swiglu(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Callable[[Tensor], Tensor]:
        return Linear(self._on, weights, biases).gated

    def experts(
        self, experts: Sequence[Expert], per_token: int, renormalise: bool, first: int = 0
    ) -> Experts:
        return Experts(self._on, experts, per_token, renormalise, first)
