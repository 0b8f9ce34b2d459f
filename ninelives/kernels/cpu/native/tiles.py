"""The register tiles behind every product: sums[r][v] += x[r][k] * w[k][v], for k in rising order.

Each sum is one chain of fused multiply-adds in one lane. It is therefore the same in a tile of any height,
and the same when the chain is paused in memory and taken up again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import BFLOAT16, FLOAT16, FLOAT32, FP8, INT8, PAIRS, bits_of_kind
from ninelives.kernels.cpu.native.language import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INT,
    TARGET,
    Builder,
    Value,
    call,
    emit_prefetch,
    primitive,
)
from ninelives.kernels.cpu.native.vectors import LANES, VECTOR, VF32, VI32, fma, splat

MATMUL_ROWS = TARGET.tiles.matmul_rows
BLOCK_N = 2 * LANES  # outputs whose weights are packed together
TRANSPOSE_TILE = 8  # the side of a block that is transposed in registers

_SIZES = {FLOAT32: 4, BFLOAT16: 2, FLOAT16: 2}
FLOAT_KINDS = [*_SIZES, *[PAIRS] * TARGET.tiles.has_pairs]
_MATMUL_KINDS = [*FLOAT_KINDS, INT8]
Steps = Callable[[Value], Iterable[Sequence[Value]]]  # emits one turn of a loop: each input's weights


def each_shape(
    b: Builder, kind: Value, kinds: Sequence[int], rows: Value, most_rows: int
) -> Iterator[tuple[int, int]]:
    """Branch on the kind and the height, and yield each pair with the builder inside its branch."""
    after = b.append_basic_block()
    switch = b.switch(b.add(b.mul(kind, I64(most_rows)), rows), after)
    for known_kind in kinds:
        for known_rows in range(1, most_rows + 1):
            block = b.append_basic_block()
            switch.add_case(I64(known_kind * most_rows + known_rows), block)
            b.position_at_end(block)
            yield known_kind, known_rows
            b.branch(after)
    b.position_at_end(after)


def plus(b: Builder, address: Value, count: Value, step: Value) -> Value:
    return b.add(address, b.mul(count, step))


def fetch(b: Builder, address: Value, shape: Value) -> Value:
    return b.load(b.inttoptr(address, shape.as_pointer()), align=1)


def put(b: Builder, address: Value, value: Value) -> None:
    b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)


def fetch_fp8(b: Builder, address: Value, count: int) -> Value:
    """Load e4m3 values as the bits of fp16 values that are FP8_GAIN too small."""
    shorts = ir.VectorType(I16, count)
    bits = b.shl(b.sext(fetch(b, address, ir.VectorType(I8, count)), shorts), shorts([7] * count))
    # The exponent's top bit now repeats the sign. This clears it, unless a carry shows the code of NaN.
    return b.xor(bits, b.and_(b.add(bits, shorts([0x80] * count)), shorts([0x4000] * count)))


def fetch_widened(b: Builder, kind: int, address: Value) -> Value:
    """Load a vector of values. Those of FP8 come out FP8_GAIN too small."""
    if kind == FP8:
        return b.fpext(b.bitcast(fetch_fp8(b, address, LANES), ir.VectorType(ir.HalfType(), LANES)), VF32)
    if kind == FLOAT32:
        return fetch(b, address, VF32)
    if kind == INT8:
        return b.sitofp(b.sext(fetch(b, address, ir.VectorType(I8, LANES)), VI32), VF32)
    if kind == FLOAT16:
        return b.fpext(fetch(b, address, ir.VectorType(ir.HalfType(), LANES)), VF32)
    bits = b.zext(fetch(b, address, ir.VectorType(I16, LANES)), VI32)
    return b.bitcast(b.shl(bits, VI32([16] * LANES)), VF32)


@primitive(VECTOR, INT, INT)
def load_stored(b: Builder, kind: Value, address: Value) -> Value:
    vector = cgutils.alloca_once_value(b, VF32(None))
    for known_kind, _ in each_shape(b, kind, list(_SIZES), I64(1), 1):
        b.store(fetch_widened(b, known_kind, address), vector)
    return b.load(vector)


def keep_rolled(b: Builder, back_edge: Value) -> None:
    """Unrolled, a short tile streams its weights from memory more slowly."""
    option = b.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(b.module, [], name=str(len(b.module.metadata)))
    loop.operands = (loop, option)  # LLVM knows a loop's options by this reference to itself
    back_edge.set_metadata("llvm.loop", loop)


class Sums:
    """A tile's sums. They start at zero, and stay in registers until `store`."""

    def __init__(
        self, b: Builder, homes: Sequence[Sequence[Value]], multiply_add: Callable[..., Value] = fma
    ) -> None:
        """`homes` has the address of each vector of sums, row by row."""
        self._b, self._multiply_add = b, multiply_add
        self._rows = [[cgutils.alloca_once_value(b, VF32(None)) for _ in row] for row in homes]
        self._homes = list(zip(chain(*self._rows), chain(*homes), strict=True))

    def load_if(self, resume: Value) -> None:
        with self._b.if_then(resume):
            for total, home in self._homes:
                self._b.store(fetch(self._b, home, VF32), total)

    def add_products(self, inputs: Sequence[Value], k: Value, weights: Sequence[Value]) -> None:
        """Add input `k` of the row at each address, times each vector of weights."""
        b = self._b
        for address, totals in zip(inputs, self._rows, strict=True):
            x = splat(b, b.load(b.gep(b.inttoptr(address, F32.as_pointer()), [k])))
            for total, weight in zip(totals, weights, strict=True):
                b.store(self._multiply_add(b, x, weight, b.load(total)), total)

    def store(self) -> None:
        for total, home in self._homes:
            put(self._b, home, self._b.load(total))


