"""Projections: cuBLAS for weights in the activations' dtype, and the matmul kernel for all others."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2
from ninelives.kernels.triton.matmul import multiply_tiles
from ninelives.kernels.triton.packing import PackedWeight, Packing, pack, packing_of
from ninelives.kernels.triton.reduction import reduce_parts
from ninelives.specs.model import Activation
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_GROUP_M = 8  # tiles of rows that run together, so that they and their weights meet in the L2 cache
_PROGRAMS_PER_PROCESSOR = 2  # fewer leave too few loads in flight to use the memory's bandwidth
_MIN_SPLIT_STEPS, _MAX_SPLITS = 4, 8  # of a split of the inputs


class ExpertSchedule(NamedTuple):
    """How a step's pairs of a token and an expert lie in tiles."""

    schedule: Tensor
    tiles: int  # at most
    block_m: int


class _Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def block_m_for(device: Device, rows: int) -> int:
    """There are few heights, since each is compiled when it is first met."""
    return min(next_power_of_2(rows, LEAST_TILE), 128 if device.dtype.itemsize == 2 else 32)


class Matrix:
    """Matrices of one packing and shape. For experts, `places` gives each expert's matrix, or -1."""

    def __init__(self, device: Device, packed: PackedWeight, places: Tensor | None = None) -> None:
        self.out_features = packed.codes.shape[1]
        self.plain = packed.codes[0] if packed.scales is None else None
        self.is_for_cublas = packed.packing.words == device.dtype
        self._device = device
        self._packed = packed
        self._places = places

    def multiply(
        self, x: Tensor, out: Tensor, add: Tensor | None = None, *, activation: Activation | None = None
    ) -> None:
        """Write x Wᵀ + add into `out`. Both may be columns of wider matrices, of one width."""
        device, packed, rows = self._device, self._packed, len(x)
        if packed.perm is not None:
            x = x[:, packed.perm[0]].contiguous()
        tiling = self._tiling(block_m_for(device, rows))
        tiles = cdiv(rows, tiling.block_m)
        programs = tiles * cdiv(self.out_features, tiling.block_n)
        wanted = _PROGRAMS_PER_PROCESSOR * device.chip.processors // programs
        splits = min(wanted, packed.in_features // (_MIN_SPLIT_STEPS * tiling.block_k), _MAX_SPLITS)
        if splits <= 1:
            self._launch(x, out, add, tiling, tiles, activation=activation)
            return
        parts = device.empty(rows, splits, self.out_features, dtype=torch.float32)
        self._launch(x, parts.flatten(0, 1), None, tiling, tiles, splits=splits)
        reduce_parts(parts, out, add, activation=activation)

    def multiply_pairs(
        self, x: Tensor, out: Tensor, routed: ExpertSchedule, *, activation: Activation | None = None
    ) -> None:
        """`out` has a row a pair, and x a row a pair or a token. Only these matrices' pairs are written."""
        tiling = self._tiling(routed.block_m)
        self._launch(x, out, None, tiling, routed.tiles, schedule=routed.schedule, activation=activation)

    def _tiling(self, block_m: int) -> _Tiling:
        packing = self._packed.packing
        if self._device.dtype.itemsize == 4:
            tiling = _Tiling(block_m, 64, 64, 4, 2)
        elif packing.scales is not None and not packing.group_size:
            tiling = _Tiling(block_m, 64, 32, 4, 2)  # every weight has a scale and a zero point in registers
        elif block_m == 128:
            tiling = _Tiling(block_m, 128, 64, 8, 3)
        else:
            tiling = _Tiling(block_m, 64, 128, 4, 4 if block_m <= 32 else 3)
        return tiling._replace(block_k=math.gcd(tiling.block_k, packing.group_size))

    def _launch(
        self,
        x: Tensor,
        out: Tensor,
        add: Tensor | None,
        tiling: _Tiling,
        tiles: int,
        *,
        splits: int = 1,
        schedule: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        packed, group_m = self._packed, min(tiles, _GROUP_M)
        perm = None if schedule is None else packed.perm
        multiply_tiles[group_m, cdiv(self.out_features, tiling.block_n) * splits, cdiv(tiles, group_m)](
            x=x,
            out=out,
            add=add,
            codes=packed.codes,
            scales=packed.scales,
            zeros=packed.zeros,
            g_idx=packed.g_idx,
            perm=perm,
            places=self._places,
            schedule=schedule,
            num_rows=len(x),
            splits=splits,
            pairs_per_row=len(out) // len(x),
            out_features=self.out_features,
            in_features=packed.in_features,
            row_words=packed.codes.shape[2],
            stride=out.stride(0),
            group_size=packed.packing.group_size or packed.in_features,
            rows_per_scale=packed.rows_per_scale,
            num_scale_rows=1 if packed.scales is None else packed.scales.shape[1],
            num_groups=packed.packing.num_groups,
            ACTIVATION=activation,
            BITS=packed.packing.bits,
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def stackable(packings: Sequence[Packing]) -> list[slice]:
    """Cut a projection's parts into runs that can be one matrix. Each reordered part has its own order."""
    cuts = [
        at
        for at, packing in enumerate(packings)
        if not at or packing != packings[at - 1] or packing.is_reordered
    ]
    return [slice(*ends) for ends in zip(cuts, [*cuts[1:], len(packings)], strict=True)]


class Linear:
    def __init__(self, device: Device, weights: Sequence[Weight], biases: Sequence[Stored]) -> None:
        packings = [packing_of(weight, device) for weight in weights]
        self._device = device
        self._matrices = [
            Matrix(device, pack(device, packings[run.start], [weights[run]])) for run in stackable(packings)
        ]
        self._sizes = [matrix.out_features for matrix in self._matrices]
        self._bias = None
        if biases:
            self._bias = device.rows(device.constant(np.concatenate([bias.widened() for bias in biases])))

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        device, first = self._device, self._matrices[0]
        x, add = device.rows(x), None if add is None else device.rows(add)
        if add is None and len(self._matrices) == 1 and first.plain is not None and first.is_for_cublas:
            return functional.linear(x, first.plain, self._bias)
        out, start = device.empty(len(x), sum(self._sizes)), 0
        for matrix in self._matrices:
            columns, start = slice(start, start + matrix.out_features), start + matrix.out_features
            if matrix.plain is None or not matrix.is_for_cublas:
                matrix.multiply(x, out[:, columns], None if add is None else add[:, columns])
            elif add is None:
                torch.mm(x, matrix.plain.T, out=out[:, columns])
            else:
                torch.addmm(add[:, columns], x, matrix.plain.T, out=out[:, columns])
        return out if self._bias is None else out.add_(self._bias)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """Return activation(gate) · up, where this projection gives [gate | up]."""
        out, first = self._device.empty(len(x), sum(self._sizes) // 2), self._matrices[0]
        if len(self._matrices) == 1 and self._bias is None and not first.is_for_cublas:
            first.multiply(self._device.rows(x), out, activation=activation)
        else:
            reduce_parts(self(x)[:, None], out, activation=activation)
        return out

    def lookup(self, tokens: Tensor) -> Tensor:
        (table,) = (matrix.plain for matrix in self._matrices if matrix.plain is not None)
        return self._device.rows(table.index_select(0, tokens[:, 0].clamp(min=0)))
