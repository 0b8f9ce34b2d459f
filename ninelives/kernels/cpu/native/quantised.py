"""Widens codes by their groups' scales: in registers for a short tile, or once into scratch for taller ones.

Both ways give each weight the same fp32 value, and feed it to the same chain of sums.
"""

import math
from collections.abc import Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import (
    FP4_GAIN,
    FP8,
    FP8_GAIN,
    GROUPED_INT8,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    bits_of_kind,
)
from ninelives.kernels.cpu.native.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INT,
    Builder,
    Value,
    emit_prefetch,
    primitive,
)
from ninelives.kernels.cpu.native.tiles import (
    BLOCK_N,
    Steps,
    accumulate,
    each_shape,
    fetch,
    fetch_fp8,
    fetch_widened,
    plus,
)
from ninelives.kernels.cpu.native.vectors import LANES, VF32, VI32, fma, splat

SHORT_ROWS = 4

_INPUTS = {FP8: 2, GROUPED_INT8: 1, INT4: 8, NVFP4: 8, MXFP4: 8}  # of one output, in a line of codes
_FP4_GROUPS = {NVFP4: 16, MXFP4: 32}
_HALVES, _SHORTS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I16, LANES)
_BLOCK_SHORTS = ir.VectorType(I16, BLOCK_N)
_Scaling = Sequence[tuple[Value, Value]]  # for each vector of a block of outputs, a scale and an offset


def _scaling(b: Builder, kind: int, address: Value) -> _Scaling:
    vectors = [fetch(b, b.add(address, I64(4 * LANES * half)), VI32) for half in range(2)]
    if kind != INT4:
        return [(b.bitcast(vector, VF32), None) for vector in vectors]
    scales = [b.bitcast(b.and_(vector, VI32([-16] * LANES)), VF32) for vector in vectors]
    zeros = [b.sitofp(b.and_(vector, VI32([15] * LANES)), VF32) for vector in vectors]
    return [(scale, b.fneg(b.fmul(zero, scale))) for scale, zero in zip(scales, zeros, strict=True)]