def accumulate(
    b: Builder,
    inputs: Sequence[Value],
    outputs: Sequence[Sequence[Value]],
    resume: Value,
    in_features: Value,
    weights_at: Steps,
    inputs_per_turn: int = 1,
    multiply_add: Callable[..., Value] = fma,
) -> None:
    """Emit the loop. `inputs` are the rows' addresses and `outputs` those of their sums, stored in order."""
    sums = Sums(b, outputs, multiply_add)
    sums.load_if(resume)
    with cgutils.for_range(b, b.sdiv(in_features, I64(inputs_per_turn))) as loop:
        for place, weights in enumerate(weights_at(loop.index)):
            sums.add_products(inputs, plus(b, I64(place), loop.index, I64(inputs_per_turn)), weights)
        last_block = b.block
    keep_rolled(b, last_block.terminator)
    sums.store()


def _halves(b: Builder, both: Value) -> list[Value]:
    """Widen the low and the high bf16 value of each lane."""
    low, high = b.shl(both, VI32([16] * LANES)), b.and_(both, VI32([-(1 << 16)] * LANES))
    return [b.bitcast(low, VF32), b.bitcast(high, VF32)]


def add_pairs(b: Builder, x: Value, weights: Value, sums: Value) -> Value:
    """Each lane of `x` and `weights` holds two bf16 values, and both products join that lane's chain."""
    if TARGET.is_emulated:
        (x_low, x_high), (low, high) = (_halves(b, b.bitcast(both, VI32)) for both in (x, weights))
        return fma(b, x_low, low, fma(b, x_high, high, sums))
    return call(
        b, "llvm.x86.avx512bf16.dpbf16ps.512", VF32, sums, b.bitcast(x, VI32), b.bitcast(weights, VI32)
    )


def _arithmetic(kind: int) -> tuple[int, Callable[..., Value]]:
    """Return the kind as which weights are read, and what adds their products to a sum."""
    return (FLOAT32, add_pairs) if kind == PAIRS else (kind, fma)


def _weight_reader(b: Builder, kind: int, packed: Value, ahead: Value, prefetch_step: Value) -> Steps:
    size = bits_of_kind(kind) // 8

    def weights_at(k: Value) -> list[list[Value]]:
        address, wanted = plus(b, packed, k, I64(BLOCK_N * size)), plus(b, ahead, k, prefetch_step)
        for line in range(0, BLOCK_N * size, 64):
            emit_prefetch(b, b.add(wanted, I64(line)))
        if kind != BFLOAT16:
            return [[fetch_widened(b, kind, b.add(address, I64(half * LANES * size))) for half in range(2)]]
        # The two vectors are interleaved, so that each is one shift or one mask away from fp32.
        return [_halves(b, fetch(b, address, VI32))]

    return weights_at


