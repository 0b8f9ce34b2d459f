"""One matmul kernel for weights that cuBLAS cannot take: quantised, narrower than the inputs, or experts'.

It computes W xᵀ, so that the weights, which are widened in registers, are the operand that may stay there.
Codes are exact in every activation dtype, and a group's scale multiplies the fp32 sum of its products.
"""

import triton.language as tl

from ninelives.gpu.kernels.triton.language import inline, kernel, silu


@inline
def _widen_fp8(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """For chips before sm_89. The bits move into a wider float, whose larger exponent bias is then undone."""
    if tl.bfloat16 == DTYPE:
        moved = ((codes.to(tl.int16) << 4) & -0x7810).to(tl.bfloat16, bitcast=True)  # keeps 0x87F0
        values = moved * tl.full([1, 1], 0x7B80, tl.int16).to(tl.bfloat16, bitcast=True)  # 2 ** 120
    else:
        values = (((codes.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256).to(
            DTYPE
        )  # 0xBF80
    return values


@inline
def _widen_int4(codes: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A code is set into the low bits of 128 or 1024, since converting integers is slower than memory."""
    HALF: tl.constexpr = tl.bfloat16 if tl.bfloat16 == DTYPE else tl.float16
    BASE: tl.constexpr = 0x4300 if tl.bfloat16 == DTYPE else 0x6400
    pairs = codes.to(tl.int16)
    nibbles = tl.interleave((pairs & 15) | BASE, (pairs >> 4) | BASE)
    return (nibbles.to(HALF, bitcast=True) - (zeros.to(tl.int16) | BASE).to(HALF, bitcast=True)).to(DTYPE)


@inline
def _weights(
    rows: tl.tensor,
    zeros: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    DTYPE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Load DEPTH unscaled weights of each row. Bytes without a sign hold two codes, and with one FP8."""
    IS_INT4: tl.constexpr = rows.dtype.element_ty == tl.uint8
    STEP: tl.constexpr = DEPTH // 2 if IS_INT4 else DEPTH
    places = (start * STEP + tl.arange(0, STEP))[None, :]
    codes = tl.load(rows[:, None] + places, places < length, 0.0)
    if IS_INT4:
        values = _widen_int4(codes, zeros, DTYPE)
    elif rows.dtype.element_ty == tl.int8:
        values = _widen_fp8(codes, DTYPE)
    else:
        values = codes.to(DTYPE)
    return values


@inline
def _product(
    x_rows: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    scale_rows: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    depth: tl.tensor,
    length: tl.tensor,
    run: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return [WIDTH, HEIGHT], summed over the blocks of inputs from `first` to `last`."""
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    total = tl.full([WIDTH, HEIGHT], 0, tl.float32)
    for block in range(first, last):
        inputs = block * DEPTH + tl.arange(0, DEPTH)
        inside = inputs < depth
        columns = inputs if order is None else tl.load(order + matrix * depth + inputs, inside, 0)
        x = tl.trans(tl.load(x_rows[:, None] + columns[None, :], live[:, None] & inside[None, :], 0.0))
        if groups is None:
            places = scale_rows[:, None] + block * DEPTH // run
        else:
            places = scale_rows[:, None] + tl.load(groups + matrix * depth + inputs, inside, 0)[None, :]
        points = tl.full([1, 1], 8, tl.uint8) if zeros is None else tl.load(zeros + places)
        weights = _weights(rows, points, block, length, DTYPE, DEPTH)
        if scales is None:
            total = tl.dot(weights, x, total, input_precision="ieee")
        elif groups is None:
            total += tl.dot(weights, x, input_precision="ieee") * tl.load(scales + places).to(tl.float32)
        else:
            scaled = weights.to(tl.float32) * tl.load(scales + places).to(tl.float32)
            total = tl.dot(scaled.to(DTYPE), x, total, input_precision="ieee")
    return total


@kernel("count", "splits", "fan", "run", "rows_per_scale", "scale_count", "group_count")
def multiply_tiles(
    x: tl.tensor,
    out: tl.tensor,
    add: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    schedule: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    fan: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    run: tl.tensor,
    rows_per_scale: tl.tensor,
    scale_count: tl.tensor,
    group_count: tl.tensor,
    IS_GATED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Multiply a tile of rows by WIDTH of a matrix's rows, over one split of the inputs.

    Without a `schedule` there are `count` rows and one matrix. With one (see `routing`), a tile's rows are
    pairs of one expert, whose matrix is `places[expert]`, and pair p reads the row p // fan.
    """
    tile, lanes = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, HEIGHT)
    block, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    if schedule is None:
        matrix = tl.where(tile * HEIGHT < count, 0, -1).to(tl.int64)
        targets = (tile * HEIGHT + lanes).to(tl.int64)
        sources, live = targets, targets < count
    else:
        entry, is_used = schedule + 1 + tile * (HEIGHT + 1), tile < tl.load(schedule)
        expert = tl.load(entry, is_used, -1)
        matrix = tl.load(places + expert, expert >= 0, -1).to(tl.int64)
        pairs = tl.load(entry + 1 + lanes, lanes < tl.where(is_used, HEIGHT, 0), -1)
        targets, sources, live = pairs.to(tl.int64), (pairs // fan).to(tl.int64), pairs >= 0
    if matrix >= 0:
        RESULTS: tl.constexpr = WIDTH // 2 if IS_GATED else WIDTH
        results, each = width // 2 if IS_GATED else width, tl.arange(0, WIDTH)
        # Gated, a gate's row and its up row alternate. Rows past the end repeat the last, and are dropped.
        outputs = tl.minimum(block * RESULTS + (each // 2 if IS_GATED else each), results - 1)
        if IS_GATED:
            outputs += each % 2 * results
        steps = (depth + DEPTH - 1) // DEPTH
        rows = codes + (matrix * width + outputs) * length
        scale_rows = (matrix * scale_count + outputs // rows_per_scale) * group_count
        total = _product(
            x + sources * depth, live, rows, scales, zeros, groups, order, scale_rows, matrix,
            steps * split // splits, steps * (split + 1) // splits, depth, length, run, HEIGHT, WIDTH, DEPTH,
        )  # fmt: skip
        total = tl.trans(total)
        if IS_GATED:
            gate, up = tl.split(tl.reshape(total, [HEIGHT, RESULTS, 2]))
            total = silu(gate) * up
        columns = (block * RESULTS + tl.arange(0, RESULTS))[None, :]
        cells = (targets * splits + split)[:, None] * stride + columns
        inside = live[:, None] & (columns < results)
        if add is not None:
            total += tl.load(add + cells, inside, 0.0).to(tl.float32)
        tl.store(out + cells, total, inside)