def byte_scaling(
    b: Builder, kind: int, scales: Value, index: Value, global_bits: Value, gain: float = FP4_GAIN
) -> _Scaling:
    """Return the scales of FP4's `index`th line, times a power of two.

    One of MXFP4 that fp32 cannot hold with FP4_GAIN is NaN, whatever the gain.
    """
    address = plus(b, scales, b.udiv(index, I64(_FP4_GROUPS[kind] // _INPUTS[kind])), I64(BLOCK_N))
    if kind == NVFP4:
        factor = splat(b, b.fmul(b.bitcast(b.trunc(global_bits, I32), F32), F32(FP8_GAIN * gain)))
        return [
            (b.fmul(vector, factor), None) for vector in _widened_halves(b, fetch_fp8(b, address, BLOCK_N))
        ]
    scaling = []
    for half in range(2):
        stored = b.zext(fetch(b, b.add(address, I64(LANES * half)), ir.VectorType(I8, LANES)), VI32)
        exponents = b.add(stored, VI32([FP4_GAIN.bit_length() - 1] * LANES))
        powers = b.bitcast(b.shl(exponents, VI32([23] * LANES)), VF32)
        fits = b.icmp_signed("<", exponents, VI32([255] * LANES))
        scale = b.select(fits, powers, VF32([math.nan] * LANES))
        scaling.append((b.fmul(scale, VF32([gain / FP4_GAIN] * LANES)), None))
    return scaling


def _widened_halves(b: Builder, bits: Value) -> list[Value]:
    """Turn the bits of a block's fp16 values into its two vectors."""
    halves = (b.shuffle_vector(bits, bits, VI32(list(range(at, at + LANES)))) for at in (0, LANES))
    return [b.fpext(b.bitcast(half, _HALVES), VF32) for half in halves]


def _line_bytes(kind: int) -> int:
    return BLOCK_N * _INPUTS[kind] * bits_of_kind(kind) // 8


def _decode_fp4(b: Builder, line: Value, place: int, scaling: _Scaling) -> list[Value]:
    """With three zeros put after its sign, e2m1 is an fp16 that is FP4_GAIN too small, 0.5 included."""
    codes = fetch(b, b.add(line, I64(2 * BLOCK_N * (place // 4))), _BLOCK_SHORTS)
    high = b.shl(codes, _BLOCK_SHORTS([12 - 4 * (place % 4)] * BLOCK_N))
    bits = b.and_(b.ashr(high, _BLOCK_SHORTS([3] * BLOCK_N)), _BLOCK_SHORTS([0x8E00 - (1 << 16)] * BLOCK_N))
    return [b.fmul(half, scale) for half, (scale, _) in zip(_widened_halves(b, bits), scaling, strict=True)]


def _decode(b: Builder, kind: int, line: Value, place: int, scaling: _Scaling) -> list[Value]:
    """Return the two vectors of weights for one of a line's inputs."""
    if kind in _FP4_GROUPS:
        return _decode_fp4(b, line, place, scaling)
    weights = []
    for half, (scale, offset) in enumerate(scaling):
        address = b.add(line, I64(half * _line_bytes(kind) // 2))
        if kind == INT4:
            shifted = b.lshr(fetch(b, address, VI32), VI32([4 * place] * LANES))
            weights.append(fma(b, b.sitofp(b.and_(shifted, VI32([15] * LANES)), VF32), scale, offset))
        elif kind == GROUPED_INT8:
            weights.append(b.fmul(fetch_widened(b, INT8, address), scale))
        else:
            # With a zero put after its sign, e4m3 is an fp16 that is FP8_GAIN too small, subnormals included.
            high = b.shl(fetch(b, address, _SHORTS), _SHORTS([8 - 8 * place] * LANES))
            bits = b.and_(b.ashr(high, _SHORTS([1] * LANES)), _SHORTS([0xBF80 - (1 << 16)] * LANES))
            weights.append(b.fmul(b.fpext(b.bitcast(bits, _HALVES), VF32), scale))
    return weights


def _open_line(b: Builder, kind: int, codes: Value, index: Value, distance: Value) -> Value:
    line = plus(b, codes, index, I64(_line_bytes(kind)))
    for offset in range(0, _line_bytes(kind), 64):
        emit_prefetch(b, b.add(b.add(line, distance), I64(offset)))
    return line


def _reader(b: Builder, kind: int, codes: Value, scales: Value, global_bits: Value, distance: Value) -> Steps:
    """FP4's groups are so short that its lines run on through them. Any other kind's lie in one group."""
    shared = () if kind in _FP4_GROUPS else _scaling(b, kind, scales)

    def steps(index: Value) -> Iterator[list[Value]]:
        line = _open_line(b, kind, codes, index, distance)
        scaling = shared or byte_scaling(b, kind, scales, index, global_bits)
        return (_decode(b, kind, line, place, scaling) for place in range(_INPUTS[kind]))

    return steps


def _shuffled_reader(b: Builder, codes: Value, scales: Value, groups: Value, distance: Value) -> Steps:
    def steps(index: Value) -> Iterator[list[Value]]:
        line = _open_line(b, INT4, codes, index, distance)
        for place in range(_INPUTS[INT4]):
            k = plus(b, I64(place), index, I64(_INPUTS[INT4]))
            group = b.sext(fetch(b, plus(b, groups, k, I64(4)), I32), I64)
            yield _decode(b, INT4, line, place, _scaling(b, INT4, plus(b, scales, group, I64(4 * BLOCK_N))))

    return steps


@primitive(types.void, *[INT] * 7, types.boolean, INT, INT, INT)
def short_tile(
    b: Builder, kind: Value, rows: Value, x: Value, x_step: Value, codes: Value, in_features: Value,
    sums: Value, resume: Value, scales: Value, global_bits: Value, distance: Value,
) -> None:  # fmt: skip
    """Multiply rows by a run of inputs into sums[rows][BLOCK_N], prefetching `distance` bytes ahead."""
    for known_kind, known_rows in each_shape(b, kind, list(_INPUTS), rows, SHORT_ROWS):
        inputs = [plus(b, x, I64(r), x_step) for r in range(known_rows)]
        outputs = [
            [b.add(sums, I64(4 * (r * BLOCK_N + v * LANES))) for v in range(2)] for r in range(known_rows)
        ]
        steps = _reader(b, known_kind, codes, scales, global_bits, distance)
        accumulate(b, inputs, outputs, resume, in_features, steps, _INPUTS[known_kind])


def _write_weights(b: Builder, steps: Steps, inputs_per_line: int, in_features: Value, target: Value) -> None:
    with cgutils.for_range(b, b.sdiv(in_features, I64(inputs_per_line))) as loop:
        for place, vectors in enumerate(steps(loop.index)):
            k = plus(b, I64(place), loop.index, I64(inputs_per_line))
            for half, vector in enumerate(vectors):
                address = plus(b, b.add(target, I64(4 * LANES * half)), k, I64(4 * BLOCK_N))
                b.store(vector, b.inttoptr(address, VF32.as_pointer()), align=4)


@primitive(types.void, *[INT] * 8)
def widen(
    b: Builder, kind: Value, codes: Value, in_features: Value, scales: Value, global_bits: Value,
    groups: Value, target: Value, distance: Value,
) -> None:  # fmt: skip
    """Write packed fp32 weights. With `groups`, which only int4 has, each input picks its scales."""
    with b.if_else(b.icmp_signed("!=", groups, I64(0))) as (shuffled, in_order):
        with shuffled:
            steps = _shuffled_reader(b, codes, scales, groups, distance)
            _write_weights(b, steps, _INPUTS[INT4], in_features, target)
        with in_order:
            for known_kind, _ in each_shape(b, kind, list(_INPUTS), I64(1), 1):
                steps = _reader(b, known_kind, codes, scales, global_bits, distance)
                _write_weights(b, steps, _INPUTS[known_kind], in_features, target)
