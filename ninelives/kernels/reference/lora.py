"""LoRA in plain torch."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.batch import Ints
from ninelives.kernels.lora import LoraShape


class Lora:
    def __init__(self, shape: LoraShape) -> None:
        self._dtype = getattr(torch, shape.dtype)
        self._starts = [0, *accumulate(shape.parts)]
        self._slots: list[dict[int, tuple[Tensor, Tensor, float]]] = [{} for _ in range(shape.slots)]

    def __call__(self, x: Tensor, slots: Ints, add: Tensor | None = None) -> Tensor:
        return self._apply(lambda rows, a: x[rows] @ a.T, slots, add)

    def lookup(self, tokens: Tensor, slots: Ints, add: Tensor) -> Tensor:
        return self._apply(lambda rows, a: a.T[tokens[rows, 0].clamp(min=0)], slots, add)

    def write(self, slot: int, part: int, a: NDArray[Any], b: NDArray[Any], scale: float) -> None:
        own_a, own_b = (torch.from_numpy(one.copy()).view(self._dtype) for one in (a, b))
        self._slots[slot][part] = own_a, own_b, scale

    def clear(self, slot: int) -> None:
        self._slots[slot].clear()

    def _apply(self, shrink: Callable[[Tensor, Tensor], Tensor], slots: Ints, add: Tensor | None) -> Tensor:
        y = torch.zeros(len(slots), self._starts[-1]) if add is None else add.clone()
        for slot in np.unique(slots[slots >= 0]).tolist():
            rows = torch.from_numpy(np.flatnonzero(slots == slot))
            for part, (a, b, scale) in self._slots[slot].items():
                columns = slice(self._starts[part], self._starts[part + 1])
                y[rows, columns] += shrink(rows, a.float()) @ b.float().T * scale
        return y
