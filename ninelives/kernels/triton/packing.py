"""Copies weights to the device, in the layout that the matmul kernel reads. None is widened."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, cdiv, next_power_of_2
from ninelives.weights.quantised import Fp8, Int4, Weight
from ninelives.weights.stored import Stored


@dataclass(frozen=True, slots=True)
class Format:
    """Weights of one format may be stacked."""

    words: torch.dtype
    bits: int  # of one weight
    scales: torch.dtype | None = None
    block_rows: int = 1
    run: int = 0  # inputs of a group; 0 where no block of inputs would lie within one, so a table names them
    group_count: int = 1
    has_zeros: bool = False
    is_reordered: bool = False  # act-order: the inputs are sorted by group

    @property
    def planes(self) -> int:
        return 8 * self.words.itemsize // self.bits


@dataclass(frozen=True, slots=True)
class Packed:
    """Matrices of one format and shape. Each tensor's first axis counts them."""

    format: Format
    depth: int
    codes: Tensor  # [matrices, width, words]
    scales: Tensor | None = None  # [matrices, width / rows_per_scale, groups]
    rows_per_scale: int = 1
    zeros: Tensor | None = None  # as the scales
    groups: Tensor | None = None  # [matrices, depth], of the sorted inputs
    order: Tensor | None = None  # [matrices, depth]: the column of x that each sorted input is


def format_of(weight: Weight, device: Device) -> Format:
    if isinstance(weight, Stored):
        stored: torch.dtype = getattr(torch, weight.dtype)
        held = stored if stored.itemsize < device.dtype.itemsize else device.dtype
        return Format(held, 8 * held.itemsize)
    depth = weight.shape[1]
    size = weight.quant.group_for(depth)
    run = next_power_of_2(depth, 4 * LEAST_TILE) if size >= depth else 0 if size % (2 * LEAST_TILE) else size
    if isinstance(weight, Fp8):
        return Format(torch.int16, 8, torch.float32, weight.quant.block_rows, run, -(-depth // size))
    groups = weight.input_groups()
    is_even = groups is None or np.array_equal(np.sort(groups), np.arange(depth) // size)
    run *= is_even
    return Format(
        torch.int16 if run and run % (4 * LEAST_TILE) == 0 else torch.uint8,  # a block must lie in one group
        4,
        getattr(torch, weight.group_scales.dtype),
        run=run,
        group_count=weight.group_scales.shape[0],
        has_zeros=not weight.quant.symmetric,
        is_reordered=groups is not None,
    )


def pack(device: Device, form: Format, matrices: Sequence[Sequence[Weight]]) -> Packed:
    """Each matrix is its parts, one under the other. A reordered matrix has only one."""
    widths, depth = [part.shape[0] for part in matrices[0]], matrices[0][0].shape[1]
    length = depth if form.scales is None else LEAST_TILE * cdiv(depth, LEAST_TILE * form.planes)
    codes = device.empty(len(matrices), sum(widths), length, dtype=form.words)
    quantised = [[part for part in parts if not isinstance(part, Stored)] for parts in matrices]
    groups = np.array([_groups(parts[0], form) for parts in quantised if parts], np.int32)
    order = device.constant(np.argsort(groups, kind="stable").astype(np.int32)) if form.is_reordered else None
    for index, parts in enumerate(matrices):
        for target, part in zip(torch.split(codes[index], widths), parts, strict=True):
            _copy_codes(target, part, form, None if order is None else order[index])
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
    depth = weight.shape[1]
    groups = weight.input_groups() if isinstance(weight, Int4) and form.is_reordered else None
    return np.arange(depth, dtype=np.int32) // weight.quant.group_for(depth) if groups is None else groups


def _copy_codes(target: Tensor, weight: Weight, form: Format, order: Tensor | None) -> None:
    if isinstance(weight, Stored):
        target.copy_(mapped(weight))
        return
    stored = mapped(weight.codes).to(target.device)
    if isinstance(weight, Fp8):
        codes = stored.view(torch.uint8)
    else:
        # A word's bytes hold its inputs in rising order, the even one of each two in the low bits.
        pairs = stored.T.reshape(-1).view(torch.uint8).view(len(target), -1)
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    codes = codes if order is None else codes[:, order]
    if missing := target.shape[1] * form.planes - codes.shape[1]:
        codes = functional.pad(codes, (0, missing))
    planes = codes.reshape(len(target), -1, form.planes, LEAST_TILE).to(form.words).unbind(2)
    if isinstance(weight, Fp8):
        # The first code lies where a bfloat16 wants it, and the second in the bits that are left.
        one, other = planes
        words = (one & 0x80) << 8 | (one & 0x7F) << 4
        words |= (other & 0x70) << 8 | (other & 0x80) << 4 | other & 0x0F
    else:
        words = functools.reduce(lambda higher, plane: higher << 4 | plane, reversed(planes))
    target.copy_(words.flatten(1))


def mapped(stored: Stored) -> Tensor:
    """Return a tensor over the file's pages, which is only to be copied from."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(stored.view()).view(getattr(torch, stored.dtype))
