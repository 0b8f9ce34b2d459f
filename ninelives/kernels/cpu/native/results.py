"""Turns a matmul's sums into its results, with the scales, the bias, `add` and any activation."""

from typing import NamedTuple

from ninelives.kernels.cpu.encoding import INT8, INT16, MATRIX_WORDS
from ninelives.kernels.cpu.native.language import Pointer, floats, kernel, prefetch, words
from ninelives.kernels.cpu.native.rowwise import activated
from ninelives.kernels.cpu.native.tiles import BLOCK_N
from ninelives.kernels.cpu.native.vectors import LANES, Vector, load, splat, store_first


class Results(NamedTuple):
    """The addresses of a first output and of its addend, or 0, each with the bytes of a row."""

    y: int
    y_step: int
    add: int
    add_step: int


@kernel
def from_output(results: Results, output: int) -> Results:
    add = results.add + 4 * output if results.add else 0
    return Results(results.y + 4 * output, results.y_step, add, results.add_step)


@kernel
def prefetch_results(results: Results, low: int, high: int) -> None:
    """Each row's results lie in cache lines of their own, so they are asked for while it is multiplied."""
    for row in range(low, high):
        for line in range(0, 4 * BLOCK_N, 64):
            prefetch(results.y + row * results.y_step + line)
            if results.add:
                prefetch(results.add + row * results.add_step + line)


@kernel
def _scale_and_bias(matrix: int, output: int) -> tuple[Vector, Vector]:
    """Where the matrix has none, they are 1 and -0, which change no bit."""
    _, _, kind, _, _, scales, _, bias = words(matrix, 8)
    scale = load(floats(scales), output) if INT16 <= kind <= INT8 else splat(1.0)
    return scale, load(floats(bias), output) if bias else splat(-0.0)


@kernel
def finish(matrix: int, first: int, out_features: int, rows: int, sums: Pointer, results: Results) -> None:
    """Write the block of outputs that begins at `first`, from sums[rows][BLOCK_N]."""
    count = min(BLOCK_N, out_features - first)
    for column in range(0, count, LANES):
        scale, bias = _scale_and_bias(matrix, first + column)
        for row in range(rows):
            value = load(sums, row * BLOCK_N + column) * scale + bias
            if results.add:
                value = value + load(floats(results.add + row * results.add_step), column)
            store_first(floats(results.y + row * results.y_step), column, count - column, value)


@kernel
def finish_gated(
    matrix: int, first: int, out_features: int, rows: int, gates: Pointer, ups: Pointer, results: Results,
    activation: int,
) -> None:  # fmt: skip
    """The up projection's matrix follows the gate's, and so do its columns of `add`."""
    count = min(BLOCK_N, out_features - first)
    for column in range(0, count, LANES):
        gate_scale, gate_bias = _scale_and_bias(matrix, first + column)
        up_scale, up_bias = _scale_and_bias(matrix + 8 * MATRIX_WORDS, first + column)
        for row in range(rows):
            gate = load(gates, row * BLOCK_N + column) * gate_scale + gate_bias
            up = load(ups, row * BLOCK_N + column) * up_scale + up_bias
            if results.add:
                add = floats(results.add + row * results.add_step)
                gate, up = gate + load(add, column), up + load(add, out_features + column)
            value = activated(activation, gate, up)
            store_first(floats(results.y + row * results.y_step), column, count - column, value)
