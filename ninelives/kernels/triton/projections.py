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
from ninelives.kernels.triton.packing import Format, Packed, format_of, pack
from ninelives.kernels.triton.reduction import finish
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_BAND = 8  # tiles of rows that run together, so that they and their weights meet in the L2 cache
_PROGRAMS_PER_PROCESSOR = 2  # fewer leave too few loads in flight to use the memory's bandwidth
_LEAST_STEPS, _MOST_SPLITS = 4, 8  # of a split of the inputs


class Routed(NamedTuple):
    """How a step's pairs of a token and an expert lie in tiles."""

    schedule: Tensor
    tiles: int  # at most
    height: int


class _Tiling(NamedTuple):
    height: int
    width: int
    depth: int
    warps: int
    stages: int


def tile_height(device: Device, rows: int) -> int:
    """There are few heights, since each is compiled when it is first met."""
    return min(next_power_of_2(rows, LEAST_TILE), 128 if device.dtype.itemsize == 2 else 32)


class Matrix:
    """Matrices of one format and shape. For experts, `places` gives each expert's matrix, or -1."""

    def __init__(self, device: Device, packed: Packed, places: Tensor | None = None) -> None:
        self.width = packed.codes.shape[1]
        self.plain = packed.codes[0] if packed.scales is None else None
        self.is_for_cublas = packed.format.words == device.dtype
        self._device = device
        self._packed = packed
        self._places = places

    def multiply(self, x: Tensor, out: Tensor, add: Tensor | None = None, *, is_gated: bool = False) -> None:
        """Write x Wᵀ + add into `out`. Both may be columns of wider matrices, of one width."""
        device, packed, rows = self._device, self._packed, len(x)
        if packed.order is not None:
            x = x[:, packed.order[0]].contiguous()
        tiling = self._tiling(tile_height(device, rows))
        tiles = cdiv(rows, tiling.height)
        programs = tiles * cdiv(self.width, tiling.width)
        wanted = _PROGRAMS_PER_PROCESSOR * device.chip.processors // programs
        splits = min(wanted, packed.depth // (_LEAST_STEPS * tiling.depth), _MOST_SPLITS)
        if splits <= 1:
            self._launch(x, out, add, tiling, tiles, is_gated=is_gated)
            return
        parts = device.empty(rows, splits, self.width, dtype=torch.float32)
        self._launch(x, parts.flatten(0, 1), None, tiling, tiles, splits=splits)
        finish(parts, out, add, is_gated=is_gated)

    def multiply_pairs(self, x: Tensor, out: Tensor, routed: Routed, *, is_gated: bool = False) -> None:
        """`out` has a row a pair, and x a row a pair or a token. Only these matrices' pairs are written."""
        tiling = self._tiling(routed.height)
        self._launch(x, out, None, tiling, routed.tiles, schedule=routed.schedule, is_gated=is_gated)

    def _tiling(self, height: int) -> _Tiling:
        form = self._packed.format
        if self._device.dtype.itemsize == 4:
            tiling = _Tiling(height, 64, 64, 4, 2)
        elif form.scales is not None and not form.run:
            tiling = _Tiling(height, 64, 32, 4, 2)  # every weight has a scale and a zero point in registers
        elif height == 128:
            tiling = _Tiling(height, 128, 64, 8, 3)
        else:
            tiling = _Tiling(height, 64, 128, 4, 4 if height <= 32 else 3)
        return tiling._replace(depth=math.gcd(tiling.depth, form.run))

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
        is_gated: bool = False,
    ) -> None:
        packed, band = self._packed, min(tiles, _BAND)
        order = None if schedule is None else packed.order
        scale_count = 1 if packed.scales is None else packed.scales.shape[1]
        multiply_tiles[band, cdiv(self.width, tiling.width) * splits, cdiv(tiles, band)](
            *(x, out, add, packed.codes, packed.scales, packed.zeros, packed.groups, order),
            *(self._places, schedule, len(x), splits, len(out) // len(x)),
            *(self.width, packed.depth, packed.codes.shape[2], out.stride(0)),
            *(
                packed.format.run or packed.depth,
                packed.rows_per_scale,
                scale_count,
                packed.format.group_count,
            ),
            *(is_gated, packed.format.bits, tiling.height, tiling.width, tiling.depth),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )


def stackable(formats: Sequence[Format]) -> list[slice]:
    """Cut a projection's parts into runs that can be one matrix. Each reordered part has its own order."""
    cuts = [at for at, form in enumerate(formats) if not at or form != formats[at - 1] or form.is_reordered]
    return [slice(*ends) for ends in zip(cuts, [*cuts[1:], len(formats)], strict=True)]


class Linear:
    def __init__(self, device: Device, weights: Sequence[Weight], biases: Sequence[Stored]) -> None:
        formats = [format_of(weight, device) for weight in weights]
        self._device = device
        self._matrices = [
            Matrix(device, pack(device, formats[run.start], [weights[run]])) for run in stackable(formats)
        ]
        self._widths = [matrix.width for matrix in self._matrices]
        self._bias = None
        if biases:
            self._bias = device.rows(device.constant(np.concatenate([bias.widened() for bias in biases])))

    def __call__(self, x: Tensor, add: Tensor | None = None) -> Tensor:
        device, first = self._device, self._matrices[0]
        x, add = device.rows(x), None if add is None else device.rows(add)
        if add is None and len(self._matrices) == 1 and first.plain is not None and first.is_for_cublas:
            return functional.linear(x, first.plain, self._bias)
        out, start = device.empty(len(x), sum(self._widths)), 0
        for matrix in self._matrices:
            columns, start = slice(start, start + matrix.width), start + matrix.width
            if matrix.plain is None or not matrix.is_for_cublas:
                matrix.multiply(x, out[:, columns], None if add is None else add[:, columns])
            elif add is None:
                torch.mm(x, matrix.plain.T, out=out[:, columns])
            else:
                torch.addmm(add[:, columns], x, matrix.plain.T, out=out[:, columns])
        return out if self._bias is None else out.add_(self._bias)

    def gated(self, x: Tensor) -> Tensor:
        """Return silu(gate) · up, where this projection gives [gate | up]."""
        out, first = self._device.empty(len(x), sum(self._widths) // 2), self._matrices[0]
        if len(self._matrices) == 1 and self._bias is None and not first.is_for_cublas:
            first.multiply(self._device.rows(x), out, is_gated=True)
        else:
            finish(self(x)[:, None], out, is_gated=True)
        return out

    def lookup(self, tokens: Tensor) -> Tensor:
        (table,) = (matrix.plain for matrix in self._matrices if matrix.plain is not None)
        return self._device.rows(table.index_select(0, tokens[:, 0].clamp(min=0)))
