"""Multiplies rows by packed weights, BLOCK_N outputs at a time."""

from ninelives.kernels.cpu.encoding import (
    BLOCK_WORDS,
    FLOAT32,
    FP8,
    MATRIX_WORDS,
    NVFP4,
    WIDENED_INPUTS,
)
from ninelives.kernels.cpu.native import amx, integer_products
from ninelives.kernels.cpu.native.language import (
    TARGET,
    bits_of_kind,
    floats,
    kernel,
    padded,
    words,
)
from ninelives.kernels.cpu.native.quantised import SHORT_ROWS, short_tile, widen
from ninelives.kernels.cpu.native.results import Results, finish, finish_gated, from_output, prefetch_results
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, matmul_tile, row_tile, row_tile_pair

_BLOCK_K = 1024  # inputs; this much of the weights stays in cache while a block's tiles pass over it
# One row reads fast enough to keep the hardware's prefetcher running, except that a lone stream needs help.
_NEAR_BYTES = 4096 if TARGET.tiles.prefers_one_stream else 512
_FAR_BYTES = 8192  # taller tiles must ask far ahead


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
    """Set sums[rows][BLOCK_N] to the rows' products with one block of outputs."""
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
            if start + count == in_features:
                prefetch_results(results, low, high)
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
    if amx.takes(kind, in_features):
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
def _sum_blocks(
    matrix: int, n_block: int, count: int, spacing: int, rows: int, x: int, x_step: int, sums: int,
    scratch: int, spare: int, results: Results,
) -> None:  # fmt: skip
    """Set sums[count][rows][BLOCK_N]. A lone row reads its blocks of outputs side by side where it can."""
    weights, step, kind, in_features = words(matrix, 4)
    is_integer, first = integer_products.takes(matrix), weights + n_block * step
    if rows == 1 and is_integer:
        integer_products.multiply_row(matrix, n_block, count, spacing, x, sums)
    elif rows == 1 and count == 2 and kind < FP8 and not amx.takes(kind, in_features):
        row_tile_pair(kind, x, first, first + spacing * step, in_features, sums, _NEAR_BYTES)
    else:
        for index in range(count):
            own_n_block, own_sums = n_block + index * spacing, sums + 4 * index * rows * BLOCK_N
            own = from_output(results, own_n_block * BLOCK_N)
            if is_integer:
                integer_products.multiply(matrix, own_n_block, rows, x, x_step, own_sums, spare, own)
            else:
                _sum(matrix, own_n_block, rows, x, x_step, own_sums, scratch, own)


@kernel
def matmul(arguments: int, task: int, scratch: int) -> None:
    """One block of rows by its share of the blocks of outputs, then the bias, `add` and any activation.

    With two members, the matrix is a gate and the next one its up projection. With a schedule, each block of
    rows names its rows and its expert, whose matrices follow those of the expert before. If there are fewer
    `n_tasks` than blocks of outputs, a task takes several, `n_tasks` apart. Consecutive tasks then read
    several unbroken streams, which memory serves faster than one.
    """
    x, x_stride, all_rows, m_blocks, schedule, matrix, members, activation = words(arguments, 8)
    n_tasks, out_features, add, y, y_stride = words(arguments + 8 * 8, 5)
    m_block, n_block = task // n_tasks, task % n_tasks
    first, last = all_rows * m_block // m_blocks, all_rows * (m_block + 1) // m_blocks
    if schedule:
        first, last, expert = words(schedule + 8 * BLOCK_WORDS * m_block, BLOCK_WORDS)
        matrix += 8 * MATRIX_WORDS * members * expert
    rows, count = last - first, -(-(out_features - n_block * BLOCK_N) // (n_tasks * BLOCK_N))
    if not rows:
        return
    inputs, add_step = x + 4 * first * x_stride, 4 * (padded(2 * out_features) if members == 2 else y_stride)
    results = Results(y + 4 * first * y_stride, 4 * y_stride, add + first * add_step if add else 0, add_step)
    sums, member_bytes = scratch + 4 * WIDENED_INPUTS * BLOCK_N, 4 * count * rows * BLOCK_N
    for member in range(members):
        _sum_blocks(
            matrix + 8 * MATRIX_WORDS * member, n_block, count, n_tasks, rows, inputs, 4 * x_stride,
            sums + member * member_bytes, scratch, sums + members * member_bytes, results,
        )  # fmt: skip
    for index in range(count):
        output, own_sums = (n_block + index * n_tasks) * BLOCK_N, sums + 4 * index * rows * BLOCK_N
        own = from_output(results, output)
        if members == 2:
            gates, ups = floats(own_sums), floats(own_sums + member_bytes)
            finish_gated(matrix, output, out_features, rows, gates, ups, own, activation)
        else:
            finish(matrix, output, out_features, rows, floats(own_sums), own)
