"""FlashInfer's product of FP8 in blocks, for Blackwell.

Its DeepGEMM product for Hopper is not offered: that compiles as it meets new numbers of rows.
"""

from collections.abc import Sequence
from typing import cast

from flashinfer import gemm
from torch import Tensor

from ninelives.kernels.triton.activations import Rows
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.libraries import FP8_BLOCK, Product, has_square_fp8_blocks, with_bias
from ninelives.kernels.triton.packing import PackedWeight, Packing
from ninelives.kernels.triton.rowwise import fp8_of
from ninelives.weights.quantised import Weight


def _takes_cutlass(device: Device, packing: Packing, weights: Sequence[Weight]) -> bool:
    return device.chip.capability in (100, 103, 120, 121) and has_square_fp8_blocks(packing, weights)


def _by_cutlass(device: Device, packed: PackedWeight, x: Rows, bias: Tensor | None) -> Tensor:
    codes, scales = fp8_of(device, x, FP8_BLOCK)
    y = gemm.gemm_fp8_nt_groupwise(
        codes,
        packed.codes[0],
        a_scale=scales.T.contiguous(),
        b_scale=cast(Tensor, packed.scales)[0],
        scale_major_mode="K",
        out_dtype=device.dtype,
    )
    return with_bias(y[: len(x)], bias)


PRODUCTS = (Product("FlashInfer CUTLASS", _takes_cutlass, _by_cutlass),)
