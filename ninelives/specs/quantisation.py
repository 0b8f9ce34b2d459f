"""How a checkpoint's projections are quantised, in terms that all formats share."""

from typing import Literal, TypeVar

import msgspec

CodeType = Literal["fp8", "int8", "int4", "nvfp4", "mxfp4"]
"""What the kernels can read: e4m3, signed bytes, unsigned 4-bit integers with a zero point, and e2m1 twice.

NVFP4 has an e4m3 scale for each 16 inputs and one more for the matrix. MXFP4 has a power of two for each 32.
"""
CODE_BITS: dict[CodeType, int] = {"fp8": 8, "int8": 8, "int4": 4, "nvfp4": 4, "mxfp4": 4}
# So many inputs of an output lie together in the kernels' words, and no rank's edge may part them.
PACK_FACTORS: dict[CodeType, int] = {"fp8": 2, "int8": 4, "int4": 8, "nvfp4": 16, "mxfp4": 32}
# What a worker holds for each output and group. Four bytes are a scale, and a zero point if there is one.
SCALE_BYTES: dict[CodeType, int] = {"fp8": 4, "int8": 4, "int4": 4, "nvfp4": 1, "mxfp4": 1}
_Extras = TypeVar("_Extras")


class QuantSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The format alone is binding. Which modules are in it is for the tensors to say."""

    method: str  # its module in `weights/formats`
    pack_factor: int  # ranks cut a projection's inputs at multiples of this
    group_size: int  # inputs that share a scale; -1 for all of them
    block_rows: int = 1  # outputs that share a scale
    act_order: bool = False  # a group's inputs are not neighbours, so every rank holds all the scales
    ignored: tuple[str, ...] = ()  # patterns of the modules that are declared unquantised
    extras: str = "{}"  # what only its format knows of, as JSON

    def read_extras(self, kind: type[_Extras]) -> _Extras:
        return msgspec.json.decode(self.extras, type=kind)

    def group_for(self, in_features: int) -> int:
        return in_features if self.group_size < 0 else min(self.group_size, in_features)
