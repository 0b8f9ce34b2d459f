"""Routed experts. Every launch's grid follows from the number of rows, so the host never learns a choice."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.libraries import GROUPED_MM, run_grouped_mm, takes_grouped_mm
from ninelives.kernels.triton.matrix import ExpertSchedule, multiply
from ninelives.kernels.triton.packing import Packing, pack, packing_of
from ninelives.kernels.triton.projections import stackable
from ninelives.kernels.triton.routing import Router, schedule_pairs, sum_choices
from ninelives.kernels.triton.rowwise import Scaled
from ninelives.kernels.triton.tilings import Tiling, block_m_for, tilings_of
from ninelives.specs.model import Activation
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import EXPERTS, TUNED_ROWS, Candidate, tuned_rows

_BLOCK = 1024

_Tilings = Mapping[Packing, Tiling]  # all of one height


def describe(device: Device, experts: Sequence[Expert], routing: Routing, *, has_biases: bool = False) -> str:
    """Name the shape of these experts. Those of one name take the same kernels."""
    first = experts[0].gate
    sizes = f"{routing.top_k} of {len(experts)}, each {first.shape[0]} x {first.shape[1]}"
    packings = dict.fromkeys(packing_of(weight, device) for weight in experts[0])
    notes = (f", {one.code_type}" * bool(one.code_type) + one.describe() for one in packings)
    return sizes + "".join(dict.fromkeys(notes)) + ", biases" * has_biases


class _ExpertStack:
    """The experts whose three weights have the same packings. That is all of them, in a published model."""

    def __init__(
        self,
        device: Device,
        packings: Sequence[Packing],
        members: Mapping[int, Expert],
        count: int,
        biases: ExpertBiases | None,
    ) -> None:
        indices = np.full(count, -1, np.int32)
        indices[list(members)] = np.arange(len(members))
        weights = [list(expert) for expert in members.values()]
        runs = (*stackable(packings[:2]), slice(2, 3))
        self.matrices = [pack(device, packings[run.start], [own[run] for own in weights]) for run in runs]
        self._biases = [
            device.constant(np.hstack([*biases][run])[list(members)]) if biases else None for run in runs
        ]
        self._device = device
        self._places = device.constant(indices)

    def run(
        self, x: Rows, routed: ExpertSchedule, tilings: _Tilings, results: Tensor, activation: Activation
    ) -> None:
        device, (*gate_up, down) = self._device, self.matrices

        def project(index: int, x: Rows, out: Tensor, activation: Activation | None = None) -> Tensor:
            packed = self.matrices[index]
            multiply(
                device,
                packed,
                tilings[packed.packing],
                x,
                out,
                bias=self._biases[index],
                activation=activation,
                routed=routed,
                places=self._places,
            )
            return out

        if len(gate_up) == 1:
            hidden: Rows = project(0, x, device.empty(len(results), down.in_features), activation)
        else:
            both = device.empty(len(results), 2 * down.in_features)
            for index, half in enumerate(both.chunk(2, 1)):
                project(index, x, half)
            hidden = Scaled(device, both, activation=activation)
        project(-1, hidden, results)


class Experts:
    def __init__(
        self,
        device: Device,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int,
        biases: ExpertBiases | None,
        rivals: Sequence[str] = (),
    ) -> None:
        """`rivals` name the kernels that would hold these experts in a layout of their own."""
        stacks: dict[tuple[Packing, ...], dict[int, Expert]] = defaultdict(dict)
        for index, expert in enumerate(experts):
            stacks[tuple(packing_of(weight, device) for weight in expert)][index] = expert
        self._stacks = [
            _ExpertStack(device, packings, members, len(experts), biases)
            for packings, members in stacks.items()
        ]
        self._held = range(first, first + len(experts))
        self._device = device
        self._router, self._top_k = Router(device, routing), routing.top_k
        self._activation = activation
        self._shape = describe(device, experts, routing, has_biases=biases is not None)
        self._rivals = rivals
        self._tilings = {rows: self._list_tilings(rows, routing) for rows in TUNED_ROWS}
        matrices = [one for stack in self._stacks for one in stack.matrices]
        is_grouped = len(matrices) == 2 and biases is None and takes_grouped_mm(matrices, device)
        self._libraries = [GROUPED_MM] * (is_grouped and not device.is_deterministic)

    def candidates(self) -> list[Candidate]:
        return [
            Candidate(EXPERTS, self._shape, rows, name, name if name in self._rivals else "")
            for rows, tilings in self._tilings.items()
            for name in (*tilings, *self._libraries, *self._rivals)
        ]

    def __call__(self, x: Rows, logits: Rows, add: Rows | None) -> Tensor:
        device, (rows, hidden_size), pairs = self._device, x.shape, len(x) * self._top_k
        name = device.choices.kernel(EXPERTS, self._shape, tuned_rows(rows))
        offered = self._tilings[tuned_rows(rows)]
        tilings = offered.get(name) or next(iter(offered.values()))
        block_m, is_grouped = next(iter(tilings.values())).block_m, name in self._libraries
        topk_ids, weights, routed = self._route(
            tensor_of(device, logits), block_m, is_scheduled=not is_grouped
        )
        if is_grouped:
            gate_up, down = (one.codes for one in self._stacks[0].matrices)
            results = run_grouped_mm(device, gate_up, down, tensor_of(device, x), topk_ids, self._activation)
        else:
            results = device.empty(pairs, hidden_size)
            for stack in self._stacks:
                stack.run(x, routed, tilings, results, self._activation)
        out = device.empty(rows, hidden_size)
        sum_choices[rows, cdiv(hidden_size, _BLOCK)](
            results=results,
            topk_ids=topk_ids,
            topk_weights=weights,
            add=None if add is None else tensor_of(device, add),
            out=out,
            hidden_size=hidden_size,
            TOP_K=self._top_k,
            BLOCK=_BLOCK,
        )
        return out

    def _list_tilings(self, rows: int, routing: Routing) -> dict[str, _Tilings]:
        """Routing is uneven, so a tile holds twice an expert's mean share by default, or else once."""
        device, share = self._device, cdiv(rows * routing.top_k, routing.num_experts or len(self._held))
        packings = list(dict.fromkeys(one.packing for stack in self._stacks for one in stack.matrices))
        found: dict[str, _Tilings] = {}
        for rows_of_tile, most in ((2 * share, None), (share, 1)):
            height = block_m_for(device, rows_of_tile, packings)
            lists = [
                [one for one in tilings_of(device, packing, height) if one.block_m == height]
                for packing in packings
            ]
            for tilings in list(zip(*lists, strict=False))[:most]:
                found.setdefault(tilings[0].name, dict(zip(packings, tilings, strict=True)))
        return found

    def _route(
        self, logits: Tensor, block_m: int, *, is_scheduled: bool
    ) -> tuple[Tensor, Tensor, ExpertSchedule]:
        """A lone token's pairs are a tile each, which saves the launch that sorts them."""
        pairs, is_sorted = len(logits) * self._top_k, len(logits) > 1
        tiles = min(pairs, pairs // block_m + len(self._held)) if is_sorted else pairs
        schedule = self._device.empty(1 + tiles * (block_m + 1), dtype=torch.int32)
        topk_ids, weights = self._router.choose(logits, self._held, schedule, 0 if is_sorted else block_m)
        if is_sorted and is_scheduled:
            schedule_pairs[len(self._held),](
                topk_ids=topk_ids, schedule=schedule, count=pairs, BLOCK_M=block_m, BLOCK=_BLOCK
            )
        return topk_ids, weights, ExpertSchedule(schedule, tiles)
