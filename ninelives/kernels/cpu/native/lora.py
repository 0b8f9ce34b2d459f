"""LoRA's two products, on the matmul's tiles, whose sums are the same at any height.

Neighbouring rows of one slot make a tile. Every row has its tasks, so that their number depends on the shape
alone, and those of a tile's first row do the work.
"""

from ninelives.kernels.cpu.encoding import BFLOAT16, LORA_CHUNK_WORDS, LORA_PART_WORDS
from ninelives.kernels.cpu.native.language import (
    floats,
    from_bits,
    int32s,
    ints,
    kernel,
    read,
    size_of,
    words,
)
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, matmul_tile
from ninelives.kernels.cpu.native.vectors import LANES, fma, load, splat, store, store_first

_AHEAD_BYTES = 2048


@kernel
def _height(slots: int, rows: int, first: int) -> int:
    """Of the tile that starts at this row, or 0 if none does."""
    slot, last = int32s(slots)[first], first + 1
    if first % MATMUL_ROWS and int32s(slots)[first - 1] == slot:
        return 0
    while last < rows and last % MATMUL_ROWS and int32s(slots)[last] == slot:
        last += 1
    return last - first


@kernel
def _multiply(kind: int, rows: int, x: int, x_step: int, packed: int, in_features: int, sums: int) -> None:
    step = BLOCK_N * size_of(kind)
    matmul_tile(kind, rows, x, x_step, packed, in_features, sums, False, packed + _AHEAD_BYTES, step)


@kernel
def shrink(arguments: int, task: int, scratch: int) -> None:
    """One block of A x."""
    rows, slots, table, table_step, kind, low, low_stride = words(arguments, 7)
    a, a_step, blocks, in_features, x, x_stride, is_lookup = words(arguments + 8 * 7, 7)
    first, block = task // blocks, task % blocks
    slot, height = int32s(slots)[first], _height(slots, rows, first)
    if not height or slot < 0 or block * BLOCK_N >= ints(table + slot * table_step)[0]:
        return
    packed = a + slot * a_step + block * in_features * BLOCK_N * size_of(kind)
    if is_lookup:
        for row in range(height):
            token = max(int(floats(x)[(first + row) * x_stride]), 0)
            for output in range(BLOCK_N):
                place = 2 * (output % LANES) + output // LANES if kind == BFLOAT16 else output
                floats(scratch)[row * BLOCK_N + output] = read(kind, packed, token * BLOCK_N + place)
    else:
        _multiply(kind, height, x + 4 * first * x_stride, 4 * x_stride, packed, in_features, scratch)
    for row in range(height):
        for lane in range(0, BLOCK_N, LANES):
            target = (first + row) * low_stride + block * BLOCK_N + lane
            store(floats(low), target, load(floats(scratch), row * BLOCK_N + lane))


@kernel
def expand(arguments: int, task: int, scratch: int) -> None:
    """Some of one part's columns of the result."""
    rows, slots, table, table_step, kind, low, low_stride = words(arguments, 7)
    b, b_step, chunks, count, add, y, y_stride = words(arguments + 8 * 7, 7)
    first = task // count
    slot, height = int32s(slots)[first], _height(slots, rows, first)
    if not height:
        return
    part, b_start, y_start, start, end = words(
        chunks + 8 * LORA_CHUNK_WORDS * (task % count), LORA_CHUNK_WORDS
    )
    entry = table + max(slot, 0) * table_step + 8 * (1 + LORA_PART_WORDS * part)
    low_start, rank, scale_bits = words(entry, LORA_PART_WORDS)
    is_adapted, scale = slot >= 0 and rank > 0, splat(from_bits(scale_bits))
    inputs = low + 4 * (first * low_stride + low_start)
    for column in range(start, end, BLOCK_N):
        if is_adapted:
            packed = b + slot * b_step + (b_start + column * rank) * size_of(kind)
            _multiply(kind, height, inputs, 4 * low_stride, packed, rank, scratch)
        for row in range(height):
            for lane in range(0, BLOCK_N, LANES):
                at = (first + row) * y_stride + y_start + column + lane
                value = load(floats(add), at) if add else splat(0.0)
                if is_adapted:
                    value = fma(load(floats(scratch), row * BLOCK_N + lane), scale, value)
                store_first(floats(y), at, end - column - lane, value)
