"""One matmul kernel for every packing of weights, dense or experts', with bias, activation and residual.

It computes W xᵀ, so that the weights, which are widened in registers, are the operand that may stay there.
Codes are exact in every activation dtype, and a group's scale multiplies the fp32 sum of its products.
An FP4 code times its byte of scale is exact too, so that is done first, and groups of 16 cost no sums.

Codes are packed in planes: of every 16 words, plane p holds the p-th 16 of the inputs that they cover. Each
plane then has a product of its own, and no code has to move between threads.

With FP8 arithmetic nothing is widened: both sides are FP8, and a block of inputs is one group of scales.
"""

import triton.language as tl

from ninelives.kernels.triton.language import LEAST_TILE, activate, arrives_last, inline, kernel
from ninelives.kernels.triton.widening import widen_byte_scales, widen_fp4, widen_fp8, widen_int4, widen_int8

_STRIDE = tl.constexpr(LEAST_TILE)


@inline
def _product(
    x_rows: tl.tensor,
    row_mask: tl.tensor,
    rows: tl.tensor,
    byte_scale_rows: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    g_idx: tl.tensor,
    perm: tl.tensor,
    scale_rows: tl.tensor,
    matrix: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    in_features: tl.tensor,
    row_words: tl.tensor,
    group_size: tl.tensor,
    CODE_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return [BLOCK_N, BLOCK_M], summed over the blocks of inputs from `first` to `last`."""
    DTYPE: tl.constexpr = x_rows.dtype.element_ty
    PLANES: tl.constexpr = rows.dtype.element_ty.primitive_bitwidth // BITS
    RUNS: tl.constexpr = BLOCK_K // PLANES // _STRIDE  # of 16 words, in a block
    IS_SCALED_AFTER: tl.constexpr = scales is not None and g_idx is None
    total, each = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32), tl.arange(0, BLOCK_K // PLANES)
    for block in range(first, last):
        at = block * (BLOCK_K // PLANES) + each
        words = tl.load(rows[:, None] + at[None, :], at[None, :] < row_words, 0)
        places = scale_rows[:, None] + block * BLOCK_K // group_size
        if byte_scale_rows is not None:
            runs = block * RUNS + tl.arange(0, RUNS)[None, :]
            scale_words = tl.load(byte_scale_rows[:, None] + runs, runs < row_words // _STRIDE, 0)
        part = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32) if IS_SCALED_AFTER else total
        for plane in tl.static_range(PLANES):
            inputs = block * BLOCK_K + each // _STRIDE * (_STRIDE * PLANES) + plane * _STRIDE + each % _STRIDE
            mask = inputs < in_features
            columns = inputs if perm is None else tl.load(perm + matrix * in_features + inputs, mask, 0)
            x = tl.load(x_rows[:, None] + columns[None, :], row_mask[:, None] & mask[None, :], 0.0)
            if g_idx is not None:
                places = (
                    scale_rows[:, None] + tl.load(g_idx + matrix * in_features + inputs, mask, 0)[None, :]
                )
            if byte_scale_rows is not None:
                factors = widen_byte_scales(scale_words, plane, CODE_TYPE, DTYPE)[:, :, None]
                factors = tl.broadcast_to(factors, [BLOCK_N, RUNS, _STRIDE])
                weights = widen_fp4(words, plane, DTYPE) * tl.reshape(factors, [BLOCK_N, BLOCK_K // PLANES])
            elif CODE_TYPE == "int4":
                weights = widen_int4(words, None if zeros is None else tl.load(zeros + places), plane, DTYPE)
            elif CODE_TYPE == "int8":
                weights = widen_int8(words, plane, DTYPE)
            elif CODE_TYPE == "fp8":
                weights = widen_fp8(words, plane, DTYPE)
            else:
                weights = words.to(DTYPE)
            if g_idx is not None:
                weights = (weights.to(tl.float32) * tl.load(scales + places).to(tl.float32)).to(DTYPE)
            part = tl.dot(weights, tl.trans(x), part, input_precision="ieee")
        total = tl.fma(part, tl.load(scales + places).to(tl.float32), total) if IS_SCALED_AFTER else part
    return total


@inline
def _fp8_product(
    x_rows: tl.tensor,
    x_scales: tl.tensor,
    row_mask: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    scale_stride: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Each group is summed from nothing and then added in fp32, as FP8 tensor cores keep fewer bits."""
    total = tl.full([rows.shape[0], x_rows.shape[0]], 0, tl.float32)
    for block in range(first, last):
        inputs = block * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        part = tl.dot(tl.load(rows[:, None] + inputs), tl.trans(tl.load(x_rows[:, None] + inputs)))
        own = tl.load(x_scales + block * scale_stride, row_mask, 0.0)
        total = tl.fma(part, tl.load(row_scales + block)[:, None] * own[None, :], total)
    return total


@kernel(
    "num_rows",
    "splits",
    "pairs_per_row",
    "scale_stride",
    "group_size",
    "rows_per_scale",
    "num_scale_rows",
    "num_groups",
)
def multiply_tiles(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    add: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    counters: tl.tensor,
    codes: tl.tensor,
    byte_scales: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    g_idx: tl.tensor,
    perm: tl.tensor,
    places: tl.tensor,
    schedule: tl.tensor,
    num_rows: tl.tensor,
    splits: tl.tensor,
    pairs_per_row: tl.tensor,
    scale_stride: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    row_words: tl.tensor,
    stride: tl.tensor,
    group_size: tl.tensor,
    rows_per_scale: tl.tensor,
    num_scale_rows: tl.tensor,
    num_groups: tl.tensor,
    ACTIVATION: tl.constexpr,
    CODE_TYPE: tl.constexpr,
    BITS: tl.constexpr,
    IS_SCALED_ONCE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Multiply a tile of rows by BLOCK_N of a matrix's rows, over one split of the inputs.

    Without a `schedule` there are `num_rows` rows and one matrix. With one (see `routing`), a tile's rows are
    pairs of one expert, whose matrix is `places[expert]`, and pair p reads the row p // pairs_per_row.
    With an ACTIVATION, the matrix and `add` are [gate | up]. With `parts`, the last split to finish sums them
    in order.
    """
    IS_GATED: tl.constexpr = ACTIVATION is not None
    tile, lanes = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, BLOCK_M)
    block, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    if schedule is None:
        matrix = tl.where(tile * BLOCK_M < num_rows, 0, -1).to(tl.int64)
        targets = (tile * BLOCK_M + lanes).to(tl.int64)
        sources, row_mask = targets, targets < num_rows
    else:
        entry, is_used = schedule + 1 + tile * (BLOCK_M + 1), tile < tl.load(schedule)
        expert = tl.load(entry, is_used, -1)
        matrix = tl.load(places + expert, expert >= 0, -1).to(tl.int64)
        pairs = tl.load(entry + 1 + lanes, lanes < tl.where(is_used, BLOCK_M, 0), -1)
        targets, sources, row_mask = pairs.to(tl.int64), (pairs // pairs_per_row).to(tl.int64), pairs >= 0
    if matrix >= 0:
        RESULTS: tl.constexpr = BLOCK_N // 2 if IS_GATED else BLOCK_N
        results, each = out_features // 2 if IS_GATED else out_features, tl.arange(0, BLOCK_N)
        # Gated, a gate's row and its up row alternate. Rows past the end repeat the last, and are dropped.
        outputs = tl.minimum(block * RESULTS + (each // 2 if IS_GATED else each), results - 1)
        if IS_GATED:
            outputs += each % 2 * results
        steps = (in_features + BLOCK_K - 1) // BLOCK_K
        first, last = steps * split // splits, steps * (split + 1) // splits
        rows = codes + (matrix * out_features + outputs) * row_words
        scale_rows = (matrix * num_scale_rows + outputs // rows_per_scale) * num_groups
        if x_scales is not None:
            total = _fp8_product(
                x_rows=x + tl.where(row_mask, sources, 0) * in_features,
                x_scales=x_scales + sources,
                row_mask=row_mask,
                rows=rows,
                row_scales=scales + scale_rows,
                scale_stride=scale_stride,
                first=first,
                last=last,
                BLOCK_K=BLOCK_K,
            )
        else:
            byte_scale_rows = None
            if byte_scales is not None:
                byte_scale_rows = byte_scales + (matrix * out_features + outputs) * (row_words // _STRIDE)
            total = _product(
                x_rows=x + sources * in_features,
                row_mask=row_mask,
                rows=rows,
                byte_scale_rows=byte_scale_rows,
                scales=None if IS_SCALED_ONCE else scales,
                zeros=zeros,
                g_idx=g_idx,
                perm=perm,
                scale_rows=scale_rows,
                matrix=matrix,
                first=first,
                last=last,
                in_features=in_features,
                row_words=row_words,
                group_size=group_size,
                CODE_TYPE=CODE_TYPE,
                BITS=BITS,
                BLOCK_M=BLOCK_M,
                BLOCK_N=BLOCK_N,
                BLOCK_K=BLOCK_K,
            )
            if IS_SCALED_ONCE:
                total *= tl.load(scales + scale_rows).to(tl.float32)[:, None]
        is_done = matrix >= 0
        if parts is not None:
            team = tile * (tl.num_programs(1) // splits) + block
            SIZE: tl.constexpr = BLOCK_N * BLOCK_M
            own_parts = parts + team * splits * SIZE + each[:, None] * BLOCK_M + lanes[None, :]
            tl.store(own_parts + split * SIZE, total, row_mask[None, :])
            is_done = arrives_last(counters + team, splits)
            total = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32)
            for part in range(tl.where(is_done, splits, 0)):
                total += tl.load(own_parts + part * SIZE, row_mask[None, :], 0.0, cache_modifier=".cg")
        if is_done:
            if bias is not None:
                own_bias = bias if schedule is None else bias + matrix * out_features
                total += tl.load(own_bias + outputs).to(tl.float32)[:, None]
            y = tl.trans(total)
            if IS_GATED:
                if add is not None:
                    halves = add + targets[:, None] * out_features + outputs[None, :]
                    y += tl.load(halves, row_mask[:, None], 0.0).to(tl.float32)
                gate, up = tl.split(tl.reshape(y, [BLOCK_M, RESULTS, 2]))
                y = activate(gate, up, ACTIVATION)
            columns = (block * RESULTS + tl.arange(0, RESULTS))[None, :]
            cells, mask = targets[:, None] * stride + columns, row_mask[:, None] & (columns < results)
            if add is not None and not IS_GATED:
                y += tl.load(add + cells, mask, 0.0).to(tl.float32)
            tl.store(out + cells, y, mask)
