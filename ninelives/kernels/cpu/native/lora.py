"""LoRA's two products, on the matmul's tiles, whose sums are the same at any height.

Neighbouring rows of one slot make a tile. Every row has its tasks, so that their number depends on the shape
alone, and those of a tile's first row do the work.
"""

from ninelives.kernels.cpu.encoding import (
    BFLOAT16,
    LORA_CHUNK_COLUMNS,
    LORA_CHUNK_WORDS,
    LORA_PART_WORDS,
    LORA_SLOT_WORDS,
)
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
from ninelives.kernels.cpu.native.tiles import BLOCK_N, MATMUL_ROWS, matmul_tile, row_tile_pair
from ninelives.kernels.cpu.native.vectors import LANES, Vector, fma, load, splat, store, store_first

_AHEAD_BYTES = 4096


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
    blocks, in_features, x, x_stride, is_lookup = words(arguments + 8 * 7, 5)
    first, block = task // blocks, task % blocks
    slot, height = int32s(slots)[first], _height(slots, rows, first)
    a, _, a_height = words(table + max(slot, 0) * table_step, LORA_SLOT_WORDS)
    if not height or slot < 0 or block * BLOCK_N >= a_height:
        return
    packed = a + block * in_features * BLOCK_N * size_of(kind)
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
def _finish(sums: int, scale: Vector, add: int, y: int, count: int) -> None:
    """Write `count` values of one row. With no sums, they are exactly those of `add`."""
    for lane in range(0, count, LANES):
        value = load(floats(add), lane) if add else splat(0.0)
        if sums:
            value = fma(load(floats(sums), lane), scale, value)
        store_first(floats(y), lane, count - lane, value)


@kernel
def expand(arguments: int, task: int, scratch: int) -> None:
    """Some of one part's columns of the result. Their sums gather in the scratch, row by row."""
    rows, slots, table, table_step, kind, low, low_stride = words(arguments, 7)
    chunks, count, add, y, y_stride = words(arguments + 8 * 7, 5)
    first = task // count
    slot, height = int32s(slots)[first], _height(slots, rows, first)
    if not height:
        return
    chunk, entry = chunks + 8 * LORA_CHUNK_WORDS * (task % count), table + max(slot, 0) * table_step
    part, b_start, y_start, start, end = words(chunk, LORA_CHUNK_WORDS)
    low_start, rank, scale_bits = words(
        entry + 8 * (LORA_SLOT_WORDS + LORA_PART_WORDS * part), LORA_PART_WORDS
    )
    is_adapted, step = slot >= 0 and rank > 0, BLOCK_N * rank * size_of(kind)
    inputs, packed = (
        low + 4 * (first * low_stride + low_start),
        ints(entry)[1] + (b_start + start * rank) * size_of(kind),
    )
    blocks, block = (end - start + BLOCK_N - 1) // BLOCK_N if is_adapted else 0, 0
    while height == 1 and block + 1 < blocks:  # one block's two chains would wait on their latency
        both = packed + block * step
        row_tile_pair(kind, inputs, both, both + step, rank, scratch + 4 * block * BLOCK_N, _AHEAD_BYTES)
        block += 2
    sums, sums_step = scratch + 4 * LORA_CHUNK_COLUMNS * MATMUL_ROWS, 4 * LORA_CHUNK_COLUMNS
    for rest in range(block, blocks):
        _multiply(kind, height, inputs, 4 * low_stride, packed + rest * step, rank, sums)
        for row in range(height):
            for lane in range(0, BLOCK_N, LANES):
                value = load(floats(sums), row * BLOCK_N + lane)
                store(floats(scratch + row * sums_step), rest * BLOCK_N + lane, value)
    for row in range(height):
        at, own = 4 * ((first + row) * y_stride + y_start + start), scratch + row * sums_step
        _finish(
            own if is_adapted else 0,
            splat(from_bits(scale_bits)),
            add + at if add else 0,
            y + at,
            end - start,
        )
