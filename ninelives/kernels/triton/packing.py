"""Copies weights to the device, in the layout that the matmul kernel reads. None is widened."""

import functools
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, next_power_of_2
from ninelives.specs.quantisation import CodeType
from ninelives.specs.rounding import cdiv
from ninelives.weights.quantised import Quantised, Weight
from ninelives.weights.stored import Stored

_FP4_RUN = 4 * LEAST_TILE  # inputs whose bytes of scale are one word
_E8M0_BIAS, _E8M0_NAN = 127, 255
_FLOAT16_EXPONENT = 13  # the largest at which 6, the largest FP4 code, is still finite


@dataclass(frozen=True, slots=True)
class Packing:
    """Weights of one packing may be stacked."""

    words: torch.dtype
    bits: int  # of one weight
    code_type: CodeType | None = None
    scales: torch.dtype | None = None
    block_rows: int = 0  # only with FP8 inputs; other parts that are stacked may each have their own
    # 0 where no block of inputs would lie within one group, so `g_idx` names each input's.
    group_size: int = 0
    num_groups: int = 1
    has_zeros: bool = False
    is_reordered: bool = False  # act-order: the inputs are sorted by group

    @property
    def planes(self) -> int:
        return 8 * self.words.itemsize // self.bits

    @property
    def input_group(self) -> int:
        """The inputs that share a scale if they are to be FP8, and else 0."""
        return self.group_size if self.words == torch.float8_e4m3fn else 0

    @property
    def has_byte_scales(self) -> bool:
        """FP4 has these beside its codes. Its `scales` are the global ones, so they have one group."""
        return self.code_type in ("nvfp4", "mxfp4")

    @property
    def is_scaled_once(self) -> bool:
        """An output has one scale, which multiplies its finished sum."""
        return self.num_groups == 1 and self.group_size > 0 and not self.input_group

    def describe(self) -> str:
        """Tell apart the packings of one size that may need other kernels."""
        notes = {
            str(self.words).removeprefix("torch."): self.scales is None and self.bits == 16,
            f"groups of {self.group_size or 'any size'}": self.scales is not None and not self.is_scaled_once,
            "one scale an output": self.is_scaled_once and not self.has_byte_scales,
            "FP8 inputs": self.input_group,
            "zero points": self.has_zeros,
            "act-order": self.is_reordered,
        }
        return "".join(f", {note}" for note, applies in notes.items() if applies)


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """Matrices of one packing and shape. Each tensor's first axis counts them."""

    packing: Packing
    in_features: int
    codes: Tensor  # [matrices, out_features, words]
    scales: Tensor | None = None  # [matrices, out_features / rows_per_scale, groups]
    rows_per_scale: int = 1
    zeros: Tensor | None = None  # as the scales
    g_idx: Tensor | None = None  # [matrices, in_features], of the sorted inputs
    perm: Tensor | None = None  # [matrices, in_features]: the column of x that each sorted input is
    byte_scales: Tensor | None = None  # [matrices, out_features, runs of 64 inputs], with a word for each


