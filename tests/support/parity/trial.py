"""Makes a case's inputs, runs both backends on them, and judges the results."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ninelives.kernels.batch import Array
from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.interface import Floats, Kernels
from ninelives.kernels.reference import ReferenceKernels
from ninelives.selfcheck.batches import Batches
from ninelives.specs.model import Dtype

Backend = Kernels[Any]
# Of a value's size plus the result's typical size. In 16 bits that is eight roundings.
_TOLERANCES: dict[Dtype, float] = {"float32": 5e-5, "float16": 2**-8, "bfloat16": 2**-5}


def open_batches(kernels: Backend, **changes: Any) -> Batches:
    limits = {"seats": 8, "tokens": 400, "length": 400, "page_size": 16, "vocab_size": 2} | changes
    return Batches(kernels, BatchLimits(**limits))


def ints(kernels: Backend, values: Sequence[int]) -> Array:
    return kernels.send(np.array(values, np.int32))


class _Poison(TorchFunctionMode):
    """Fills new memory with NaN or a wild integer, so that a value shows if nothing writes it."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty and result.numel():
            result.view(-1).view(torch.uint8).fill_(0xFF if result.is_floating_point() else 0x7F)
        return result


class Trial:
    def __init__(self, kernels: Backend, dtype: Dtype) -> None:
        self.kernels = kernels
        has_fp8 = getattr(kernels.context, "has_fp8_arithmetic", False)
        self.reference: Backend = ReferenceKernels(
            dtype if has_fp8 else None, getattr(kernels.context, "int8_input_bits", 0)
        )
        self.backends = (self.kernels, self.reference)
        self.dtype = dtype
        self.rng = np.random.default_rng(0)

    def noise(self, *shape: int, spread: float = 1.0) -> Floats:
        """Values that the dtype holds exactly, so that both backends start alike."""
        values = torch.from_numpy(self.rng.standard_normal(shape, np.float32) * np.float32(spread))
        return values.to(getattr(torch, self.dtype)).float().numpy()

    def both(self, compute: Callable[[Backend], Any]) -> tuple[Any, Any]:
        """Return the backend's result, computed in poisoned memory, and the reference's."""
        with self.poisoned():
            ours = compute(self.kernels)
        return ours, compute(self.reference)

    @contextlib.contextmanager
    def poisoned(self) -> Iterator[None]:
        with self.kernels.guard(), _Poison():
            yield

    def agree(self, what: str, compute: Callable[[Backend], Any]) -> None:
        self.close(what, *self.both(lambda kernels: kernels.download(compute(kernels))))

    def close(self, what: str, ours: Floats, expected: Floats) -> None:
        self.same(f"the shape of {what}", ours.shape, expected.shape)
        sizes = np.abs(expected)
        self._within(what, np.abs(ours - expected), sizes + np.sqrt(np.mean(np.square(sizes))))

    def close_rows(self, what: str, ours: Floats, expected: Floats) -> None:
        """Judge whole rows, for a result whose rounding follows its channel's scale and not its own."""
        self.same(f"the shape of {what}", ours.shape, expected.shape)
        errors, sizes = (np.linalg.norm(rows, axis=-1) for rows in (ours - expected, expected))
        self._within(what, errors, (sizes + np.sqrt(np.mean(np.square(sizes)))) / 2)

    def same(self, what: str, ours: object, expected: object) -> None:
        if ours != expected:
            raise Disagreement(f"{what}: {ours} for {expected}")

    def _within(self, what: str, errors: Floats, sizes: Floats) -> None:
        allowed = _TOLERANCES[self.dtype] * sizes
        if len(wrong := np.argwhere(~(errors <= allowed))):
            at = tuple(wrong[0].tolist())
            raise Disagreement(
                f"{what}: {len(wrong)} of {errors.size} differ; {at} by {errors[at]:.3g} > {allowed[at]:.3g}"
            )


Case = Callable[[Trial], None]


def bound(case: Callable[..., None], *sizes: object) -> Case:
    return lambda trial: case(trial, *sizes)
