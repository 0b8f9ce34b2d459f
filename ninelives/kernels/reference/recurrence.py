"""Gated DeltaNet in plain torch, a token at a time."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.checksums import Labels
from ninelives.kernels.interface import Allocate, DeltaWeights
from ninelives.kernels.memory import initialise_slots
from ninelives.kernels.reference.batch import live_rows
from ninelives.specs.model import DTYPE_BYTES, Dtype, RecurrentSpec

_UNIT_EPS = 1e-6


class StatePool:
    def __init__(self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate) -> None:
        self._shape = shape
        self._dtype = getattr(torch, dtype)
        self._kept: dict[int, tuple[DeltaWeights[Tensor], Tensor]] = {}  # each layer's last inputs
        layers = len(shape.layers)
        sizes = (
            4 * shape.key_dim * shape.value_width,
            (shape.taps - 1) * shape.channels * DTYPE_BYTES[dtype],
        )
        self._matrices, self._windows = (
            allocate(num_slots * layers * size).reshape(num_slots, layers, size) for size in sizes
        )
        self._checksums = allocate(4 * num_slots).view(np.uint32)

    def initialise(self, sources: Mapping[int, int]) -> None:
        initialise_slots(self._matrices, sources)
        initialise_slots(self._windows, sources)

    def write_checksums(self, labels: Mapping[int, int]) -> None:
        for slot, label in labels.items():
            self._checksums[slot] = (self._hash(slot) + label) % 2**32

    def read_labels(self, slots: Sequence[int]) -> Labels:
        return np.array(
            [(int(self._checksums[slot]) - self._hash(slot)) % 2**32 for slot in slots], np.uint32
        )

    def _hash(self, slot: int) -> int:
        return zlib.crc32(self._windows[slot], zlib.crc32(self._matrices[slot]))

    def plan(self, batch: ForwardBatch) -> None:
        self._kept.clear()

    def recur(self, batch: ForwardBatch, layer: int, weights: DeltaWeights[Tensor], x: Tensor) -> Tensor:
        y = x.new_zeros(len(x), self._shape.value_width)
        if batch.shape.drafts:
            self._kept[layer] = weights, x.clone()
        for row, _, tokens, _, _ in live_rows(batch):
            saves = None if batch.inputs.drafts[row] else batch.save_slots[tokens]
            y[tokens] = self._recur(layer, weights, x[tokens], batch.inputs.slots[row], saves)
        return y

    def commit(self, batch: ForwardBatch) -> None:
        for layer, (weights, x) in self._kept.items():
            for row, _, tokens, _, _ in live_rows(batch):
                if batch.inputs.drafts[row]:
                    accepted = x[tokens][: batch.outputs.num_sampled[row]]
                    self._recur(layer, weights, accepted, batch.inputs.slots[row], batch.save_slots[tokens])

    def _state(self, slot: int, layer: int) -> tuple[Tensor, Tensor]:
        shape = self._shape
        matrices = torch.from_numpy(self._matrices[slot, layer]).view(torch.float32)
        window = torch.from_numpy(self._windows[slot, layer])
        return (
            matrices.view(shape.value_heads, shape.key_dim, shape.value_dim),
            (window.view(self._dtype) if shape.taps > 1 else window).view(shape.taps - 1, shape.channels),
        )

    def _recur(
        self, layer: int, weights: DeltaWeights[Tensor], x: Tensor, slot: int, saves: Ints | None
    ) -> Tensor:
        """Without `saves`, it works on a copy of the state."""
        shape, heads = self._shape, self._shape.value_heads
        state, window = self._state(slot, layer)
        if saves is None:
            state, window = state.clone(), window.clone()
        inputs, z, b, a = torch.split(x, [shape.channels, shape.value_width, heads, heads], dim=1)
        history = torch.cat([window.float(), inputs.to(self._dtype).float()])
        q, k, v = self._split(functional.silu((history.unfold(0, shape.taps, 1) * weights.taps.T).sum(2)))
        decays = torch.exp(-weights.decay[0] * functional.softplus(a + weights.decay[1]))
        outputs = []
        for t in range(len(x)):
            state *= decays[t, :, None, None]
            change = b[t, :, None].sigmoid() * (v[t] - (k[t, :, :, None] * state).sum(1))
            state += k[t, :, :, None] * change[:, None]
            outputs.append((q[t, :, :, None] * state).sum(1))
            if saves is not None and saves[t] >= 0:
                saved_state, saved_window = self._state(saves[t], layer)
                saved_state[:], saved_window[:] = state, history[t + 1 : t + shape.taps]
        window[:] = history[len(x) :]
        y = torch.stack(outputs)
        y = y * torch.rsqrt(y.square().mean(2, keepdim=True) + weights.eps) * weights.gain
        return y.flatten(1) * functional.silu(z)

    def _split(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return q, k and v, each [tokens, value heads, width]."""
        shape = self._shape
        both = mixed[:, : -shape.value_width].reshape(len(mixed), 2, shape.key_heads, shape.key_dim)
        both = both * torch.rsqrt(both.square().sum(3, keepdim=True) + _UNIT_EPS)
        q, k = both.repeat_interleave(shape.value_heads // shape.key_heads, dim=2).unbind(1)
        v = mixed[:, -shape.value_width :].reshape(len(mixed), shape.value_heads, shape.value_dim)
        return q * shape.key_dim**-0.5, k, v
