"""The e4m3 codes of an FP8 KV cache. They are made as bytes, and read so on sm_80, which lacks the type."""

import triton.language as tl

from ninelives.kernels.triton.language import inline
from ninelives.kernels.triton.widening import widen_fp8
from ninelives.weights.quantised import FP8_MAX

_FP8_MAX = tl.constexpr(FP8_MAX)
_NAN_CODE = tl.constexpr(0x7F)


@inline
def encode(x: tl.tensor) -> tl.tensor:
    """Round fp32 to the nearest code, or at a tie the even one. A value past ±448 is held to that."""
    size = tl.minimum(tl.abs(x), _FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    # Of the 23 bits of the mantissa 3 stay, and the exponent's bias goes from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # The last bit of 2¹⁴ is worth 2⁻⁹, which is the step between the codes below 2⁻⁶.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(x != x, _NAN_CODE, tl.where(size < 0.015625, subnormal, normal))
    return (codes | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@inline
def load_cells(cells: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Read a pool of any type. Every 16-bit type holds the value of a code exactly."""
    if cells.dtype.element_ty == tl.uint8:
        codes = tl.load(cells, mask, 0).to(tl.int16)
        values = widen_fp8(codes << 8 & -0x8000 | (codes & 0x7F) << 4, 0, dtype)
        values = tl.where(codes & 0x7F == _NAN_CODE, float("nan"), values)
    else:
        values = tl.load(cells, mask, 0.0)
    return values.to(dtype)
