"""Multiplies rows by packed weights, BLOCK_N outputs at a time."""

from typing import NamedTuple

from ninelives.kernels.cpu.encoding import (
    BLOCK_WORDS,
    FIXED,
    FLOAT32,
    FP8,
    INT8,
    MATRIX_WORDS,
    NVFP4,
    WIDENED_INPUTS,
)
from ninelives.kernels.cpu.native import amx, fixed_point, integer_products
from ninelives.kernels.cpu.native.language import (
    Pointer,
    bits_of_kind,
    floats,
    kernel,
    padded,
    prefetch,
    words,
)
from ninelives.kernels.cpu.native.quantised import SHORT_ROWS, short_tile, widen
from ninelives.kernels.cpu.native.rowwise import activated
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, matmul_tile, row_tile, row_tile_pair
from ninelives.kernels.cpu.native.vectors import LANES, Vector, load, splat, store, store_first

_BLOCK_K = 1024  # inputs; this much of the weights stays in cache while a block's tiles pass over it
# One row reads fast enough to keep the hardware's prefetcher running. Taller tiles must ask far ahead.
_NEAR_BYTES, _FAR_BYTES = 512, 8192


class Results(NamedTuple):
    """The addresses of a task's first output and of what is added to that, or 0, and a row's bytes."""

    y: int
    add: int
    step: int


