"""The encoders' kernels: attention within whole sequences, and what lies around it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ninelives.kernels.encoders import EncoderShape, query_runs
from ninelives.kernels.interface import Floats
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.attention import LOG2_E
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.elementwise import Mapped
from ninelives.kernels.triton.language import LEAST_TILE, inline, kernel, next_power_of_2
from ninelives.kernels.triton.rowwise import Norm
from ninelives.specs.rounding import cdiv

_MEAN_ROWS, _MEAN_COLUMNS = 16, 128  # of a tile


@inline
def _load_dims(
    heads: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    dims = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(heads + dims, live & (dims < DIM), 0.0)


@kernel()
def attend_sequences(
    qkv: tl.tensor,
    pool: tl.tensor,
    runs: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEIGHT: tl.constexpr,
    KEYS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> None:
    """A program is one head of one of `query_runs`. The pool has a row [k | v] for each token.

    A head is a tile of MAIN values and perhaps one of REST, so that 72 cost 80 and not 128. Blocks of keys
    count from their sequence's start, so a result does not depend on where that lies.
    """
    CELL: tl.constexpr = KV_HEADS * DIM
    run, head, lanes = runs + 4 * tl.program_id(0), tl.program_id(1), tl.arange(0, HEIGHT)[:, None]
    rows, live, end = tl.load(run).to(tl.int64) + lanes, lanes < tl.load(run + 1), tl.load(run + 3)
    queries = qkv + rows * (HEADS * DIM + 2 * CELL) + head * DIM
    q, total = _load_dims(queries, live, 0, MAIN, DIM), tl.full([HEIGHT, MAIN], 0, tl.float32)
    if REST:
        q_rest = _load_dims(queries, live, MAIN, REST, DIM)
        total_rest = tl.full([HEIGHT, REST], 0, tl.float32)
    row_max, row_sum = tl.full([HEIGHT], float("-inf"), tl.float32), tl.full([HEIGHT], 0, tl.float32)
    for first in range(tl.load(run + 2), end, KEYS):
        keys = first + tl.arange(0, KEYS)
        cells = pool + keys.to(tl.int64)[:, None] * 2 * CELL + head // (HEADS // KV_HEADS) * DIM
        held = keys[:, None] < end  # another sequence is never loaded: a weight of zero would not stop NaN
        k = _load_dims(cells, held, 0, MAIN, DIM).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST:
            k_rest = _load_dims(cells, held, MAIN, REST, DIM).to(q.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
        scores = tl.where(keys[None, :] < end, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, tl.fma(row_sum, rescale, tl.sum(probs, 1))
        v = _load_dims(cells + CELL, held, 0, MAIN, DIM).to(q.dtype)
        total = tl.dot(probs.to(q.dtype), v, total * rescale[:, None], input_precision="ieee")
        if REST:
            v_rest = _load_dims(cells + CELL, held, MAIN, REST, DIM).to(q.dtype)
            total_rest = tl.dot(
                probs.to(q.dtype), v_rest, total_rest * rescale[:, None], input_precision="ieee"
            )
    outputs, dims = out + (rows * HEADS + head) * DIM, tl.arange(0, MAIN)[None, :]
    tl.store(outputs + dims, total / row_sum[:, None], live & (dims < DIM))
    if REST:
        rest = MAIN + tl.arange(0, REST)[None, :]
        tl.store(outputs + rest, total_rest / row_sum[:, None], live & (rest < DIM))


@kernel()
def average_rows(
    x: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    run, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, end = tl.load(bounds + run), tl.load(bounds + run + 1)
    total = tl.full([HEIGHT, BLOCK], 0, tl.float32)
    for first in range(start, end, HEIGHT):
        rows = first + tl.arange(0, HEIGHT)[:, None]
        inside = (rows < end) & (columns[None, :] < width)
        total += tl.load(x + rows.to(tl.int64) * width + columns[None, :], inside, 0.0).to(tl.float32)
    tl.store(out + run.to(tl.int64) * width + columns, tl.sum(total, 0) / (end - start), columns < width)


def _tiling(device: Device, head_dim: int) -> dict[str, int]:
    """One serves every length, so a row's sums have one order."""
    main, rest = next_power_of_2(head_dim, LEAST_TILE), 0
    if (past_half := next_power_of_2(head_dim - main // 2, LEAST_TILE)) < main // 2:
        main, rest = main // 2, past_half
    height, keys = (128, 64) if device.dtype.itemsize == 2 else (32, 32)
    stages = 3 if device.chip.has_large_shared_memory else 2
    return {"MAIN": main, "REST": rest, "HEIGHT": height, "KEYS": keys, "num_warps": 8, "num_stages": stages}


class EncoderKv:
    def __init__(self, device: Device, shape: EncoderShape, lengths: Sequence[int]) -> None:
        self._device = device
        self._shape = shape
        self._tiling = tiling = _tiling(device, shape.head_dim)
        width, bounds = 2 * shape.num_kv_heads * shape.head_dim, np.cumsum([0, *lengths])
        self._pool = device.empty(sum(lengths), width, dtype=getattr(torch, shape.dtype))

        @functools.cache  # every layer comes in the same chunks
        def runs(first: int, count: int) -> Tensor:
            return device.stager.send(query_runs(bounds, first, count, tiling["HEIGHT"]).astype(np.int32))

        self._runs = runs

    def store(self, first: int, qkv: Rows) -> None:
        both = tensor_of(self._device, qkv)[:, -self._pool.shape[1] :]
        self._pool.narrow(0, first, len(both)).copy_(both)

    def attend(self, first: int, qkv: Rows, scale: float) -> Rows:
        device, shape, runs = self._device, self._shape, self._runs(first, len(qkv))
        out = device.empty(len(qkv), shape.num_heads * shape.head_dim)
        attend_sequences[len(runs), shape.num_heads](
            qkv=tensor_of(device, qkv),
            pool=self._pool,
            runs=runs,
            out=out,
            scale=scale * LOG2_E,
            HEADS=shape.num_heads,
            KV_HEADS=shape.num_kv_heads,
            DIM=shape.head_dim,
            **self._tiling,
        )
        return out


class TritonEncoders:
    context: Device

    def encoder_kv(self, shape: EncoderShape, lengths: Sequence[int]) -> EncoderKv:
        return EncoderKv(self.context, shape, lengths)

    def layer_norm(self, weight: Floats, bias: Floats, eps: float) -> Callable[[Rows], Rows]:
        return Norm(self.context, weight, eps, bias)

    def gelu(self, x: Rows, *, is_exact: bool) -> Rows:
        return Mapped(self.context, "gelu" if is_exact else "gelu_tanh", x)

    def clamp(self, x: Rows, low: float, high: float) -> Rows:
        return Mapped(self.context, "clamp", x, constant=high, low=low)

    def merge_rows(self, x: Rows, count: int) -> Rows:
        return tensor_of(self.context, x).view(len(x) // count, -1)

    def mean_rows(self, x: Rows, lengths: Sequence[int]) -> Rows:
        """The means stay in fp32, as an upload does."""
        device, width = self.context, x.shape[1]
        out = device.empty(len(lengths), width, dtype=torch.float32)
        average_rows[len(lengths), cdiv(width, _MEAN_COLUMNS)](
            x=tensor_of(device, x),
            bounds=device.stager.send(np.cumsum([0, *lengths], dtype=np.int32)),
            out=out,
            width=width,
            HEIGHT=_MEAN_ROWS,
            BLOCK=_MEAN_COLUMNS,
        )
        return out

    def stack(self, parts: Sequence[Rows]) -> Rows:
        return torch.cat([tensor_of(self.context, part) for part in parts])
