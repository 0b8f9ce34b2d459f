"""The register tiles of attention's two products, which read keys and values where they lie in their pages.

As in a matmul's tile, each sum is one chain of fused multiply-adds in one lane, in rising order.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import FP8, PAIRS
from ninelives.kernels.cpu.native.language import (
    F32,
    I16,
    I32,
    I64,
    INT,
    INTS,
    TARGET,
    Builder,
    Value,
    emit_prefetch,
    primitive,
)
from ninelives.kernels.cpu.native.tiles import (
    FLOAT_KINDS,
    add_pairs,
    each_shape,
    fetch,
    fetch_widened,
    keep_rolled,
    plus,
)
from ninelives.kernels.cpu.native.vectors import LANES, VF32, fma, splat

ATTENTION_ROWS = TARGET.tiles.attention_rows
ATTENTION_VECTORS = TARGET.tiles.attention_vectors
RUN_WORDS = 4  # a run of values in one page: its address, its inputs, its gap, and what to prefetch

_KINDS = [*FLOAT_KINDS, FP8]


class _Sums:
    """A tile's sums, which stay in registers from `__init__` to `store`."""

    def __init__(self, b: Builder, kind: int, rows: int, first_row: Sequence[Value], step: Value) -> None:
        self._b, self._kind = b, kind
        self._rows = [[cgutils.alloca_once_value(b, VF32(None)) for _ in first_row] for _ in range(rows)]
        self._homes = [
            (total, b.inttoptr(plus(b, address, I64(r), step), VF32.as_pointer()))
            for r, totals in enumerate(self._rows)
            for total, address in zip(totals, first_row, strict=True)
        ]

    def load(self) -> None:
        for total, home in self._homes:
            self._b.store(self._b.load(home, align=4), total)

    def store(self) -> None:
        for total, home in self._homes:
            self._b.store(self._b.load(total), home, align=4)

    def add_products(self, x: Value, x_step: Value, k: Value, columns: Sequence[Value], gap: Value) -> None:
        """Add input `k` of each row, times the vector at each column's address."""
        b, multiply_add = self._b, add_pairs if self._kind == PAIRS else fma
        vectors = [self._read(address, gap) for address in columns]
        for r, totals in enumerate(self._rows):
            row = b.inttoptr(plus(b, x, I64(r), x_step), F32.as_pointer())
            value = splat(b, b.load(b.gep(row, [k])))
            for total, vector in zip(totals, vectors, strict=True):
                b.store(multiply_add(b, value, vector, b.load(total)), total)

    def _read(self, address: Value, gap: Value) -> Value:
        """For PAIRS a page holds plain bf16, and each vector is zipped with the one `gap` bytes after it."""
        b, shorts = self._b, ir.VectorType(I16, LANES)
        if self._kind != PAIRS:
            return fetch_widened(b, self._kind, address)
        zipped = ir.VectorType(I32, 2 * LANES)([i // 2 + i % 2 * LANES for i in range(2 * LANES)])
        return b.shuffle_vector(fetch(b, address, shorts), fetch(b, b.add(address, gap), shorts), zipped)


def _listed(b: Builder, table: Value, first: int, count: int = ATTENTION_VECTORS) -> list[Value]:
    return [b.load(b.gep(table, [I64(first + index)])) for index in range(count)]


@primitive(types.void, *[INT] * 4, INTS, *[INT] * 4)
def key_tile(
    b: Builder, kind: Value, rows: Value, queries: Value, query_step: Value, table: Value, step: Value,
    gap: Value, inputs: Value, scores_step: Value,
) -> None:  # fmt: skip
    """`table` lists the address of each vector's keys, then those of their scores, then what to prefetch."""
    keys, scores, ahead = (_listed(b, table, part * ATTENTION_VECTORS) for part in range(3))
    for known_kind, known_rows in each_shape(b, kind, _KINDS, rows, ATTENTION_ROWS):
        sums = _Sums(b, known_kind, known_rows, scores, scores_step)
        with cgutils.for_range(b, inputs) as loop:
            for address in ahead:
                emit_prefetch(b, plus(b, address, loop.index, step))
            columns = [plus(b, address, loop.index, step) for address in keys]
            sums.add_products(queries, query_step, loop.index, columns, gap)
            last_block = b.block
        keep_rolled(b, last_block.terminator)
        sums.store()


@primitive(types.void, *[INT] * 4, INTS, INTS, *[INT] * 3, types.boolean)
def value_tile(
    b: Builder, kind: Value, rows: Value, weights: Value, weights_step: Value, table: Value, runs: Value,
    num_runs: Value, step: Value, sums_step: Value, resume: Value,
) -> None:  # fmt: skip
    """`table` lists each vector's offset in a value, then the addresses of their sums."""
    offsets, outputs = _listed(b, table, 0), _listed(b, table, ATTENTION_VECTORS)
    for known_kind, known_rows in each_shape(b, kind, _KINDS, rows, ATTENTION_ROWS):
        sums = _Sums(b, known_kind, known_rows, outputs, sums_step)
        with b.if_then(resume):
            sums.load()
        k = cgutils.alloca_once_value(b, I64(0))
        with cgutils.for_range(b, num_runs) as outer:
            run = b.gep(runs, [b.mul(outer.index, I64(RUN_WORDS))])
            values, inputs, gap, ahead = _listed(b, run, 0, RUN_WORDS)
            with cgutils.for_range(b, inputs) as loop:
                wanted = plus(b, b.add(ahead, offsets[0]), loop.index, step)
                emit_prefetch(b, wanted)
                if known_kind == PAIRS:
                    emit_prefetch(b, b.add(wanted, gap))
                columns = [plus(b, b.add(values, offset), loop.index, step) for offset in offsets]
                sums.add_products(weights, weights_step, b.load(k), columns, gap)
                b.store(b.add(b.load(k), I64(1)), k)
                last_block = b.block
            keep_rolled(b, last_block.terminator)
        sums.store()
