"""Gated DeltaNet in plain torch, a token at a time."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ninelives.kernels.interface import DeltaWeights, Span
from ninelives.kernels.memory import initialise_slots, reserve
from ninelives.specs.model import DTYPE_BYTES, Dtype, RecurrentSpec

_UNIT_EPS = 1e-6


class StatePool:
    def __init__(self, shape: RecurrentSpec, num_slots: int, dtype: Dtype) -> None:
        self._shape = shape
        self._dtype = getattr(torch, dtype)
        self._kept: list[tuple[int, DeltaWeights[Tensor], list[Tensor]]] = []  # by layer, then by span
        layers = len(shape.layers)
        sizes = (
            4 * shape.key_dim * shape.value_width,
            (shape.taps - 1) * shape.channels * DTYPE_BYTES[dtype],
        )
        self._matrices, self._windows = (
            reserve(num_slots * layers * size).reshape(num_slots, layers, size) for size in sizes
        )

    def initialise(self, sources: Mapping[int, int]) -> None:
        initialise_slots(self._matrices, sources)
        initialise_slots(self._windows, sources)

    def recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[Tensor], Tensor], Tensor]:
        self._kept = []

        def recur(layer: int, weights: DeltaWeights[Tensor], x: Tensor) -> Tensor:
            parts = list(zip(torch.split(x, [span.end - span.start for span in spans]), spans, strict=True))
            self._kept.append((layer, weights, [rows.clone() for rows, span in parts if span.is_tentative]))
            return torch.cat([self._recur(layer, weights, *pair) for pair in parts])

        return recur

    def commit(self, spans: Sequence[Span]) -> None:
        for layer, weights, kept in self._kept:
            for rows, span in zip(kept, spans, strict=True):
                if span.end > span.start:
                    self._recur(layer, weights, rows[: span.end - span.start], span)

    def _state(self, slot: int, layer: int) -> tuple[Tensor, Tensor]:
        shape = self._shape
        matrices = torch.from_numpy(self._matrices[slot, layer]).view(torch.float32)
        window = torch.from_numpy(self._windows[slot, layer])
        return (
            matrices.view(shape.value_heads, shape.key_dim, shape.value_dim),
            (window.view(self._dtype) if shape.taps > 1 else window).view(shape.taps - 1, shape.channels),
        )

    def _recur(self, layer: int, weights: DeltaWeights[Tensor], x: Tensor, span: Span) -> Tensor:
        shape, heads = self._shape, self._shape.value_heads
        state, window = self._state(span.slot, layer)
        if span.is_tentative:
            state, window = state.clone(), window.clone()
        inputs, z, b, a = torch.split(x, [shape.channels, shape.value_width, heads, heads], dim=1)
        history = torch.cat([window.float(), inputs.to(self._dtype).float()])
        q, k, v = self._split(functional.silu((history.unfold(0, shape.taps, 1) * weights.taps.T).sum(2)))
        decays = torch.exp(-weights.decay[0] * functional.softplus(a + weights.decay[1]))
        saves, outputs = dict(span.saves), []
        for t in range(len(x)):
            state *= decays[t, :, None, None]
            change = b[t, :, None].sigmoid() * (v[t] - (k[t, :, :, None] * state).sum(1))
            state += k[t, :, :, None] * change[:, None]
            outputs.append((q[t, :, :, None] * state).sum(1))
            if (slot := saves.get(span.start + t + 1)) is not None:
                saved_state, saved_window = self._state(slot, layer)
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
