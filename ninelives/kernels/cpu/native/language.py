"""What the kernels add to Numba: raw pointers, atomics, and the means to declare more primitives."""

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import intrinsic, lower_builtin

from ninelives.kernels.cpu import encoding
from ninelives.kernels.cpu.target import TARGET_VARIABLE, Target

TARGET = msgspec.json.decode(os.environ[TARGET_VARIABLE], type=Target)
OPTIONS = {"error_model": "numpy", "_nrt": False}  # nothing raises or allocates, so Python is never called

Pointer = Any
Value = Any  # of LLVM, while code is being emitted
Builder = Any
_Function = TypeVar("_Function", bound=Callable[..., Any])

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INT, REAL = types.int64, types.float32
INTS, FLOATS = types.CPointer(INT), types.CPointer(REAL)

# As the bits of fp32: infinity, e4m3's largest and least normal values, and the value whose last place is
# e4m3's least.
_INFINITY, _FP8_LARGEST, _FP8_LEAST_NORMAL, _FP8_ROUNDER = map(
    encoding.float_bits, (math.inf, 448, 2**-6, 2**14)
)


def kernel(function: _Function) -> _Function:
    compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)
    return cast(_Function, compiled)


def primitive(
    result: Any, *parameters: Any, spelled: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Value]], Callable[..., Any]]:
    """Let kernels call a function that emits IR. They omit its first parameter, the builder."""

    def declare(emit: Callable[..., Value]) -> Callable[..., Any]:
        def lower(context: Any, builder: Builder, _: Any, arguments: Any) -> Value:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if result is types.void else value

        key = spelled or emit
        fields = {"key": staticmethod(key), "cases": [result(*parameters)]}
        templates.infer_global(
            key, types.Function(type(emit.__name__, (templates.ConcreteTemplate,), fields))
        )
        lower_builtin(key, *parameters)(lower)
        return emit

    return declare


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    shape = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, shape, name), arguments)


def _pointer_to(element: Any, stored_as: Any) -> Callable[[int], Pointer]:
    def at(b: Builder, address: Value) -> Value:
        return b.inttoptr(address, stored_as.as_pointer())

    return primitive(types.CPointer(element), INT)(at)


ints = _pointer_to(INT, I64)
floats = _pointer_to(REAL, F32)
doubles = _pointer_to(types.float64, ir.DoubleType())
octets = _pointer_to(types.int8, I8)
shorts = _pointer_to(types.uint16, I16)
int32s = _pointer_to(types.int32, I32)
longs = _pointer_to(types.uint32, I32)


def _type_words(_: Any, address: Any, count: Any) -> Any:
    def lower(context: Any, b: Builder, signature: Any, arguments: Any) -> Value:
        return b.load(b.inttoptr(arguments[0], context.get_value_type(signature.return_type).as_pointer()))

    if isinstance(count, types.IntegerLiteral):
        return types.UniTuple(INT, count.literal_value)(INT, count), lower
    return None


# words(address, count) reads a tuple of a constant number of integers.
words: Callable[[int, int], tuple[int, ...]] = intrinsic(prefer_literal=True)(_type_words)


@primitive(REAL, INT)
def from_bits(b: Builder, bits: Value) -> Value:
    return b.bitcast(b.trunc(bits, I32), F32)


@primitive(INT, REAL)
def to_bits(b: Builder, value: Value) -> Value:
    return b.zext(b.bitcast(value, I32), I64)


@primitive(REAL, INT)
def from_half(b: Builder, bits: Value) -> Value:
    return b.fpext(b.bitcast(b.trunc(bits, I16), ir.HalfType()), F32)


@primitive(INT, REAL)
def to_half(b: Builder, value: Value) -> Value:
    return b.zext(b.bitcast(b.fptrunc(value, ir.HalfType()), I16), I64)


@primitive(INT, INT, INT)
def fetch_add(b: Builder, address: Value, amount: Value) -> Value:
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@primitive(INT, INT)
def acquire(b: Builder, address: Value) -> Value:
    return b.load_atomic(b.inttoptr(address, I64.as_pointer()), "acquire", 8)


@primitive(types.void)
def yield_core(b: Builder) -> None:
    call(b, "sched_yield", I32)


@primitive(types.void, INT)
def sleep_us(b: Builder, duration: Value) -> None:
    call(b, "usleep", I32, b.trunc(duration, I32))


def emit_prefetch(b: Builder, address: Value) -> None:
    """Ask for a line in the L2 cache. Any address is legal."""
    pointer = b.inttoptr(address, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))


prefetch = primitive(types.void, INT)(emit_prefetch)
padded = kernel(encoding.padded)
bits_of_kind = kernel(encoding.bits_of_kind)


@kernel
def size_of(kind: int) -> int:
    return 4 if kind == encoding.FLOAT32 else 1 if kind >= encoding.INT8 else 2


@kernel
def read(kind: int, address: int, index: int) -> Any:
    """Widen one stored value."""
    if kind == encoding.FLOAT32:
        return floats(address)[index]
    bits = numba.int64(shorts(address)[index])
    return from_bits(bits << 16) if kind == encoding.BFLOAT16 else from_half(bits)


@kernel
def write(kind: int, address: int, index: int, value: float) -> None:
    """Store one value, rounded to the nearest even."""
    if kind == encoding.FLOAT32:
        floats(address)[index] = value
    elif kind == encoding.FLOAT16:
        shorts(address)[index] = to_half(value)
    else:
        bits = to_bits(value)
        shorts(address)[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0


@kernel
def to_fp8(value: float) -> int:
    """Return the nearest e4m3 code, the even one at a tie. It saturates, and keeps NaN."""
    sign, size = to_bits(value) >> 24 & 0x80, to_bits(value) & 0x7FFFFFFF
    if size > _INFINITY:
        return int(sign | 0x7F)
    if size < _FP8_LEAST_NORMAL:
        return int(sign | to_bits(from_bits(size) + from_bits(_FP8_ROUNDER)) - _FP8_ROUNDER)
    size = min(size, _FP8_LARGEST)
    return int(sign | ((size - _FP8_LEAST_NORMAL + 0x7FFFF + (size >> 20 & 1)) >> 20) + 8)
