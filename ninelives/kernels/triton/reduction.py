"""Sums the partial results of a matmul."""

import triton.language as tl
from torch import Tensor

from ninelives.kernels.triton.language import activate, cdiv, kernel
from ninelives.specs.model import Activation

_BLOCK = 1024  # values of one program


@kernel("count")
def sum_parts(
    parts: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    out_features: tl.tensor,
    stride: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    IS_GATED: tl.constexpr = ACTIVATION is not None
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < out_features
    total, up = tl.full([BLOCK], 0, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for part in range(count):
        places = parts + (row * count + part) * out_features * (2 if IS_GATED else 1) + columns
        total += tl.load(places, mask, 0.0).to(tl.float32)
        if IS_GATED:
            up += tl.load(places + out_features, mask, 0.0).to(tl.float32)
    if IS_GATED:
        total = activate(total, ACTIVATION) * up
    if add is not None:
        total += tl.load(add + row * stride + columns, mask, 0.0).to(tl.float32)
    tl.store(out + row * stride + columns, total, mask)


def reduce_parts(
    parts: Tensor, out: Tensor, add: Tensor | None = None, *, activation: Activation | None = None
) -> None:
    """Sum parts [rows, count, columns] in order. With an activation, a sum is [gate | up].

    `add` has the layout of `out`.
    """
    rows, out_features = out.shape
    sum_parts[rows, cdiv(out_features, _BLOCK)](
        parts=parts,
        add=add,
        out=out,
        count=parts.shape[1],
        out_features=out_features,
        stride=out.stride(0),
        ACTIVATION=activation,
        BLOCK=_BLOCK,
    )
