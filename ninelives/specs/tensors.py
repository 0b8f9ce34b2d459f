"""A tensor of a checkpoint, as it is forecast before any file is read."""

import math
from typing import Literal

import msgspec

from ninelives.specs.quantisation import CodeType, QuantSpec
from ninelives.specs.sharding import Cut

StoredDtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int8", "uint8", "int32", "int64"]
STORED_BYTES: dict[StoredDtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
}
# A "norm" is stored less the spec's `norm_offset`, and a "gain" as it is. The last three are a
# quantised module's, and only its format knows what an "other" holds.
Role = Literal["matrix", "norm", "gain", "vector", "codes", "scales", "other"]
EACH_EXPERT = "*"  # in a name, stands for an expert's number


class Tensor(msgspec.Struct, frozen=True):
    """One tensor, or the same one of every expert."""

    name: str
    shape: tuple[int, ...]
    dtype: StoredDtype
    role: Role
    held_bytes: int  # by a worker, for one copy
    copies: int = 1
    inputs: Cut | None = None  # for scales: the inputs of their projection
    code_type: CodeType | None = None  # for codes and their scales, and a matrix that gets codes as it loads
    quant: QuantSpec | None = None  # for a quantised module's: its own scheme

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * STORED_BYTES[self.dtype]

    def names(self) -> list[str]:
        return [self.name.replace(EACH_EXPERT, str(expert)) for expert in range(self.copies)]
