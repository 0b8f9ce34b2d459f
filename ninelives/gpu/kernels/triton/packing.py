"""Copies weights to the device, in the layout that the matmul kernel reads. None is widened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.gpu.kernels.triton.device import Device, mapped
from ninelives.gpu.kernels.triton.language import LEAST_TILE, covering
from ninelives.gpu.weights.quantised import Fp8, Int4, Weight
from ninelives.gpu.weights.stored import Stored

_NATIVE_FP8 = 89  # the first capability at which Triton has the type


@dataclass(frozen=True, slots=True)
class Format:
    """Weights of one format may be stacked."""

    codes: torch.dtype  # uint8 for two int4 codes; int8 for FP8 on a chip that lacks the type
    scales: torch.dtype | None = None
    block_rows: int = 1
    run: int = 0  # inputs of a group; 0 where no block of inputs would lie within one, so a table names them
    group_count: int = 1
    has_zeros: bool = False
    is_reordered: bool = False  # act-order: the inputs are sorted by group


@dataclass(frozen=True, slots=True)
class Packed:
    """Matrices of one format and shape. Each tensor's first axis counts them."""

    format: Format
    depth: int
    codes: Tensor  # [matrices, width, depth or half of it]
    scales: Tensor | None = None  # [matrices, width / rows_per_scale, groups]
    rows_per_scale: int = 1
    zeros: Tensor | None = None  # as the scales
    groups: Tensor | None = None  # [matrices, depth], of the sorted inputs
    order: Tensor | None = None  # [matrices, depth]: the column of x that each sorted input is


def format_of(weight: Weight, device: Device) -> Format:
    if isinstance(weight, Stored):
        stored: torch.dtype = getattr(torch, weight.dtype)
        return Format(stored if stored.itemsize < device.dtype.itemsize else device.dtype)
    depth = weight.shape[1]
    size = weight.quant.group_for(depth)
    run = covering(depth, LEAST_TILE) if size >= depth else 0 if size % LEAST_TILE else size
    if isinstance(weight, Fp8):
        codes = torch.float8_e4m3fn if device.chip.capability >= _NATIVE_FP8 else torch.int8
        return Format(codes, torch.float32, weight.quant.block_rows, run, -(-depth // size))
    groups = weight.input_groups()
    is_even = groups is None or np.array_equal(np.sort(groups), np.arange(depth) // size)
    return Format(
        torch.uint8,
        getattr(torch, weight.group_scales.dtype),
        run=run if is_even else 0,
        group_count=weight.group_scales.shape[0],
        has_zeros=not weight.quant.symmetric,
        is_reordered=groups is not None,
    )


def pack(device: Device, form: Format, matrices: Sequence[Sequence[Weight]]) -> Packed:
    """Each matrix is its parts, one under the other. A reordered matrix has only one."""
    widths, depth = [part.shape[0] for part in matrices[0]], matrices[0][0].shape[1]
    length = depth // 2 if form.codes == torch.uint8 else depth
    codes = device.empty(len(matrices), sum(widths), length, dtype=form.codes)
    quantised = [[part for part in parts if not isinstance(part, Stored)] for parts in matrices]
    groups = np.array([_groups(parts[0], form) for parts in quantised if parts], np.int32)
    order = device.constant(np.argsort(groups, kind="stable").astype(np.int32)) if form.is_reordered else None
    for index, parts in enumerate(matrices):
        for target, part in zip(codes[index].split(widths), parts, strict=True):
            _copy_codes(target, part, None if order is None else order[index])
    if form.scales is None:
        return Packed(form, depth, codes)
    rows = math.gcd(form.block_rows, *widths[:-1])  # no block of scales may straddle two parts
    scales = np.array([np.concatenate([part.scales().T[::rows] for part in parts]) for parts in quantised])
    # Reading a symmetric model's zero points is what checks them.
    zeros = [[part.zero_points().T for part in parts if isinstance(part, Int4)] for parts in quantised]
    return Packed(
        form,
        depth,
        codes,
        device.constant(scales).to(form.scales),
        rows,
        device.constant(np.array([np.concatenate(parts) for parts in zeros])) if form.has_zeros else None,
        None if form.run else device.constant(np.sort(groups)),
        order,
    )


def _groups(weight: Fp8 | Int4, form: Format) -> NDArray[np.int32]:
    groups, depth = (
        weight.input_groups() if isinstance(weight, Int4) and form.is_reordered else None,
        weight.shape[1],
    )
    return np.arange(depth, dtype=np.int32) // weight.quant.group_for(depth) if groups is None else groups


def _copy_codes(target: Tensor, weight: Weight, order: Tensor | None) -> None:
    if isinstance(weight, Stored):
        target.copy_(mapped(weight))
    elif isinstance(weight, Fp8):
        target.view(torch.uint8).copy_(mapped(weight.codes).view(torch.uint8))
    else:
        # A word's bytes hold its inputs in rising order, the even one of each two in the low bits.
        target.view(torch.int32).copy_(mapped(weight.codes).to(target.device).T)
        if order is not None:
            nibbles = torch.stack([target & 15, target >> 4], 2).flatten(1)[:, order]
            target.copy_(nibbles[:, ::2] | nibbles[:, 1::2] << 4)
