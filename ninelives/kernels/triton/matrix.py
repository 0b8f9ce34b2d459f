"""Packed matrices, and the launch of the matmul kernel on them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.matmul import multiply_tiles
from ninelives.kernels.triton.packing import PackedWeight
from ninelives.kernels.triton.rowwise import fp8_of
from ninelives.kernels.triton.tilings import Tiling
from ninelives.specs.model import Activation
from ninelives.specs.rounding import cdiv

_GROUP_M = 8  # tiles of rows that run together, so that they and their weights meet in the L2 cache


class ExpertSchedule(NamedTuple):
    """How a step's pairs of a token and an expert lie in tiles."""

    schedule: Tensor
    tiles: int  # at most


def multiply(
    device: Device,
    packed: PackedWeight,
    tiling: Tiling,
    x: Rows,
    out: Tensor,
    *,
    add: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    routed: ExpertSchedule | None = None,
    places: Tensor | None = None,
) -> None:
    """Write x Wᵀ + bias + add into `out`, which like `add` may be some columns of a wider matrix.

    For experts, `places` gives each one's matrix, or -1. `out` then has a row a pair, and x a row a pair or a
    token, and `bias` a row a matrix. Only the pairs of these matrices are written.
    """
    packing, out_features = packed.packing, packed.codes.shape[1]
    inputs, x_scales = (
        fp8_of(device, x, packing.input_group) if packing.input_group else (tensor_of(device, x), None)
    )
    if packed.perm is not None and routed is None:
        inputs = inputs[:, packed.perm[0]].contiguous()
    tiles = routed.tiles if routed else cdiv(len(x), tiling.block_m)
    blocks = cdiv(out_features, tiling.block_n)
    group_m, splits = min(tiles, _GROUP_M), tiling.splits
    part_sizes = (tiles * blocks * splits, tiling.block_n, tiling.block_m)
    multiply_tiles[group_m, blocks * splits, cdiv(tiles, group_m)](
        x=inputs,
        x_scales=x_scales,
        out=out,
        add=add,
        bias=bias,
        parts=device.empty(*part_sizes, dtype=torch.float32) if splits > 1 else None,
        counters=device.counters,
        codes=packed.codes,
        byte_scales=packed.byte_scales,
        scales=packed.scales,
        zeros=packed.zeros,
        g_idx=packed.g_idx,
        perm=packed.perm if routed else None,
        places=places,
        schedule=routed.schedule if routed else None,
        num_rows=len(x),
        splits=splits,
        pairs_per_row=len(out) // len(x),
        scale_stride=len(inputs),
        out_features=out_features,
        in_features=packed.in_features,
        row_words=packed.codes.shape[2],
        stride=out.stride(0),
        group_size=packing.group_size or packed.in_features,
        rows_per_scale=packed.rows_per_scale,
        num_scale_rows=1 if packed.scales is None else packed.scales.shape[1],
        num_groups=packing.num_groups,
        ACTIVATION=activation,
        CODE_TYPE=packing.code_type,
        BITS=packing.bits,
        IS_SCALED_ONCE=packing.is_scaled_once,
        BLOCK_M=tiling.block_m,
        BLOCK_N=tiling.block_n,
        BLOCK_K=tiling.block_k,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
