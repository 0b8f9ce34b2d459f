"""Each instruction set's integer dot products and table lookup. Every one is exact.

All values here are vectors of 32-bit lanes, whatever narrower integers those hold.
"""

import re
from collections.abc import Callable, Sequence

from llvmlite import ir

from ninelives.kernels.cpu.native.language import I8, I16, I32, TARGET, Builder, Value, call
from ninelives.kernels.cpu.native.vectors import LANES, VI32

DOT = TARGET.dot
_IS_PLAIN = DOT in ("sdot", "plain")
# x86 multiplies unsigned bytes by signed ones, and so does its emulation. NEON's are both signed.
HAS_UNSIGNED_WEIGHTS = not TARGET.is_arm
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)

_PIECE = 4 if _IS_PLAIN else LANES if "+avx512bw" in TARGET.features else 8  # lanes of one instruction
_WORDS, _OCTETS = ir.VectorType(I32, _PIECE), ir.VectorType(I8, 4 * _PIECE)
_HALVES = ir.VectorType(I16, 2 * _PIECE)
_NEON = {
    "plain_lookup": ("llvm.aarch64.neon.tbl1.v16i8", _OCTETS, [_OCTETS] * 2),
    **(
        {"plain_dot": ("llvm.aarch64.neon.sdot.v4i32.v16i8", _WORDS, [_WORDS, _OCTETS, _OCTETS])}
        if DOT == "sdot"
        else {}
    ),
}


def with_neon(assembly: str) -> str:
    """Call NEON's instructions in place of their plain twins, which Numba can compile on any CPU."""
    for plain, (name, result, parameters) in _NEON.items() if TARGET.is_arm else ():
        assembly = re.sub(rf"(call [^@\n]*)@{plain}\(", rf"\1@{name}(", assembly)
        assembly += f"\ndeclare {result} @{name}({', '.join(map(str, parameters))})\n"
    return assembly


def pick(b: Builder, vector: Value, places: Sequence[int], other: Value = None) -> Value:
    return b.shuffle_vector(vector, other or vector, ir.VectorType(I32, len(places))(list(places)))


def _by_pieces(b: Builder, compute: Callable[..., Value], *typed: tuple[Value, Value]) -> Value:
    """Give `compute` an instruction's width of each vector at a time, as the type beside it."""
    results = []
    for at in range(0, LANES, _PIECE):
        pieces = [b.bitcast(pick(b, vector, range(at, at + _PIECE)), shape) for vector, shape in typed]
        results.append(b.bitcast(compute(*pieces), _WORDS))
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [pick(b, low, range(2 * low.type.count), high) for low, high in pairs]
    return results[0]


def _x86(b: Builder, name: str, result: Value) -> Callable[..., Value]:
    wide = {"pmadd.wd": "pmaddw.d", "pmadd.ub.sw": "pmaddubs.w"}.get(name, name)
    spelled = f"llvm.x86.avx512.{wide}.512" if _PIECE == 16 else f"llvm.x86.avx2.{name}"
    return lambda *arguments: call(b, spelled, result, *arguments)


def _plain(b: Builder, emit: Callable[..., Value]) -> Callable[..., Value]:
    """Make `emit` a function of its own, by its name, whose result is like its first argument."""

    def call_it(*arguments: Value) -> Value:
        if emit.__name__ not in b.module.globals:
            shape = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
            function = ir.Function(b.module, shape, emit.__name__)
            function.linkage = "linkonce_odr"
            inner = ir.IRBuilder(function.append_basic_block())
            inner.ret(emit(inner, *function.args))
        return b.call(b.module.globals[emit.__name__], arguments)

    return call_it


def _add_neighbours(b: Builder, values: Value) -> Value:
    count = values.type.count
    wide = b.sext(values, ir.VectorType(I32, count))
    return b.add(pick(b, wide, range(0, count, 2)), pick(b, wide, range(1, count, 2)))


def plain_dot(b: Builder, sums: Value, weights: Value, x: Value) -> Value:
    shorts = ir.VectorType(I16, weights.type.count)
    products = b.mul((b.zext if HAS_UNSIGNED_WEIGHTS else b.sext)(weights, shorts), b.sext(x, shorts))
    return b.add(sums, _add_neighbours(b, _add_neighbours(b, products)))


def plain_lookup(b: Builder, table: Value, places: Value) -> Value:
    found = places
    for at in map(I32, range(places.type.count)):
        found = b.insert_element(found, b.extract_element(table, b.extract_element(places, at)), at)
    return found


def look_up(b: Builder, table: Sequence[int], places: Value) -> Value:
    """Replace each byte, which is below 16, by its entry."""
    shuffle = _plain(b, plain_lookup) if _IS_PLAIN else _x86(b, "pshuf.b", _OCTETS)
    entries = _OCTETS(list(table) * (_PIECE // 4))
    return _by_pieces(b, lambda piece: shuffle(entries, piece), (places, _OCTETS))


def dot_shorts(b: Builder, x: Value, y: Value) -> Value:
    """Multiply each lane's two 16-bit integers, and add the products."""
    if _IS_PLAIN:
        wide = (b.sext(b.bitcast(one, SHORTS), ir.VectorType(I32, 2 * LANES)) for one in (x, y))
        return _add_neighbours(b, b.mul(*wide))
    return _by_pieces(b, _x86(b, "pmadd.wd", _WORDS), (x, _HALVES), (y, _HALVES))


def open_sums(b: Builder, zeros: Value, negated_sums: Value) -> Value:
    """Begin `add_bytes`'s sums at what the zero points take away. Each lane of both has two 16-bit halves."""
    if DOT != "madd":
        return dot_shorts(b, zeros, negated_sums)
    return b.bitcast(b.mul(b.bitcast(zeros, SHORTS), b.bitcast(negated_sums, SHORTS)), VI32)


def add_bytes(b: Builder, sums: Value, weights: Value, x: Value) -> Value:
    """Add each lane's four products to its sum.

    Under `madd` a lane is two sums of 16 bits, and only weights from 4-bit codes come here. A pair of
    products is then at most 2 * 24 * 127, so none saturates. A sum may wrap on its way, but a block's half
    ends within 16 * 15 * 127, which fits.
    """
    if _IS_PLAIN:
        return _by_pieces(b, _plain(b, plain_dot), (sums, _WORDS), (weights, _OCTETS), (x, _OCTETS))
    if DOT == "vnni":
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", VI32, sums, weights, x)
    pairs = _by_pieces(b, _x86(b, "pmadd.ub.sw", _HALVES), (weights, _OCTETS), (x, _OCTETS))
    return b.bitcast(b.add(b.bitcast(sums, SHORTS), b.bitcast(pairs, SHORTS)), VI32)


def close_sums(b: Builder, sums: Value) -> Value:
    """Return `add_bytes`'s sums as 32-bit integers."""
    return dot_shorts(b, sums, VI32([0x10001] * LANES)) if DOT == "madd" else sums
