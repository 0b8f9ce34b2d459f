"""The register tiles of attention's two products, which read keys and values where they lie in their pages.

As in a matmul's tile, each sum is one chain of fused multiply-adds in one lane, in rising order.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ninelives.kernels.cpu.encoding import FP8, PAIRS
from ninelives.kernels.cpu.native.language import (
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
    Sums,
    add_pairs,
    each_shape,
    fetch,
    fetch_widened,
    keep_rolled,
    plus,
)
from ninelives.kernels.cpu.native.vectors import LANES, fma

ATTENTION_ROWS = TARGET.tiles.attention_rows
ATTENTION_VECTORS = TARGET.tiles.attention_vectors
RUN_WORDS = 4  # a run of values in one page: its address, its inputs, its gap, and what to prefetch

_KINDS = [*FLOAT_KINDS, FP8]


def _open_sums(b: Builder, kind: int, rows: int, first_row: Sequence[Value], step: Value) -> Sums:
    homes = [[plus(b, address, I64(r), step) for address in first_row] for r in range(rows)]
    return Sums(b, homes, add_pairs if kind == PAIRS else fma)


def _read(b: Builder, kind: int, address: Value, gap: Value) -> Value:
    """For PAIRS a page holds plain bf16, and each vector is zipped with the one `gap` bytes after it."""
    if kind != PAIRS:
        return fetch_widened(b, kind, address)
    shorts = ir.VectorType(I16, LANES)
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
        sums = _open_sums(b, known_kind, known_rows, scores, scores_step)
        own_queries = [plus(b, queries, I64(r), query_step) for r in range(known_rows)]
        with cgutils.for_range(b, inputs) as loop:
            for address in ahead:
                emit_prefetch(b, plus(b, address, loop.index, step))
            columns = [_read(b, known_kind, plus(b, address, loop.index, step), gap) for address in keys]
            sums.add_products(own_queries, loop.index, columns)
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
        sums = _open_sums(b, known_kind, known_rows, outputs, sums_step)
        sums.load_if(resume)
        own_weights = [plus(b, weights, I64(r), weights_step) for r in range(known_rows)]
        k = cgutils.alloca_once_value(b, I64(0))
        with cgutils.for_range(b, num_runs) as outer:
            run = b.gep(runs, [b.mul(outer.index, I64(RUN_WORDS))])
            values, inputs, gap, ahead = _listed(b, run, 0, RUN_WORDS)
            with cgutils.for_range(b, inputs) as loop:
                wanted = plus(b, b.add(ahead, offsets[0]), loop.index, step)
                emit_prefetch(b, wanted)
                if known_kind == PAIRS:
                    emit_prefetch(b, b.add(wanted, gap))
                addresses = [plus(b, b.add(values, offset), loop.index, step) for offset in offsets]
                sums.add_products(own_weights, b.load(k), [_read(b, known_kind, at, gap) for at in addresses])
                b.store(b.add(b.load(k), I64(1)), k)
                last_block = b.block
            keep_rolled(b, last_block.terminator)
        sums.store()
