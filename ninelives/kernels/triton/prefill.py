"""The delta rule over long rows, by fla-core or by the kernels of `chunks`.

Neither gives a state in mid-row. So a row is cut at its saves into pieces, and round n takes the n-th
piece of every row.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.batch import split_rows
from ninelives.kernels.interface import DeltaWeights
from ninelives.kernels.triton.chunks import gate_heads, scan_chunks, solve_chunks, split_heads
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import LEAST_TILE, next_power_of_2
from ninelives.specs.model import RecurrentSpec
from ninelives.specs.rounding import cdiv

FlaRule = Callable[..., tuple[Tensor, Tensor]]
_FLA_CHUNK = 64
_FLA_DIMS = (64, 128, 256)  # those of published models, on which it is proven
_HEIGHT = 16  # tokens of one program that gathers or scatters
_STRIP = 32


class Piece(NamedTuple):
    row: int
    tokens: int
    slot: int
    save: int  # the slot that also gets the state at its end, or -1


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor


def find_fla(device: Device, shape: RecurrentSpec) -> FlaRule | None:
    """Return fla-core's rule, if it is installed and takes this device and these shapes."""
    takes_shape = shape.key_dim in _FLA_DIMS and shape.value_dim in _FLA_DIMS
    is_native = device.stager.device.type == "cuda" and device.dtype.itemsize == 2
    return import_fla() if takes_shape and is_native else None


@functools.cache
def import_fla() -> FlaRule | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError:
        return None
    rule: FlaRule = chunk_gated_delta_rule
    return rule


class Round:
    """Pieces of distinct rows, staged once and run in every layer."""

    def __init__(
        self, device: Device, shape: RecurrentSpec, pieces: Sequence[Piece], fla: FlaRule | None
    ) -> None:
        self._device = device
        self._shape = shape
        self._heads = {"KEY_HEADS": shape.key_heads, "HEADS": shape.value_heads, "KEY_DIM": shape.key_dim}
        self._fla = fla
        self._chunk = _FLA_CHUNK if fla or device.dtype.itemsize == 2 else 32
        rows, counts, slots, saves = np.array(pieces, np.int64).T
        firsts, (owners, ahead) = np.cumsum(counts) - counts, split_rows(counts, self._chunk).T
        if fla:  # it would wait for the device to make this table itself
            chunks = [owners, ahead // self._chunk]
        else:
            chunks = [firsts[owners] + ahead, np.minimum(counts[owners] - ahead, self._chunk)]
        send = device.stager.send
        self._rows = send((np.repeat(rows - firsts, counts) + np.arange(counts.sum())).astype(np.int32))
        self._bounds = send(np.append(firsts, counts.sum()).astype(np.int32))
        self._chunks = send(np.stack(chunks, 1).astype(np.int32))
        self._slots, self._saved, self._saves = map(
            send, (slots, np.flatnonzero(saves >= 0), saves[saves >= 0])
        )

    def run(
        self, x: Tensor, mixed: Tensor, weights: DeltaWeights[Tensor], states: Tensor, out: Tensor
    ) -> None:
        """`states` is one layer of the pool."""
        shape, count = self._shape, len(self._rows)
        inputs, before = self._split(x, mixed, weights.decay), states[self._slots].contiguous()
        y, after = self._by_fla(self._fla, inputs, before) if self._fla else self._by_chunks(inputs, before)
        states[self._slots] = after
        if len(self._saves):
            states[self._saves] = after[self._saved]
        gate_heads[cdiv(count, _HEIGHT), shape.value_heads](
            y=y,
            x=x,
            rows=self._rows,
            gain=weights.gain,
            out=out,
            count=count,
            eps=weights.eps,
            CHANNELS=shape.channels,
            HEADS=shape.value_heads,
            DIM=shape.value_dim,
            TILE_DIM=next_power_of_2(shape.value_dim),
            HEIGHT=_HEIGHT,
        )

    def _split(self, x: Tensor, mixed: Tensor, decay: Tensor) -> _Inputs:
        shape, empty, count = self._shape, self._device.empty, len(self._rows)
        q, k = (empty(count, shape.key_heads, shape.key_dim) for _ in range(2))
        g, beta = (empty(count, shape.value_heads, dtype=torch.float32) for _ in range(2))
        inputs = _Inputs(q, k, empty(count, shape.value_heads, shape.value_dim), g, beta)
        split_heads[cdiv(count, _HEIGHT), shape.value_heads](
            x=x,
            mixed=mixed,
            rows=self._rows,
            decay=decay,
            count=count,
            DIM=shape.value_dim,
            TILE_KEY=next_power_of_2(shape.key_dim),
            TILE_DIM=next_power_of_2(shape.value_dim),
            HEIGHT=_HEIGHT,
            **inputs._asdict(),
            **self._heads,
        )
        return inputs

    def _by_fla(self, rule: FlaRule, inputs: _Inputs, before: Tensor) -> tuple[Tensor, Tensor]:
        batched: dict[str, Any] = {name: tensor[None] for name, tensor in inputs._asdict().items()}
        y, after = rule(
            **batched,
            scale=self._shape.key_dim**-0.5,
            initial_state=before,
            output_final_state=True,
            cu_seqlens=self._bounds,
            chunk_indices=self._chunks,
        )
        return y.contiguous(), after

    def _by_chunks(self, inputs: _Inputs, before: Tensor) -> tuple[Tensor, Tensor]:
        shape, empty, (q, k, v, g, beta) = self._shape, self._device.empty, inputs
        tile_key = next_power_of_2(shape.key_dim, LEAST_TILE)
        sums = empty(*g.shape, dtype=g.dtype)
        solved, scores = (empty(*g.shape, self._chunk) for _ in range(2))
        # tf32 is finer than the 16 bits in which the inverse is then kept.
        precision = "ieee" if q.dtype == torch.float32 else "tf32"
        shared = {"q": q, "k": k, "sums": sums, "solved": solved, "scores": scores, **self._heads}
        solve_chunks[len(self._chunks), shape.value_heads](
            g=g,
            beta=beta,
            chunks=self._chunks,
            TILE_KEY=tile_key,
            CHUNK=self._chunk,
            PRECISION=precision,
            **shared,
        )
        y, after = empty(*v.shape), empty(*before.shape, dtype=before.dtype)
        scan_chunks[len(before), shape.value_heads, cdiv(shape.value_dim, _STRIP)](
            v=v,
            bounds=self._bounds,
            before=before,
            after=after,
            out=y,
            DIM=shape.value_dim,
            TILE_KEY=tile_key,
            STRIP=_STRIP,
            CHUNK=self._chunk,
            num_stages=2 if self._device.chip.has_large_shared_memory and tile_key <= 128 else 1,
            **shared,
        )
        return y, after
