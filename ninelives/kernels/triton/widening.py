"""Turns one plane of packed codes into activations' values, exactly and with no conversion instruction."""

import triton.language as tl

from ninelives.kernels.triton.language import inline


@inline
def widen_fp8(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Set a code's sign at bit 15 and the rest at bits 10 to 4, then undo bfloat16's larger exponent bias.

    sm_80 has no FP8 type, and on later chips Triton's cast to bfloat16 takes the slow conversion unit.
    """
    bits = words.to(tl.uint16, bitcast=True)
    bits = bits & 0x87F0 if PLANE == 0 else (bits << 4) & 0x80F0 | (bits >> 4) & 0x0700
    if DTYPE.is_bf16():
        values = bits.to(tl.bfloat16, bitcast=True) * 2.0**120
    else:
        values = ((bits & 0x8000 | (bits & 0x07F0) << 3).to(tl.float16, bitcast=True) * 2.0**8).to(DTYPE)
    return values


@inline
def widen_int4(words: tl.tensor, zeros: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A code is set into the low bits of 128 or 1024, since converting integers is slower than memory."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    BASE: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    codes = ((words.to(tl.int16) >> 4 * PLANE) & 15 | BASE).to(HALF, bitcast=True)
    if zeros is None:
        values = codes - (136.0 if DTYPE.is_bf16() else 1032.0)  # a symmetric model's zero point is 8
    else:
        values = codes - (zeros.to(tl.int16) | BASE).to(HALF, bitcast=True)
    return values.to(DTYPE)


@inline
def widen_int8(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """As for int4. A code is its low seven bits less its top bit, and each of those fits a bfloat16."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    BASE: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    codes = words >> 8 * PLANE
    low, top = (codes & 0x7F | BASE).to(HALF, bitcast=True), (codes & 0x80 | BASE).to(HALF, bitcast=True)
    return (low - top).to(DTYPE)


@inline
def widen_fp4(words: tl.tensor, PLANE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """A signed shift leaves the sign on top, and puts the rest around the start of the fraction."""
    codes = words << 12 - 4 * PLANE
    if DTYPE.is_bf16():
        bits = (codes >> 6).to(tl.uint16, bitcast=True) & 0x81C0
        values = bits.to(tl.bfloat16, bitcast=True) * 2.0**126
    else:
        bits = (codes >> 3).to(tl.uint16, bitcast=True) & 0x8E00
        values = (bits.to(tl.float16, bitcast=True) * 2.0**14).to(DTYPE)
    return values


@inline
def widen_byte_scales(
    words: tl.tensor, PLANE: tl.constexpr, CODE_TYPE: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """A word holds the scales of four planes: an e4m3 for each, or an exponent for each two."""
    if CODE_TYPE == "nvfp4":
        octets = (words >> 8 * PLANE).to(tl.int16)
        values = widen_fp8(octets << 8 & -0x8000 | (octets & 0x7F) << 4, 0, DTYPE)
        values = tl.where(octets & 0x7F == 0x7F, float("nan"), values).to(DTYPE)
    else:
        # The first bit of the fraction makes 2⁻¹²⁷ of the least exponent, and a NaN of the largest.
        octets = words >> 8 * (PLANE // 2) & 0xFF
        bits = octets << 7 | tl.where(octets + 1 & 0xFE == 0, 0x40, 0).to(tl.int16)
        if DTYPE.is_bf16():
            values = bits.to(tl.bfloat16, bitcast=True)
        else:
            values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True).to(DTYPE)
    return values
