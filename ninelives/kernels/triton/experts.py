"""Routed experts. Every launch's grid follows from the number of rows, so the host never learns a choice."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.projections import Expert, Routing
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2
from ninelives.kernels.triton.packing import Packing, pack, packing_of
from ninelives.kernels.triton.projections import ExpertSchedule, Linear, Matrix, block_m_for, stackable
from ninelives.kernels.triton.reduction import reduce_parts
from ninelives.kernels.triton.routing import choose_experts, schedule_pairs, sum_choices
from ninelives.specs.model import Activation
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_UNSORTED_ROWS = 2  # so few tokens seldom share an expert, and save the launch that would find out
_BLOCK = 1024


class _ExpertStack:
    """The experts whose three weights have the same packings. That is all of them, in a published model."""

    def __init__(
        self, device: Device, packings: Sequence[Packing], members: Mapping[int, Expert], count: int
    ) -> None:
        indices = np.full(count, -1, np.int32)
        indices[list(members)] = np.arange(len(members))
        places, weights = device.constant(indices), [list(expert) for expert in members.values()]
        *self._gate_up, self._down = (
            Matrix(device, pack(device, packings[run.start], [own[run] for own in weights]), places)
            for run in (*stackable(packings[:2]), slice(2, 3))
        )
        self._device = device
        self._intermediate_size = sum(matrix.out_features for matrix in self._gate_up) // 2

    def run(self, x: Tensor, routed: ExpertSchedule, results: Tensor, activation: Activation) -> None:
        hidden = self._device.empty(len(results), self._intermediate_size)
        if len(self._gate_up) == 1:
            self._gate_up[0].multiply_pairs(x, hidden, routed, activation=activation)
        else:
            both = self._device.empty(len(results), 2 * self._intermediate_size)
            for matrix, half in zip(self._gate_up, both.chunk(2, 1), strict=True):
                matrix.multiply_pairs(x, half, routed)
            reduce_parts(both[:, None], hidden, activation=activation)
        self._down.multiply_pairs(hidden, results, routed)


class Experts:
    def __init__(
        self, device: Device, experts: Sequence[Expert], routing: Routing, activation: Activation, first: int
    ) -> None:
        stacks: dict[tuple[Packing, ...], dict[int, Expert]] = defaultdict(dict)
        for index, expert in enumerate(experts):
            stacks[tuple(packing_of(weight, device) for weight in expert)][index] = expert
        self._stacks = [
            _ExpertStack(device, packings, members, len(experts)) for packings, members in stacks.items()
        ]
        self._first = first
        self._num_local = len(experts)
        self._device = device
        self._routing = routing
        self._activation = activation

    def __call__(self, x: Tensor, logits: Tensor, add: Tensor) -> Tensor:
        device, (rows, hidden_size), pairs = self._device, x.shape, len(x) * self._routing.top_k
        topk_ids, weights = device.empty(pairs, dtype=torch.int32), device.empty(pairs, dtype=torch.float32)
        routed = self._route(device.rows(logits), topk_ids, weights)
        results, out = device.empty(pairs, hidden_size), device.empty(rows, hidden_size)
        for stack in self._stacks:
            stack.run(device.rows(x), routed, results, self._activation)
        sum_choices[rows, cdiv(hidden_size, _BLOCK)](
            results=results,
            topk_ids=topk_ids,
            topk_weights=weights,
            add=device.rows(add),
            out=out,
            hidden_size=hidden_size,
            TOP_K=self._routing.top_k,
            BLOCK=_BLOCK,
        )
        return out

    def _route(self, logits: Tensor, topk_ids: Tensor, weights: Tensor) -> ExpertSchedule:
        (rows, count), pairs = logits.shape, len(topk_ids)
        is_sorted = rows > _UNSORTED_ROWS
        # Routing is uneven, so a tile holds twice an expert's mean share.
        block_m = block_m_for(self._device, cdiv(2 * pairs, count)) if is_sorted else LEAST_TILE
        tiles = min(pairs, pairs // block_m + self._num_local) if is_sorted else pairs
        schedule = self._device.empty(1 + tiles * (block_m + 1), dtype=torch.int32)
        choose_experts[rows,](
            logits=logits,
            topk_ids=topk_ids,
            topk_weights=weights,
            schedule=schedule,
            first=self._first,
            num_local=self._num_local,
            NUM_EXPERTS=count,
            TOP_K=self._routing.top_k,
            SCORING=self._routing.scoring,
            RENORMALISE=self._routing.renormalise,
            UNSORTED_BLOCK_M=0 if is_sorted else block_m,
            BLOCK_EXPERTS=next_power_of_2(count),
            BLOCK_TOP_K=next_power_of_2(self._routing.top_k),
            num_warps=1,
        )
        if is_sorted:
            schedule_pairs[self._num_local,](
                topk_ids=topk_ids, schedule=schedule, count=pairs, BLOCK_M=block_m, BLOCK=_BLOCK
            )
        return ExpertSchedule(schedule, tiles, block_m)


class TritonProjections:
    _on: Device

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self._on, weights, biases)

    def glu(
        self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation
    ) -> Callable[[Tensor], Tensor]:
        return partial(Linear(self._on, weights, biases).gated, activation=activation)

    def experts(
        self, experts: Sequence[Expert], routing: Routing, activation: Activation, first: int = 0
    ) -> Experts:
        return Experts(self._on, experts, routing, activation, first)