def packing_of(weight: Weight, device: Device) -> Packing:
    if isinstance(weight, Stored):
        stored: torch.dtype = getattr(torch, weight.dtype)
        held = stored if stored.itemsize < device.dtype.itemsize else device.dtype
        return Packing(held, 8 * held.itemsize)
    code_type, in_features, size = weight.code_type, weight.shape[1], weight.group_size
    if code_type == "fp8" and device.has_fp8_arithmetic and weight.input_group:
        return Packing(
            torch.float8_e4m3fn, 8, code_type, torch.float32, weight.block_rows, size, weight.num_groups
        )
    whole = next_power_of_2(in_features, 4 * LEAST_TILE)
    if weight.has_byte_scales:
        return Packing(torch.int16, 4, code_type, torch.float32, group_size=whole)
    group_size = whole if size >= in_features else 0 if size % (2 * LEAST_TILE) else size
    if code_type != "int4":
        return Packing(
            torch.int16, 8, code_type, torch.float32, group_size=group_size, num_groups=weight.num_groups
        )
    groups = weight.read_g_idx()
    is_even = groups is None or np.array_equal(np.sort(groups), np.arange(in_features) // size)
    group_size *= is_even
    # A block of inputs must lie within one group, so small groups get narrow words.
    has_wide_words = group_size and group_size % (4 * LEAST_TILE) == 0
    return Packing(
        words=torch.int16 if has_wide_words else torch.uint8,
        bits=4,
        code_type=code_type,
        scales=getattr(torch, weight.scales.dtype),
        group_size=group_size,
        num_groups=weight.num_groups,
        has_zeros=weight.zeros is not None,
        is_reordered=groups is not None,
    )


def pack(device: Device, packing: Packing, matrices: Sequence[Sequence[Weight]]) -> PackedWeight:
    """Each matrix is its parts, one under the other. A reordered matrix has only one."""
    sizes, in_features = [part.shape[0] for part in matrices[0]], matrices[0][0].shape[1]
    row_words = (
        in_features if packing.planes == 1 else LEAST_TILE * cdiv(in_features, LEAST_TILE * packing.planes)
    )
    codes = device.empty(len(matrices), sum(sizes), row_words, dtype=packing.words)
    quantised = [[part for part in parts if not isinstance(part, Stored)] for parts in matrices]
    groups = np.array([_groups(parts[0], packing) for parts in quantised if parts], np.int32)
    perm = (
        device.constant(np.argsort(groups, kind="stable").astype(np.int32)) if packing.is_reordered else None
    )
    for index, parts in enumerate(matrices):
        for target, part in zip(torch.split(codes[index], sizes), parts, strict=True):
            _copy_codes(target, part, packing, None if perm is None else perm[index])
    if packing.scales is None:
        return PackedWeight(packing, in_features, codes)
    if packing.has_byte_scales:
        return _with_byte_scales(device, PackedWeight(packing, in_features, codes), quantised)
    # No block of scales may straddle two parts.
    rows = math.gcd(*(part.block_rows for parts in quantised for part in parts), *sizes[:-1])
    scales = np.array(
        [np.concatenate([part.read_scales().T[::rows] for part in parts]) for parts in quantised]
    )
    zeros = None
    if packing.has_zeros:
        zeros = np.array(
            [np.concatenate([part.read_zeros().T[::rows] for part in parts]) for parts in quantised]
        )
    return PackedWeight(
        packing=packing,
        in_features=in_features,
        codes=codes,
        scales=device.constant(scales).to(packing.scales),
        rows_per_scale=rows,
        zeros=None if zeros is None else device.constant(zeros),
        g_idx=None if packing.group_size else device.constant(np.sort(groups)),
        perm=perm,
    )


def _with_byte_scales(device: Device, packed: PackedWeight, matrices: list[list[Quantised]]) -> PackedWeight:
    """Each part has its own global scale."""
    sizes, runs = [part.shape[0] for part in matrices[0]], cdiv(packed.in_features, _FP4_RUN)
    word = torch.int32 if packed.packing.code_type == "nvfp4" else torch.int16
    octets = device.zeros(len(matrices), sum(sizes), runs * word.itemsize, dtype=torch.uint8)
    global_scales = np.empty((len(matrices), len(sizes)), np.float32)
    for index, parts in enumerate(matrices):
        for place, (target, part) in enumerate(zip(torch.split(octets[index], sizes), parts, strict=True)):
            own, global_scales[index, place] = _byte_scales(part, device.dtype)
            target[:, : len(own)] = device.constant(own).T
    rows = math.gcd(*sizes)
    scales = device.constant(global_scales.repeat([size // rows for size in sizes], 1)[:, :, None])
    return replace(packed, scales=scales, rows_per_scale=rows, byte_scales=octets.view(word))


def _byte_scales(weight: Quantised, dtype: torch.dtype) -> tuple[NDArray[np.uint8], float]:
    """Return them and the global scale, which takes what float16 cannot hold of MXFP4's exponents.

    Every weight down to 2⁻³⁶ of the largest scale then stays exact.
    """
    octets = weight.scales.view()
    if weight.code_type != "mxfp4" or dtype != torch.float16:
        return octets, weight.global_scale
    is_number = octets != _E8M0_NAN
    shift = max(int(octets.max(initial=0, where=is_number)) - _FLOAT16_EXPONENT, 1) - _E8M0_BIAS
    moved = np.where(is_number, (octets.astype(np.int16) - shift).clip(0), _E8M0_NAN)
    return moved.astype(np.uint8), 2.0**shift


def _groups(weight: Quantised, packing: Packing) -> NDArray[np.int32]:
    in_features = weight.shape[1]
    groups = weight.read_g_idx() if packing.is_reordered else None
    return np.arange(in_features, dtype=np.int32) // weight.group_size if groups is None else groups


def _copy_codes(target: Tensor, weight: Weight, packing: Packing, perm: Tensor | None) -> None:
    if isinstance(weight, Stored):
        target.copy_(mapped(weight))
        return
    if packing.input_group:
        target.copy_(mapped(weight.codes))
        return
    stored = mapped(weight.codes).to(target.device)
    if packing.bits == 8:
        codes = stored.view(torch.uint8)
    else:
        # A word's bytes hold its inputs in rising order, the even one of each two in the low bits.
        pairs = stored.T.reshape(-1).view(torch.uint8).view(len(target), -1)
        codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
    codes = codes if perm is None else codes[:, perm]
    if missing := target.shape[1] * packing.planes - codes.shape[1]:
        codes = functional.pad(codes, (0, missing))
    planes = codes.reshape(len(target), -1, packing.planes, LEAST_TILE).to(packing.words).unbind(2)
    if weight.code_type == "fp8":
        # The first code lies where a bfloat16 wants it, and the second in the bits that are left.
        one, other = planes
        words = (one & 0x80) << 8 | (one & 0x7F) << 4
        words |= (other & 0x70) << 8 | (other & 0x80) << 4 | other & 0x0F
    else:
        words = functools.reduce(lambda higher, plane: higher << packing.bits | plane, reversed(planes))
    target.copy_(words.flatten(1))


def mapped(stored: Stored) -> Tensor:
    """Return a tensor over the file's pages, which is only to be copied from."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(stored.view()).view(getattr(torch, stored.dtype))
