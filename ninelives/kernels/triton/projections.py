"""Dense projections. Each matrix takes the kernel that was chosen for its shape and the number of rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.triton.activations import Rows, Sum, tensor_of
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.libraries import CUBLAS, Product
from ninelives.kernels.triton.matrix import multiply
from ninelives.kernels.triton.packing import Packing, pack, packing_of
from ninelives.kernels.triton.rowwise import Scaled
from ninelives.kernels.triton.tilings import Tiling, block_m_for, tilings_of, with_splits
from ninelives.specs.model import Activation
from ninelives.specs.tuning import TUNED_ROWS, Candidate, tuned_rows
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_MAX_TIMED_VALUES = 1 << 28  # of a result; the logits of more rows are never held at once


class Matrix:
    """Weights of one packing, one under the other."""

    def __init__(
        self,
        device: Device,
        weights: Sequence[Weight],
        biases: Sequence[Stored],
        products: Sequence[Product],
        *,
        activation: Activation | None,
        is_whole: bool,
    ) -> None:
        """A matrix that is only part of its projection defaults to Triton, which can write in place."""
        first, packing = weights[0], packing_of(weights[0], device)
        self.out_features, in_features = sum(one.shape[0] for one in weights), first.shape[1]
        self._device, self._activation = device, activation
        self._operation = "matmul" if isinstance(first, Stored) else f"{first.code_type} matmul"
        gated = ", gated" if activation else ""
        self._shape = f"{self.out_features} x {in_features}{packing.describe()}{gated}"
        offered = [one for one in products if one.takes(device, packing, weights)]
        self._kernels: dict[int, dict[str, Tiling | Product]] = {}  # each with its default first
        for rows in TUNED_ROWS:
            tilings = tilings_of(device, packing, block_m_for(device, rows, [packing]))
            kernels: list[Tiling | Product] = [
                *with_splits(device, tilings, rows, self.out_features, in_features),
                *offered,
            ]
            kernels.sort(key=lambda one: not (is_whole and one.name == CUBLAS.name))
            self._kernels[rows] = {one.name: one for one in kernels}
        chosen = (one for one in offered if device.choices.has(self._operation, self._shape, one.name))
        self._sole = next((one for one in chosen if one.pack), None)  # no other kernel reads its layout
        if self._sole and self._sole.pack:
            self.packed = self._sole.pack(device, packing, weights)
        else:
            self.packed = pack(device, packing, [weights])
        self._bias = None
        if biases:
            self._bias = tensor_of(
                device, device.constant(np.concatenate([bias.widened() for bias in biases]))
            )

    def candidates(self) -> Iterator[Candidate]:
        for rows, kernels in self._kernels.items():
            if rows * self.out_features <= _MAX_TIMED_VALUES:
                for name, kernel in kernels.items():
                    layout = name if isinstance(kernel, Product) and kernel.pack else ""
                    yield Candidate(self._operation, self._shape, rows, name, layout)

    def __call__(self, x: Rows, add: Tensor | None, out: Tensor | None = None) -> Rows:
        device, rows = self._device, tuned_rows(len(x))
        kernels, name = self._kernels[rows], device.choices.kernel(self._operation, self._shape, rows)
        kernel = self._sole or kernels.get(name) or next(iter(kernels.values()))
        if isinstance(kernel, Tiling):
            if out is None:
                out = device.empty(len(x), self.out_features // (2 if self._activation else 1))
            multiply(
                device, self.packed, kernel, x, out, add=add, bias=self._bias, activation=self._activation
            )
            return out
        y = kernel.multiply(device, self.packed, x, self._bias)
        if out is not None:
            return out.copy_(y if add is None else y.add_(add))
        if self._activation:
            return Scaled(device, y if add is None else y.add_(add), activation=self._activation)
        return y if add is None else Sum(device, y, add)


def stackable(packings: Sequence[Packing]) -> list[slice]:
    """Cut a projection's parts into runs that can be one matrix. Each reordered part has its own order."""
    cuts = [
        at
        for at, packing in enumerate(packings)
        if not at or packing != packings[at - 1] or packing.is_reordered
    ]
    return [slice(*ends) for ends in zip(cuts, [*cuts[1:], len(packings)], strict=True)]


class Linear:
    """With an activation, its weights give [gate | up], and it gives activation(gate) · up."""

    def __init__(
        self,
        device: Device,
        weights: Sequence[Weight],
        biases: Sequence[Stored],
        products: Sequence[Product],
        activation: Activation | None = None,
    ) -> None:
        runs = stackable([packing_of(weight, device) for weight in weights])
        is_whole = len(runs) == 1
        self._device, self._activation = device, activation
        self._matrices = [
            Matrix(
                device,
                weights[run],
                biases[run],
                products,
                activation=activation if is_whole else None,
                is_whole=is_whole,
            )
            for run in runs
        ]

    def candidates(self) -> list[Candidate]:
        return [one for matrix in self._matrices for one in matrix.candidates()]

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        device, matrices = self._device, self._matrices
        if len(matrices) == 1:
            return matrices[0](x, None if add is None else tensor_of(device, add))
        sizes = [matrix.out_features for matrix in matrices]
        out = device.empty(len(x), sum(sizes))
        adds = [None] * len(sizes) if add is None else torch.split(tensor_of(device, add), sizes, 1)
        for matrix, own_add, own_out in zip(matrices, adds, torch.split(out, sizes, 1), strict=True):
            matrix(x, own_add, own_out)
        return Scaled(device, out, activation=self._activation) if self._activation else out

    def lookup(self, tokens: Tensor) -> Tensor:
        (matrix,) = self._matrices
        return tensor_of(self._device, matrix.packed.codes[0].index_select(0, tokens[:, 0].clamp(min=0)))
