"""LoRA's two products. A tile of rows meets each slot that it has, and keeps only that slot's rows.

Tiles and splits follow from the projection alone, so a row's bits do not depend on its batch.
"""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.lora import LoraShape
from ninelives.kernels.triton.activations import Rows, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, kernel
from ninelives.specs.rounding import cdiv, round_up

_BLOCK_K, _BLOCK_N = 128, 128
_SPLIT_INPUTS = 1024  # a decode step has few tiles, so a long row is shared among programs


@kernel("num_rows", "num_slots", "num_parts")
def shrink_rows(
    x: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    a: tl.tensor,
    ranks: tl.tensor,
    low: tl.tensor,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    num_parts: tl.tensor,
    in_features: tl.tensor,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Write one split of A x, for TILE ranks of one part and slot, to `low[split, row, part, rank]`."""
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    slot, split = tl.program_id(2) % num_slots, tl.program_id(2) // num_slots
    part, first = tl.program_id(1) // (RANK // TILE), tl.program_id(1) % (RANK // TILE) * TILE
    is_own = tl.load(slots + rows, rows < num_rows, -1) == slot
    rank = tl.load(ranks + slot * num_parts + part) * tl.max(is_own.to(tl.int32), 0)
    if first < rank:
        outputs = first + tl.arange(0, TILE)
        a_rows = a + ((slot * num_parts + part).to(tl.int64) * RANK + outputs) * in_features
        mask = is_own[:, None] & (outputs < rank)[None, :]
        if tokens is not None:
            ids = tl.maximum(tl.load(tokens + rows, is_own, 0), 0)
            total = tl.load(a_rows[None, :] + ids[:, None], mask, 0.0).to(tl.float32)
        else:
            total = tl.full([TILE, TILE], 0, tl.float32)
            for start in range(split * SPLIT, tl.minimum((split + 1) * SPLIT, in_features), BLOCK_K):
                inputs = (start + tl.arange(0, BLOCK_K))[None, :]
                own = tl.load(
                    x + rows[:, None] * in_features + inputs, is_own[:, None] & (inputs < in_features), 0.0
                )
                weights = tl.load(
                    a_rows[:, None] + inputs, (outputs < rank)[:, None] & (inputs < in_features), 0.0
                )
                total = tl.dot(own, tl.trans(weights.to(own.dtype)), total, input_precision="ieee")
        places = ((split.to(tl.int64) * num_rows + rows) * num_parts + part) * RANK
        tl.store(low + places[:, None] + outputs[None, :], total, mask)


@kernel("num_rows", "num_parts", "splits")
def expand_rows(
    low: tl.tensor,
    slots: tl.tensor,
    b: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    chunks: tl.tensor,
    add: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    num_parts: tl.tensor,
    splits: tl.tensor,
    out_features: tl.tensor,
    RANK: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Write a chunk of the result: its part, first column and last column are in `chunks`."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE)).to(tl.int64)
    chunk = chunks + 3 * tl.program_id(1)
    part, columns, end = tl.load(chunk), tl.load(chunk + 1) + tl.arange(0, BLOCK_N), tl.load(chunk + 2)
    cells = rows[:, None] * out_features + columns[None, :]
    mask = (rows < num_rows)[:, None] & (columns < end)[None, :]
    y = tl.full([TILE, BLOCK_N], 0, tl.float32)
    if add is not None:
        y = tl.load(add + cells, mask, 0.0).to(tl.float32)
    own = tl.load(slots + rows, rows < num_rows, -1)
    last = tl.max(own, 0)
    for slot in range(tl.min(tl.where(own < 0, last + 1, own), 0), last + 1):
        is_own = own == slot
        rank = tl.load(ranks + slot * num_parts + part) * tl.max(is_own.to(tl.int32), 0)
        b_rows = b + (columns.to(tl.int64) + slot * out_features) * RANK
        total = tl.full([TILE, BLOCK_N], 0, tl.float32)
        for first in range(0, rank, TILE):
            inputs = (first + tl.arange(0, TILE))[None, :]
            shrunk = tl.full([TILE, TILE], 0, tl.float32)
            for split in range(splits):
                places = ((rows + split * num_rows) * num_parts + part) * RANK
                shrunk += tl.load(low + places[:, None] + inputs, is_own[:, None] & (inputs < rank), 0.0)
            weights = tl.load(b_rows[:, None] + inputs, (columns < end)[:, None] & (inputs < rank), 0.0)
            total = tl.dot(shrunk.to(DTYPE), tl.trans(weights.to(DTYPE)), total, input_precision="ieee")
        y = tl.where(is_own[:, None], tl.fma(total, tl.load(scales + slot * num_parts + part), y), y)
    tl.store(out + cells, y, mask)


class Lora:
    def __init__(self, device: Device, shape: LoraShape) -> None:
        self._device, self._shape, self._dtype = device, shape, getattr(torch, shape.dtype)
        self._rank = round_up(shape.rank, LEAST_TILE)
        self._starts = starts = [0, *accumulate(shape.parts)]
        slots, parts = shape.slots, len(shape.parts)
        self._a = device.empty(slots, parts, self._rank, shape.in_features, dtype=self._dtype)
        self._b = device.empty(slots, starts[-1], self._rank, dtype=self._dtype)
        self._ranks = device.zeros(slots, parts, dtype=torch.int32)
        self._scales = device.zeros(slots, parts, dtype=torch.float32)
        chunks = [
            (part, first, starts[part + 1])
            for part in range(parts)
            for first in range(starts[part], starts[part + 1], _BLOCK_N)
        ]
        self._chunks = device.constant(np.array(chunks, np.int32))

    def __call__(self, x: Rows, slots: Tensor, add: Rows | None = None) -> Tensor:
        splits = cdiv(self._shape.in_features, _SPLIT_INPUTS)
        return self._expand(self._shrink(tensor_of(self._device, x), None, slots, splits), slots, add)

    def lookup(self, tokens: Tensor, slots: Tensor, add: Rows) -> Tensor:
        return self._expand(self._shrink(None, tokens, slots, 1), slots, add)

    def write(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        send = self._device.stager.send
        own_a, own_b = (send(np.ascontiguousarray(one).view(np.uint8)).view(self._dtype) for one in (a, b))
        self._a[slot, part, : len(a)].copy_(own_a)
        self._b[slot, self._starts[part] : self._starts[part + 1], : len(a)].copy_(own_b)
        self._ranks[slot, part].fill_(len(a))
        self._scales[slot, part].fill_(scale)

    def clear(self, slot: int) -> None:
        self._ranks[slot].zero_()

    def _shrink(self, x: Tensor | None, tokens: Tensor | None, slots: Tensor, splits: int) -> Tensor:
        shape, rows, parts = self._shape, len(slots), len(self._shape.parts)
        low = self._device.empty(splits, rows, parts, self._rank, dtype=torch.float32)
        shrink_rows[cdiv(rows, LEAST_TILE), parts * self._rank // LEAST_TILE, splits * shape.slots](
            x=x,
            tokens=tokens,
            slots=slots,
            a=self._a,
            ranks=self._ranks,
            low=low,
            num_rows=rows,
            num_slots=shape.slots,
            num_parts=parts,
            in_features=shape.in_features,
            RANK=self._rank,
            TILE=LEAST_TILE,
            BLOCK_K=_BLOCK_K,
            SPLIT=_SPLIT_INPUTS,
        )
        return low

    def _expand(self, low: Tensor, slots: Tensor, add: Rows | None) -> Tensor:
        splits, rows, parts, _ = low.shape
        out = self._device.empty(rows, self._starts[-1])
        expand_rows[cdiv(rows, LEAST_TILE), len(self._chunks)](
            low=low,
            slots=slots,
            b=self._b,
            ranks=self._ranks,
            scales=self._scales,
            chunks=self._chunks,
            add=None if add is None else tensor_of(self._device, add),
            out=out,
            num_rows=rows,
            num_parts=parts,
            splits=splits,
            out_features=self._starts[-1],
            RANK=self._rank,
            TILE=LEAST_TILE,
            BLOCK_N=_BLOCK_N,
        )
        return out