def _matmul_tile(most_rows: int, kinds: Sequence[int] = _MATMUL_KINDS) -> Callable[..., None]:
    """Multiplies rows by packed weights into sums[rows][BLOCK_N], prefetching from `ahead` on."""

    def matmul_tile(
        b: Builder, kind: Value, rows: Value, x: Value, x_step: Value, packed: Value, in_features: Value,
        sums: Value, resume: Value, ahead: Value, prefetch_step: Value,
    ) -> None:  # fmt: skip
        for known_kind, known_rows in each_shape(b, kind, kinds, rows, most_rows):
            inputs = [plus(b, x, I64(r), x_step) for r in range(known_rows)]
            outputs = [
                [b.add(sums, I64(4 * (r * BLOCK_N + v * LANES))) for v in range(2)] for r in range(known_rows)
            ]
            read_as, multiply_add = _arithmetic(known_kind)
            reader = _weight_reader(b, read_as, packed, ahead, prefetch_step)
            accumulate(b, inputs, outputs, resume, in_features, reader, multiply_add=multiply_add)

    return primitive(types.void, *[INT] * 7, types.boolean, INT, INT)(matmul_tile)


matmul_tile = _matmul_tile(MATMUL_ROWS)
row_tile = _matmul_tile(1)
encoder_tile = _matmul_tile(MATMUL_ROWS, [FLOAT32, *[PAIRS] * TARGET.tiles.has_pairs])


@primitive(types.void, *[INT] * 7)
def row_tile_pair(
    b: Builder,
    kind: Value,
    x: Value,
    first: Value,
    second: Value,
    in_features: Value,
    sums: Value,
    distance: Value,
) -> None:
    """One row by two blocks, into sums[2][BLOCK_N]. One block's two chains would wait on their latency."""
    outputs = [[b.add(sums, I64(4 * v * LANES)) for v in range(4)]]
    for known_kind, _ in each_shape(b, kind, _MATMUL_KINDS, I64(1), 1):
        read_as, multiply_add = _arithmetic(known_kind)
        prefetch_step = I64(BLOCK_N * bits_of_kind(known_kind) // 8)
        readers = [
            _weight_reader(b, read_as, at, b.add(at, distance), prefetch_step) for at in (first, second)
        ]

        def both(k: Value, readers: Sequence[Steps] = readers) -> list[list[Value]]:
            return [[vector for reader in readers for vectors in reader(k) for vector in vectors]]

        accumulate(b, [x], outputs, ir.IntType(1)(0), in_features, both, multiply_add=multiply_add)


def _transposed(b: Builder, lines: list[Value]) -> list[Value]:
    picks = ir.VectorType(I32, TRANSPOSE_TILE)
    zips = [
        picks([half + i // 2 + i % 2 * TRANSPOSE_TILE for i in range(TRANSPOSE_TILE)])
        for half in (0, TRANSPOSE_TILE // 2)
    ]
    for _ in range(TRANSPOSE_TILE.bit_length() - 1):
        pairs = zip(lines[: TRANSPOSE_TILE // 2], lines[TRANSPOSE_TILE // 2 :], strict=True)
        lines = [b.shuffle_vector(x, y, order) for x, y in pairs for order in zips]
    return lines


@primitive(types.void, INT, INT, INT, INT)
def transpose_block(b: Builder, source: Value, source_step: Value, target: Value, target_step: Value) -> None:
    """Of TRANSPOSE_TILE rows of as many fp32 values."""
    line = ir.VectorType(F32, TRANSPOSE_TILE)
    lines = [fetch(b, plus(b, source, I64(i), source_step), line) for i in range(TRANSPOSE_TILE)]
    for i, values in enumerate(_transposed(b, lines)):
        put(b, plus(b, target, I64(i), target_step), values)


@primitive(types.void, INT, INT, INT, INT)
def transpose(b: Builder, size: Value, sources: Value, k: Value, target: Value) -> None:
    """Write elements k onwards of TRANSPOSE_TILE listed rows as packed columns, of `size` bytes each."""
    for known_size, _ in each_shape(b, size, (1, 2, 4), I64(1), 1):
        line = ir.VectorType(ir.IntType(8 * known_size), TRANSPOSE_TILE)
        starts = [fetch(b, b.add(sources, I64(8 * i)), I64) for i in range(TRANSPOSE_TILE)]
        lines = [fetch(b, plus(b, start, k, size), line) for start in starts]
        for i, values in enumerate(_transposed(b, lines)):
            put(b, b.add(target, I64(i * BLOCK_N * known_size)), values)
