"""A vector of fp32 as a Numba type. Nothing is reassociated or fused unless the source says so."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from ninelives.kernels.cpu.native.language import (
    F32,
    FLOATS,
    I16,
    I32,
    I64,
    INT,
    REAL,
    TARGET,
    Builder,
    Pointer,
    Value,
    call,
    kernel,
    primitive,
)

Vector = Any
LANES = TARGET.tiles.lanes
VF32, VI32 = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
EXP_RUN = 4 * LANES

_LN2_HIGH = 355 / 512  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = math.log2(math.e)
_TAYLOR = tuple(1 / math.factorial(power) for power in range(7, -1, -1))
_LOWEST_EXPONENT = -87.0  # its exp is still a normal number
_TANH_SERIES, _TANH_SERIES_LIMIT = (62 / 2835, -17 / 315, 2 / 15, -1 / 3), 0.25  # in x², after the term x


def _register_type(name: str, stored_as: Any) -> Any:
    family = type(name, (types.Type,), {})
    register_model(family)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, stored_as))
    return family(name)


VECTOR = _register_type("Vector", VF32)
MASK = _register_type("Mask", ir.VectorType(ir.IntType(1), LANES))


def _declare_arithmetic(spelled: Callable[..., Any], instruction: str) -> None:
    primitive(VECTOR, VECTOR, VECTOR, spelled=spelled)(lambda b, x, y: getattr(b, instruction)(x, y))


def _declare_comparison(spelled: Callable[..., Any], sign: str) -> None:
    primitive(MASK, VECTOR, VECTOR, spelled=spelled)(lambda b, x, y: b.fcmp_ordered(sign, x, y))


_declare_arithmetic(operator.add, "fadd")
_declare_arithmetic(operator.sub, "fsub")
_declare_arithmetic(operator.mul, "fmul")
_declare_arithmetic(operator.truediv, "fdiv")
_declare_comparison(operator.lt, "<")
_declare_comparison(operator.gt, ">")
_declare_comparison(operator.ge, ">=")


@primitive(VECTOR, REAL)
def splat(b: Builder, value: Value) -> Value:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, VI32([0] * LANES))


@primitive(VECTOR, FLOATS, INT)
def load(b: Builder, pointer: Value, index: Value) -> Value:
    return b.load(b.bitcast(b.gep(pointer, [index]), VF32.as_pointer()), align=4)


@primitive(types.void, FLOATS, INT, VECTOR)
def store(b: Builder, pointer: Value, index: Value, vector: Value) -> None:
    b.store(vector, b.bitcast(b.gep(pointer, [index]), VF32.as_pointer()), align=4)


@primitive(types.void, FLOATS, INT, VECTOR)
def store_narrowed(b: Builder, pointer: Value, index: Value, vector: Value) -> None:
    """Store finite values as bf16, from the `index`th such value on. Ties round away from zero."""
    rounded = b.lshr(b.add(b.bitcast(vector, VI32), VI32([0x8000] * LANES)), VI32([16] * LANES))
    narrowed = b.trunc(rounded, ir.VectorType(I16, LANES))
    home = b.gep(b.bitcast(pointer, I16.as_pointer()), [index])
    b.store(narrowed, b.bitcast(home, narrowed.type.as_pointer()), align=2)


@primitive(VECTOR, VECTOR, VECTOR)
def paired(b: Builder, low: Value, high: Value) -> Value:
    """Round both as `store_narrowed` does, and return them as one pair of bf16 values in each lane."""
    low, high = (b.add(b.bitcast(vector, VI32), VI32([0x8000] * LANES)) for vector in (low, high))
    both = b.or_(b.lshr(low, VI32([16] * LANES)), b.and_(high, VI32([-(1 << 16)] * LANES)))
    return b.bitcast(both, VF32)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def fma(b: Builder, x: Value, y: Value, addend: Value) -> Value:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, addend)


@primitive(VECTOR, MASK, VECTOR, VECTOR)
def where(b: Builder, mask: Value, chosen: Value, otherwise: Value) -> Value:
    return b.select(mask, chosen, otherwise)


@primitive(MASK, INT)
def first_lanes(b: Builder, count: Value) -> Value:
    return b.icmp_signed("<", VI32(list(range(LANES))), splat(b, b.trunc(count, I32)))


@primitive(INT, MASK)
def bits_of(b: Builder, mask: Value) -> Value:
    return b.zext(b.bitcast(mask, ir.IntType(LANES)), I64)


@primitive(REAL, VECTOR, INT)
def lane_of(b: Builder, vector: Value, index: Value) -> Value:
    return b.extract_element(vector, index)


def _fold(b: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    for level in range(1, LANES.bit_length()):
        partners = VI32([lane ^ (LANES >> level) for lane in range(LANES)])
        vector = combine(vector, b.shuffle_vector(vector, vector, partners))
    return b.extract_element(vector, I32(0))


@primitive(REAL, VECTOR)
def lane_sum(b: Builder, vector: Value) -> Value:
    return _fold(b, vector, b.fadd)


@primitive(VECTOR, VECTOR, VECTOR)
def larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@primitive(REAL, VECTOR)
def lane_max(b: Builder, vector: Value) -> Value:
    return _fold(b, vector, lambda x, y: larger(b, x, y))


@primitive(VECTOR, VECTOR)
def exp(b: Builder, x: Value) -> Value:
    """For x <= 0, to about one unit in the last place. It keeps NaN, and is 0 where exp is subnormal."""

    def constant(value: float) -> Value:
        return x.type([value] * x.type.count)

    # Adding 1.5 * 2**23 rounds to an integer, and leaves that integer in the low bits.
    shifted = fma(b, x, constant(_LOG2_E), constant(1.5 * 2**23))
    power = b.fsub(shifted, constant(1.5 * 2**23))
    rest = fma(b, power, constant(-_LN2_LOW), fma(b, power, constant(-_LN2_HIGH), x))
    series = constant(_TAYLOR[0])
    for coefficient in _TAYLOR[1:]:
        series = fma(b, series, rest, constant(coefficient))
    integers = ir.VectorType(I32, count := x.type.count)
    scale = b.shl(b.add(b.bitcast(shifted, integers), integers([127] * count)), integers([23] * count))
    is_tiny = b.fcmp_ordered("<", x, constant(_LOWEST_EXPONENT))
    return b.select(is_tiny, constant(0.0), b.fmul(series, b.bitcast(scale, x.type)))


@primitive(types.void, FLOATS, INT, REAL)
def exp_run(b: Builder, pointer: Value, index: Value, top: Value) -> None:
    """Turn EXP_RUN values into exp(x - top). Their long chains interleave, and give the bits of `exp`."""
    wide = ir.VectorType(F32, EXP_RUN)
    home, tops = b.bitcast(b.gep(pointer, [index]), wide.as_pointer()), splat(b, top)
    tops = b.shuffle_vector(tops, tops, ir.VectorType(I32, EXP_RUN)(None))
    b.store(exp(b, b.fsub(b.load(home, align=4), tops)), home, align=4)


@kernel
def load_first(pointer: Pointer, index: int, count: int, filler: float) -> Vector:
    """Load `count` lanes, or all of them, and fill the others. The whole vector must be readable."""
    if count >= LANES:
        return load(pointer, index)
    return where(first_lanes(count), load(pointer, index), splat(filler))


@kernel
def store_first(pointer: Pointer, index: int, count: int, vector: Vector) -> None:
    if count >= LANES:
        store(pointer, index, vector)
    else:
        for lane in range(count):
            pointer[index + lane] = lane_of(vector, lane)


@kernel
def sum_of_squares(values: Pointer, count: int) -> Any:
    squares = splat(0.0)
    for index in range(0, count, LANES):
        vector = load_first(values, index, count - index, 0.0)
        squares = fma(vector, vector, squares)
    return lane_sum(squares)


@kernel
def gated(x: Vector, gate: Vector) -> Vector:
    """x · sigmoid(gate), with no overflow at either end."""
    zero, one = splat(0.0), splat(1.0)
    decay = exp(zero - larger(gate, zero - gate))
    return x * where(gate < zero, decay, one) / (one + decay)


@kernel
def soft_capped(x: Vector, cap: float) -> Vector:
    """cap · tanh(x / cap). Near 0 the exponentials would cancel, so a series stands in."""
    zero, one, ratio = splat(0.0), splat(1.0), x / splat(cap)
    size, square, series = larger(ratio, zero - ratio), ratio * ratio, zero
    for coefficient in _TANH_SERIES:
        series = (series + splat(coefficient)) * square
    decay = exp(size * splat(-2.0))
    far = where(x < zero, splat(-cap), splat(cap)) * (one - decay) / (one + decay)
    return where(size < splat(_TANH_SERIES_LIMIT), fma(series, x, x), far)


@kernel
def largest(values: Pointer, count: int) -> Any:
    top = splat(-math.inf)
    for index in range(0, count, LANES):
        top = larger(load_first(values, index, count - index, -math.inf), top)
    return lane_max(top)


@kernel
def is_finite(values: Pointer, count: int) -> bool:
    zero = poison = splat(0.0)
    for index in range(0, count, LANES):
        poison = fma(load_first(values, index, count - index, 0.0), zero, poison)
    return bool(lane_sum(poison) == 0)
