"""Made-up weights in a model's published layout, for timing a model that is not at hand."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ninelives.models.manifest import manifest
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.stored import CARRIERS, FLOAT_DTYPES, Stored

_FP8_CODES = (0x30, 0x40)  # of the magnitudes from 0.5 to 2
_FP8_RMS, _INT4_RMS = 1.2, 4.3  # of the codes that are drawn


@dataclass(frozen=True, slots=True)
class Drawn(Stored):
    """A tensor with no file. Its path and its offset are its seed."""

    tensor: Tensor
    model: ModelSpec

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        """Each row is the last one moved along by a value, so a tensor costs little more than its copy."""
        generator = np.random.default_rng([zlib.crc32(self.path.name.encode()), self.offset])
        width = self.shape[-1]
        values = self._draw(generator, math.prod(self.shape[:-1]) + width - 1)
        chosen = sliding_window_view(values, width).reshape(self.shape)[rows]
        return (chosen[:, columns] if columns else chosen).copy()

    def _draw(self, generator: np.random.Generator, count: int) -> NDArray[Any]:
        if self.model.quant and self.dtype not in FLOAT_DTYPES:
            return _integers(self.tensor, self.model.quant, generator, count)
        mean, spread = _moments(self.tensor, self.model)
        values = mean + spread * generator.standard_normal(count, np.float32)
        if self.dtype == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(CARRIERS[self.dtype])


def dummy_checkpoint(spec: ModelSpec) -> Checkpoint:
    return Checkpoint(
        {
            name: Drawn(Path(name), 0, tensor.shape, tensor.dtype, tensor, spec)
            for tensor in manifest(spec)
            for name in tensor.names()
        }
    )


def _moments(tensor: Tensor, spec: ModelSpec) -> tuple[float, float]:
    """Every projection keeps its input's scale, so activations stay finite in any dtype."""
    match tensor.role:
        case "matrix":
            return 0.0, 1 / math.sqrt(tensor.shape[-1])
        case "norm":
            return 1 - spec.norm_offset, 0.1
        case "gain":
            return 1.0, 0.1
        case "fp8 scales" | "int4 scales" if tensor.inputs:
            codes = _FP8_RMS if tensor.role == "fp8 scales" else _INT4_RMS
            scale = 1 / (codes * math.sqrt(tensor.inputs.whole))
            return scale, 0.1 * scale
    return 0.0, 0.3


def _integers(tensor: Tensor, quant: QuantSpec, generator: np.random.Generator, count: int) -> NDArray[Any]:
    match tensor.role:
        case "fp8":
            signs = generator.choice(np.array([0, 0x80], np.uint8), count)
            return np.asarray(generator.integers(*_FP8_CODES, count, np.uint8) | signs)
        case "int4":
            codes = generator.integers(1, 16, (INPUTS_PER_WORD, count), np.int32)
            return np.asarray(sum(row << 4 * place for place, row in enumerate(codes)))
        case "zeros":
            return np.full(count, 0x11111111 * (8 - quant.zero_shift), np.uint32).view(np.int32)
    groups = np.arange(count, dtype=np.int32) // quant.group_for(count)
    return generator.permutation(groups) if quant.act_order else groups
