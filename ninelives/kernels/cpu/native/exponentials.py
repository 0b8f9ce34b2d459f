"""The encoders' exponentials, in their softmax and their GELU.

Each is a long chain of dependent operations, and a CPU overlaps too few of them to stay busy. So they take
several vectors as one wider one, which the compiler splits and interleaves.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from ninelives.kernels.cpu.encoding import SLACK
from ninelives.kernels.cpu.native.language import F32, I32, I64, INT, Builder, Value, call, primitive
from ninelives.kernels.cpu.native.tiles import BLOCK_N, fetch, put
from ninelives.kernels.cpu.native.vectors import fma, larger
from ninelives.kernels.projections import GELU_CUBIC, GELU_LINEAR

_EXP2_SERIES = [*map(float, Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(kind=Polynomial).coef)]
_TAIL_DEGREE, _TAIL_END = 8, 6.0  # from there on, a GELU is within 1e-8 of max(x, 0)


def _like(x: Value, value: float) -> Value:
    return x.type([value] * x.type.count)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    total = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = fma(b, total, x, _like(x, coefficient))
    return total


def _exp2(b: Builder, x: Value) -> Value:
    """For x from -127, which gives 0, up to 0. It is right to 3 parts in ten million, and keeps NaN."""
    rounder, integers = _like(x, 1.5 * 2**23 + 127), ir.VectorType(I32, x.type.count)
    shifted = b.fadd(x, rounder)  # its low bits are the result's exponent field
    scale = b.bitcast(b.shl(b.bitcast(shifted, integers), integers([23] * integers.count)), x.type)
    return b.fmul(_polynomial(b, b.fsub(x, b.fsub(shifted, rounder)), _EXP2_SERIES), scale)


def _weigher(lines: int) -> Callable[..., None]:
    """Turns lines of BLOCK_N scores s into 2 ** (s - row_max), and adds those to `row_sum`."""

    def weigh(b: Builder, scores: Value, row_max: Value, row_sum: Value) -> None:
        line = ir.VectorType(F32, BLOCK_N)
        top, total = fetch(b, row_max, line), fetch(b, row_sum, line)
        lanes = ir.VectorType(I32, lines * BLOCK_N)([*range(BLOCK_N)] * lines)
        tops = b.shuffle_vector(top, top, lanes)
        x = b.fsub(fetch(b, scores, tops.type), tops)
        put(b, scores, _exp2(b, larger(b, _like(x, -127.0), x)))
        weights = [fetch(b, b.add(scores, I64(4 * BLOCK_N * at)), line) for at in range(lines)]
        put(b, row_sum, b.fadd(total, b.fadd(*weights) if lines == 2 else weights[0]))

    return primitive(types.void, INT, INT, INT)(weigh)


weigh_one, weigh_two = _weigher(1), _weigher(2)


def _gelu(tail: Callable[[float], float]) -> Callable[..., None]:
    """Overwrites SLACK values with max(x, 0) - |x| · tail(|x|), to within 1e-7 before rounding.

    The tail's logarithm is smooth, so a short polynomial fits it, and nothing is divided.
    """
    sizes = np.linspace(0, _TAIL_END, 600)
    tails = np.array([tail(size) for size in sizes])
    fitted = Polynomial.fit(sizes, np.log2(tails), _TAIL_DEGREE, w=tails * (sizes + 0.1))
    series = [*map(float, fitted.convert().coef)]

    def gelu(b: Builder, address: Value) -> None:
        x = fetch(b, address, ir.VectorType(F32, SLACK))
        size, end = call(b, f"llvm.fabs.v{SLACK}f32", x.type, x), _like(x, _TAIL_END)
        size = b.select(b.fcmp_ordered("<", end, size), end, size)  # NaN fails each comparison, and so stays
        tails = _exp2(b, _polynomial(b, size, series))
        put(b, address, fma(b, b.fneg(size), tails, larger(b, _like(x, 0.0), x)))

    return primitive(types.void, INT)(gelu)


exact_gelu = _gelu(lambda x: math.erfc(x / math.sqrt(2)) / 2)
tanh_gelu = _gelu(lambda x: 1 / (1 + math.exp(x * (GELU_LINEAR + GELU_CUBIC * x * x))))
