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
from ninelives.specs.quantisation import CodeType
from ninelives.specs.tensors import STORED_BYTES, Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import DUMMY_GLOBAL_SCALE
from ninelives.weights.formats import format_of
from ninelives.weights.quantised import E4M3, INT4_PER_WORD
from ninelives.weights.stored import CARRIERS, Stored

_FP8_CODES = (0x30, 0x40)  # of the magnitudes from 0.5 to 2
# The root mean square of the codes that `_codes` draws.
_CODES_RMS: dict[CodeType, float] = {"fp8": 1.2, "int8": 73.6, "int4": 4.3, "nvfp4": 3.0, "mxfp4": 3.0}


@dataclass(frozen=True, slots=True)
class Drawn(Stored):
    """A tensor with no file. Its path and its offset are its seed."""

    tensor: Tensor
    model: ModelSpec

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        """Each row is the last one moved along by a value, so a tensor costs little more than its copy."""
        generator = np.random.default_rng([zlib.crc32(self.path.name.encode()), self.offset])
        row_size = self.shape[-1]
        values = self._draw(generator, math.prod(self.shape[:-1]) + row_size - 1)
        chosen = sliding_window_view(values, row_size).reshape(self.shape)[rows]
        return (chosen[:, columns] if columns else chosen).copy()

    def _draw(self, generator: np.random.Generator, count: int) -> NDArray[Any]:
        if self.tensor.role == "codes":
            return _codes(self.tensor, generator, count).view(CARRIERS[self.dtype])[:count]
        if self.tensor.role == "other" and (quant := self.tensor.quant):
            return format_of(quant).dummy_values(quant, self.tensor, generator, count)
        mean, spread = _moments(self.tensor, self.model)
        values = mean + spread * generator.standard_normal(count, np.float32)
        if self.tensor.role == "scales" and self.tensor.code_type == "nvfp4":
            return np.searchsorted(E4M3[:126], values / DUMMY_GLOBAL_SCALE).astype(np.uint8)
        if self.tensor.role == "scales" and self.tensor.code_type == "mxfp4":  # rounded up or down, by chance
            return np.asarray(127 + math.log2(mean) + generator.uniform(-0.5, 1, count), np.uint8)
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
        case "scales" if tensor.inputs and tensor.code_type:
            scale = 1 / (_CODES_RMS[tensor.code_type] * math.sqrt(tensor.inputs.whole))
            return scale, 0.1 * scale
    return 0.0, 0.3


def _codes(tensor: Tensor, generator: np.random.Generator, count: int) -> NDArray[Any]:
    """The codes are independent and centred on zero, so they suit any order in which a format packs them."""
    if tensor.code_type == "fp8":
        signs = generator.choice(np.array([0, 0x80], np.uint8), count)
        return np.asarray(generator.integers(*_FP8_CODES, count, np.uint8) | signs)
    if tensor.code_type == "int8":
        return generator.integers(-127, 128, count * STORED_BYTES[tensor.dtype], np.int8)
    codes = generator.integers(1, 16, (INT4_PER_WORD, count), np.int32)
    return np.asarray(sum(row << 4 * place for place, row in enumerate(codes)))