@kernel
def _run_at(matrix: int, n_block: int, start: int, end: int) -> tuple[int, int, int]:
    """Return how many of these inputs one call can widen, and the addresses of their codes and scales."""
    first, step, kind, _, group, scales, groups = words(matrix, 7)
    codes, scales = (
        first + n_block * step + start * (BLOCK_N * bits_of_kind(kind) // 8),
        scales + n_block * step,
    )
    if groups:
        return end - start, codes, scales
    if kind >= NVFP4:
        return end - start, codes, scales + BLOCK_N * (start // group)
    return min(end - start, group - start % group), codes, scales + 4 * BLOCK_N * (start // group)


@kernel
def _multiply_short(matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: int) -> None:
    _, _, kind, in_features, _, _, _, _, global_bits, _ = words(matrix, MATRIX_WORDS)
    start = 0
    while start < in_features:
        count, codes, scales = _run_at(matrix, n_block, start, in_features)
        inputs = x + 4 * start
        short_tile(kind, rows, inputs, x_step, codes, count, sums, start > 0, scales, global_bits, _FAR_BYTES)
        start += count


@kernel
def _widen(matrix: int, n_block: int, start: int, end: int, target: int) -> None:
    _, _, kind, _, _, _, groups, _, global_bits, _ = words(matrix, MATRIX_WORDS)
    while start < end:
        count, codes, scales = _run_at(matrix, n_block, start, end)
        widen(
            kind, codes, count, scales, global_bits, groups + 4 * start if groups else 0, target, _FAR_BYTES
        )
        start, target = start + count, target + 4 * BLOCK_N * count


@kernel
def _multiply(
    matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: int, widened: int, results: Results
) -> None:
    """Set sums[rows][BLOCK_N] to the rows' products with one block of outputs.

    Each row's results lie in lines of their own, which are asked for while its last inputs are multiplied.
    """
    first, step, kind, in_features = words(matrix, 4)
    row_bytes, tiles = BLOCK_N * bits_of_kind(kind) // 8, (rows + MATMUL_ROWS - 1) // MATMUL_ROWS
    k_blocks, start = (in_features + _BLOCK_K - 1) // _BLOCK_K, 0
    height, taller = rows // tiles, rows % tiles
    while start < in_features:
        weights, tile_kind, resume = first + n_block * step + start * row_bytes, kind, start > 0
        if kind < FP8:
            count = min((in_features + k_blocks - 1) // k_blocks, in_features - start)
            # Several tiles share the fetching of the next inputs, so memory works while they compute.
            prefetch_at = weights + (_FAR_BYTES if tiles == 1 else count * row_bytes)
            prefetch_step = (row_bytes + tiles - 1) // tiles
        else:
            count = min(WIDENED_INPUTS, in_features - start)
            _widen(matrix, n_block, start, start + count, widened)
            weights, tile_kind, prefetch_at, prefetch_step = widened, FLOAT32, widened, 0
        for tile in range(tiles):
            low, high = tile * height + min(tile, taller), (tile + 1) * height + min(tile + 1, taller)
            for row in range(low, high if start + count == in_features else low):
                for line in range(0, 4 * BLOCK_N, 64):
                    prefetch(results.y + row * results.step + line)
                    if results.add:
                        prefetch(results.add + row * results.step + line)
            inputs, tile_sums = x + low * x_step + 4 * start, sums + 4 * low * BLOCK_N
            matmul_tile(
                tile_kind,
                high - low,
                inputs,
                x_step,
                weights,
                count,
                tile_sums,
                resume,
                prefetch_at,
                prefetch_step,
            )
            prefetch_at += prefetch_step * count
        start += count


@kernel
def _sum(
    matrix: int, n_block: int, rows: int, x: int, x_step: int, sums: int, scratch: int, results: Results
) -> None:
    weights, step, kind, in_features, _, _, groups = words(matrix, 7)
    weights += n_block * step
    if integer_products.takes(matrix):
        integer_products.multiply(matrix, n_block, rows, x, x_step, sums)
    elif amx.takes(kind, in_features):
        amx.multiply(weights, in_features, rows, x, x_step, sums, scratch)
    elif (
        rows == 1 and kind < FP8
    ):  # it needs no blocking, and memory would stand idle while that was worked out
        prefetch_step = BLOCK_N * bits_of_kind(kind) // 8
        row_tile(kind, 1, x, 0, weights, in_features, sums, False, weights + _NEAR_BYTES, prefetch_step)
    elif rows <= SHORT_ROWS and kind >= FP8 and not groups:
        _multiply_short(matrix, n_block, rows, x, x_step, sums)
    else:
        _multiply(matrix, n_block, rows, x, x_step, sums, scratch, results)


@kernel
def _output(matrix: int, column: int, sums: Pointer, index: int) -> Vector:
    _, _, kind, _, _, scales, _, bias = words(matrix, 8)
    value = load(sums, index)
    if kind == INT8:
        value = value * load(floats(scales), column)
    return value + load(floats(bias), column) if bias else value


@kernel
def _finish_block(matrix: int, n_block: int, rows: int, sums: Pointer, results: Results) -> None:
    """The usual end of a task, with the bias in registers. With few inputs, it is much of the time."""
    bias, left, right = words(matrix, 8)[7], splat(-0.0), splat(-0.0)  # adding these changes no bit
    if bias:
        left, right = load(floats(bias), n_block * BLOCK_N), load(floats(bias), n_block * BLOCK_N + LANES)
    for row in range(rows):
        low, high = load(sums, row * BLOCK_N) + left, load(sums, row * BLOCK_N + LANES) + right
        if results.add:
            add = floats(results.add + row * results.step)
            low, high = low + load(add, 0), high + load(add, LANES)
        store(floats(results.y + row * results.step), 0, low)
        store(floats(results.y + row * results.step), LANES, high)


@kernel
def matmul(arguments: int, task: int, scratch: int) -> None:
    """One block of rows by one block of outputs, then the bias, `add` and any activation.

    With two members, the matrix is a gate and the next one its up projection. With a schedule, each block
    names its rows and its expert, whose matrices follow those of the expert before. A lone row may take two
    blocks of outputs in one task.
    """
    (
        x,
        x_stride,
        rows,
        m_blocks,
        schedule,
        matrix,
        members,
        activation,
        n_tasks,
        task_n_blocks,
        out_features,
        add,
        y,
        y_stride,
    ) = words(arguments, 14)
    m_block, n_block = task // n_tasks, task % n_tasks * task_n_blocks
    first, last = rows * m_block // m_blocks, rows * (m_block + 1) // m_blocks
    if schedule:
        first, last, expert = words(schedule + 8 * BLOCK_WORDS * m_block, BLOCK_WORDS)
        matrix += 8 * MATRIX_WORDS * members * expert
    sums, size, left = (
        scratch + 4 * WIDENED_INPUTS * BLOCK_N,
        (last - first) * BLOCK_N,
        out_features - n_block * BLOCK_N,
    )
    # A task's second half is its up projection or its second block of outputs, if it has either.
    other, inputs = matrix + 8 * MATRIX_WORDS * (members - 1), x + 4 * first * x_stride
    other_n_block = n_block + 1 if task_n_blocks == 2 and left > BLOCK_N else n_block
    (weights, step, kind, in_features), (other_weights, _, other_kind) = words(matrix, 4), words(other, 3)
    offset = 4 * (first * y_stride + n_block * BLOCK_N)
    results = Results(y + offset, add + offset if add and members == 1 else 0, 4 * y_stride)
    halves = 2 if other != matrix or other_n_block != n_block else 1
    if (
        halves == 2
        and size == BLOCK_N
        and kind == other_kind
        and kind < FP8
        and not amx.takes(kind, in_features)
        and not integer_products.takes(matrix)
    ):
        row_tile_pair(
            kind,
            inputs,
            weights + n_block * step,
            other_weights + other_n_block * step,
            in_features,
            sums,
            _NEAR_BYTES,
        )
    else:
        for half in range(halves if size else 0):
            own, own_n_block = (other, other_n_block) if half else (matrix, n_block)
            _sum(
                own, own_n_block, last - first, inputs, 4 * x_stride, sums + 4 * half * size, scratch, results
            )
    for half in range(halves if kind == FIXED else 0):
        own, own_n_block = (other, other_n_block) if half else (matrix, n_block)
        fixed_point.widen_sums(
            own, own_n_block, last - first, inputs, 4 * x_stride, floats(sums + 4 * half * size)
        )
    if members == task_n_blocks == 1 and kind != INT8 and left >= BLOCK_N:
        _finish_block(matrix, n_block, last - first, floats(sums), results)
        return
    for row in range(first, last):
        for column in range(0, min(task_n_blocks * BLOCK_N, left), LANES):
            source, output = (row - first) * BLOCK_N + column, n_block * BLOCK_N + column
            value = _output(matrix, output, floats(sums), source)
            if members == 2:
                up = _output(other, output, floats(sums), size + source)
                if add:
                    at = row * padded(2 * out_features) + output
                    value, up = value + load(floats(add), at), up + load(floats(add), at + out_features)
                value = activated(activation, value, up)
            elif add:
                value = value + load(floats(add), row * y_stride + output)
            store_first(floats(y), row * y_stride + output, left - column, value)
