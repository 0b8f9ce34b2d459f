"""A tensor of a checkpoint, as it is forecast before any file is read."""

import math
from typing import Literal

import msgspec

from ninelives.specs.sharding import Cut

StoredDtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int32"]
STORED_BYTES: dict[StoredDtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int32": 4,
}
# A "norm" is stored less the spec's `norm_offset`, and a "gain" as it is.
Role = Literal[
    "matrix", "norm", "gain", "vector", "fp8", "fp8 scales", "int4", "int4 scales", "zeros", "groups"
]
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

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * STORED_BYTES[self.dtype]

    def names(self) -> list[str]:
        return [self.name.replace(EACH_EXPERT, str(expert)) for expert in range(self.copies)]
