"""Widens packed FP8 and int4 weights: in registers for a short tile, or once into scratch for taller ones.

Both ways give each weight the same fp32 value, and feed it to the same chain of sums.
"""

from collections.abc import Iterator, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import FP8, INT4, bits_of_kind
from ninelives.kernels.cpu.native.language import (
    I16,
    I32,
    I64,
    INT,
    Builder,
    Value,
    emit_prefetch,
    primitive,
)
from ninelives.kernels.cpu.native.tiles import BLOCK_N, accumulate, each_shape, fetch, plus
from ninelives.kernels.cpu.native.vectors import LANES, VF32, VI32, fma

SHORT_ROWS = 4

_INPUTS = {FP8: 2, INT4: 8}  # of one output, that lie together in 16 or 32 bits
_HALVES, _SHORTS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(I16, LANES)
_Scaling = Sequence[tuple[Value, Value]]  # for each vector of a block of outputs, a scale and an offset


def _scaling(b: Builder, kind: int, address: Value) -> _Scaling:
    vectors = [fetch(b, b.add(address, I64(4 * LANES * half)), VI32) for half in range(2)]
    if kind == FP8:
        return [(b.bitcast(vector, VF32), None) for vector in vectors]
    scales = [b.bitcast(b.and_(vector, VI32([-16] * LANES)), VF32) for vector in vectors]
    zeros = [b.sitofp(b.and_(vector, VI32([15] * LANES)), VF32) for vector in vectors]
    return [(scale, b.fneg(b.fmul(zero, scale))) for scale, zero in zip(scales, zeros, strict=True)]


def _line_bytes(kind: int) -> int:
    return BLOCK_N * _INPUTS[kind] * bits_of_kind(kind) // 8


def _decode(b: Builder, kind: int, line: Value, place: int, scaling: _Scaling) -> list[Value]:
    """Return the two vectors of weights for one of a line's inputs."""
    weights = []
    for half, (scale, offset) in enumerate(scaling):
        address = b.add(line, I64(half * _line_bytes(kind) // 2))
        if kind == INT4:
            shifted = b.lshr(fetch(b, address, VI32), VI32([4 * place] * LANES))
            weights.append(fma(b, b.sitofp(b.and_(shifted, VI32([15] * LANES)), VF32), scale, offset))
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


@primitive(types.void, *[INT] * 7, types.boolean, INT, INT)
def short_tile(
    b: Builder, kind: Value, rows: Value, x: Value, x_step: Value, codes: Value, in_features: Value,
    sums: Value, resume: Value, scales: Value, distance: Value,
) -> None:  # fmt: skip
    """Multiply rows by inputs of one group into sums[rows][BLOCK_N], prefetching `distance` bytes ahead."""
    for known_kind, known_rows in each_shape(b, kind, list(_INPUTS), rows, SHORT_ROWS):
        scaling = _scaling(b, known_kind, scales)

        def steps(index: Value, kind: int = known_kind, scaling: _Scaling = scaling) -> Iterator[list[Value]]:
            line = _open_line(b, kind, codes, index, distance)
            return (_decode(b, kind, line, place, scaling) for place in range(_INPUTS[kind]))

        inputs = [plus(b, x, I64(r), x_step) for r in range(known_rows)]
        outputs = [
            [b.add(sums, I64(4 * (r * BLOCK_N + v * LANES))) for v in range(2)] for r in range(known_rows)
        ]
        accumulate(b, inputs, outputs, resume, in_features, steps, _INPUTS[known_kind])


@primitive(types.void, *[INT] * 7)
def widen(
    b: Builder, kind: Value, codes: Value, in_features: Value, scales: Value, groups: Value, target: Value,
    distance: Value,
) -> None:  # fmt: skip
    """Write packed fp32 weights. With `groups`, which only int4 has, each input picks its scales."""
    is_shuffled = b.icmp_signed("!=", groups, I64(0))
    for known_kind, way in each_shape(b, kind, list(_INPUTS), b.select(is_shuffled, I64(2), I64(1)), 2):
        scaling, count = _scaling(b, known_kind, scales), _INPUTS[known_kind]
        with cgutils.for_range(b, b.sdiv(in_features, I64(count))) as loop:
            line = _open_line(b, known_kind, codes, loop.index, distance)
            for place in range(count):
                k = plus(b, I64(place), loop.index, I64(count))
                if way == 2:
                    group = b.sext(fetch(b, plus(b, groups, k, I64(4)), I32), I64)
                    scaling = _scaling(b, known_kind, plus(b, scales, group, I64(4 * BLOCK_N)))
                for half, vector in enumerate(_decode(b, known_kind, line, place, scaling)):
                    address = plus(b, b.add(target, I64(4 * LANES * half)), k, I64(4 * BLOCK_N))
                    b.store(vector, b.inttoptr(address, VF32.as_pointer()), align=4)
