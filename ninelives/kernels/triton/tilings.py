"""The tilings of the matmul kernel that are worth timing. Each list begins with the default."""

import math
import sys
from collections.abc import Iterable
from typing import NamedTuple

from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, next_power_of_2
from ninelives.kernels.triton.packing import Packing
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import TUNED_ROWS

_PROGRAMS_PER_PROCESSOR = 2  # fewer leave too few loads in flight to use the memory's bandwidth
_MIN_SPLIT_STEPS, _MAX_SPLITS = 4, 8  # of a split of the inputs
_FIXED_BLOCK_K = 64  # under --deterministic
# Blackwell's tensor memory has 512 columns of 128 sums. Half of them are left for the widened weights.
_SUM_COLUMNS, _COLUMN_HEIGHT = 256, 128


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    splits: int = 1

    @property
    def name(self) -> str:
        tile, splits = f"{self.block_m} x {self.block_n} x {self.block_k}", f", {self.splits} splits"
        return f"triton {tile}, {self.warps} warps, {self.stages} stages{splits * (self.splits > 1)}"


def block_m_for(device: Device, rows: int, packings: Iterable[Packing]) -> int:
    """Return a height at which each of these packings has tilings."""
    most = min(128 if device.dtype.itemsize == 2 else 32, *(_most_columns(device, one) for one in packings))
    return min(next_power_of_2(rows, LEAST_TILE), most)


def tilings_of(device: Device, packing: Packing, block_m: int) -> list[Tiling]:
    """Return tilings of about this height. Under --deterministic, they all sum in the same order."""
    if device.dtype.itemsize == 4:
        sizes = [(block_m, 64, 64, 4, 2)]
    elif packing.scales is not None and not packing.group_size:
        sizes = [(block_m, 64, 32, 4, 2)]  # every weight has a scale and a zero point in registers
    elif block_m < 128:
        sizes = [
            (block_m, 64, 128, 4, 4 if block_m <= 32 else 3),
            (block_m, 32, 256, 4, 3),
            (block_m, 128, 128, 4, 3),
        ]
    elif packing.scales is None or packing.is_scaled_once:
        sizes = [(128, 128, 64, 8, 3), (128, 256, 64, 8, 3), (64, 128, 64, 4, 4)]
    else:  # a group's own sums take as many registers again
        sizes = [(128, 128, 64, 8, 3), (128, 64, 128, 4, 4), (64, 128, 128, 4, 4)]
    # A narrower tile takes other instructions on Hopper, which round otherwise.
    least_n = 64 if device.is_deterministic else 0
    tilings = [_fitted(device, packing, Tiling(*size)) for size in sizes if size[1] >= least_n]
    most = _most_columns(device, packing)
    return [one for one in dict.fromkeys(tilings) if one.block_m * cdiv(one.block_n, _COLUMN_HEIGHT) <= most]


def with_splits(
    device: Device, tilings: list[Tiling], rows: int, out_features: int, in_features: int
) -> list[Tiling]:
    """Split the inputs where the tiles are too few to fill the chip. The default is also offered whole.

    The last of TUNED_ROWS serves any number of rows, whose tiles might outnumber the counters.
    """
    if device.is_deterministic:
        return tilings

    def split(tiling: Tiling) -> Tiling:
        programs = cdiv(rows, tiling.block_m) * cdiv(out_features, tiling.block_n)
        wanted = _PROGRAMS_PER_PROCESSOR * device.chip.processors // programs
        most = min(in_features // (_MIN_SPLIT_STEPS * tiling.block_k), _MAX_SPLITS)
        return tiling._replace(splits=max(min(wanted, most), 1) if rows < TUNED_ROWS[-1] else 1)

    return list(dict.fromkeys([*map(split, tilings), tilings[0]]))


def _most_columns(device: Device, packing: Packing) -> int:
    """Where sums lie in tensor memory, Triton gives each plane's product a copy of them."""
    return _SUM_COLUMNS // packing.planes if device.chip.capability // 10 in (10, 11) else sys.maxsize


def _fitted(device: Device, packing: Packing, tiling: Tiling) -> Tiling:
    """A block of inputs lies within a group, and the stages fit the shared memory."""
    block_k = min(tiling.block_k, _FIXED_BLOCK_K) if device.is_deterministic else tiling.block_k
    block_k = packing.input_group or math.gcd(block_k, packing.group_size)
    input_bits = 8 if packing.input_group else 8 * device.dtype.itemsize
    stage_bytes = block_k * (tiling.block_m * input_bits + tiling.block_n * packing.bits) // 8
    stages = min(tiling.stages, max(device.chip.shared_bytes // stage_bytes, 2))
    return tiling._replace(block_k=block_k, stages=stages)
